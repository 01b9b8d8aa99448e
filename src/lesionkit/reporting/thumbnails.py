"""Thumbnails that are embedded in a page as data URIs."""

import base64
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from lesionkit.data.dataset import Dataset
from lesionkit.data.io.images import UnreadableImageError, read_image

_THUMBNAIL_SIZE = 360
# Distinct from skin tones, and from each other for color-blind readers.
OUTLINE_COLORS = {"ground truth": (0, 229, 255), "prediction": (255, 230, 0)}


@dataclass(frozen=True)
class Thumbnail:
    image_name: str
    caption: str
    uri: str  # empty if the image is hidden or unreadable


def get_image_source(dataset: Dataset, index: int) -> Path | np.ndarray:
    return Path(dataset.rows["path"].iloc[index]) if dataset.packed_images is None else dataset.packed_images[index]


def render_thumbnail(source: Path | np.ndarray, masks: tuple[np.ndarray, np.ndarray] | None = None) -> str:
    """Return a data URI, or "" if `source` is unreadable. `masks` are the target and the prediction to outline."""
    try:
        image = read_image(source, _THUMBNAIL_SIZE)
    except UnreadableImageError:
        return ""
    scale = _THUMBNAIL_SIZE / max(image.size)
    if masks or scale < 1:
        image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    if masks:
        target_outline, predicted_outline = (draw_outline(mask, image.size) for mask in masks)
        image.paste(OUTLINE_COLORS["ground truth"], mask=target_outline.filter(ImageFilter.MaxFilter(3)))
        image.paste(OUTLINE_COLORS["prediction"], mask=predicted_outline)
    return encode_data_uri(image, "jpeg", quality=80, subsampling=0)


def encode_data_uri(image: Image.Image, format: str, **options: int) -> str:
    """Encode `image` without its metadata, in which a comment may name the patient."""
    image.info.clear()
    image.save(file := BytesIO(), format, **options)
    return f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"


def draw_outline(mask: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Return an image of `size` that is white at the class boundaries of `mask` [H,W], padded with background."""
    padded = np.pad(np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST)), 1)
    neighbors = np.stack([padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]])
    return Image.fromarray((neighbors != padded[1:-1, 1:-1]).any(0)).convert("L")
