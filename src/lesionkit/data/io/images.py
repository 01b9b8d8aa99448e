"""Conversion of an image to a model's square RGB input, shared by training, prediction and the server."""

from contextlib import suppress
from dataclasses import dataclass, replace
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps

from lesionkit.data.io.borders import Box, find_foreground_box
from lesionkit.data.io.decoding import ImageSource, UnreadableImageError, decode_image

__all__ = ["Geometry", "Preprocessing", "UnreadableImageError", "load_image", "preprocess_image", "read_image"]


@dataclass(frozen=True)
class Preprocessing:
    size: int
    crop_borders: bool = False


@dataclass(frozen=True)
class Geometry:
    """The region of the source image that the model's input covers."""

    size: tuple[int, int]  # width and height of the whole upright image
    box: Box  # the region that was resized to the model's input
    orientation: int = 1  # the EXIF orientation that was applied


def read_image(source: ImageSource | np.ndarray, min_size: int | None = None) -> Image.Image:
    """Return `source` as an upright RGB image. A JPEG may be downscaled while both dimensions stay >= `min_size`."""
    return load_image(source, min_size)[0]


def load_image(
    source: ImageSource | np.ndarray | Image.Image, min_size: int | None = None
) -> tuple[Image.Image, Geometry]:
    """Return the result of `read_image` and the full-scale geometry. An array `source` is uint8 [H,W,1 or 3]."""
    if isinstance(source, np.ndarray):
        image = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    elif isinstance(source, Image.Image):
        image = ImageOps.exif_transpose(source)
    else:
        decoded = decode_image(source, min_size)
        return _convert_to_rgb(decoded.image), Geometry(decoded.size, (0, 0, *decoded.size), decoded.orientation)
    return _convert_to_rgb(image), Geometry(image.size, (0, 0, *image.size))


def preprocess_image(
    source: ImageSource | np.ndarray | Image.Image, preprocessing: Preprocessing
) -> tuple[np.ndarray, Geometry]:
    """Crop black borders if requested and resize to a square. Return the pixels, uint8 [S,S,3], and the geometry."""
    size = preprocessing.size
    if isinstance(source, np.ndarray) and source.shape[:2] == (size, size) and not preprocessing.crop_borders:
        pixels = np.empty((size, size, 3), np.uint8)
        pixels[:] = source.reshape(size, size, -1)
        return pixels, Geometry((size, size), (0, 0, size, size))
    # The fundus disc may span only half of the shorter dimension.
    image, geometry = load_image(source, 2 * size if preprocessing.crop_borders else size)
    if preprocessing.crop_borders:
        box = find_foreground_box(np.asarray(image))
        x, y = geometry.size[0] / image.width, geometry.size[1] / image.height
        geometry = replace(geometry, box=(round(box[0] * x), round(box[1] * y), round(box[2] * x), round(box[3] * y)))
        image = image.crop(box)
    return np.array(image.resize((size, size), Image.Resampling.BILINEAR)), geometry


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return Image.fromarray(_scale_to_uint8(np.asarray(image))).convert("RGB")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # like image viewers, ignore a corrupt profile
            cmyk_profile, rgb_profile = BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, cmyk_profile, rgb_profile, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_to_uint8(pixels: np.ndarray) -> np.ndarray:
    """Scale 16-bit and 32-bit grayscale `pixels` to uint8. Pillow would clip them to white."""
    if pixels.itemsize == 2:
        return (pixels >> 8).astype(np.uint8)
    pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
    maximum = float(pixels.max())
    # 32-bit files do not declare their white level.
    white = next((level for level in (1, 255, 65535) if maximum <= level), maximum)
    return (pixels * (255 / white)).round().clip(0, 255).astype(np.uint8)
