"""From image files to predictions, over any backend."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image

from lesionkit.data.dataset import PIXELS
from lesionkit.data.io.decoding import ImageSource
from lesionkit.data.io.images import Geometry, UnreadableImageError, preprocess_image
from lesionkit.data.io.listing import ImageListing, Paths, scan_paths
from lesionkit.inference.loop import Backend, get_inference_batch_size, run_inference, stack_inputs
from lesionkit.runs.card import ModelCard
from lesionkit.tasks.registry import create_task
from lesionkit.tasks.types import Prediction, Score
from lesionkit.utils.arguments import convert_argument
from lesionkit.utils.progress import logger
from lesionkit.utils.text import format_truncated_list
from lesionkit.utils.threads import map_in_threads


@dataclass(frozen=True)
class PreparedImage:
    """One image's model inputs by name, or the `error` from reading it."""

    image: str
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)
    geometry: Geometry | None = None
    error: str = ""


class Predictor:
    """A trained model, as `lesionkit.load` returns it.

    Attributes:
        card: The model's `task` and `classes`, with its preprocessing and decision rule.
        metrics: The score on the run's own test split.
        notes: The caveats of that score: how the split was made, and whether data leakage is possible.
    """

    def __init__(
        self, card: ModelCard, backend: Backend, metrics: Score, seen_hashes: np.ndarray, notes: tuple[str, ...] = ()
    ) -> None:
        self.card, self.metrics, self.notes = card, metrics, notes
        self.backend = backend  # returns the calibrated outputs and the OOD scores
        self.seen_hashes = seen_hashes  # the perceptual hashes of the training and validation images
        self.task = create_task(card.task, card.classes, card.mask_values)
        self.batch_size = get_inference_batch_size(card.preprocessing.size)

    def predict(self, paths: Paths | Image.Image | Iterable[Image.Image]) -> list[Prediction]:
        """Predict for files, directories or PIL images.

        Args:
            paths: Image files and directories, or PIL images. Those are named by their index: "0", "1" and so on.

        Returns:
            One prediction for each image. That of an unreadable file has an `error`.
        """
        items: list[Any] = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
        if all(isinstance(item, Image.Image) for item in items):
            return list(self.predict_prepared(self.prepare_image(str(i), image) for i, image in enumerate(items)))
        return list(self.stream(items))

    def stream(self, paths: Paths) -> Iterator[Prediction]:
        """Predict lazily, in memory that does not grow with the number of images.

        Args:
            paths: Image files and directories.

        Returns:
            An iterator over the predictions that `predict` would return.
        """
        return self.predict_files(find_images(paths).images)

    def predict_files(self, files: Iterable[ImageSource]) -> Iterator[Prediction]:
        """Decode `files` in a thread pool, and yield their predictions in order."""
        return self.predict_prepared(map_in_threads(lambda file: self.prepare_image(str(file), file), files))

    def prepare_image(self, name: str, source: ImageSource | np.ndarray | Image.Image) -> PreparedImage:
        """Decode and preprocess `source`. If it is unreadable, the result has an `error` and no inputs."""
        try:
            pixels, geometry = preprocess_image(source, self.card.preprocessing)
        except UnreadableImageError as error:
            return PreparedImage(name, error=str(error))
        return PreparedImage(name, {PIXELS: pixels}, geometry)

    def create_example_inputs(self, batch_size: int) -> dict[str, np.ndarray]:
        """Return a batch of zeros in the shapes that `backend` takes."""
        size = self.card.preprocessing.size
        return {PIXELS: np.zeros((batch_size, size, size, 3), np.uint8)}

    def predict_prepared(self, prepared_images: Iterable[PreparedImage]) -> Iterator[Prediction]:
        """Yield one prediction per item, in order. Only one batch of `prepared_images` is consumed at a time."""
        for batch in batched(prepared_images, self.batch_size):
            readable = [item.inputs for item in batch if not item.error]
            outputs = run_inference(self.backend, readable, stack_inputs, self.batch_size)
            for item in batch:
                if item.error:
                    yield Prediction(item.image, error=item.error)
                else:
                    yield self.create_prediction(item, *next(outputs))

    def create_prediction(self, item: PreparedImage, outputs: np.ndarray, ood_score: np.ndarray | float) -> Prediction:
        """Return the prediction for the calibrated `outputs` of `item`. An `ood_score` above 1 is flagged."""
        prediction = self.task.create_prediction(outputs, self.card.rule, item.geometry)
        return replace(prediction, image=item.image, unfamiliar=bool(ood_score > 1))


def find_images(paths: Paths) -> ImageListing:
    """Return the result of `scan_paths`, and log the skipped files."""
    listing = scan_paths(convert_argument("paths", Paths, paths))
    if skipped := listing.skipped:
        logger.info(f"Skipped {len(skipped):,} hidden, system or non-image file(s): {format_truncated_list(skipped)}")
    return listing
