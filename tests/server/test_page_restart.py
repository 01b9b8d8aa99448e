"""The page across a server restart with other models, another model order or another token."""

import shutil

import pytest
from playwright.sync_api import expect

import lesionkit
from lesionkit.server.model_host import load_models
from tests.server.browser import choose_files, create_constant_backend, download_csv, get_column, relabel_model
from tests.server.servers import run_server
from tests.tiny import TINY

CLASSES = ("mel", "nv", "bcc")
RETRY_BUTTON, RERUN_BUTTON = "Retry the remaining files", "Run all files on the new models"


@pytest.fixture
def old_model(classifier):
    return relabel_model(classifier, CLASSES, backend=create_constant_backend(0.9, 0.05, 0.05))


@pytest.fixture
def new_model(classifier):
    """A model with the name, classes, decision rule and test results of `old_model`, but other outputs."""
    return relabel_model(classifier, CLASSES, backend=create_constant_backend(0.05, 0.05, 0.9))


@pytest.fixture
def interrupted_batch_factory(page_factory, image_paths):
    """Predict dark.jpg, stop the server and add red.jpg, which fails. Return the page and the server's port."""

    def run_batch(*models, token=""):
        with run_server(*models, token=token) as client:
            page = page_factory(client)
            if token:
                submit_token(page, token)
            choose_files(page, image_paths["dark"])
            expect(page.locator("#preview img").first).to_be_visible()
        page.set_input_files("#file-input", image_paths["red"])
        expect(page.locator("#status")).to_have_text("2 files · 1 failed")
        return page, client.base_url.port

    return run_batch


def submit_token(page, token):
    page.locator("#token").fill(token)
    page.get_by_role("button", name="Continue").click()


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def download_predictions(page, button_name="Download CSV"):
    return [row[1] for row in download_csv(page, button_name)[1:]]


def test_retry_on_another_model_of_the_same_name_keeps_rows_until_all_are_rerun(
    interrupted_batch_factory, old_model, new_model
):
    page, port = interrupted_batch_factory(old_model)
    with run_server(new_model, port=port):
        click_button(page, RETRY_BUTTON)
        expect(get_column(page, 2)).to_contain_text(["Melanoma", "no longer has the models"])
        assert download_predictions(page) == ["mel", ""]
        click_button(page, RERUN_BUTTON)
        expect(get_column(page, 2)).to_have_text(["Basal cell carcinoma"] * 2)
        assert download_predictions(page) == ["bcc", "bcc"]
        expect(page.get_by_role("button", name=RERUN_BUTTON)).to_be_hidden()


def test_rerun_on_another_task_replaces_columns_test_results_and_csv(interrupted_batch_factory, classifier, segmenter):
    page, port = interrupted_batch_factory(classifier)
    click_button(page, "Probability")
    with run_server(segmenter, port=port):
        click_button(page, RETRY_BUTTON)
        expect(page.get_by_role("button", name=RERUN_BUTTON)).to_be_visible()
        expect(page.locator("#models h2")).to_have_text(["Model run"])
        click_button(page, RERUN_BUTTON)
        expect(page.locator("#status")).to_have_text("2 files")
        expect(page.locator("#results-table thead th")).to_have_text(["File", "Area"])
        expect(page.locator("#models h2")).to_have_text(["Model segmenter"])
        expect(page.locator("#table-options select")).to_have_count(0)
        assert download_csv(page, "Download CSV")[0][2].endswith(" pixels")


def test_retry_with_reordered_and_added_models_fills_matching_columns(
    interrupted_batch_factory, classifier, segmenter, old_model, image_paths
):
    page, port = interrupted_batch_factory(classifier, segmenter)
    with run_server(old_model, segmenter, classifier, port=port):
        click_button(page, RETRY_BUTTON)
        expect(page.locator("#status")).to_have_text("2 files")
        expect(page.locator(".heat-map")).to_be_visible()
        expect(page.locator(".outline")).to_be_visible()
    (expected,) = classifier.predictor.predict(image_paths["red"])
    mask = segmenter.predictor.predict(image_paths["red"])[0].mask
    expect(get_column(page, 2).last).to_have_text(expected.prediction)
    expect(page.locator("#results-table tbody td").last).to_have_text(f"{mask.mean():.1%}")
    probabilities = [float(cell) for cell in download_csv(page, "CSV of run")[2][2:5]]
    assert probabilities == pytest.approx(list(expected.probabilities.values()), abs=1e-5)
    assert download_csv(page, "CSV of segmenter")[2][2] == str(mask.sum())


def test_restart_during_a_batch_does_not_mix_models(page_factory, old_model, new_model, image_paths):
    routes, is_restarted = [], False

    def defer_later_requests(route):
        routes.append(route)
        if len(routes) == 1 or is_restarted:
            route.continue_()

    with run_server(old_model) as client:
        page = page_factory(client)
        page.route("**/predict*", defer_later_requests)
        page.set_input_files("#file-input", [image_paths["dark"]] * 8)
        expect(page.locator("#status")).to_have_text("1 of 8 done")
    with run_server(new_model, port=client.base_url.port):
        is_restarted = True
        for route in routes[1:]:
            route.continue_()
        expect(page.locator("#status")).to_have_text("8 files · 7 failed")
        assert sorted(download_predictions(page)) == [""] * 7 + ["mel"]


def test_first_image_after_a_restart_is_shown_under_the_new_model(page_factory, classifier, new_model, image_paths):
    with run_server(classifier) as client:
        page = page_factory(client)
    with run_server(new_model, port=client.base_url.port):
        choose_files(page, image_paths["tan"])
        expect(page.locator(".decision")).to_have_text("Basal cell carcinoma")
        expect(page.locator("#models h2")).to_have_text(["Model skin"])


def test_clear_after_a_model_change_loads_the_new_models(interrupted_batch_factory, classifier, new_model):
    page, port = interrupted_batch_factory(classifier)
    with run_server(new_model, port=port):
        click_button(page, RETRY_BUTTON)
        expect(page.get_by_role("button", name=RERUN_BUTTON)).to_be_visible()
        click_button(page, "Clear")
        expect(page.locator("#models h2")).to_have_text(["Model skin"])
        expect(page.get_by_role("button", name=RERUN_BUTTON)).to_be_hidden()


def test_retrained_run_at_the_same_path_does_not_explain_old_predictions(
    page_factory, trained_run, class_dataset, image_paths, tmp_path
):
    run_directory = shutil.copytree(trained_run.path, tmp_path / "run")
    with run_server(*load_models([run_directory], "cpu")) as client:
        page = page_factory(client)
        choose_files(page, image_paths["dark"], image_paths["red"])
        expect(page.locator(".heat-map")).to_be_visible()
    with run_server(*load_models([run_directory], "cpu"), port=client.base_url.port):
        click_button(page, "Next")
        expect(page.locator(".heat-map")).to_be_visible()
    shutil.rmtree(run_directory)
    lesionkit.train(class_dataset, run_directory, epochs=1, **TINY)
    with run_server(*load_models([run_directory], "cpu"), port=client.base_url.port):
        page.get_by_label("Heat map for").select_option(index=2)
        expect(page.locator("#preview-caption")).to_contain_text("no longer has the models")
        expect(page.locator(".heat-map")).to_be_hidden()
        click_button(page, "Next")
        expect(page.locator("#preview-caption")).to_contain_text("no longer has the models")
        expect(page.locator(".heat-map")).to_have_count(0)
        expect(page.get_by_role("button", name=RERUN_BUTTON)).to_be_visible()


@pytest.mark.parametrize("old_token", ["", "old"])
def test_new_token_is_requested_and_rows_are_kept(interrupted_batch_factory, old_model, old_token):
    page, port = interrupted_batch_factory(old_model, token=old_token)
    with run_server(old_model, token="new", port=port):
        click_button(page, RETRY_BUTTON)
        submit_token(page, "wrong")
        expect(page.get_by_text("The token is invalid")).to_be_visible()
        expect(get_column(page, 2).first).to_have_text("Melanoma")
        submit_token(page, "new")
        expect(get_column(page, 2)).to_have_text(["Melanoma"] * 2)
        expect(page.locator("#sign-in")).to_be_hidden()
        expect(page.locator("#results-table thead tr")).to_have_count(1)
        assert download_predictions(page) == ["mel", "mel"]


def test_new_token_with_a_new_model_does_not_mix_models(interrupted_batch_factory, old_model, new_model):
    page, port = interrupted_batch_factory(old_model, token="old")
    with run_server(new_model, token="new", port=port):
        click_button(page, RETRY_BUTTON)
        submit_token(page, "new")
        expect(get_column(page, 2)).to_contain_text(["Melanoma", "no longer has the models"])
        assert download_predictions(page) == ["mel", ""]


def test_explanation_requests_the_new_token_and_then_loads(interrupted_batch_factory, classifier):
    page, port = interrupted_batch_factory(classifier)
    with run_server(classifier, token="new", port=port):
        click_button(page, "dark.jpg")
        submit_token(page, "new")
        expect(page.locator(".heat-map")).to_be_visible()
