"""The response bodies, from which the OpenAPI description is generated."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from lesionkit.data.dataset import TargetType
from lesionkit.data.io import listing
from lesionkit.runs.card import NOTICE
from lesionkit.utils.limits import MAX_PIXELS


class _Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, json_schema_serialization_defaults_required=True)


class Health(_Schema):
    status: Literal["ok"] = "ok"


class ErrorResponse(_Schema):
    detail: str
    """The cause and the remedy."""


class ModelInfo(_Schema):
    name: str
    id: str
    """A digest of the model's content. It is stable across restarts, and differs between models of one name."""
    architecture: str
    task: str
    """The value of `--task`."""
    target_type: TargetType
    """The annotation that the model was trained on: one class, any number of classes, or a mask."""
    classes: list[str]
    full_names: list[str]
    """The diseases that the classes stand for, in the same order."""
    input_size: int
    decision: str
    """The decision rule: balanced, probable or argmax."""
    coverage: float | None
    """The coverage guarantee of the conformal sets; null if there are none."""
    summary: str
    """The test result in one sentence."""
    test: dict[str, Any]
    """Every metric on the run's own test split, as `lesionkit evaluate --json` gives them."""
    notes: list[str]
    heat_maps: bool
    csv_header: str


class FileFilter(_Schema):
    """How `lesionkit predict` selects the images in a directory. In the patterns, `.` matches any character."""

    system_name_pattern: str = listing.SYSTEM_NAME_PATTERN
    """A directory whose whole lower-case name matches is skipped, even if it was given explicitly."""
    ignored_name_pattern: str = listing.IGNORED_NAME_PATTERN
    """Below a given directory, a file or directory whose whole lower-case name matches is skipped."""
    excluded_suffixes: list[str] = list(listing.EXCLUDED_SUFFIXES)
    """Files with these suffixes are skipped whatever their signature."""
    signature_bytes: int = listing.SIGNATURE_BYTES
    signature_pattern: str = listing.SIGNATURE_PATTERN
    """Any other file is an image if this matches the start of its first `signature_bytes` bytes, as Latin-1."""


class Catalog(_Schema):
    models: list[ModelInfo]
    max_body_bytes: int
    max_files: int
    max_pixels: int = MAX_PIXELS
    image_suffixes: list[str] = sorted(listing.IMAGE_SUFFIXES)
    """In a directory, files with these suffixes are images unless `file_filter` ignores their names."""
    file_filter: FileFilter = FileFilter()
    notice: str = NOTICE


class Area(_Schema):
    pixels: int
    share: float
    """The fraction of the whole image."""


class Estimate(_Schema):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


class PrecisionBin(_Schema):
    """The test images for which one class was predicted, with a probability in one range."""

    min_probability: float
    max_probability: float
    most_probable: bool
    """Whether the class was the most probable one; with several labels, whether it had 0.5 or more."""
    images: int
    precision: Estimate
    """The fraction of these decisions that were correct."""


class PredictionResult(_Schema):
    """One model's prediction for one file."""

    model: str
    model_id: str
    image: str
    error: str
    """Why the file could not be read; otherwise empty."""
    unfamiliar: bool
    """Whether the image is out-of-distribution. If so, do not present the other fields as a finding."""
    prediction: str
    """The decision as text, which every task gives. Several labels are joined by "; "."""
    labels: list[str]
    """The classes in `prediction`."""
    probabilities: dict[str, float] | None
    """The calibrated probability of each class; null if the task has none."""
    most_probable: str
    conformal_set: list[str] | None
    precision_bins: dict[str, PrecisionBin]
    """For each class in `labels`, the test results of comparable decisions. A class without any is absent."""
    areas: dict[str, Area] | None
    """A segmenter's classes, without the background."""
    mask: str | None
    """A segmenter's mask at the upright image's own size: a PNG file in base64."""
    csv: str
    """This prediction's line under the model's `csv_header`."""


class PredictResponse(_Schema):
    predictions: list[PredictionResult]
    """In the order of the files and, for each file, of the models."""
    notice: str = NOTICE


class UnreadableResponse(ErrorResponse):
    model_config = ConfigDict(json_schema_serialization_defaults_required=False)

    predictions: list[PredictionResult] | None = None
    """Each file's own error, if the form had files."""


class Overlay(_Schema):
    model: str
    model_id: str
    kind: Literal["heat map", "outline"]
    class_name: str | None
    """The class that a heat map explains."""
    picture: str | None
    """A transparent PNG of the preview's size, as a data URL. Null for a heat map that is flat."""


class ExplainResponse(_Schema):
    preview: str
    """The upright image as a JPEG data URL."""
    overlays: list[Overlay]
    """A model gives none for an out-of-distribution image, and an .onnx file gives no heat map."""
