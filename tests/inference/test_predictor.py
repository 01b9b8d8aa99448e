import csv
from pathlib import Path

import pytest
from PIL import ExifTags, Image

import lesionkit
from tests.data.mixed_directory import FORMATS, IMAGE_NAMES, SKIPPED_NAMES, write_mixed_directory


def test_predict_gives_a_pil_image_the_probabilities_of_its_file(trained_run, class_dataset, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    files = [tmp_path / "rotated.png", tmp_path / "grayscale.png"]
    with Image.open(sorted(class_dataset.glob("*/*.jpg"))[0]) as image:
        image.crop((0, 0, 64, 40)).save(files[0], exif=exif)
        image.convert("L").save(files[1])
    predictor = lesionkit.load(trained_run.path)
    predictions = predictor.predict(map(Image.open, files))
    assert [each.image for each in predictions] == ["0", "1"]
    assert [each.probabilities for each in predictions] == [each.probabilities for each in predictor.predict(files)]
    (single_prediction,) = predictor.predict(Image.open(files[0]))
    assert single_prediction.probabilities == pytest.approx(predictions[0].probabilities, abs=1e-4)


def test_predict_writes_a_row_for_each_image_and_reports_the_skipped_count(
    trained_run, class_dataset, tmp_path, capsys
):
    directory = write_mixed_directory(tmp_path / "visit", sorted(class_dataset.glob("*/*.jpg"))[0])
    summary = lesionkit.predict(trained_run.path, directory, tmp_path / "p.csv")
    assert set(summary.skipped) == {str(directory / name) for name in SKIPPED_NAMES}
    with (tmp_path / "p.csv").open(newline="") as file:
        rows = {Path(row.pop("image")): row for row in csv.DictReader(file)}
    assert set(rows) == {directory / name for name in IMAGE_NAMES}
    assert rows[directory / "IMG_0001"]["prediction"] == rows[directory / "back.JPG"]["prediction"] != ""
    assert [rows[directory / "formats" / name]["error"] for name in FORMATS] == [""] * len(FORMATS)
    assert capsys.readouterr().err.count(f"Skipped {len(SKIPPED_NAMES)} ") == 1
