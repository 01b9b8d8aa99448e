"""Detection of the class values of a set of masks, and reading, upsampling and writing of masks."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageChops

from lesionkit.data.cache_store import compute_entry_name, load_or_create_entry
from lesionkit.data.io.decoding import EXIF_TRANSPOSES, UnreadableImageError, decode_image
from lesionkit.data.io.images import Geometry
from lesionkit.errors import LesionkitError
from lesionkit.utils.threads import map_indices

BINARY_MASK_VALUES = (0, 255)

_CACHE_VERSION = 2  # increment when the same files would give different classes
_MAX_CLASS_INDEX = 31  # if no value is larger, the values are class indices instead of gray levels
_MIN_BORDER_VOTES = 3  # masks needed to infer a bright background
_ASPECT_TOLERANCE = 0.01
_MIN_UNIFORM_FRACTION = 0.1  # of a value's pixels; a shallow gradient has a few uniform patches by chance


def detect_mask_values(paths: Sequence[Path | str]) -> tuple[int, ...]:
    """Return the pixel value of each class, background first. Binary masks give (0, 255), whatever their encoding.

    If the brightest value surrounds nearly every mask, as in REFUGE, it is the background and the values descend.
    Every mask is read, since a rare class may occur in only one. `scan_dataset` reports the unreadable ones.
    """

    def write_entry(file: BinaryIO) -> None:
        results = list(map_indices(lambda index: _analyze_mask(paths[index]), len(paths), "Reading masks"))
        flags = np.zeros(257, np.uint8)  # whether each value is a class, then whether the background is bright
        flags[_merge_levels(levels for levels, _ in results)] = 1
        votes = [has_bright_border for _, has_bright_border in results if has_bright_border is not None]
        flags[-1] = len(votes) >= _MIN_BORDER_VOTES and sum(votes) >= 0.9 * len(votes)
        file.write(flags.tobytes())

    flags = load_or_create_entry(compute_entry_name(("mask values", _CACHE_VERSION), paths), 257, write_entry)
    return tuple(sorted(np.flatnonzero(flags[:-1]).tolist(), reverse=bool(flags[-1])))


def read_mask(
    path: Path | str, values: Sequence[int], geometry: Geometry | None = None, image: Path | str = "its image"
) -> np.ndarray:
    """Read a mask as class indices, uint8 [H,W], at the mask's own size.

    Args:
        path: The mask file.
        values: The pixel value of each class. Each pixel gets the class with the nearest value.
        geometry: The image's geometry. If given, the mask must have the same aspect ratio.
        image: The image's name, for the error message.
    """
    gray, _ = _read_grayscale(path)
    if geometry is not None:
        gray = _align_with_image(gray, geometry, path, image)
    if tuple(sorted(values)) == BINARY_MASK_VALUES:
        pixels = np.asarray(gray)
        maximum = pixels.max()
        is_bright = pixels > (maximum // 2 if maximum > 3 else 0)  # JPEG turns some 1s into 2s
        return (~is_bright if values[0] else is_bright).view(np.uint8)
    nearest_class = np.abs(np.arange(256)[:, None] - np.array(values)).argmin(axis=1)
    return np.array(gray.point(nearest_class.tolist()))


def restore_mask(probabilities: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Return the most probable class, uint8 [H,W], at the upright image's size, from `probabilities` [classes,S,S].

    Bilinear interpolation precedes the argmax, so contours are smooth. Pixels outside `geometry.box` are background.
    """
    (width, height), (left, top, right, bottom) = geometry.size, geometry.box
    indices = np.zeros((height, width), np.uint8)
    region = indices[top:bottom, left:right]
    margins = probabilities[1:].astype(np.float32) - probabilities[0].astype(np.float32)  # over the background
    before, after, x_weight = _compute_lerp_weights(margins.shape[2], right - left)
    above, below, y_weight = _compute_lerp_weights(margins.shape[1], bottom - top)
    # Process together all the rows that lie between the same two rows of the model's output.
    for rows in np.split(np.arange(bottom - top), np.flatnonzero(np.diff(above)) + 1):
        pair = margins[:, [above[rows[0]], below[rows[0]]]]  # [classes - 1,2,S]
        strip, best = region[rows[0] : rows[-1] + 1], np.float32(0)
        for index in np.flatnonzero(pair.max(axis=(1, 2)) > 0):
            upper, lower = pair[index][:, before] * (1 - x_weight) + pair[index][:, after] * x_weight
            margin = upper + y_weight[rows, None] * (lower - upper)
            np.copyto(strip, np.uint8(index + 1), where=margin > best)
            best = np.maximum(best, margin)
    return indices


def write_mask(indices: np.ndarray, values: Sequence[int], path: Path | BinaryIO) -> None:
    """Save class `indices` [H,W] as a grayscale PNG in which class i has the pixel value `values[i]`."""
    gray = Image.fromarray(indices.astype(np.uint8, copy=False)).point([*values, *[0] * (256 - len(values))])
    gray.save(path, "PNG", compress_level=3)


def _compute_lerp_weights(size: int, new_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for each output pixel, the indices of its two neighboring input pixels and the second one's weight."""
    centers = ((np.arange(new_size) + 0.5) * size / new_size - 0.5).clip(0, size - 1)
    first = centers.astype(np.intp)
    return first, np.minimum(first + 1, size - 1), (centers - first).astype(np.float32)


def _read_grayscale(path: Path | str) -> tuple[Image.Image, bool]:
    """Return the mask as an 8-bit grayscale image, and whether its compression is lossy."""
    decoded = decode_image(path)
    image = decoded.image
    if image.mode == "P" and not _has_shuffled_gray_palette(image):
        image = Image.frombytes("L", image.size, image.tobytes())
    elif image.mode.startswith(("I", "F")):
        pixels = np.nan_to_num(np.asarray(image)).clip(min=0)
        maximum = float(pixels.max())
        scale = 255 if image.mode == "F" and maximum <= 1 else 1 if maximum <= 255 else 255 / max(maximum, 65535)
        if maximum > 255 and maximum * scale < _MAX_CLASS_INDEX:
            raise UnreadableImageError(str(path), "its class indices exceed 255. Number the classes from 0")
        image = Image.fromarray((pixels * np.float32(scale)).round().astype(np.uint8))
    elif image.mode in ("RGBA", "LA"):  # drawn on a transparent layer, in any color, including black
        gray, alpha = image.convert("L"), image.getchannel("A")
        composite = ImageChops.multiply(gray, alpha)
        image = alpha if composite.getbbox() is None and alpha.getextrema()[0] == 0 else composite
    return image if image.mode == "L" else image.convert("L"), decoded.is_lossy


def _has_shuffled_gray_palette(image: Image.Image) -> bool:
    """Return whether a PNG optimizer has stored a grayscale mask as a palette in arbitrary order."""
    palette = np.zeros(768, int)
    palette[: len(image.getpalette() or ())] = image.getpalette()
    used = palette.reshape(256, 3)[np.flatnonzero(image.histogram())]
    return bool((used == used[:, :1]).all() and (np.diff(used[:, 0]) < 0).any())


def _align_with_image(gray: Image.Image, geometry: Geometry, path: Path | str, image: Path | str) -> Image.Image:
    if _has_same_aspect(gray.size, geometry.size):
        return gray
    if geometry.orientation >= 5 and _has_same_aspect(gray.size[::-1], geometry.size):
        return gray.transpose(EXIF_TRANSPOSES[geometry.orientation])  # annotated in a tool that ignores EXIF
    raise LesionkitError(
        f"The mask {path} is {gray.width}×{gray.height} pixels, and {image} is {geometry.size[0]}×{geometry.size[1]}. "
        "Their aspect ratios differ. Save the mask at the size of the image."
    )


def _has_same_aspect(size: tuple[int, int], other: tuple[int, int]) -> bool:
    rounding = 1 / min(*size, *other)  # a resize rounds to whole pixels
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= max(_ASPECT_TOLERANCE, rounding)


def _analyze_mask(path: Path | str) -> tuple[tuple[dict[int, int], bool], bool | None]:
    """Return the result of `_find_levels`, and whether the mask's border is bright (None if the mask is uniform)."""
    try:
        gray, is_lossy = _read_grayscale(path)
    except UnreadableImageError:
        return ({}, True), None
    pixels = np.asarray(gray)
    border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    minimum, maximum = int(pixels.min()), int(pixels.max())
    has_bright_border = bool(np.mean(border > 0.9 * maximum) >= 0.95)
    return _find_levels(gray, is_lossy), has_bright_border if minimum < 0.9 * maximum else None


def _find_levels(gray: Image.Image, is_lossy: bool) -> tuple[dict[int, int], bool]:
    """Return the area of each class value in one mask, and whether those values are exact.

    Smoothing and JPEG add many values along the edges, but only a class fills uniform patches.
    """
    pixels = np.asarray(gray)
    flat = pixels.ravel()
    present = {int(flat[0]), *np.unique(flat[1:][flat[1:] != flat[:-1]]).tolist()}  # faster than a histogram
    if not is_lossy and (len(present) <= 3 or max(present) <= _MAX_CLASS_INDEX):
        return dict.fromkeys(present, 1), True
    counts = zip(gray.histogram(Image.fromarray(_find_uniform_pixels(pixels))), gray.histogram(), strict=True)
    areas = {value: uniform for value, (uniform, total) in enumerate(counts) if uniform > _MIN_UNIFORM_FRACTION * total}
    if not is_lossy and 2 * len(areas) > len(present):
        return dict.fromkeys(present, 1), True
    return areas, False


def _find_uniform_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return a boolean mask [H,W] of the pixels that equal all eight of their neighbors."""
    center = pixels[1:-1, 1:-1]
    equal_in_row = (pixels[:, 1:-1] == pixels[:, :-2]) & (pixels[:, 1:-1] == pixels[:, 2:])
    is_uniform = np.zeros(pixels.shape, bool)
    is_uniform[1:-1, 1:-1] = equal_in_row[:-2] & equal_in_row[1:-1] & equal_in_row[2:]
    is_uniform[1:-1, 1:-1] &= (center == pixels[:-2, 1:-1]) & (center == pixels[2:, 1:-1])
    return is_uniform


def _merge_levels(masks: Iterable[tuple[dict[int, int], bool]]) -> list[int]:
    """Return the class values of all `masks`. An inexact value close to a more frequent one counts as noise."""
    exact: set[int] = set()
    areas = np.zeros(256, np.int64)
    has_1_and_255 = False
    for levels, is_exact in masks:
        if is_exact:
            exact.update(levels)
            has_1_and_255 |= 1 in levels and 255 in levels
        else:
            areas[list(levels)] += np.array(list(levels.values()), np.int64)
    # 0/1 and 0/255 are two encodings of one class, unless 1 and 255 occur in the same mask.
    classes = exact - {1} if exact - {0} == {1, 255} and not has_1_and_255 else set(exact)
    inexact = np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)].tolist()
    tolerance = max([0, *classes, *inexact]) // 10
    for value in inexact:
        if all(abs(value - known) > tolerance for known in classes):
            classes.add(0 if value <= tolerance else value)
    return list(BINARY_MASK_VALUES) if len(classes - {0}) <= 1 else sorted(classes)
