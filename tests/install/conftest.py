import pytest

import lesionkit
from lesionkit.data.synthetic import write_synthetic_lesions


@pytest.fixture(scope="session")
def export_path(trained_run, tmp_path_factory):
    return lesionkit.export(trained_run.path, tmp_path_factory.mktemp("export") / "skin.onnx")["out"]


@pytest.fixture(scope="session")
def unseen_images(tmp_path_factory):
    """Synthetic images, in a directory per class, that `trained_run` was not trained on."""
    return write_synthetic_lesions(tmp_path_factory.mktemp("unseen"), images_per_class=6, seed=7, size=80)
