from contextlib import suppress

import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

import lesionkit
from lesionkit.errors import LesionkitError
from lesionkit.runs.directory import RunDirectory
from lesionkit.tasks.outcomes import read_outcomes
from lesionkit.utils.text import format_estimate
from lesionkit.workflows.cross_validation import pool_folds
from lesionkit.workflows.reporting import read_result
from tests.reporting.pages import Page, create_scored_run
from tests.training.instrumentation import NARROW_SEGMENTER


def test_pooled_score_covers_all_out_of_fold_predictions(tmp_path):
    runs = [
        create_scored_run(
            tmp_path / f"fold-{fold}", skill=(1, 1 + fold), images=60 + 40 * fold, seed=10 * fold, data=data
        )
        for fold, data in enumerate([{"notes": ["Both.", "One."]}, {"notes": ["Both."]}])
    ]
    pool_folds(tmp_path, runs, show_images=False)
    result = read_result(RunDirectory(tmp_path))
    assert "2 folds" in result["notes"][0]
    outcomes = pd.concat([read_outcomes(run.path / "outcomes-test.csv") for run in runs])
    expected = balanced_accuracy_score(outcomes["truth"], outcomes["prediction"])
    assert result["score"]["balanced_accuracy"]["value"] == pytest.approx(expected)
    assert read_outcomes(tmp_path / "outcomes-test.csv")["image"].tolist() == outcomes["image"].tolist()
    page = Page(tmp_path / "report.html")
    assert result["sentence"] in page.text and not page.pictures
    assert "fold-0: One." in page.text and page.text.count("Both.") == 1
    for run in runs:
        assert page.get_row(run.path.name)[1] == format_estimate(run.metrics()["test"]["balanced_accuracy"])


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_pooled_multilabel_report_has_one_confusion_matrix_per_label(tmp_path):
    runs = [create_scored_run(tmp_path / f"fold-{fold}", "multilabel", seed=10 * fold) for fold in range(2)]
    pool_folds(tmp_path, runs, show_images=False)
    outcomes = read_outcomes(tmp_path / "outcomes-test.csv")
    counts = confusion_matrix(outcomes["true:a"], outcomes["decided:a"]).ravel()[::-1]
    assert ["a", *map(str, counts)] in Page(tmp_path / "report.html").rows


def test_pooled_report_sums_the_images_excluded_for_data_leakage(tmp_path):
    runs = [
        create_scored_run(tmp_path / f"fold-{fold}", seed=10 * fold, data={"left_out_for_leaks": count})
        for fold, count in enumerate([0, 28])
    ]
    pool_folds(tmp_path, runs, show_images=False)
    assert "Excluded for data leakage28 images, summed over the folds" in Page(tmp_path / "report.html").text


@pytest.mark.parametrize("name", ["report.html", "metrics.json", "outcomes-test.csv"])
def test_edited_pooled_file_is_never_overwritten(name, tmp_path):
    runs = [create_scored_run(tmp_path / f"fold-{fold}", seed=10 * fold) for fold in range(2)]
    pool_folds(tmp_path, runs, show_images=False)
    edited = (tmp_path / name).read_bytes().replace(b"test", b"edited")
    (tmp_path / name).write_bytes(edited)
    with suppress(LesionkitError):
        pool_folds(tmp_path, runs, show_images=False)
    create_scored_run(runs[1].path, seed=20)
    with pytest.raises(LesionkitError, match=f"{name} exists"):
        pool_folds(tmp_path, runs, show_images=False)
    assert (tmp_path / name).read_bytes() == edited


def test_pooled_files_are_replaced_after_a_fold_is_retrained(tmp_path):
    runs = [create_scored_run(tmp_path / f"fold-{fold}", seed=10 * fold) for fold in range(2)]
    pool_folds(tmp_path, runs, show_images=False)
    create_scored_run(runs[1].path, seed=20, images=60)
    pool_folds(tmp_path, runs, show_images=False)
    assert RunDirectory(tmp_path).metrics()["test"]["images"] == 180


def test_pool_folds_raises_for_runs_that_share_test_images(tmp_path):
    run = create_scored_run(tmp_path / "fold-0")
    with pytest.raises(LesionkitError, match="not the folds of one cross-validation"):
        pool_folds(tmp_path, [run, run], show_images=False)


def test_segmentation_folds_score_each_image_once_and_report_examples(mask_dataset, tmp_path):
    run = lesionkit.train(mask_dataset, tmp_path, folds=2, steps=1, **NARROW_SEGMENTER)
    assert run.metrics()["test"]["images"] == len(list(mask_dataset.glob("images/*")))
    assert len(Page(tmp_path / "report.html").pictures) == 9
