"""The metadata and checksum of an exported file, and its predictor on ONNX Runtime. Never imports torch."""

import base64
import hashlib
import io
import json
import os
import threading
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
from pydantic import TypeAdapter

from lesionkit.errors import LesionkitError, explain_missing_dependency
from lesionkit.inference.predictor import Predictor
from lesionkit.runs.card import FORMAT_VERSION, NOTICE, ModelCard, require_known_format
from lesionkit.utils.files import SHARED_MODE
from lesionkit.utils.outputs import OutputType
from lesionkit.utils.threads import count_usable_cores

OUTPUT_NAMES = ("probabilities", "unfamiliarity")
MAX_BYTES = 2**31 - 1  # the size limit of a protocol buffer

_DESCRIPTION_KEY, _SEEN_HASHES_KEY = "lesionkit", "lesionkit.seen"
# Concatenated protocol buffers merge, so these bytes and a 64-byte digest append one metadata entry to a model.
_CHECKSUM_PREFIX = b"\x72\x54\x0a\x10lesionkit.sha256\x12\x40"
_MAX_THREADS = 8
_TELEMETRY_VARIABLE = "ORT_DISABLE_TELEMETRY"
_environment_lock = threading.Lock()

# Without a checksum, a corrupt weight would silently give wrong predictions.
EXPORT = OutputType(
    "lesionkit export", lambda model: _CHECKSUM_PREFIX + hashlib.sha256(model).hexdigest().encode(), mode=SHARED_MODE
)


def build_metadata(predictor: Predictor) -> dict[str, str]:
    """Return the ONNX metadata from which `open_export` restores `predictor`."""
    size, crop_borders = predictor.card.preprocessing.size, predictor.card.preprocessing.crop_borders
    description = {
        "format": FORMAT_VERSION,
        "notice": NOTICE,
        "card": asdict(predictor.card),
        "resize": "Decode a JPEG at the smallest of 1/1, 1/2, 1/4 and 1/8 scale that leaves no side below "
        f"{2 * size if crop_borders else size}, apply the EXIF orientation, convert to 8-bit RGB, "
        f"{'crop the black borders, ' if crop_borders else ''}and resize to {size} x {size} with Pillow's antialiased "
        "bilinear filter, ignoring the aspect ratio.",
        "metrics": predictor.metrics,
        "notes": predictor.notes,
    }
    buffer = io.BytesIO()
    np.save(buffer, predictor.seen_hashes, allow_pickle=False)
    return {_DESCRIPTION_KEY: json.dumps(description), _SEEN_HASHES_KEY: base64.b64encode(buffer.getvalue()).decode()}


@explain_missing_dependency()
def import_onnxruntime() -> ModuleType:
    """Return the `onnxruntime` module, with telemetry disabled. `os.environ` is unchanged afterwards."""
    # ONNX Runtime reads the variable once, during its import. If it is unset, it stores a device id and sends events.
    with _environment_lock:
        previous_value = os.environ.get(_TELEMETRY_VARIABLE)
        os.environ[_TELEMETRY_VARIABLE] = "1"
        try:
            import onnxruntime
        finally:
            del os.environ[_TELEMETRY_VARIABLE]
            if previous_value is not None:
                os.environ[_TELEMETRY_VARIABLE] = previous_value
    onnxruntime.disable_telemetry_events()  # for Windows ML builds, and if the application has imported it already
    return onnxruntime


def open_export(content: bytes, path: Path) -> Predictor:
    """Return the predictor of the exported file `content`. Error messages name `path`."""
    onnxruntime, has_valid_checksum = import_onnxruntime(), EXPORT.strip_checksum(content) is not None
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised as exceptions too
    # The default is one thread for each of the host's cores, regardless of the CPU affinity.
    options.intra_op_num_threads = min(count_usable_cores(), _MAX_THREADS)
    # Threads that spin between batches compete with those that decode images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    remedy = "Give a run directory, or an unmodified copy of the file that `lesionkit export` wrote."
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)
        metadata = session.get_modelmeta().custom_metadata_map
        description = json.loads(metadata.get(_DESCRIPTION_KEY, "{}"))
        version = int(description.get("format", FORMAT_VERSION))
    except Exception as error:  # ONNX Runtime's errors have no common base class
        if has_valid_checksum:
            raise LesionkitError(f"ONNX Runtime cannot run {path} ({error}). Upgrade onnxruntime.") from error
        raise LesionkitError(f"{path} is not an ONNX model, or it is corrupt or truncated. {remedy}") from error
    if not description:
        raise LesionkitError(f"{path} is an ONNX model without lesionkit's classes and decision rule. {remedy}")
    require_known_format(version, path)
    if not has_valid_checksum:
        raise LesionkitError(f"{path} is corrupt, or was modified after the export: its checksum fails. {remedy}")

    hashes = np.load(io.BytesIO(base64.b64decode(metadata[_SEEN_HASHES_KEY])), allow_pickle=False)
    card, backend = TypeAdapter(ModelCard).validate_python(description["card"]), partial(session.run, OUTPUT_NAMES)
    return Predictor(card, backend, description["metrics"], hashes, tuple(description["notes"]))
