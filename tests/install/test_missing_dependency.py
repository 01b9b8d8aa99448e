"""Error messages for a missing dependency. `None` in `sys.modules` makes its import fail."""

import sys
from importlib import import_module

import pytest

import lesionkit
from lesionkit import LesionkitError
from lesionkit.errors import explain_missing_dependency
from tests.install.environments import ROOT


def test_export_without_onnxruntime_raises_and_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(LesionkitError, match="requires onnxruntime"):
        lesionkit.export(ROOT / "weights/isic2017", tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("version_info", "expected_remedy"),
    [((3, 14), "pip install onnxruntime"), ((3, 15), "no build for Python 3.15. Install lesionkit on Python 3.14")],
)
def test_load_without_onnxruntime_reports_remedy_for_python_version(
    version_info, expected_remedy, tmp_path, monkeypatch
):
    load_model = lesionkit.load  # imported before sys.version_info is patched
    (tmp_path / "model.onnx").touch()
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(LesionkitError, match=expected_remedy), monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", version_info)
        load_model(tmp_path / "model.onnx")


def test_other_missing_module_in_full_installation_propagates():
    with pytest.raises(ModuleNotFoundError), explain_missing_dependency():
        import_module("lesionkit.nonexistent")
