"""Decoding of an image or mask file in any supported format, with its EXIF orientation applied."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, UnidentifiedImageError

from lesionkit.data.io.dicom import read_dicom_frame, read_dicom_header
from lesionkit.errors import LesionkitError
from lesionkit.utils.limits import MAX_PIXELS

ImageSource = Path | str | BinaryIO

# An allowlist: Pillow supports dozens more, and runs an external program for some of them.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# The transpose that undoes each EXIF orientation. Orientations from 5 swap width and height.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(LesionkitError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name = name
        self.cause = cause

    def __str__(self) -> str:
        return f"Cannot read {self.name}: {self.cause}."


@dataclass(frozen=True)
class DecodedImage:
    image: Image.Image  # upright, in the file's own mode, possibly at a reduced scale
    size: tuple[int, int]  # of the upright image at full scale
    orientation: int = 1
    is_lossy: bool = False


def decode_image(source: ImageSource, min_size: int | None = None) -> DecodedImage:
    """Decode the whole file. A JPEG is reduced to 1/2, 1/4 or 1/8 scale if both dimensions stay >= `min_size`."""
    try:
        with Path(source).open("rb") if isinstance(source, str | PathLike) else nullcontext(source) as file:
            return _decode_file(file, min_size)
    except Exception as error:  # decoders raise arbitrary exception types for corrupt files
        name = source if isinstance(source, str | PathLike) else getattr(source, "name", "the image")
        raise UnreadableImageError(str(name), _describe_error(error)) from error


def _decode_file(file: BinaryIO, min_size: int | None) -> DecodedImage:
    file.seek(0)
    signature = file.read(132)
    file.seek(0)
    if not signature:
        raise ValueError("the file is empty. Copy it again, or remove it")
    if signature[128:] == b"DICM":
        header = read_dicom_header(file)
        _check_size(header.Columns, header.Rows)
        frame = read_dicom_frame(file, header)
        return DecodedImage(frame, frame.size)
    is_heif = signature[4:8] == b"ftyp" and signature[8:12] in _HEIF_BRANDS
    image: Image.Image = Image.open(file, formats=_register_heif_formats() if is_heif else _FORMATS)
    size = image.size
    _check_size(*size)
    if min_size:
        image.draft(None, (min_size, min_size))
    image.load()
    is_lossy = image.format in ("JPEG", "MPO", "HEIF")
    orientation = _read_orientation(image)  # after loading: the TIFF reader applies the tag and removes it
    if orientation in EXIF_TRANSPOSES:
        image = image.transpose(EXIF_TRANSPOSES[orientation])
    return DecodedImage(image, size[::-1] if orientation >= 5 else size, orientation, is_lossy)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def _read_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, OSError):  # like image viewers, ignore a corrupt EXIF block
        return 1
    return int(orientation) if orientation in EXIF_TRANSPOSES else 1


@cache
def _register_heif_formats() -> tuple[str]:
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("it is a HEIC file, which needs: pip install pillow-heif") from None
    pillow_heif.register_heif_opener()
    return ("HEIF",)


def _describe_error(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "it is not a JPEG, PNG, TIFF, BMP, WebP, GIF, HEIC or DICOM image. Save it as one, or remove it"
    if isinstance(error, Image.DecompressionBombError):
        return f"it has more than the limit of {MAX_PIXELS:,} pixels. Reduce its resolution"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    if "truncated" in str(error).lower():
        return "the file is truncated. Copy it again, or remove it"
    if isinstance(error, ValueError):
        return str(error).rstrip(".")
    return f"the file is corrupt ({str(error) or type(error).__name__}). Copy it again, or remove it"
