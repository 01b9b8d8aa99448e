import shutil

import pytest

import lesionkit
from lesionkit.api import train as train_module
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.runs.directory import RunDirectory
from tests.reporting.pages import Page
from tests.tiny import TINY
from tests.training.instrumentation import NARROW_SEGMENTER


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return write_synthetic_lesions(tmp_path_factory.mktemp("small-dataset"), images_per_class=8, size=72)


@pytest.fixture(scope="module")
def cross_validation(small_dataset, tmp_path_factory):
    return lesionkit.train(small_dataset, tmp_path_factory.mktemp("folds"), steps=1, folds=2, **TINY).path


def count_report_images(directory):
    return [len(Page(path).pictures) for path in sorted(directory.rglob("report.html"))]


def raise_interrupt(*arguments):
    raise KeyboardInterrupt


@pytest.mark.parametrize("folds", [None, 2])
@pytest.mark.parametrize(
    "interrupted_call",
    [(train_module, "resolve_run"), (RunDirectory, "write_history")],
    ids=["reading data", "training"],
)
def test_no_photographs_persists_when_an_interrupted_run_is_resumed_without_it(
    interrupted_call, folds, small_dataset, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(*interrupted_call, raise_interrupt)
        lesionkit.train(small_dataset, tmp_path, steps=1, folds=folds, photographs=False, **TINY)
    lesionkit.train(small_dataset, tmp_path, steps=1, folds=folds, resume=True, **TINY)
    assert count_report_images(tmp_path) == [0] * (1 + (folds or 0))


def test_no_photographs_persists_through_the_recorded_command_without_hidden_files(
    small_dataset, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDirectory, "write_history", raise_interrupt)
        lesionkit.train(small_dataset, tmp_path / "run", steps=1, photographs=False, **TINY)
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    run = lesionkit.train(small_dataset, copy, steps=1, resume=True, **TINY)
    assert count_report_images(copy) == [0] and run.record().command.endswith("--no-photographs")


def test_new_run_does_not_inherit_no_photographs_from_a_failed_command(small_dataset, tmp_path):
    with pytest.raises(lesionkit.LesionkitError):
        lesionkit.train(small_dataset, tmp_path, model="unknown", photographs=False)
    lesionkit.train(small_dataset, tmp_path, steps=1, **TINY)
    assert all(count_report_images(tmp_path))


@pytest.mark.parametrize("task", ["classify", "segment"])
def test_resume_removes_images_from_a_finished_report_and_keeps_a_user_edit(
    task, small_dataset, mask_dataset, tmp_path
):
    source, settings = (small_dataset, TINY) if task == "classify" else (mask_dataset, NARROW_SEGMENTER)
    run = lesionkit.train(source, tmp_path, steps=1, **settings)
    report, command = tmp_path / "report.html", run.record().command
    report.write_bytes(report.read_bytes().replace(b"</main>", b"<p>A note</p></main>"))
    before = Page(report)
    for _ in range(2):
        lesionkit.train(source, tmp_path, steps=1, resume=True, photographs=False, **settings)
    after = Page(report)
    assert before.pictures and not after.pictures and after.rows == before.rows
    assert "A note" in after.text and "written without photographs" in after.text
    assert ".jpg" in before.text and ".jpg" not in after.text
    assert run.record().command == f"{command} --no-photographs" and f"{run.record().command} All" in after.text


def test_resume_removes_images_from_finished_folds_and_the_pooled_report(small_dataset, cross_validation, tmp_path):
    directory = shutil.copytree(cross_validation, tmp_path / "folds")
    assert all(count_report_images(directory))
    lesionkit.train(small_dataset, directory, steps=1, folds=2, resume=True, photographs=False, **TINY)
    assert count_report_images(directory) == [0, 0, 0]
    shutil.rmtree(directory / "fold-1")
    (directory / "metrics.json").unlink()
    lesionkit.train(small_dataset, directory, steps=1, folds=2, resume=True, **TINY)
    assert count_report_images(directory) == [0, 0, 0]


def test_resume_removes_images_even_if_the_dataset_is_missing(cross_validation, tmp_path, capsys):
    directory = shutil.copytree(cross_validation, tmp_path / "folds")
    with pytest.raises(lesionkit.LesionkitError):
        lesionkit.train(tmp_path / "deleted", directory, steps=1, folds=2, resume=True, photographs=False, **TINY)
    assert count_report_images(directory) == [0, 0, 0]
    assert capsys.readouterr().err.count("Removed the images from") == 3


def test_resume_of_one_fold_also_removes_images_from_the_pooled_report(small_dataset, cross_validation, tmp_path):
    directory = shutil.copytree(cross_validation, tmp_path / "folds")
    lesionkit.train(
        small_dataset, directory / "fold-0", steps=1, folds=2, fold=0, resume=True, photographs=False, **TINY
    )
    assert [bool(count) for count in count_report_images(directory)] == [False, True, False]


def test_resume_of_a_single_run_as_a_cross_validation_raises(small_dataset, cross_validation):
    with pytest.raises(lesionkit.LesionkitError, match="holds a single run"):
        lesionkit.train(small_dataset, cross_validation / "fold-0", steps=1, folds=2, resume=True, **TINY)
