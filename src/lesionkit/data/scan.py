"""One pass over all files before training, which finds unreadable files, hashes images and detects the modality.

Nothing here depends on the model or its input size, so every model gets the same split.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from lesionkit.config.options import Modality
from lesionkit.data.cache_store import compute_entry_name, load_or_create_entry
from lesionkit.data.dataset import Dataset
from lesionkit.data.io.images import UnreadableImageError, load_image
from lesionkit.data.io.masks import BINARY_MASK_VALUES, read_mask
from lesionkit.data.splitting.perceptual_hash import DECODE_SIZE, HASH_BYTES, compute_perceptual_hash, create_thumbnail
from lesionkit.utils.threads import map_indices

_CACHE_VERSION = 3  # increment when the same files would give different records
_MODALITIES: tuple[Modality, ...] = ("skin", "fundus", "upright")
_MAX_THUMBNAIL_SIZE = 64  # images up to this size, such as CIFAR's, are not clinical images
_RECORD_DTYPE = np.dtype([("readable", "?"), ("modality", "u1"), ("digest", "V16"), ("hash", "u1", HASH_BYTES)])


@dataclass(frozen=True)
class DatasetScan:
    unreadable: dict[int, str]  # row -> why its image or mask cannot be read
    digests: tuple[str, ...]  # of the bytes of each row's image, and of its mask if it has one; "" where unreadable
    perceptual_hashes: np.ndarray  # uint8 [N,HASH_BYTES]; zeros where unreadable
    modality: Modality  # of the majority of the images


def scan_dataset(dataset: Dataset) -> DatasetScan:
    """Decode every image and mask of `dataset`, or return the cached result if no file has changed."""
    count = len(dataset)
    images = dataset.rows["path"].tolist() if dataset.packed_images is None else dataset.packed_images
    masks = dataset.rows["mask"].tolist() if dataset.has_masks else []
    causes: dict[int, str] = {}

    def scan_row(row: int) -> bytes:
        try:
            return _encode_record(images[row], masks[row] if masks else "")
        except UnreadableImageError as error:
            is_mask_error = masks and error.name == masks[row]
            causes[row] = f"its mask {error.name}: {error.cause}" if is_mask_error else error.cause
            return bytes(_RECORD_DTYPE.itemsize)

    def write_entry(file: BinaryIO) -> None:
        file.writelines(map_indices(scan_row, count, "Checking images"))

    sources = [*images, *masks] if dataset.packed_images is None else [images]
    name = compute_entry_name(("survey", _CACHE_VERSION, bool(masks)), sources)
    records = np.array(load_or_create_entry(name, count * _RECORD_DTYPE.itemsize, write_entry)).view(_RECORD_DTYPE)
    # Cached failures are retried, because a missing decoder may have been installed since.
    for row in np.flatnonzero(~records["readable"]).tolist():
        if row not in causes:
            records[row] = np.frombuffer(scan_row(row), _RECORD_DTYPE)[0]
    return DatasetScan(
        unreadable=dict(sorted(causes.items())),
        digests=tuple("" if row in causes else digest.hex() for row, digest in enumerate(records["digest"].tolist())),
        perceptual_hashes=records["hash"].copy(),
        modality=_MODALITIES[np.bincount(records["modality"][records["readable"]], minlength=1).argmax()],
    )


def _encode_record(source: str | np.ndarray, mask: str) -> bytes:
    image, geometry = load_image(source, DECODE_SIZE)
    if isinstance(source, np.ndarray):
        digest = hashlib.sha256(source.tobytes())
    else:
        with Path(source).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        if mask:
            read_mask(mask, BINARY_MASK_VALUES, geometry, image=source)
            digest.update(Path(mask).read_bytes())
    thumbnail = create_thumbnail(image)
    is_small = max(geometry.size) <= _MAX_THUMBNAIL_SIZE
    index = _MODALITIES.index("upright" if is_small else "fundus" if _is_fundus(np.asarray(thumbnail)) else "skin")
    return bytes([True, index]) + digest.digest()[:16] + compute_perceptual_hash(thumbnail).tobytes()


def _is_fundus(thumbnail: np.ndarray) -> bool:
    """Return whether `thumbnail` [S,S,3] is a reddish disc with black corners.

    Skin inside a dermoscope's vignette also has black corners, but is paler, or dark in the center.
    """
    if np.median(thumbnail[[1, 1, -2, -2], [1, -2, 1, -2]].max(axis=1)) > 32:
        return False
    offsets = np.linspace(-1, 1, len(thumbnail))
    radius = np.hypot(offsets[:, None], offsets)
    center, ring = (thumbnail[region].mean(axis=0) for region in (radius < 0.3, (radius > 0.6) & (radius < 0.85)))
    return bool(ring[2] < 0.7 * ring[0] and center[0] > 0.95 * ring[0])
