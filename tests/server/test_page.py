"""The page in headless Chromium."""

import io
from threading import Semaphore

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import lesionkit
from lesionkit.inference.predictor import Predictor
from lesionkit.runs.card import NOTICE
from lesionkit.server.model_host import HostedModel, load_models
from lesionkit.tasks.registry import TASKS
from tests.server.browser import (
    choose_files,
    create_constant_backend,
    download_csv,
    drop_paths,
    get_column,
    relabel_model,
)
from tests.server.servers import TIMEOUT, BackendBlocker, run_server
from tests.tiny import TINY

CLASSES = ("mel", "nv", "bcc")
HTML_PAYLOAD = "<img src=x onerror=alert(1)>"


def create_file_payload(name, content):
    return {"name": name, "mimeType": "image/jpeg", "buffer": content}


def take_screenshot(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())))


def test_dropped_image_shows_decision_conformal_set_and_probabilities(page_factory, classifier, image_paths):
    with run_server(relabel_model(classifier, CLASSES, backend=create_constant_backend(0.25, 0.7, 0.05))) as client:
        page = page_factory(client)
        expect(page.get_by_text(NOTICE)).to_be_in_viewport()
        expect(page.get_by_text(client.get("/models").json()["models"][0]["summary"])).to_be_in_viewport()
        drop_paths(page, image_paths["tan"])
        expect(page.locator(".decision")).to_have_text("Melanoma")
        expect(page.locator("#predictions .warning")).to_contain_text("Melanocytic nevus is more probable")
        expect(page.locator(".conformal-set li")).to_have_text(["Melanocytic nevus", "Melanoma"])
        expect(page.locator(".probabilities li")).to_have_text(
            ["Melanocytic nevus70.0%", "Melanoma25.0%", "Basal cell carcinoma5.0%"]
        )
        widths = [page.locator(selector).first.bounding_box()["width"] for selector in (".bar i", ".bar")]
        assert widths[0] / widths[1] == pytest.approx(0.7, abs=0.01)
        expect(page.locator("#preview-caption")).to_contain_text("gives no heat map")


def test_multilabel_decision_lists_all_labels_or_none(page_factory, classifier, image_paths):
    two_label_model = relabel_model(classifier, CLASSES, "multilabel", create_constant_backend(0.6, 0.3, 0.2))
    no_label_model = relabel_model(classifier, CLASSES, "multilabel", create_constant_backend(0.01, 0.3, 0.02))
    with run_server(two_label_model, HostedModel("no-label", no_label_model.predictor)) as client:
        page = page_factory(client)
        choose_files(page, image_paths["tan"])
        expect(page.locator(".decision")).to_have_text(["Melanoma; Basal cell carcinoma", "None of the labels"])


def test_task_without_probabilities_or_mask_shows_prediction_text(
    page_factory, class_dataset, image_paths, tmp_path, monkeypatch
):
    monkeypatch.setitem(TASKS, "grade", "tests.server.text_task:GradeTask")
    run = lesionkit.train(class_dataset, tmp_path / "run", task="grade", steps=2, **TINY)
    (model,) = load_models([run.path], "cpu")
    paths = [image_paths["dark"], image_paths["tan"]]
    expected = [prediction.prediction for prediction in model.predictor.predict(paths)]
    with run_server(model) as client:
        page = page_factory(client)
        error = run.metrics()["test"]["absolute_error"]["value"]
        expect(page.locator(".primary-metric")).to_contain_text(f"{error:.3f} absolute error")
        choose_files(page, *paths)
        expect(page.locator(".decision")).to_have_text(expected[0])
        expect(page.locator("#results-table thead th")).to_have_text(["File", "Decision"])
        expect(get_column(page, 2)).to_have_text(expected)
        expect(page.get_by_label("Opacity")).to_be_visible()
        expect(page.locator(".probabilities, #models table, select:visible")).to_have_count(0)
        assert [row[1] for row in download_csv(page, "Download CSV")[1:]] == expected


def test_overlay_controls_change_heat_map_and_outline(page_factory, client, classifier, segmenter, image_paths):
    page = page_factory(client)
    choose_files(page, image_paths["dark"])
    mask = segmenter.predictor.predict(image_paths["dark"])[0].mask
    expect(page.locator(".area")).to_contain_text(f"{mask.mean():.1%} of the image")
    expect(page.locator(".heat-map")).to_be_visible()
    screenshots = [take_screenshot(page.locator("#preview"))]
    page.get_by_label("Opacity").press("Home")
    screenshots.append(take_screenshot(page.locator("#preview")))
    page.get_by_label("Show the outline").uncheck()
    screenshots.append(take_screenshot(page.locator("#preview")))
    assert not np.array_equal(screenshots[0], screenshots[1]) and not np.array_equal(screenshots[1], screenshots[2])
    with page.expect_request(f"**/explain?model_id={classifier.id}&class_name={classifier.predictor.card.classes[2]}"):
        page.get_by_label("Heat map for").select_option(index=2)


def test_out_of_distribution_or_unreadable_file_shows_no_decision(page_factory, client, image_paths):
    page = page_factory(client)
    choose_files(page, image_paths["noise"], image_paths["truncated"])
    expect(page.locator("#status")).to_have_text("2 files · 1 out-of-distribution · 1 failed")
    expect(get_column(page, 2).first).to_have_text("Out-of-distribution")
    expect(page.locator(".ood-warning").first).to_be_visible()
    expect(page.locator(".decision, .probabilities, .heat-map:visible")).to_have_count(0)
    page.get_by_role("button", name="Next").click()
    expect(page.get_by_role("alert")).to_contain_text("Cannot read truncated.jpg: the file is truncated")
    expect(page.locator("#preview img")).to_have_count(0)


def test_table_sorts_by_keyboard_and_csv_follows_row_order(page_factory, client, classifier, image_paths):
    page, paths = page_factory(client), [image_paths[name] for name in ("tan", "text", "dark", "red")]
    page.keyboard.press("Tab")
    with page.expect_file_chooser() as chooser:
        expect(page.locator("#choose-files")).to_be_focused()
        page.keyboard.press("Enter")
    chooser.value.set_files(paths)
    expect(page.locator("#status")).to_have_text("4 files · 1 failed")

    def activate_by_keyboard(name):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("() => document.activeElement.textContent") == name:
                return page.keyboard.press("Enter")
        return pytest.fail(f"The Tab key never reaches {name}.")

    activate_by_keyboard("File")
    expect(get_column(page, 1)).to_have_text(["dark.jpg", "red.jpg", "tan.jpg", "text.jpg"])
    class_name = classifier.predictor.card.classes[1]
    page.get_by_label("Show the probability of").select_option(class_name)
    readable = [prediction for prediction in classifier.predictor.predict(paths) if not prediction.error]
    ascending = sorted(readable, key=lambda prediction: prediction.probabilities[class_name])
    names = [prediction.image.rpartition("/")[2] for prediction in ascending]
    activate_by_keyboard("Probability")
    expect(get_column(page, 1)).to_have_text([*names[::-1], "text.jpg"])
    page.keyboard.press("Enter")
    expect(get_column(page, 1)).to_have_text([*names, "text.jpg"])
    activate_by_keyboard("red.jpg")
    expect(page.locator("#result-name")).to_have_text("red.jpg")
    expect(page.locator("#result")).to_be_focused()

    header, *rows, failed_row = download_csv(page, "CSV of run")
    assert [row[0] for row in rows] == names and "not a JPEG" in failed_row[-1]
    expected = [prediction.probabilities[class_name] for prediction in ascending]
    assert [float(row[header.index(class_name)]) for row in rows] == pytest.approx(expected, abs=1e-5)
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#results-table:visible, #result:visible, #preview img")).to_have_count(0)


def test_file_and_class_names_are_escaped_in_page_and_csv(page_factory, classifier, image_paths):
    classes = (HTML_PAYLOAD, "=1+1", '痣, "x"')
    with run_server(relabel_model(classifier, classes), max_body_bytes=10_000) as client:
        page, content = page_factory(client), image_paths["dark"].read_bytes()
        names = [f"{HTML_PAYLOAD}.jpg", '=SUM("é").jpg', '@too "large".jpg']
        choose_files(page, *map(create_file_payload, names, [content, content, content * 20]))
        expect(get_column(page, 1)).to_have_text(names)
        expect(page.locator("#result-name")).to_have_text(names[0])
        assert set(page.locator(".probabilities .class-name").all_text_contents()) == set(classes)
        expect(page.locator("img[onerror]")).to_have_count(0)
        header, *rows = download_csv(page, "Download CSV")
    assert header[2:5] == [HTML_PAYLOAD, "'=1+1", classes[2]]
    assert [row[0] for row in rows] == [names[0], f"'{names[1]}", f"'{names[2]}"]
    assert {len(row) for row in rows} == {len(header)} and "larger than the limit" in rows[2][-1]


def test_stopped_uploads_complete_on_retry_despite_full_queue(page_factory, classifier, image_paths):
    blocker = BackendBlocker(classifier)
    with run_server(blocker.model, max_queued_requests=2) as client:
        page = page_factory(client)
        page.set_input_files("#file-input", [image_paths[name] for name in ("dark", "red", "tan")])
        expect(page.locator("#status")).to_have_text("0 of 3 done")
        expect(page.get_by_role("progressbar")).to_be_visible()
        assert blocker.entered.wait(TIMEOUT)
        page.get_by_role("button", name="Stop").click()
        expect(get_column(page, 2)).to_contain_text(["Stopped"] * 3)
        with page.expect_response(lambda response: response.status == 503):
            page.get_by_role("button", name="Retry the remaining files").click()
        blocker.released.set()
        expect(page.locator("#status")).to_have_text("3 files")


def test_page_prompts_for_token_and_reports_network_failure(page_factory, classifier, image_paths):
    with run_server(classifier, token="secret") as client:
        page = page_factory(client)
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("token is invalid")
        page.locator("#token").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#choose-files")).to_be_focused()
        choose_files(page, image_paths["tan"])
        expect(page.locator(".decision")).to_be_visible()
        page.route("**/predict*", lambda route: route.abort())
        choose_files(page, image_paths["red"])
        expect(page.get_by_role("alert")).to_contain_text("Check that the server is running")


def test_phone_viewport_shows_decision_without_horizontal_overflow(page_factory, client, image_paths):
    page = page_factory(client)
    page.set_viewport_size({"width": 360, "height": 740})
    choose_files(
        page,
        *(
            create_file_payload(f"{'long' * 30}{name}.jpg", image_paths[name].read_bytes())
            for name in ("dark", "red", "truncated")
        ),
    )
    expect(page.locator(".heat-map")).to_be_visible()
    page.locator("#results-table tbody button").nth(1).click()
    expect(page.locator(".decision")).to_be_in_viewport()
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 360
    page.locator("#models table").scroll_into_view_if_needed()
    expect(page.get_by_text(NOTICE)).to_be_in_viewport()


def test_failure_of_one_clients_image_does_not_fail_another_client_in_the_batch(page_factory, classifier, image_paths):
    blocker, decode_semaphore = BackendBlocker(classifier), Semaphore(0)

    class SignalingPredictor(Predictor):
        def prepare_image(self, name, source):
            prepared = super().prepare_image(name, source)
            decode_semaphore.release()
            return prepared

    class FailingModel(HostedModel):
        def build_result(self, prediction):
            if prediction.image == "red.jpg":
                raise MemoryError
            return super().build_result(prediction)

    blocked = blocker.model.predictor
    with run_server(
        FailingModel("run", SignalingPredictor(blocked.card, blocked.backend, blocked.metrics, blocked.seen_hashes))
    ) as client:
        pages = {name: page_factory(client) for name in ("dark", "red", "tan")}
        for name, page in pages.items():  # "dark" blocks the model thread, so the other two form one batch
            page.set_input_files("#file-input", image_paths[name])
            assert decode_semaphore.acquire(timeout=TIMEOUT) and blocker.entered.wait(TIMEOUT)
            expect(page.locator("#status")).to_have_text("0 of 1 done")
        blocker.released.set()
        expect(pages["red"].locator("#status")).to_have_text("1 file · 1 failed")
        expect(pages["tan"].locator("#status")).to_have_text("1 file")
        expect(pages["tan"].locator(".decision")).to_have_text(
            classifier.predictor.predict(image_paths["tan"])[0].prediction
        )
