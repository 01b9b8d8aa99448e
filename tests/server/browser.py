"""Page actions and stub models for the browser tests."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
from playwright.sync_api import expect

from lesionkit.data.dataset import PIXELS
from lesionkit.inference.predictor import Predictor
from lesionkit.server.model_host import HostedModel

expect.set_options(timeout=30_000)


def relabel_model(model, classes, task="classify", backend=None):
    """Return `model` with the names `classes`, and with conformal sets, for which its own data is too small."""
    predictor = model.predictor
    metrics_json = json.dumps(predictor.metrics)
    for old_name, new_name in zip(predictor.card.classes, classes, strict=True):
        metrics_json = metrics_json.replace(json.dumps(old_name), json.dumps(new_name))
    policy = replace(predictor.card.rule, coverage=0.9, set_thresholds=(0.1,) * 3, thresholds=(0.1, 0.8, 0.1))
    card = replace(predictor.card, classes=classes, kind="skin", rule=policy, task=task)
    return HostedModel(
        "skin", Predictor(card, backend or predictor.backend, json.loads(metrics_json), predictor.seen_hashes)
    )


def create_constant_backend(*probabilities):
    return lambda inputs: (np.tile(probabilities, (len(inputs[PIXELS]), 1)), np.zeros(len(inputs[PIXELS])))


def choose_files(page, *files):
    page.set_input_files("#file-input", list(files))
    expect(page.locator("#clear")).to_be_visible()


def drop_paths(page, *paths):
    """Dispatch the drag events of dropping `paths` from a file manager."""
    session = page.context.new_cdp_session(page)
    data = {"items": [], "files": list(map(str, paths)), "dragOperationsMask": 1}
    for event_type in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event_type, "x": 300, "y": 200, "data": data})


def get_column(page, column_number):
    return page.locator(f"#results-table tbody tr > :nth-child({column_number})")


def download_csv(page, button_name):
    with page.expect_download() as download_info:
        page.get_by_role("button", name=button_name).click()
    return list(csv.reader(io.StringIO(download_info.value.path().read_text(encoding="utf-8-sig"))))
