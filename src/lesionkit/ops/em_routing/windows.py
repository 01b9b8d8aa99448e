"""Index tables of the children in each parent position's window, for the reference and the CPU kernel."""

from typing import NamedTuple

import numpy as np


class Windows(NamedTuple):
    """Each of P parent positions covers I of the N children. Link `p * I + i` is the i-th child of window p."""

    shape: tuple[int, int]  # the parents' height and width
    children: np.ndarray  # [P,I]: the child of each link
    links: np.ndarray  # [N,M]: the links of each child, padded with the sentinel P * I
    coordinates: np.ndarray  # [I,4,4]: a child's row and column in its window, scaled to (0, 1), in the last column


def get_parent_shape(height: int, width: int, rows: int, columns: int, stride: int) -> tuple[int, int]:
    return (height - rows) // stride + 1, (width - columns) // stride + 1


def get_overlap(height: int, width: int, rows: int, columns: int, stride: int) -> tuple[int, int]:
    """Return the maximum number of windows that share a child, vertically and horizontally."""
    out_height, out_width = get_parent_shape(height, width, rows, columns, stride)
    return min(out_height, -(-rows // stride)), min(out_width, -(-columns // stride))


def create_windows(height: int, width: int, types: int, rows: int, columns: int, stride: int) -> Windows:
    """Return the tables for unpadded windows of `rows` x `columns` on a map of `height` x `width` x `types`."""
    shape = get_parent_shape(height, width, rows, columns, stride)
    indices = np.arange(height * width * types).reshape(height, width, types)
    corners = indices[::stride, ::stride, 0][: shape[0], : shape[1]]
    children = corners.reshape(-1, 1) + indices[:rows, :columns].reshape(1, -1)

    # Windows that share a child have different slots in a `tile_rows` x `tile_columns` tile of parent positions.
    tile_rows, tile_columns = get_overlap(height, width, rows, columns, stride)
    slots = np.arange(shape[0])[:, None] % tile_rows * tile_columns + np.arange(shape[1]) % tile_columns
    links = np.full((height * width * types, tile_rows * tile_columns), children.size)
    links[children, slots.reshape(-1, 1)] = np.arange(children.size).reshape(children.shape)

    coordinates = np.zeros((rows, columns, types, 4, 4))
    coordinates[..., 0, 3] = (np.arange(rows)[:, None, None] + 0.5) / rows
    coordinates[..., 1, 3] = (np.arange(columns)[:, None] + 0.5) / columns
    return Windows(shape, children, np.sort(links, axis=1), coordinates.reshape(-1, 4, 4))
