"""Synthetic lesion-like images for the demo and the tests. They are not representative of real skin."""

from pathlib import Path

import numpy as np
from PIL import Image

# Each class's RGB color and border irregularity.
_APPEARANCES = {
    "synthetic-dark-ragged": ((58, 44, 56), 0.13),
    "synthetic-red-spotted": ((190, 52, 72), 0.05),
    "synthetic-tan-round": ((156, 108, 58), 0.02),
}
CLASSES = tuple(_APPEARANCES)


def write_synthetic_lesions(
    directory: Path, images_per_class: int, seed: int = 0, size: int = 96, with_masks: bool = False
) -> Path:
    """Write `images_per_class` JPEG images of `size` × `size` pixels for each of `CLASSES`, and return `directory`.

    The images go into one subdirectory per class or, if `with_masks`, into images/ with their masks in masks/.
    """
    for label, name in enumerate(CLASSES):
        image_directory = directory / ("images" if with_masks else name)
        image_directory.mkdir(parents=True, exist_ok=True)
        if with_masks:
            (directory / "masks").mkdir(exist_ok=True)
        for index in range(images_per_class):
            pixels, mask = _render_lesion(name, size, np.random.default_rng([seed, label, index]))
            stem = f"synthetic_{seed}_{index * len(CLASSES) + label:05d}"
            Image.fromarray(pixels).save(image_directory / f"{stem}.jpg", quality=92)
            if with_masks:
                Image.fromarray(mask * np.uint8(255)).save(directory / "masks" / f"{stem}.png")
    return directory


def _render_lesion(name: str, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return an image, uint8 [size,size,3], and its lesion mask, bool [size,size]."""
    color, irregularity = _APPEARANCES[name]
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    x, y = axis - rng.uniform(-0.25, 0.25), axis[:, None] - rng.uniform(-0.25, 0.25)
    angle = np.arctan2(y, x)
    harmonics = sum(rng.normal() * np.cos(lobes * angle + rng.uniform(0, 7)) for lobes in (3, 4, 5, 7))
    elongation = 0.12 * np.cos(2 * angle + rng.uniform(0, 7))
    depth = rng.uniform(0.35, 0.6) * (1 + elongation + irregularity * harmonics).clip(0.4, 1.6) - np.hypot(x, y)
    opacity = (0.5 + depth / 0.1).clip(0, 1)[..., None]

    skin = np.array([226, 184, 164]) * rng.uniform(0.85, 1.08) + rng.normal(0, 4, 3)
    lesion = np.array(color) + rng.normal(0, 7, 3)
    if "spotted" in name:
        lesion = lesion * (1 - 0.35 * (_generate_noise(size, 16, rng) > 0.6))
    pixels = (skin + opacity * (lesion - skin)) * (1 + 0.03 * _generate_noise(size, 6, rng))
    pixels += 6 * _generate_noise(size, 28, rng)
    return pixels.clip(0, 255).astype(np.uint8), depth > 0


def _generate_noise(size: int, cells: int, rng: np.random.Generator) -> np.ndarray:
    """Return smooth noise [size,size,1], interpolated from a grid of `cells` × `cells` values."""
    coarse = Image.fromarray(rng.standard_normal((cells, cells), np.float32))
    return np.asarray(coarse.resize((size, size), Image.Resampling.BICUBIC))[..., None]
