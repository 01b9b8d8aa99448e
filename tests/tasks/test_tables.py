import codecs
import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from lesionkit.errors import LesionkitError
from lesionkit.tasks.types import Prediction
from lesionkit.utils.spreadsheet import escape_formula, unescape_formula
from tests.tasks.synthetic import (
    HAM_CLASSES,
    HAM_FREQUENCIES,
    ODIR_CLASSES,
    fit_task,
    predict_from_logits,
    simulate_dataset,
)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "p.csv"


def test_table_escapes_text_and_has_a_row_for_an_unreadable_image(output_path):
    task, policy = fit_task("classify", ("痣", "error", "=cmd"), 400)
    predictions = [
        *predict_from_logits(task, policy, 30 * np.eye(3), ["a,b.jpg", "@x.jpg", "007"]),
        Prediction("c.jpg", error="empty"),
    ]
    task.write_predictions(iter(predictions), output_path)
    assert output_path.read_bytes().startswith(codecs.BOM_UTF8)
    header, *rows = csv.reader(output_path.read_text("utf-8-sig").splitlines())
    assert ",".join(header) == "image,prediction,痣,error (class),'=cmd,most_probable,set,unfamiliar,error"
    assert [row[:2] for row in rows] == [["a,b.jpg", "痣"], ["'@x.jpg", "error"], ["007", "'=cmd"], ["c.jpg", ""]]
    assert sum(map(float, rows[0][2:5])) == pytest.approx(1) and rows[0][5:] == ["痣", "痣", "false", ""]
    assert rows[3][2:] == [""] * 6 + ["empty"]


@given(st.text("='+-@ \t1a", max_size=5))
def test_unescape_formula_inverts_escape_formula(text):
    assert unescape_formula(escape_formula(text)) == text and not escape_formula(text).lstrip().startswith(("=", "@"))


@pytest.mark.parametrize("format", ["table", "isic"])
def test_only_earlier_predictions_are_replaced_and_atomically(output_path, format):
    task, policy = fit_task("classify", ("a", "b"), 20)
    predictions = predict_from_logits(task, policy, np.eye(2))
    task.write_predictions(predictions[:1], output_path, format)
    task.write_predictions(predictions, output_path, format)
    original = output_path.read_bytes()
    assert original.startswith(b"image,") and original.count(b"\n") == 3
    with pytest.raises(IndexError):
        task.write_predictions((predictions[index] for index in range(3)), output_path, format)
    assert output_path.read_bytes() == original and not list(output_path.parent.glob("*.partial"))
    output_path.write_text("image,a,b\nx,1.0,0.0\n")
    with pytest.raises(LesionkitError, match="not a predictions file"):
        task.write_predictions(predictions, output_path, format)
    assert output_path.read_text() == "image,a,b\nx,1.0,0.0\n"


@pytest.mark.parametrize("options", [{}, {"sensitivity": "mel=0.95"}])
def test_isic_argmax_and_threshold_reproduce_the_decisions(output_path, options):
    task, policy = fit_task("classify", HAM_CLASSES, 1000, HAM_FREQUENCIES, **options)
    predictions = predict_from_logits(task, policy, simulate_dataset("classify", HAM_CLASSES, 200, 4)[1])
    assert any(prediction.prediction != prediction.most_probable for prediction in predictions)
    task.write_predictions(predictions, output_path, "isic")
    table = pd.read_csv(output_path, index_col="image", dtype={"image": str})
    assert list(table) == [name.upper() for name in HAM_CLASSES] and table.index[0] == "00000"
    assert table.idxmax(axis=1).tolist() == [prediction.prediction.upper() for prediction in predictions]
    assert ((table > 0.5).sum(axis=1) == 1).all() and table.min(axis=None) >= 0 and table.max(axis=None) <= 1


def test_isic_2019_submission_has_the_unknown_column(output_path):
    task, policy = fit_task("classify", ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC"), 20)
    task.write_predictions(predict_from_logits(task, policy, np.eye(8)), output_path, "isic")
    assert pd.read_csv(output_path)["UNK"].tolist() == [0.0] * 8


@pytest.mark.parametrize(
    ("classes", "names", "format", "message"),
    [
        (ODIR_CLASSES, ["a/x.jpg", "b/x.png"], "isic", "both be 'x'"),
        (ODIR_CLASSES, ["x.jpg", "y.jpg"], "odir", "patient of 'x'"),
        (HAM_CLASSES, ["1_left.jpg", "1_right.jpg"], "odir", "needs a model"),
        (HAM_CLASSES, ["x", "y"], "kaggle", "no format"),
    ],
)
def test_write_predictions_raises_for_an_invalid_submission(output_path, classes, names, format, message):
    task, policy = fit_task("multilabel", classes, 20)
    with pytest.raises(LesionkitError, match=message):
        task.write_predictions(
            predict_from_logits(task, policy, np.zeros((2, len(classes))), names), output_path, format
        )
    assert not output_path.exists()


def test_odir_submission_gives_the_reported_score(output_path):
    classes, patients = sorted(ODIR_CLASSES), [str(index // 2) for index in range(200)]
    task, policy = fit_task("multilabel", classes, 400)
    test_dataset, logits, _ = simulate_dataset("multilabel", classes, 200, 4, patient=patients)
    names = [f"{patient}_{eye}.jpg" for patient, eye in zip(patients, ["left", "right"] * 100, strict=True)]
    predictions = predict_from_logits(task, policy, logits, names)
    task.write_predictions(predictions[::-1], output_path, "odir")
    table = pd.read_csv(output_path, index_col="ID")
    assert tuple(table) == ODIR_CLASSES and table.index.tolist() == list(range(100))
    for patient, row in table.iterrows():
        left, right = (set(prediction.labels) for prediction in predictions[2 * patient : 2 * patient + 2])
        assert set(row.index[row > 0.5]) == (left | right) - {"N"} | (left & right)
    targets = pd.DataFrame(test_dataset.labels[::2], columns=classes)[list(ODIR_CLASSES)].to_numpy().ravel()
    scores = table.to_numpy().ravel()
    kappa_and_f1 = metrics.cohen_kappa_score(targets, scores > 0.5), (targets == (scores > 0.5)).mean()
    score = task.compute_score(task.build_outcomes(predictions, test_dataset, policy, {}))
    assert score["odir"]["score"]["value"] == pytest.approx(
        (sum(kappa_and_f1) + metrics.roc_auc_score(targets, scores)) / 3
    )
    assert score["trivial"]["odir"]["f1"]["value"] == pytest.approx(1 - targets.mean())
