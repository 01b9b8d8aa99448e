"""The cache of decoded and resized images, which makes an epoch's cost independent of the source resolution."""

from dataclasses import dataclass
from itertools import batched
from typing import BinaryIO

import numpy as np
from PIL import Image

from lesionkit.data.cache_store import compute_entry_name, load_or_create_entry
from lesionkit.data.dataset import PIXELS, Dataset
from lesionkit.data.io.images import Geometry, Preprocessing, preprocess_image
from lesionkit.data.io.masks import read_mask
from lesionkit.utils.threads import map_indices

_CACHE_VERSION = 1  # increment when the same files would give different pixels
_GEOMETRY_FIELDS = 7
_WRITE_BYTES = 2**22


@dataclass(frozen=True)
class Geometries:
    array: np.ndarray  # int32 [N,7]: size, box, orientation

    def __getitem__(self, index: int) -> Geometry:
        width, height, left, top, right, bottom, orientation = self.array[index].tolist()
        return Geometry((width, height), (left, top, right, bottom), orientation)


@dataclass(frozen=True)
class CachedImages:
    """Read-only, memory-mapped arrays in the order of the dataset's rows."""

    pixels: np.ndarray  # uint8 [N,S,S,3]
    geometries: Geometries
    masks: np.ndarray | None  # uint8 class indices [N,S,S], cropped like `pixels`

    @property
    def inputs(self) -> dict[str, np.ndarray]:
        """The model's inputs by name, each with one row per image."""
        return {PIXELS: self.pixels}


def load_cached_images(dataset: Dataset, preprocessing: Preprocessing) -> CachedImages:
    """Return the preprocessed images and masks of `dataset`, and decode them first if they are not cached."""
    count, size = len(dataset), preprocessing.size
    images = dataset.rows["path"].tolist() if dataset.packed_images is None else dataset.packed_images
    masks = dataset.rows["mask"].tolist() if dataset.has_masks else []
    # The entry has three sections: all geometries, then all pixels, then all masks.
    section_sizes = [count * _GEOMETRY_FIELDS * 4, count * size * size * 3, len(masks) * size * size]
    section_starts = [0, section_sizes[0], section_sizes[0] + section_sizes[1]]

    def encode_row(row: int) -> tuple[bytes, bytes, bytes]:
        pixels, geometry = preprocess_image(images[row], preprocessing)
        fields = np.array([*geometry.size, *geometry.box, geometry.orientation], np.int32)
        if not masks:
            return fields.tobytes(), pixels.tobytes(), b""
        mask = read_mask(masks[row], dataset.mask_values, geometry, image=images[row])
        return fields.tobytes(), pixels.tobytes(), _resize_mask(mask, geometry, size).tobytes()

    def write_entry(file: BinaryIO) -> None:
        offsets = list(section_starts)
        for batch in batched(map_indices(encode_row, count, "Decoding images"), 1 + _WRITE_BYTES // (3 * size * size)):
            for section, chunks in enumerate(zip(*batch, strict=True)):
                file.seek(offsets[section])
                offsets[section] += file.write(b"".join(chunks))

    sources = [*images, *masks] if dataset.packed_images is None else [dataset.packed_images]
    name = compute_entry_name(("images", _CACHE_VERSION, preprocessing, bool(masks), dataset.mask_values), sources)
    entry = load_or_create_entry(name, sum(section_sizes), write_entry)
    geometries, pixels, class_indices = np.split(entry, section_starts[1:])
    return CachedImages(
        pixels.reshape(count, size, size, 3),
        Geometries(np.asarray(geometries).view(np.int32).reshape(count, _GEOMETRY_FIELDS)),
        class_indices.reshape(count, size, size) if dataset.has_masks else None,
    )


def _resize_mask(mask: np.ndarray, geometry: Geometry, size: int) -> Image.Image:
    (width, height), (left, top, right, bottom) = geometry.size, geometry.box
    rows, columns = mask.shape
    box = (left * columns / width, top * rows / height, right * columns / width, bottom * rows / height)
    return Image.fromarray(mask).resize((size, size), Image.Resampling.NEAREST, box)
