"""The one batched inference loop: for validation, a teacher, finalization, `predict` and the server."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

import numpy as np

# From a batch of named inputs, as arrays or tensors, to output arrays [B,...].
Backend = Callable[[Mapping[str, Any]], Sequence[np.ndarray]]

_PIXELS_PER_BATCH = 16 * 160**2


def run_inference[Item](
    backend: Backend, items: Iterable[Item], collate: Callable[[Sequence[Item]], Mapping[str, Any]], batch_size: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the outputs for each of `items`, which `collate` turns into the inputs of `backend`, a batch at a time."""
    for batch in batched(items, batch_size):
        yield from zip(*backend(collate(batch)), strict=True)


def stack_inputs(samples: Sequence[Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Stack the named inputs of `samples` along a new batch axis."""
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def get_inference_batch_size(image_size: int) -> int:
    return min(128, max(1, _PIXELS_PER_BATCH // image_size**2))
