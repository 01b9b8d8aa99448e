"""An HTML parser for the pages, and run directories that are built from synthetic scores without training."""

import base64
from dataclasses import replace
from html.parser import HTMLParser
from io import BytesIO

from PIL import Image

from lesionkit.config.options import DecisionOptions, SplitOptions
from lesionkit.config.run_config import RunConfig
from lesionkit.data.io.images import Preprocessing
from lesionkit.reporting.run_report import render_run_report
from lesionkit.runs.directory import MANIFEST_FILE, METRICS_FILE, OUTCOME_FILES, REPORT_FILE, RunDirectory
from lesionkit.runs.manifest import RunManifest, TrainingStatistics
from lesionkit.tasks.outcomes import write_outcomes
from lesionkit.workflows.reporting import read_fold
from tests.tasks.synthetic import fit_task, simulate_outcomes


class Page(HTMLParser):
    """Parses the page at `path`. Fails if it has a script, an external reference or a duplicate id."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.pictures, self.rows, self._text_parts, self._is_in_row = [], [], [], [], False
        source = path.read_text(encoding="utf-8")
        assert "url(" not in source and "@import" not in source
        self.feed(source)
        self.text = " ".join("".join(self._text_parts).split())
        self.rows = [[" ".join(cell.split()) for cell in row] for row in self.rows]
        attributes = [item for _, attributes in self.tags for item in attributes.items()]
        anchors = [f"#{value}" for name, value in attributes if name == "id"]
        assert len(anchors) == len(set(anchors))
        assert {value for name, value in attributes if name.endswith("href")} <= set(anchors)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag not in ("script", "link", "iframe", "object")
        assert not any(name.startswith("on") for name in attributes)
        self.tags.append((tag, attributes))
        if "src" in attributes:
            media_type, content = attributes["src"].split(",")
            assert media_type == "data:image/jpeg;base64"
            self.pictures.append(Image.open(BytesIO(base64.b64decode(content))))
        if tag == "tr":
            self.rows.append([])
            self._is_in_row = True
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._is_in_row &= tag != "tr"

    def handle_data(self, data):
        self._text_parts.append(data)
        if self._is_in_row and self.rows[-1]:
            self.rows[-1][-1] += data

    def get_row(self, name):
        """Return the other cells of the first table row whose first cell is `name`."""
        return next(row[1:] for row in self.rows if row[0] == name)

    def list_attributes(self, tag):
        """Return the attributes of each element named `tag`."""
        return [attributes for name, attributes in self.tags if name == tag]


def create_scored_run(path, task="classify", classes=("a", "b", "c"), skill=(2, 2), images=120, seed=3, **changes):
    """Write a finished run without a report. Runs with the same `seed` have the same split.

    `skill` is the class separation on the validation and on the test images. `changes` replace fields of the manifest.
    """
    options, columns = changes.pop("options", {}), changes.pop("columns", {})
    task, policy = fit_task(task, classes, images=400, **options)
    counts = dict.fromkeys(("train", "val", "test"), images)
    data = {
        "layout": "synthetic",
        "task": task.name,
        "kind": "skin",
        "classes": list(classes),
        "images": counts,
        "groups": counts,
        "class_counts": {split: dict.fromkeys(classes, 1) for split in counts},
        "small_classes": [],
        "grouped_by": "patient and copies",
        "ungrouped": False,
        "description": "A synthetic split.",
        "copy_links": 0,
        "left_out_for_leaks": 0,
        "notes": [],
    } | changes.pop("data", {})
    config = RunConfig(
        "data",
        "invcnet",
        options={"input_size": 32},
        split_options=SplitOptions(protocol=changes.pop("protocol", None)),
        decision_options=DecisionOptions(**options),
    )
    machine = {"device": "cpu", "precision": "float32", "ranks": 1, "threads": 1}
    training = TrainingStatistics(10, 1, 1, 2.0, 5.0, 1234, 5678, 1.5, "")
    digests = dict.fromkeys(("the set of images", "the content of the images", "the labels", "the split"), "same")
    digests |= changes.pop("digests", {})
    manifest = RunManifest("lesionkit train", config, classes, (), Preprocessing(32), data, digests, machine, {})
    run, scores = RunDirectory(path), {}
    for offset, (split, file_name) in enumerate(OUTCOME_FILES.items()):
        split_columns = {"image": [f"{split}-{seed}-{index}" for index in range(images)]} | columns
        outcomes = simulate_outcomes(
            task, policy, images, None, seed + offset, separation=skill[offset], **split_columns
        )
        write_outcomes(outcomes, path / file_name)
        scores[split] = task.compute_score(outcomes)
    run.write_json(METRICS_FILE, scores)
    run.write_history([{"epoch": 1, "loss": 0.5, "validation_score": 0.7}])
    run.write_json(MANIFEST_FILE, replace(manifest, rule=policy, training=training, **changes).to_json())
    return run


def render_report(run):
    """Write the report of `run` without images, and return it as a `Page`."""
    fold = read_fold(run, run.read_finished_manifest())
    run.write_bytes(
        REPORT_FILE, render_run_report(fold.manifest.create_task(), [fold], run.read_outcomes("test"), fold.score, None)
    )
    return Page(run.path / REPORT_FILE)
