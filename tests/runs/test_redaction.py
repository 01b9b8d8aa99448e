import json
import shutil
from pathlib import Path

import pytest

import lesionkit
from lesionkit.runs.directory import RunDirectory
from lesionkit.runs.redaction import redact_score
from lesionkit.server.model_host import load_models


def build_subgroups(group_counts):
    return [{"name": name, "images": 2 * count, "groups": count} for name, count in group_counts.items()]


def get_names(score):
    return {column: [row["name"] for row in rows] for column, rows in score["subgroups"].items()}


@pytest.mark.parametrize(
    ("column", "name", "group_count", "is_kept"),
    [
        ("site", "back", 10, True),
        ("site", "back", 9, False),
        ("site", "head/neck", 50, True),
        ("site", "left upper arm", 50, True),
        ("site", "上肢", 50, True),
        ("site", "back, seen by dr x", 50, False),
        ("site", "ward 7", 50, False),
        ("site", "...", 50, False),
        ("sex", "female", 50, True),
        ("sex", "female (twin)", 50, False),
        ("age", "80 and over", 10, True),
        ("age", "under 20", 1, False),
        ("clinic", "north", 50, False),
    ],
)
def test_subgroup_needs_a_standard_name_and_ten_groups(column, name, group_count, is_kept):
    score = {"subgroups": {column: build_subgroups({name: group_count})}}
    assert get_names(redact_score(score)) == ({column: [name]} if is_kept else {})


def test_shipped_classifier_loses_only_its_three_small_subgroups():
    score = RunDirectory(Path(__file__).parents[2] / "weights" / "ham10000").metrics()["test"]
    original, redacted = get_names(score), get_names(redact_score(score))
    removed = {column: set(names) - set(redacted[column]) for column, names in original.items()}
    assert removed == {"sex": {"unknown"}, "age": set(), "site": {"ear", "genital"}}


def test_export_is_redacted_and_shareable_and_its_run_is_unchanged(trained_run, tmp_path):
    pytest.importorskip("onnxruntime")
    directory, metrics = shutil.copytree(trained_run.path, tmp_path / "run"), trained_run.metrics()
    metrics["test"]["subgroups"] = {"site": build_subgroups({"back": 10, "ear": 1, "private remark": 10})}
    (directory / "metrics.json").write_text(json.dumps(metrics))
    path = Path(lesionkit.export(directory, tmp_path / "model.onnx")["out"])
    assert b"private remark" not in path.read_bytes()
    assert get_names(lesionkit.load(path).metrics) == {"site": ["back"]}
    assert lesionkit.load(directory).metrics == metrics["test"]
    assert get_names(load_models([directory], "cpu")[0].build_info().test) == {"site": ["back"]}
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
