"""The environment of the manual's examples: synthetic inputs under the names that the pages use, and smaller calls."""

import re
import shutil
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import uvicorn
from fastapi.testclient import TestClient

from lesionkit import ops
from lesionkit.api.export import export
from lesionkit.api.study import select_rows, study
from lesionkit.api.train import train
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.models.configuration import list_model_options, resolve_model_options
from lesionkit.models.registry import get_model_spec
from lesionkit.runs.directory import RunDirectory
from lesionkit.studies.declaration import read_study
from lesionkit.tasks.registry import get_task_class
from tests.docs import pages

IMAGE_SIZE = 72
# Each key goes to the models that have it, unless their own value is smaller.
SMALL_OPTIONS = {"input_size": 32, "start_size": 0, "batch_size": 8, "channels": 16, "grid": 11, "capsule_types": 2}
SMALL_OPTIONS |= {"depth": 2, "frozen": 1, "pretrained": False, "weights": ""}
OUTPUT_PATTERN = re.compile(r'(?:--out |out=")([\w./-]+)')
INPUT_PATTERN = re.compile(r"\b(?:DATA|MODEL|RUN|runs/[\w/-]+|[\w-]+\.onnx|[\w-]+\.jpg|(?:more-)?photos)\b")


def write_ham10000(directory, seed):
    """Write synthetic images in HAM10000's layout, so that its class names and its protocol apply."""
    write_synthetic_lesions(directory, images_per_class=10, seed=seed, size=IMAGE_SIZE)
    lines = ["lesion_id,image_id,dx,dx_type"]
    for name, class_directory in zip(("mel", "vasc", "nv"), sorted(directory.iterdir()), strict=True):
        lines += [f"of_{path.stem},{path.stem},{name},histo" for path in sorted(class_directory.iterdir())]
    (directory / "HAM10000_metadata.csv").write_text("\n".join(lines))
    return directory


class ArtifactCache:
    """Datasets, runs and exports. Each is created once, however many examples use it."""

    def __init__(self, directory):
        self.directory, self.entries = directory, {}
        self.data, self.other_data = write_ham10000(directory / "data", 0), write_ham10000(directory / "other", 1)
        self.masks = write_synthetic_lesions(directory / "masks", images_per_class=6, size=IMAGE_SIZE, with_masks=True)
        self.image = min(self.data.rglob("*.jpg"))

    def train(self, data, out, *, model=None, options=None, init=None, **keywords):
        name = model or (RunDirectory(Path(init)).record().settings.model if init else None)
        spec = get_model_spec(name or get_task_class(keywords.get("task") or "classify").default_model)
        resolve_model_options(spec, keywords.get("recipe", "default"), options or {})
        options = {key: value for key, value in (options or {}).items() if key != "epochs"}
        for option in list_model_options(spec):
            if option.key in SMALL_OPTIONS and not (init and option.part == "model"):
                options[option.key] = min(SMALL_OPTIONS[option.key], option.default)
        data = self.masks if spec.output == "pixel_logits" else Path(data).resolve()
        keywords |= {"model": model, "init": init, "options": {"precision": "float32"} | options}
        keywords |= {"epochs": None, "minutes": None, "steps": 2, "folds": keywords.get("folds") and 2}
        if Path(out).exists() or init or keywords.get("teacher"):
            return train(data, out, **keywords)
        self.copy_or_create(repr((data, keywords)), out, lambda: train(data, out, **keywords), shutil.copytree)
        return RunDirectory(Path(out))

    def export(self, run, out):
        key = RunDirectory(Path(run)).record().training.weights_sha256
        return self.copy_or_create(key, out, lambda: export(run, out), shutil.copy) | {"out": str(out)}

    def copy_or_create(self, key, out, create, copy):
        if key in self.entries:
            copy(self.entries[key][0], out)
        else:
            result = create()
            self.entries[key] = copy(out, self.directory / str(len(self.entries))), result
        return self.entries[key][1]

    def create_inputs(self, text):
        """Create the inputs that the example `text` names, in the working directory."""
        Path("weights").symlink_to(pages.WEIGHTS)
        outputs = {output.rstrip("/") for output in OUTPUT_PATTERN.findall(text)}
        for name in sorted(set(INPUT_PATTERN.findall(text))):
            if outputs & {name, *map(str, Path(name).parents)}:
                continue
            if name == "DATA":
                Path(name).symlink_to(self.data)
            elif name.endswith(".jpg"):
                shutil.copy(self.image, name)
            elif name.endswith("photos"):
                write_synthetic_lesions(Path(name), images_per_class=1, seed=2, size=IMAGE_SIZE)
            elif name.endswith(".onnx"):
                self.export(self.train(self.data, f"source-of-{name}", model="invcnet"), name)
            else:  # MODEL and RUN have not seen DATA
                self.train(self.data if name.startswith("runs/") else self.other_data, name, model="invcnet")


def run_first_study_row(name, data, out, rows=None, **keywords):
    return study(name, data, out, **keywords | {"seeds": 1, "rows": [select_rows(read_study(name), rows)[0].name]})


class StubSocket(ExitStack):
    def getsockname(self):
        return "127.0.0.1", 8000


@pytest.fixture(scope="session")
def artifact_cache(tmp_path_factory):
    return ArtifactCache(tmp_path_factory.mktemp("artifacts"))


@pytest.fixture
def environment(artifact_cache, tmp_path, monkeypatch):
    """An empty working directory. `serve` opens no port and returns at once, and `client` then reaches its app."""

    def patch(module, name, value):
        monkeypatch.setattr(import_module(f"lesionkit.{module}"), name, value)

    def create_client(server, sockets):
        environment.client = stack.enter_context(TestClient(server.config.app, base_url="http://127.0.0.1:8000"))

    monkeypatch.chdir(tmp_path)
    for module in ("demo", "study", "train"):  # imported after "train" was patched, the others would keep the stub
        patch(f"api.{module}", "train", artifact_cache.train)
    patch("api.demo", "write_synthetic_lesions", lambda path, **_: write_synthetic_lesions(path, 10, size=IMAGE_SIZE))
    patch("api.study", "study", run_first_study_row)
    patch("api.export", "export", artifact_cache.export)
    patch("hardware", "configure_allocator", lambda: None)  # it would affect all later tests
    patch("server.startup", "create_listener", lambda host, port: StubSocket())
    monkeypatch.setattr(uvicorn.Server, "run", create_client)
    environment = SimpleNamespace(create_inputs=artifact_cache.create_inputs, image=artifact_cache.image, client=None)
    with ExitStack() as stack, ops.use_definitions():  # compiling the kernels would take longer than all examples
        yield environment
