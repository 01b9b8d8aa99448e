"""Detection of the black borders around a fundus image."""

import numpy as np

Box = tuple[int, int, int, int]  # left, top, right, bottom

_MAX_BORDER_LEVEL = 32
_FOREGROUND_MARGIN = 8
_MIN_FOREGROUND_FRACTION = 0.05  # a row or column with less foreground is noise or a burned-in annotation


def find_foreground_box(pixels: np.ndarray) -> Box:
    """Return the box of the `pixels` [H,W,3] brighter than the corners, or the full box if these are not black."""
    height, width = pixels.shape[:2]
    full_box = (0, 0, width, height)
    border = sorted(pixels[[0, 0, -1, -1], [0, -1, 0, -1], 0].tolist())[2]  # one corner may carry a label
    if border > _MAX_BORDER_LEVEL:
        return full_box
    # Red, or green in a red-free image. Blue is mostly noise.
    is_foreground = np.maximum(pixels[..., 0], pixels[..., 1]) > border + _FOREGROUND_MARGIN
    rows = np.flatnonzero(is_foreground.mean(axis=1) > _MIN_FOREGROUND_FRACTION)
    columns = np.flatnonzero(is_foreground.mean(axis=0) > _MIN_FOREGROUND_FRACTION)
    if min(len(rows), len(columns)) < min(height, width) / 2:  # too dark for the disc to be detected
        return full_box
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1
