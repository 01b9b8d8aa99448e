"""Rendering of heat maps and kernels, aligned with the image in its EXIF orientation."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw

from lesionkit.data.io.images import Geometry
from lesionkit.explanation.heat_map import Extent, HeatMap

# Blue through green to yellow, which contrasts with skin and the retina. Low values are transparent.
_COLORS = np.array([(30, 40, 200, 0), (0, 120, 255, 110), (0, 220, 150, 160), (255, 255, 0, 190)])
_COLORMAP = np.stack([np.interp(np.arange(256), np.linspace(0, 255, 4), c) for c in _COLORS.T], 1).astype(np.uint8)
_CAPTION_HEIGHT = 16
_KERNELS_PER_AXIS = 8


def render_heat_map(heat_map: HeatMap, geometry: Geometry, size: tuple[int, int]) -> Image.Image:
    """Return `heat_map` as an RGBA layer for the whole image, at `size` (width, height)."""
    return Image.fromarray(_COLORMAP[(255 * resample_heat_map(heat_map, geometry, size)).round().astype(np.uint8)])


def resample_heat_map(heat_map: HeatMap, geometry: Geometry, size: tuple[int, int]) -> np.ndarray:
    """Return the values of `heat_map` for the whole image at `size`: float32 [height,width], 0 outside the map."""
    (width, height), (left, top, right, bottom), values = geometry.size, geometry.box, heat_map.values
    x_weights = _compute_weights(size[0], width, left, right, values.shape[1], heat_map.extent)
    y_weights = _compute_weights(size[1], height, top, bottom, values.shape[0], heat_map.extent)
    return np.clip(y_weights @ values @ x_weights.T, 0, 1)


def _compute_weights(size: int, length: int, start: int, end: int, cell_count: int, extent: Extent) -> np.ndarray:
    """Return linear interpolation weights [size,cell_count] for an axis of `length`, cropped to `start:end`.

    The value of an outermost cell extends one cell beyond its center.
    """
    in_crop = ((np.arange(size) + 0.5) * length / size - start) / (end - start)
    in_map = (in_crop - extent[0]) / (extent[1] - extent[0]) * cell_count - 0.5
    is_covered = (in_crop >= 0) & (in_crop <= 1) & (in_map >= -1) & (in_map <= cell_count)
    weights = (1 - np.abs(in_map.clip(0, cell_count - 1)[:, None] - np.arange(cell_count))).clip(min=0)
    return (weights * is_covered[:, None]).astype(np.float32)


def blend_heat_map(image: Image.Image, heat_map: HeatMap, geometry: Geometry) -> Image.Image:
    return Image.alpha_composite(image.convert("RGBA"), render_heat_map(heat_map, geometry, image.size)).convert("RGB")


def add_caption(image: Image.Image, *lines: str) -> Image.Image:
    """Return a copy of `image` with `lines` below it, so that its pixels keep their coordinates."""
    line_height = max(_CAPTION_HEIGHT, image.width // 24)
    canvas = image.crop((0, 0, image.width, image.height + line_height * len(lines)))  # pads with black
    for index, line in enumerate(lines):
        position = 4, image.height + line_height * (index + 0.5)
        ImageDraw.Draw(canvas).text(position, line, "white", anchor="lm", font_size=0.7 * line_height)
    return canvas


def draw_tile_grid(tiles: Mapping[str, Image.Image]) -> Image.Image:
    """Return a grid of the equally sized `tiles`, each titled with its key."""
    width, height = (length + 2 for length in next(iter(tiles.values())).size)
    columns = math.ceil(len(tiles) ** 0.5)
    canvas = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * (height + _CAPTION_HEIGHT)))
    for index, (title, tile) in enumerate(tiles.items()):
        left, top = index % columns * width, index // columns * (height + _CAPTION_HEIGHT)
        ImageDraw.Draw(canvas).text((left + 4, top + 2), title, "white")
        canvas.paste(tile, (left, top + _CAPTION_HEIGHT))
    return canvas


def draw_kernels(kernels: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """Draw one group's `kernels` [K,K,h,w] at evenly spaced positions. Red is positive and blue is negative."""
    fractions = (np.arange(_KERNELS_PER_AXIS) + 0.5) / _KERNELS_PER_AXIS
    rows, columns = ((fractions * length).astype(int) for length in kernels.shape[2:])
    sampled = kernels[:, :, rows][..., columns].transpose(2, 0, 3, 1)  # [row,K,column,K]
    sampled = sampled / (np.abs(sampled).max() or 1)
    colors = 1 - np.stack([(-sampled).clip(min=0), np.abs(sampled), sampled.clip(min=0)], axis=-1)
    padded = np.pad(colors, [(0, 0), (0, 1), (0, 0), (0, 1), (0, 0)], constant_values=0.2)
    pixels = (255 * padded).astype(np.uint8).reshape(_KERNELS_PER_AXIS * padded.shape[1], -1, 3)
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)
