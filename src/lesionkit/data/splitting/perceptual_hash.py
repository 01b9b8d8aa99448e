"""A perceptual hash that is robust to resizing and recompression.

The hash holds the signs of the first 24×24 DCT coefficients of the image's fine texture. Shading and contrast are
normalized and the border is attenuated first, because different lesions, or two eyes, have those in common.
Hashes are stored with trained models, so any change here changes a file format.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

from lesionkit.data.io.borders import find_foreground_box

FREQUENCIES = 24
HASH_BYTES = FREQUENCIES**2 // 8
DECODE_SIZE = 192  # the minimum size at which a large JPEG is decoded

_SIZE = 64
_BLUR_SIGMA = 1.5  # in pixels of the thumbnail
_CONTRAST_FLOOR = 2.0  # in gray levels: weaker texture is mostly compression noise, and is not amplified
_EPSILON = 1e-3

_centers = np.arange(_SIZE) + 0.5
_COSINES = np.cos(np.pi / _SIZE * np.outer(np.arange(FREQUENCIES), _centers))  # [frequency,pixel]
_SMOOTHING = np.exp(-0.5 * (np.subtract.outer(_centers, _centers) / _BLUR_SIGMA) ** 2)
_SMOOTHING /= _SMOOTHING.sum(axis=1, keepdims=True)
_radius = np.hypot(*np.meshgrid(_centers - _SIZE / 2, _centers - _SIZE / 2)) / (_SIZE / 2)
_WINDOW = ((0.9 - _radius) / 0.15).clip(0, 1)


def create_thumbnail(image: Image.Image) -> Image.Image:
    """Return the square RGB thumbnail of `image`, without black borders, from which the hash is computed."""
    if min(image.size) > _SIZE:
        image = image.crop(find_foreground_box(np.asarray(image)))
    return image.resize((_SIZE, _SIZE), Image.Resampling.BILINEAR)


def compute_perceptual_hash(thumbnail: Image.Image) -> np.ndarray:
    """Return the hash, uint8 [HASH_BYTES], of a result of `create_thumbnail`."""
    gray = np.asarray(thumbnail.convert("F"), np.float64)
    texture = gray - _SMOOTHING @ gray @ _SMOOTHING.T
    texture /= _SMOOTHING @ np.abs(texture) @ _SMOOTHING.T + _CONTRAST_FLOOR
    coefficients = (_COSINES @ (texture * _WINDOW) @ _COSINES.T).ravel()
    signs, zeros = np.packbits(coefficients > _EPSILON), np.packbits(np.abs(coefficients) <= _EPSILON)
    if zeros.any():
        # Blank and symmetric images would all agree in these bits. With a content hash, only identical ones do.
        signs |= zeros & np.frombuffer(hashlib.shake_128(thumbnail.tobytes()).digest(HASH_BYTES), np.uint8)
    return signs


def compute_exact_hashes(digests: Iterable[str]) -> np.ndarray:
    """Return hashes [N,HASH_BYTES] that match only if their content `digests` are equal."""
    hashes = b"".join(hashlib.shake_128(digest.encode()).digest(HASH_BYTES) for digest in digests)
    return np.frombuffer(hashes, np.uint8).reshape(-1, HASH_BYTES)
