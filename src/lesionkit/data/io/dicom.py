"""Decoding of DICOM files to the 8-bit image that a viewer shows."""

from typing import Any, BinaryIO

import numpy as np
from PIL import Image


def read_dicom_header(file: BinaryIO) -> Any:
    try:
        import pydicom
    except ImportError:
        raise ValueError("it is a DICOM file, which needs: pip install pydicom") from None
    header = pydicom.dcmread(file, stop_before_pixels=True)
    if "Rows" not in header:
        raise ValueError("this DICOM file has no pixel data")
    return header


def read_dicom_frame(file: BinaryIO, header: Any) -> Image.Image:
    """Return the first frame of `file`."""
    from pydicom.pixels import apply_color_lut, pixel_array

    file.seek(0)
    pixels = pixel_array(file, index=0)  # pydicom converts YBR to RGB
    if header.PhotometricInterpretation == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, header)[..., :3]
        black, white = 0.0, 255.0 if pixels.max() < 256 else 65535.0
    elif pixels.ndim == 3:
        black, white = 0.0, 2.0**header.BitsStored - 1
    else:
        black, white = _get_display_range(header)
        if header.PhotometricInterpretation == "MONOCHROME1":
            black, white = white, black
    if pixels.dtype != np.uint8 or (black, white) != (0, 255):
        pixels = ((pixels.astype(np.float32) - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels)


def _get_display_range(header: Any) -> tuple[float, float]:
    """Return the stored values at both ends of the file's first window or, without one, of its bit depth."""
    if header.get("WindowCenter") is None or not header.get("WindowWidth"):
        lowest = -(2.0 ** (header.BitsStored - 1)) if header.PixelRepresentation else 0.0
        return lowest, lowest + 2.0**header.BitsStored - 1
    center, width = (float(np.ravel(value)[0]) for value in (header.WindowCenter, header.WindowWidth))
    slope, intercept = float(header.get("RescaleSlope") or 1), float(header.get("RescaleIntercept") or 0)
    low = center - width / 2 - intercept
    return low / slope, (low + max(width - 1, 1)) / slope
