"""Overwrite protection and permissions of what each command writes."""

import os
import shutil
import stat

import numpy as np
import pytest
from PIL import Image

import lesionkit
from lesionkit import LesionkitError
from lesionkit.data.synthetic import CLASSES
from tests.tasks.synthetic import fit_task, predict_from_logits
from tests.tiny import TINY, TINY_SEGMENTER

posix_only = pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")
TABLE_EDITS = {
    "added column": lambda lines: [f"{line},note" for line in lines],
    "inserted column": lambda lines: [",".join([*line.split(",")[:2], "note", *line.split(",")[2:]]) for line in lines],
    "added row": lambda lines: [*lines, lines[-1]],
    "deleted row": lambda lines: lines[:-1],
    "changed cell": lambda lines: [*lines[:-1], "x" + lines[-1]],
    "sorted rows": lambda lines: [lines[0], *reversed(lines[1:])],
}


@pytest.fixture(autouse=True)
def permissive_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.fixture(scope="module")
def images(class_dataset):
    return sorted(class_dataset.glob("*/*.jpg"))[:3]


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def list_shared_paths(directory):
    return [path for path in [directory, *directory.rglob("*")] if get_mode(path) & 0o077 and path.name != ".lock"]


@pytest.mark.parametrize("format", ["table", "isic"])
@pytest.mark.parametrize("edit", TABLE_EDITS.values(), ids=TABLE_EDITS)
def test_edited_predictions_are_not_overwritten(edit, format, trained_run, images, tmp_path):
    path = tmp_path / "p.csv"
    lesionkit.predict(trained_run, images, path, format=format)
    edited = "".join(f"{line}\r\n" for line in edit(path.read_text().splitlines())).encode()
    path.write_bytes(edited)
    with pytest.raises(LesionkitError, match=r"p\.csv exists and was edited"):
        lesionkit.predict(trained_run, images, path, format=format)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("cells", ["1,,", "TRUE,FALSE,FALSE", "x,,", "0.5,0.25,0.25"])
def test_ground_truth_table_is_not_overwritten_by_a_submission(cells, trained_run, images, tmp_path):
    content = f"image,{','.join(sorted(CLASSES))}\na,{cells}\n"
    (tmp_path / "truth.csv").write_text(content)
    with pytest.raises(LesionkitError, match="no checksum file"):
        lesionkit.predict(trained_run, images, tmp_path / "truth.csv", format="isic")
    assert (tmp_path / "truth.csv").read_text() == content


def test_dangling_symlink_is_not_replaced(trained_run, images, tmp_path):
    (tmp_path / "p.csv").symlink_to("unmounted/p.csv")
    with pytest.raises(LesionkitError, match="not a regular file"):
        lesionkit.predict(trained_run, images, tmp_path / "p.csv")
    assert (tmp_path / "p.csv").is_symlink()


def test_predictions_edited_while_predicting_are_not_overwritten(tmp_path):
    task, policy = fit_task("classify", ("a", "b"), 20)
    path, predictions = tmp_path / "p.csv", predict_from_logits(task, policy, np.eye(2))
    task.write_predictions(predictions, path)

    def edit_and_predict():
        path.write_text("edited")
        yield from predictions

    with pytest.raises(LesionkitError, match="not overwritten"):
        task.write_predictions(edit_and_predict(), path)
    assert path.read_text() == "edited"


def test_unmodified_predictions_are_replaced_after_their_directory_has_moved(trained_run, images, tmp_path):
    lesionkit.predict(trained_run, images, tmp_path / "first" / "p.csv")
    directory = shutil.move(tmp_path / "first", tmp_path / "second")
    lesionkit.predict(trained_run, images[:1], directory / "p.csv", format="isic")
    assert len((directory / "p.csv").read_text().splitlines()) == 2


@pytest.mark.parametrize("command", ["check", "compare"])
def test_page_is_replaced_until_it_is_edited(command, class_dataset, trained_run, tmp_path):
    source = class_dataset if command == "check" else [trained_run, shutil.copytree(trained_run, tmp_path / "run")]
    path = tmp_path / "page.html"
    for _ in range(2):
        getattr(lesionkit, command)(source, path)
    assert os.name == "nt" or get_mode(path) == 0o600
    edited = path.read_bytes().replace(b"</main>", b"<p>A note</p></main>")
    path.write_bytes(edited)
    with pytest.raises(LesionkitError, match="not overwritten"):
        getattr(lesionkit, command)(source, path)
    assert path.read_bytes() == edited


@posix_only
def test_predictions_are_private_until_their_owner_shares_them(trained_run, images, tmp_path):
    lesionkit.predict(trained_run, images, tmp_path / "p.csv")
    assert get_mode(tmp_path / "p.csv") == 0o600
    (tmp_path / "p.csv").chmod(0o640)
    lesionkit.predict(trained_run, images[:1], tmp_path / "p.csv")
    assert get_mode(tmp_path / "p.csv") == 0o640


@posix_only
def test_mask_is_private_keeps_its_mode_and_is_not_replaced_once_edited(mask_dataset, tmp_path):
    run = lesionkit.train(mask_dataset, tmp_path / "run", steps=1, **TINY_SEGMENTER)
    image = next(mask_dataset.glob("images/*"))
    lesionkit.predict(run, image, tmp_path / "masks")
    assert list_shared_paths(tmp_path / "masks") == []
    (mask_path,) = (tmp_path / "masks").iterdir()
    mask_path.chmod(0o640)
    lesionkit.predict(run, image, tmp_path / "masks")
    assert get_mode(mask_path) == 0o640
    Image.open(mask_path).point(lambda value: 255 - value).save(mask_path)
    with pytest.raises(LesionkitError, match="edited"):
        lesionkit.predict(run, image, tmp_path / "masks")


@posix_only
@pytest.mark.parametrize(("exists", "folds"), [(False, None), (True, None), (False, 2), (True, 2)])
def test_run_directory_is_owner_only(exists, folds, class_dataset, tmp_path):
    if exists:
        (tmp_path / "run").mkdir()
    lesionkit.train(class_dataset, tmp_path / "run", steps=1, folds=folds, **TINY)
    assert list_shared_paths(tmp_path / "run") == []


@posix_only
def test_resuming_a_finished_run_leaves_it_shared(class_dataset, trained_run, tmp_path):
    directory = shutil.copytree(trained_run.path, tmp_path / "run")
    directory.chmod(0o750)
    lesionkit.train(class_dataset, directory, epochs=12, resume=True, **TINY)
    assert get_mode(directory) == 0o750


@posix_only
def test_explanations_are_owner_only(trained_run, images, tmp_path):
    lesionkit.explain(trained_run, images, tmp_path / "explanations")
    assert list_shared_paths(tmp_path / "explanations") == []
