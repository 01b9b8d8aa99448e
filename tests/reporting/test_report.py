import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, multilabel_confusion_matrix

import lesionkit
from lesionkit.reporting.page import get_page_type
from lesionkit.reporting.run_report import remove_report_images
from lesionkit.reporting.text import UNGROUPED_CAVEAT
from lesionkit.reporting.thumbnails import OUTLINE_COLORS, render_thumbnail
from lesionkit.runs.card import NOTICE
from lesionkit.tasks.outcomes import read_outcomes
from lesionkit.utils.text import format_estimate
from tests.reporting.pages import Page, create_scored_run, render_report
from tests.tasks.synthetic import ODIR_CLASSES
from tests.tiny import TINY, TINY_SEGMENTER

TARGET_COLOR, PREDICTION_COLOR = OUTLINE_COLORS["ground truth"], OUTLINE_COLORS["prediction"]


def test_report_of_a_trained_run_shows_its_metrics_notes_and_plots(trained_run):
    page = Page(trained_run.path / "report.html")
    score, manifest = trained_run.metrics()["test"], trained_run.record()
    columns = (score, score["most_probable"], score["trivial"])
    assert page.get_row("Balanced accuracy") == [format_estimate(metrics["balanced_accuracy"]) for metrics in columns]
    for expected in (NOTICE, UNGROUPED_CAVEAT, "are synthetic", manifest.command, f"{manifest.training.parameters:,}"):
        assert expected in page.text
    assert all(note in page.text for note in (*manifest.rule.notes, *manifest.data["notes"]))
    labels = [attributes["aria-label"] for attributes in page.list_attributes("div") if attributes.get("role") == "img"]
    assert len(page.list_attributes("svg")) == len(labels) == 5 and "Loss against Epoch" in labels
    assert len(page.list_attributes("style")) == 1


@pytest.mark.parametrize("photographs", [True, False])
def test_report_shows_misclassified_images_unless_photographs_is_false(photographs, multilabel_dataset, tmp_path):
    run = lesionkit.train(multilabel_dataset, tmp_path, steps=1, photographs=photographs, **TINY)
    outcomes, page = read_outcomes(tmp_path / "outcomes-test.csv"), Page(run.path / "report.html")
    misclassified = outcomes["image"][outcomes["truth"] != outcomes["prediction"]]
    shown = [attributes["alt"] for attributes in page.list_attributes("img")]
    assert len(misclassified) and set(shown) <= set(misclassified)
    assert len(page.pictures) == (min(len(misclassified), 12) if photographs else 0)


def test_segmentation_report_outlines_the_best_median_and_worst_masks(mask_dataset, tmp_path):
    run = lesionkit.train(mask_dataset, tmp_path, steps=1, **TINY_SEGMENTER)
    page, score = Page(run.path / "report.html"), run.metrics()["test"]
    assert page.get_row("Dice") == [format_estimate(score["dice"]), format_estimate(score["trivial"]["dice"])]
    assert all(f"{rank}: Jaccard" in page.text for rank in ("Best", "Median", "Worst"))
    assert len(page.pictures) >= 3
    for image in page.pictures:
        assert (np.abs(np.asarray(image, int) - TARGET_COLOR).max(2) < 40).any()


def test_render_thumbnail_aligns_outlines_for_masks_of_any_size(tmp_path):
    Image.new("RGB", (720, 360)).save(tmp_path / "a.jpg", comment="a name")
    target, prediction = np.zeros((36, 72), np.uint8), np.zeros((360, 720), np.uint8)
    target[10:30, 10:30], prediction[100:300, 400:] = 1, 1
    (tmp_path / "page.html").write_text(f'<img src="{render_thumbnail(tmp_path / "a.jpg", (target, prediction))}">')
    (image,) = Page(tmp_path / "page.html").pictures
    pixel_row = np.asarray(image, int)[100]
    for column, color in {50: TARGET_COLOR, 100: 0, 200: PREDICTION_COLOR, 280: 0}.items():
        assert np.abs(pixel_row[column] - color).max() < 40
    assert np.abs(pixel_row[-1] - PREDICTION_COLOR).max() < 40
    assert "comment" not in image.info
    assert render_thumbnail(tmp_path / "missing.jpg") == ""


def test_confusion_matrix_has_the_true_classes_in_its_rows(tmp_path):
    page = render_report(create_scored_run(tmp_path, skill=(1, 1)))
    outcomes, start = read_outcomes(tmp_path / "outcomes-test.csv"), page.rows.index(["", "a", "b", "c"]) + 1
    shown = [[int(cell) for cell in row[1:]] for row in page.rows[start : start + 3]]
    assert shown == confusion_matrix(outcomes["truth"], outcomes["prediction"]).tolist()


def test_multilabel_report_has_per_label_confusion_counts_and_the_odir_score(tmp_path):
    run = create_scored_run(
        tmp_path, "multilabel", ODIR_CLASSES, columns={"patient": [str(index // 2) for index in range(120)]}
    )
    page, outcomes = render_report(run), read_outcomes(tmp_path / "outcomes-test.csv")
    matrices = multilabel_confusion_matrix(outcomes.filter(like="true:"), outcomes.filter(like="decided:"))
    for name, ((true_negatives, false_positives), (false_negatives, true_positives)) in zip(
        ODIR_CLASSES, matrices.tolist(), strict=True
    ):
        assert [name, *map(str, (true_positives, false_negatives, false_positives, true_negatives))] in page.rows
    assert page.get_row("Final score")[0] == format_estimate(run.metrics()["test"]["odir"]["score"])


def test_report_shows_guarantees_subgroups_and_the_protocol(tmp_path):
    run = create_scored_run(
        tmp_path,
        options={"sensitivity": "b=0.9"},
        columns={"sex": ["female", "male"] * 60, "age": ["45"] * 120},
        protocol="odir-70-30",
        data={"description": "Protocol odir-70-30, kept as published.", "left_out_for_leaks": 17},
    )
    page, score = render_report(run), run.metrics()["test"]
    assert page.text.index("Protocol odir-70-30") < page.text.index("On the test images")
    assert f"Specificity {score['operating_point']['specificity']['value']:.1%}" in page.text
    assert page.get_row("All classes")[0] == format_estimate(score["conformal"]["coverage"])
    assert page.get_row("male")[2] == format_estimate(score["subgroups"]["sex"][1]["balanced_accuracy"])
    assert page.get_row("40 to 59")[0] == "120"
    assert "17 images" in page.text and UNGROUPED_CAVEAT not in page.text


@pytest.mark.parametrize("extra_class_count", [0, 110])
def test_report_escapes_user_text_with_few_and_many_classes(extra_class_count, tmp_path):
    names = ('"><script>x</script>$a_b$ {{7*7}}', "黑色素瘤 &amp;")
    run = create_scored_run(
        tmp_path,
        classes=(*names, *(f"class {index}" for index in range(extra_class_count))),
        columns={"site": ["<img src=x onerror=y>"] * 120},
        data={"notes": ["<script>note</script>"]},
        command="lesionkit train '</pre><script>'",
    )
    page = render_report(run)
    assert all(page.get_row(name) for name in (*names, "<img src=x onerror=y>"))
    assert "<script>note</script>" in page.text and run.record().command in page.text
    assert ("Most frequent confusions" in page.text) == bool(extra_class_count)
    assert (tmp_path / "report.html").stat().st_size < 1e6


def test_report_omits_the_training_section_for_an_empty_history(tmp_path):
    run = create_scored_run(tmp_path)
    run.write_history([])
    page = render_report(run)
    assert "Training loss" not in page.text and "Model size and speed" in page.text
    assert len(page.list_attributes("svg")) == 3


@pytest.mark.parametrize(
    "legend",
    [
        '<p class="aside">The true label, then the model\'s answer.</p>\n<div class="gallery">',
        '<div class="legend"><span><i></i>truth</span></div>\n<div class="gallery outlines">',
    ],
)
@pytest.mark.parametrize("is_edited", [False, True])
def test_remove_report_images_handles_the_markup_of_released_reports(legend, is_edited):
    head, page_type = '<meta name="generator" content="lesionkit report">\n', get_page_type("report")
    gallery = f'{legend}<figure>\n<img src="data:image/jpeg;base64,AA">\n<figcaption>a.jpg</figcaption></figure></div>'
    page = page_type.append_checksum(f"{head}{gallery}<pre>lesionkit train a</pre>".encode()) + b" " * is_edited
    redacted = remove_report_images(page)
    expected = f"{head}<p>This page was written without photographs.</p><pre>lesionkit train a --no-photographs</pre>"
    assert redacted.startswith(expected.encode()) and remove_report_images(redacted) == redacted
    assert (page_type.strip_checksum(redacted) is None) == is_edited
