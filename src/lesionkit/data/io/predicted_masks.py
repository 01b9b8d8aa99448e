"""The output type of predicted masks, whose file names are the same as those of ground-truth masks.

A predicted mask ends in a PNG text chunk with the file's checksum. Correcting the mask invalidates that checksum.
"""

import struct
import zlib

from lesionkit.utils.outputs import Content, OutputType

MASK_SUFFIX = "_segmentation.png"


def _encode_checksum(png: Content) -> bytes:
    chunk = b"tEXtSoftware\0lesionkit %08x" % zlib.crc32(png)
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))


PREDICTED_MASK = OutputType("predicted mask", _encode_checksum, footer_length=12)  # the footer is PNG's IEND chunk
