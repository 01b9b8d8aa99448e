import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from lesionkit.config.options import DecisionOptions
from lesionkit.data.io.images import Geometry
from lesionkit.errors import LesionkitError
from lesionkit.tasks.outcomes import read_outcomes, write_outcomes
from lesionkit.tasks.registry import create_task
from lesionkit.tasks.types import DecisionPolicy, Prediction
from tests.tasks.synthetic import create_dataset

POLICY = DecisionPolicy((1, 1), (0, 0))
GEOMETRY = Geometry((20, 10), (0, 0, 20, 10))
LESION_TASK = create_task("segment", ("background", "lesion"), (0, 255))


def create_stripes(*widths, size=10):
    """Return a square mask in which the first `widths[i]` columns have at least class i + 1."""
    return np.tile(sum(np.arange(size) < width for width in widths), (size, 1)).astype(np.uint8)


def encode_one_hot(indices, class_count=2):
    return np.eye(class_count, dtype=np.float32)[indices].transpose(2, 0, 1)


def build_outcomes(task, directory, targets, masks, **reference):
    paths = [str(directory / f"{index}.png") for index in range(len(targets))]
    for path, target in zip(paths, targets, strict=True):  # at twice the image's size
        Image.fromarray(np.array(task.mask_values, np.uint8)[target].repeat(2, 0).repeat(4, 1)).save(path)
    mask_dataset = create_dataset("segment", task.classes, images=len(paths), mask=paths, mask_values=task.mask_values)
    predictions = (task.create_prediction(encode_one_hot(mask, len(task.classes)), POLICY, GEOMETRY) for mask in masks)
    return task.build_outcomes(predictions, mask_dataset, POLICY, reference)


def predict_stripes(image, width=3):
    return replace(LESION_TASK.create_prediction(encode_one_hot(create_stripes(width)), POLICY, GEOMETRY), image=image)


def test_masks_and_the_mean_mask_baseline_are_scored_per_image(tmp_path):
    targets = [create_stripes(width) for width in (5, 2, 0)]
    predictions = [create_stripes(width) for width in (4, 8, 0)]
    outcomes = build_outcomes(LESION_TASK, tmp_path, targets, predictions, mean_mask=encode_one_hot(create_stripes(5)))
    assert outcomes["jaccard"].tolist() == [0.8, 0.25, 1] and outcomes["trivial_jaccard"].tolist() == [1, 0.4, 0]
    write_outcomes(outcomes, tmp_path / "outcomes.csv")
    score = LESION_TASK.compute_score(read_outcomes(tmp_path / "outcomes.csv"))
    assert score["thresholded_jaccard"]["value"] == pytest.approx(0.6)
    assert "is 0.683" in LESION_TASK.describe_score(score) and "against 0.467" in LESION_TASK.describe_score(score)
    assert LESION_TASK.select_examples(outcomes) == [
        (2, "Best: Jaccard 1.000"),
        (0, "Median: Jaccard 0.800"),
        (1, "Worst: Jaccard 0.250"),
    ]
    assert LESION_TASK.build_plots(outcomes, score)[0].series[0].y == [0.25, 0.8, 1]
    values = np.c_[list(map(LESION_TASK.reduce_validation_logits, map(encode_one_hot, predictions), targets))]
    assert LESION_TASK.compute_selection_score(values, targets) == pytest.approx(score["jaccard"]["value"])
    perfect_outcomes = build_outcomes(LESION_TASK, tmp_path, targets, targets)
    assert LESION_TASK.estimate_paired_difference(perfect_outcomes, outcomes)["value"] == pytest.approx(1 - 2.05 / 3)


def test_each_foreground_class_is_scored_and_written(tmp_path):
    task = create_task("segment", ("background", "disc", "cup"), (0, 128, 255))
    score = task.compute_score(build_outcomes(task, tmp_path, [create_stripes(8, 4)], [create_stripes(8, 2)]))
    assert [part["jaccard"]["value"] for part in score["per_class"].values()] == pytest.approx([4 / 6, 0.5])
    assert score["jaccard"]["value"] == pytest.approx(7 / 12) and score["trivial"] is None
    json.dumps(score, allow_nan=False)
    prediction = task.create_prediction(encode_one_hot(create_stripes(8, 2), 3), POLICY, GEOMETRY)
    task.write_predictions([replace(prediction, image="x.jpg")], tmp_path)
    assert np.unique(Image.open(tmp_path / "x_segmentation.png")).tolist() == [0, 128, 255]


def test_output_directory_holds_only_masks_and_can_be_rewritten(tmp_path):
    for width in (3, 6):
        LESION_TASK.write_predictions(
            [predict_stripes("in/a.jpg", width), Prediction("b.jpg", error="empty")], tmp_path, "isic"
        )
    (path,) = tmp_path.iterdir()
    Image.open(path).verify()
    with Image.open(path) as mask:
        assert (path.name, mask.mode) == ("a_segmentation.png", "L")
        assert (np.asarray(mask) == 255 * create_stripes(6).repeat(2, 1)).all()


def test_ground_truth_mask_is_not_replaced(tmp_path):
    path = tmp_path / "b_segmentation.png"
    Image.new("L", (20, 10)).save(path)
    original = path.read_bytes()
    with pytest.raises(LesionkitError, match="not a predicted mask"):
        LESION_TASK.write_predictions([predict_stripes("a.jpg"), predict_stripes("b.jpg")], tmp_path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == original


def test_images_with_the_same_stem_get_distinct_mask_names(tmp_path):
    predictions = [
        predict_stripes(name, width) for width, name in enumerate(["a/x.jpg", "b/X.jpg", "a/x.png", "a_x_jpg.jpg"])
    ]
    with pytest.raises(LesionkitError, match="share an id"):
        LESION_TASK.write_predictions(predictions, tmp_path, "isic")
    LESION_TASK.write_predictions(predictions, tmp_path)
    widths = {path.name[:-17]: np.count_nonzero(Image.open(path)) // 20 for path in tmp_path.iterdir()}
    assert widths == {"a_x_jpg_": 0, "b_X_jpg": 1, "a_x_png": 2, "a_x_jpg": 3}


def test_validate_options_raises_for_an_operating_point():
    with pytest.raises(LesionkitError, match="--sensitivity does not apply"):
        LESION_TASK.validate_options(DecisionOptions(sensitivity="lesion=0.9"))
