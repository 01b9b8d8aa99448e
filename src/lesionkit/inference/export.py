"""Conversion of a `Pipeline` to the bytes of one ONNX file, and verification of that file's outputs."""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from lesionkit import __version__
from lesionkit.data.io.listing import list_images
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.errors import LesionkitError, explain_missing_dependency
from lesionkit.inference.loop import stack_inputs
from lesionkit.inference.onnx_file import EXPORT, MAX_BYTES, OUTPUT_NAMES, build_metadata
from lesionkit.inference.predictor import Predictor
from lesionkit.utils.text import format_truncated_list

with explain_missing_dependency():
    import onnx
    import torch

_TOLERANCE = 1e-3
_OPSET = 20
_REMEDY = "No file was written. The run directory still works with predict, evaluate and serve."


def export_to_onnx(pipeline: torch.nn.Module, predictor: Predictor) -> bytes:
    """Return the ONNX file of `pipeline`, with the input names and the metadata of `predictor`."""
    model_name = predictor.card.model
    if sum(tensor.nbytes for tensor in pipeline.state_dict().values()) > MAX_BYTES:
        raise LesionkitError(f"The weights of {model_name} exceed the 2 GB limit of one ONNX file. {_REMEDY}")
    # Tracing with a batch size of 1 would make the batch size static.
    inputs = {name: torch.from_numpy(array) for name, array in predictor.create_example_inputs(2).items()}
    try:
        with _suppress_diagnostics(), torch.no_grad():
            program = torch.onnx.export(
                pipeline,
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=OUTPUT_NAMES,
                dynamic_shapes={"inputs": {name: {0: "batch"} for name in inputs}},
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise LesionkitError(f"PyTorch cannot export {model_name} to ONNX ({cause}). {_REMEDY}") from error
    assert program is not None
    model = program.model_proto
    graph = model.graph
    if names := sorted({node.op_type for node in graph.node if node.domain}):
        raise LesionkitError(
            f"{model_name} needs nonstandard ONNX operators: {format_truncated_list(names)}. {_REMEDY}"
        )
    # The exporter stores stack traces, with local paths, in these fields.
    protos: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for proto in protos:
        proto.ClearField("metadata_props")
        proto.ClearField("doc_string")
    model.producer_name, model.producer_version = "lesionkit", __version__
    onnx.helper.set_model_props(model, build_metadata(predictor))
    return EXPORT.append_checksum(model.SerializeToString())


def verify_export(original: Predictor, exported: Predictor) -> float:
    """Return the maximum difference between the two predictors' probabilities, at batch sizes 1 and 3.

    Raises:
        LesionkitError: If `exported` does not run, or an output differs by more than 0.001.
    """
    with tempfile.TemporaryDirectory() as directory:
        paths = _write_sample_images(Path(directory))
        return max(_compare_outputs(original, exported, batch) for batch in (paths[:1], paths[:3], paths[3:]))


def _compare_outputs(original: Predictor, exported: Predictor, paths: list[Path]) -> float:
    inputs = [stack_inputs([each.prepare_image("", path).inputs for path in paths]) for each in (original, exported)]
    expected_probabilities, expected_ood_scores = original.backend(inputs[0])
    try:
        probabilities, ood_scores = exported.backend(inputs[1])
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise LesionkitError(f"The exported graph does not run ({error}). {_REMEDY}") from error
    difference = float(np.abs(probabilities - expected_probabilities).max())
    if not difference <= _TOLERANCE:  # also true for NaN
        raise LesionkitError(f"The export's probabilities differ by {difference:.2g} (limit {_TOLERANCE}). {_REMEDY}")
    if not np.allclose(ood_scores, expected_ood_scores, rtol=_TOLERANCE, atol=_TOLERANCE):
        raise LesionkitError(f"The export's out-of-distribution scores differ from the run's. {_REMEDY}")
    return difference


@contextmanager
def _suppress_diagnostics() -> Iterator[None]:
    """Discard warnings, log records and standard error. The exporter emits them about its own internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _write_sample_images(directory: Path) -> list[Path]:
    """Write six synthetic images of several sizes and formats. The run's dataset may no longer exist."""
    write_synthetic_lesions(directory, images_per_class=1, size=256)
    noise = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    image = Image.fromarray(noise).resize((640, 480), Image.Resampling.BICUBIC)
    image.save(directory / "color.jpg")
    ImageOps.expand(image.point(lambda level: level // 2 + 40), (90, 20)).save(directory / "bordered.jpg")
    image.convert("L").resize((150, 200)).save(directory / "grayscale.png")
    return list_images(directory)
