"""Auxiliary files in a data directory must be neither mistaken for labels nor ignored."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lesionkit import LesionkitError
from lesionkit.data.io.masks import read_mask
from lesionkit.tasks.mask_files import write_masks
from lesionkit.tasks.types import Prediction
from tests.data.helpers import load_directory, split_directory, write_images

NAMES = [f"i{index}.png" for index in range(8)]
TABLE = pd.DataFrame({"image": NAMES, "label": ["a", "b"] * 4})
SPLITS = ["train"] * 6 + ["test"] * 2


def load_dataset(data, **options):
    return load_directory(data, **options).dataset


def save_masks(directory, names, values):
    """Write masks of nested squares, and return their class indices."""
    indices = np.pad(np.pad(np.full((4, 4), len(values) - 1), 3, constant_values=1), 3)
    directory.mkdir(parents=True)
    for name in names:
        Image.fromarray(np.array(values, np.uint8)[indices]).save(directory / name)
    return indices


@pytest.fixture
def data(tmp_path):
    write_images(tmp_path / "data", *(f"images/{name}" for name in NAMES))
    return tmp_path / "data"


def test_predicted_masks_are_not_used_as_targets(data):
    indices = save_masks(data / "masks", NAMES[:3], (0, 255)).astype(np.uint8)
    write_masks([Prediction(name, mask=indices) for name in NAMES], (0, 255), data / "out", allow_renaming=True)
    dataset = load_dataset(data)
    assert dataset.rows["mask"].tolist() == [str(data / "masks" / name) for name in NAMES[:3]]
    assert "8 masks that lesionkit predicted" in " ".join(dataset.notes)
    assert len(load_dataset(data, images="images", masks="out")) == 8


@pytest.mark.parametrize("values", [(255, 0), (255, 128, 0), (0, 128, 255)])
def test_border_value_is_background(data, values):
    indices = save_masks(data / "masks", NAMES, values)
    assert load_dataset(data).mask_values == values
    np.testing.assert_array_equal(read_mask(data / "masks" / NAMES[0], values), indices)


def test_field_of_view_masks_next_to_annotations_require_masks_option(tmp_path):
    write_images(tmp_path, "images/21_training.png")
    save_masks(tmp_path / "mask", ["21_training_mask.gif"], (0, 128, 255))
    save_masks(tmp_path / "1st_manual", ["21_manual1.gif"], (0, 255))
    with pytest.raises(LesionkitError, match="--images and --masks"):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, images="images", masks="1st_manual").rows["mask"][0].endswith("21_manual1.gif")


def test_lesion_sheet_adds_patients(data):
    with pd.ExcelWriter(data / "clinic.xlsx") as book:
        TABLE.assign(lesion_id=[f"L{n}" for n in range(8)]).to_excel(book, sheet_name="Images", index=False)
        patients = pd.DataFrame({"lesion_id": [f"L{n}" for n in range(8)], "patient_id": list("PPPPQQQQ")})
        patients.to_excel(book, sheet_name="Lesions", index=False)
    assert load_dataset(data).rows["patient"].tolist() == list("PPPPQQQQ")


def test_repeated_names_require_group(data):
    TABLE.assign(Name=["Ann", "Bo"] * 4).to_csv(data / "labels.csv", index=False)
    with pytest.raises(LesionkitError, match='--group "Name"'):
        load_dataset(data)


@pytest.mark.parametrize("source", ["sheets", "txt", "csv", "flag"])
def test_predefined_split_is_read_from_each_source(data, source):
    if source == "sheets":
        with pd.ExcelWriter(data / "labels.xlsx") as book:
            TABLE[:6].to_excel(book, sheet_name="train", index=False)
            TABLE[6:].to_excel(book, sheet_name="test", index=False)
    elif source == "flag":
        TABLE.assign(is_test=[split == "test" for split in SPLITS]).to_csv(data / "labels.csv", index=False)
    else:
        TABLE.to_csv(data / "labels.csv", index=False)
        for split, rows in (("train", TABLE[:6]), ("test", TABLE[6:])):
            rows["image"].to_csv(data / f"{split}.{source}", index=False, header=source == "csv")
    assert load_dataset(data).rows["split"].tolist() == SPLITS


@pytest.mark.parametrize(("false", "true"), [("0.0", "1.0"), ("FALSCH", "WAHR"), ("n", "y"), ("", "x")])
def test_split_flag_accepts_every_boolean_format(data, false, true):
    TABLE.assign(is_test=[false] * 6 + [true] * 2).to_csv(data / "labels.csv", index=False)
    assert load_dataset(data).rows["split"].tolist() == SPLITS


@pytest.mark.parametrize("last", ["test", "left-out"])
def test_run_split_in_data_directory_is_used_only_with_split_option(data, last):
    TABLE.assign(patient=list("PPQQRRSS")).to_csv(data / "labels.csv", index=False)
    splits = ["train"] * 4 + ["val"] * 2 + ["test", last]
    run_split = pd.DataFrame({"image": NAMES, "group": [f"patient {name}" for name in "PPQQRRSS"], "split": splits})
    run_split.to_csv(data / "split.csv", index=False)
    dataset = load_dataset(data)
    assert set(dataset.rows["split"]) == {""}
    assert "only with --split" in " ".join(dataset.notes)
    assert split_directory(data, split=str(data / "split.csv")).split.tolist() == splits


def test_user_table_with_run_split_headers_is_read(data):
    TABLE.rename(columns={"label": "group"}).assign(split=SPLITS).to_csv(data / "split.csv", index=False)
    dataset = load_dataset(data)
    assert (dataset.classes, dataset.rows["split"].tolist()) == (("a", "b"), SPLITS)


def test_table_name_selects_image_directory(tmp_path):
    write_images(tmp_path, *(f"{split}_images/{name}" for split in ("train", "test") for name in NAMES))
    for split in ("train", "test"):
        TABLE.to_csv(tmp_path / f"{split}.csv", index=False)
    rows = load_dataset(tmp_path).rows
    assert len(rows) == 16 and all(row.image.startswith(row.split) for row in rows.itertuples())


@pytest.mark.parametrize(
    ("labels", "task", "classes", "image_count"),
    [
        (["mel", "Melanoma", "mel", "nv"], "classify", ("mel", "nv"), 8),
        (["mel", "ulcer", "mel, ulcer", "?"], "multilabel", ("mel", "ulcer"), 6),
        (["scar", "scar, old", "NA", "n/a"], "classify", ("NA", "scar", "scar, old"), 6),
    ],
)
def test_label_cells_determine_task_and_classes(data, labels, task, classes, image_count):
    TABLE.assign(label=labels * 2).to_csv(data / "labels.csv", index=False)
    loaded = load_directory(data)
    assert (loaded.task, loaded.dataset.classes, len(loaded.dataset)) == (task, classes, image_count)


@pytest.mark.parametrize("suffix", ["avif", "jp2"])
def test_avif_and_jpeg_2000_are_read(tmp_path, suffix):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        Image.effect_noise((80, 80), 60).convert("RGB").save(tmp_path / name / f"{name}.{suffix}")
    assert len(load_dataset(tmp_path)) == 2
