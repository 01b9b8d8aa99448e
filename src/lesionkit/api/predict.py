"""`predict`: predictions for new images, written to a table or a directory of masks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from lesionkit.api.load import load
from lesionkit.config.options import PathLike
from lesionkit.data.io.listing import Paths
from lesionkit.inference.predictor import find_images
from lesionkit.tasks.types import Prediction
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.progress import track_progress

_PREVIEW_COUNT = 20


@dataclass
class PredictionSummary:
    """What `predict` wrote.

    Attributes:
        images: The number of images, including unreadable ones.
        unfamiliar_images: The out-of-distribution images.
        errors: One message for each file that could not be read.
        first: The first 20 predictions, without their masks.
        skipped: The hidden, system and non-image files in the given directories.
    """

    images: int = 0
    unfamiliar_images: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    first: list[Prediction] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def unfamiliar(self) -> int:
        return len(self.unfamiliar_images)

    def count_predictions(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        for prediction in predictions:
            self.images += 1
            self.unfamiliar_images += [prediction.image] * prediction.unfamiliar
            if prediction.error:
                self.errors.append(prediction.error)
            elif len(self.first) < _PREVIEW_COUNT:
                self.first.append(replace(prediction, mask=None))
            yield prediction


@validate_arguments
def predict(
    model: PathLike, paths: Paths, out: PathLike, *, format: str = "table", device: str = "auto"
) -> PredictionSummary:
    """Write predictions for new images, in constant memory. `load(model).predict` returns them instead.

    Args:
        model: A run directory or an exported .onnx file.
        paths: Image files and directories.
        out: A CSV file, or a directory for masks.
        format: "table", or the submission format "isic" or "odir".
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".

    Returns:
        The counts, the errors and the first predictions.
    """
    listing = find_images(paths)
    predictor, summary = load(model, device), PredictionSummary(skipped=[str(path) for path in listing.skipped])
    predictions = track_progress(predictor.predict_files(listing.images), "predicting", len(listing.images))
    predictor.task.write_predictions(summary.count_predictions(predictions), Path(out), format)
    return summary
