"""A heat map with its position in the model's input."""

from dataclasses import dataclass
from typing import Self

import numpy as np

# The start of a map's first cell and the end of its last cell, as fractions of the input size. Equal on both axes.
Extent = tuple[float, float]

_MIN_RELATIVE_RANGE = 0.1  # a map whose range is at most this fraction of its maximum is uninformative


@dataclass(frozen=True)
class HeatMap:
    values: np.ndarray  # float32 [h,w] in [0, 1]; all zero if the map is uninformative
    is_informative: bool
    extent: Extent

    @classmethod
    def from_attribution(cls, attribution: np.ndarray, extent: Extent) -> Self:
        """Normalize the positive part of `attribution` [h,w]. A nearly constant map is zeroed: it shows only noise."""
        positive = attribution.clip(min=0).astype(np.float32)
        maximum = positive.max()
        if not np.isfinite(maximum) or np.ptp(positive) <= _MIN_RELATIVE_RANGE * maximum:
            return cls(np.zeros_like(positive), False, extent)
        return cls(positive / maximum, True, extent)
