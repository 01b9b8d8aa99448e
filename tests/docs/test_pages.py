"""Links, inline commands and the documented results of single examples."""

import re
import shutil

import pytest

import lesionkit
from lesionkit.data.readers import label_tables
from lesionkit.studies.declaration import read_study
from tests.docs.pages import CLI, PAGES, ROOT, get_options, list_examples
from tests.test_imports import LAYERS

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


@parametrize_pages
def test_link_targets_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@parametrize_pages
def test_inline_commands_use_existing_options(page):
    for name, arguments in re.findall(r"`lesionkit ([a-z]+)([^`]*)`", page.read_text("utf-8")):
        assert set(re.findall(r"--[\w-]+", arguments)) <= get_options(CLI.commands[name]) | {"--help"}


def test_layers_example_gives_documented_shapes():
    namespace = {}
    exec(list_examples("operators.md", "python")[0], namespace)
    shapes = [list(namespace[name].shape) for name in ("y", "children", "lengths", "scores")]
    assert shapes == [[8, 64, 14, 14], [8, 800, 8], [8, 10], [2, 7]]


def test_study_example_parses_into_its_rows(tmp_path):
    (tmp_path / "study.toml").write_text(list_examples("studies.md", "toml")[0], "utf-8")
    assert [row.model for row in read_study(tmp_path / "study.toml").rows] == ["invcnet", "invcnet", ""]


def test_architecture_page_lists_packages_in_import_order():
    table = (ROOT / "docs/architecture.md").read_text("utf-8").split("\n## ")[1]
    packages = re.findall(r"\w+", " ".join(re.findall(r"^\| (`[^|]*)", table, re.M)))
    assert packages == [name for name in LAYERS if not name.startswith("__")]


def test_model_example_learns(class_dataset, tmp_path, monkeypatch, model_registry):
    monkeypatch.chdir(tmp_path)
    exec(list_examples("architecture.md", "python")[1], {"DATA": class_dataset})
    assert lesionkit.evaluate("runs/shallow")["score"]["balanced_accuracy"]["value"] > 0.6  # chance is a third


def test_layout_example_is_recognized(class_dataset, tmp_path, monkeypatch):
    namespace, lines = {}, ["scan,dr_grade,patient_id"]
    exec(list_examples("architecture.md", "python")[2], namespace)
    monkeypatch.setattr(label_tables, "DATASET_FORMATS", (*label_tables.DATASET_FORMATS, namespace["EYE_CLINIC"]))
    for index, path in enumerate(sorted(class_dataset.glob("*/*.jpg"))[:24]):
        shutil.copy(path, tmp_path)
        lines.append(f"{path.stem},{'01234 '[index % 6]},P{index // 2}")
    (tmp_path / "grades.csv").write_text("\n".join(lines))
    result = lesionkit.check(tmp_path)
    assert (result["layout"], result["kind"], result["grouped_by"]) == ("Eye clinic", "fundus", "patient and copies")
    totals = {name: sum(split[name] for split in result["class_counts"].values()) for name in result["classes"]}
    assert totals == {"mild": 8, "referable": 12}
