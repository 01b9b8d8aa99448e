import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

import lesionkit
from lesionkit.data.synthetic import write_synthetic_lesions
from tests.tiny import TINY

IMAGE_SIZE = 80  # smaller images are detected as the modality "upright"

# Some tests import ONNX Runtime directly, and it must not store a device id or send usage events.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own image cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LESIONKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def model_registry(monkeypatch):
    """Discard the models that the test registers."""
    from lesionkit.models import registry

    monkeypatch.setattr(registry, "MODELS", dict(registry.MODELS))


@pytest.fixture(scope="session")
def real_data():
    """The directory of the public datasets. Tests that need it are skipped without it."""
    if not os.environ.get("LESIONKIT_DATA"):
        pytest.skip("LESIONKIT_DATA is not set")
    return Path(os.environ["LESIONKIT_DATA"]).resolve()


@pytest.fixture(scope="session")
def class_dataset(tmp_path_factory):
    """Synthetic skin images in one directory per class. Copy them before changing any."""
    return write_synthetic_lesions(tmp_path_factory.mktemp("lesions"), images_per_class=40, size=IMAGE_SIZE)


@pytest.fixture(scope="session")
def mask_dataset(tmp_path_factory):
    """Synthetic skin images with masks."""
    return write_synthetic_lesions(
        tmp_path_factory.mktemp("masks"), images_per_class=12, size=IMAGE_SIZE, with_masks=True
    )


@pytest.fixture(scope="session")
def multilabel_dataset(class_dataset, tmp_path_factory):
    """The images of `class_dataset`, with a table that gives each up to two labels."""
    directory = tmp_path_factory.mktemp("multilabel")
    lines = ["image,dark,coloured"]
    for index, path in enumerate(sorted(class_dataset.glob("*/*.*"))):
        shutil.copy(path, directory / f"{index}{path.suffix}")
        lines.append(f"{index},{int('tan' not in path.parent.name)},{int('dark' not in path.parent.name)}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="session")
def fundus_dataset(class_dataset, tmp_path_factory):
    """The images of `class_dataset` inverted, as reddish discs on a black background, like fundus images."""
    directory = tmp_path_factory.mktemp("fundus")
    axis = np.linspace(-1, 1, IMAGE_SIZE)
    tinted_disc = (np.hypot(axis[:, None], axis) <= 1)[..., None] * np.array([1, 0.6, 0.3])
    for path in class_dataset.glob("*/*.*"):
        pixels = np.pad((255 - np.asarray(Image.open(path)) / 2) * tinted_disc, ((2, 2), (12, 12), (0, 0)))
        (directory / path.parent.name).mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / path.parent.name / path.name, quality=92)
    return directory


@pytest.fixture(scope="session")
def trained_run(class_dataset, tmp_path_factory):
    """A small InvCNet trained on `class_dataset`. Copy the directory before changing it."""
    return lesionkit.train(class_dataset, tmp_path_factory.mktemp("trained") / "run", epochs=12, **TINY)
