"""A dropped directory yields the same rows and skipped files as `predict`."""

import os
import shutil
import sys

import pytest
from playwright.sync_api import expect

from tests.data.mixed_directory import IMAGE_NAMES, SKIPPED_NAMES, write_mixed_directory
from tests.server.browser import download_csv, drop_paths, get_column
from tests.server.servers import run_server


@pytest.fixture(scope="module")
def client(classifier):
    with run_server(classifier) as client:
        yield client


@pytest.mark.parametrize("drops_entries", [False, True])
def test_dropped_directory_rows_match_predict(page_factory, client, classifier, image_paths, tmp_path, drops_entries):
    directory = write_mixed_directory(tmp_path / "visit", image_paths["tan"])
    # "Select all" in a file manager, like a shell glob, passes system directories explicitly.
    paths = [path for path in directory.iterdir() if path.is_dir()] if drops_entries else [directory]
    paths = [path for path in paths if not path.name.startswith(".")]
    base_directory = directory if drops_entries else tmp_path
    predictions = classifier.predictor.predict(paths)
    expected_rows = {prediction.image.removeprefix(f"{base_directory}/") for prediction in predictions}
    all_files = {str(file.relative_to(base_directory)) for path in paths for file in path.rglob("*") if file.is_file()}
    page = page_factory(client)
    drop_paths(page, *paths)
    expect(page.locator("#clear")).to_be_visible()
    assert sorted(get_column(page, 1).all_text_contents()) == sorted(expected_rows)
    expect(page.locator("#results-table .failed")).to_have_count(
        sum(bool(prediction.error) for prediction in predictions)
    )
    expect(page.locator("#status")).to_contain_text(f" · {len(all_files - expected_rows)} skipped")
    assert set(page.locator("#skipped li").all_text_contents()) == all_files - expected_rows
    if not drops_entries:
        assert (len(expected_rows), len(all_files)) == (len(IMAGE_NAMES), len(IMAGE_NAMES) + len(SKIPPED_NAMES))


def test_skipped_files_are_counted_across_drops_and_never_uploaded(page_factory, client, image_paths, tmp_path):
    (tmp_path / "notes").mkdir()
    for index in range(150):  # `readEntries` returns at most 100 entries per call
        (tmp_path / "notes" / f"{index}.txt").write_text("text")
    page, uploads = page_factory(client), []
    page.on("request", lambda request: "/predict" in request.url and uploads.append(request))
    drop_paths(page, tmp_path / "notes")
    expect(page.get_by_role("alert")).to_contain_text("There are no images")
    expect(page.locator("#status")).to_have_text("0 files · 150 skipped")
    shutil.copy(image_paths["tan"], tmp_path / "notes" / "scan")
    drop_paths(page, tmp_path / "notes")
    expect(page.locator("#status")).to_have_text("1 file · 300 skipped")
    assert len(uploads) == 1
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#status")).to_be_empty()
    expect(page.locator("#skipped")).to_be_hidden()


def test_directly_dropped_file_is_never_skipped(page_factory, client, image_paths, tmp_path):
    paths = [
        shutil.copy(image_paths["tan"], tmp_path / ".hidden"),
        shutil.copy(image_paths["text"], tmp_path / "notes.txt"),
    ]
    page = page_factory(client)
    drop_paths(page, *paths)
    expect(page.locator("#status")).to_have_text("2 files · 1 failed")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject names that are not Unicode")
def test_non_utf8_name_shows_error_row(page_factory, client, image_paths, tmp_path):
    directory = tmp_path / "visit"
    (directory / os.fsdecode(b"\xe9paule")).mkdir(parents=True)
    for name in (b"\xe9paule/1.jpg", b"l\xe9sion.jpg", b"back.jpg"):
        shutil.copy(image_paths["tan"], directory / os.fsdecode(name))
    page = page_factory(client)
    drop_paths(page, directory)
    expect(page.locator("#status")).to_have_text("3 files · 2 failed")
    expect(page.locator("#results-table .failed")).to_contain_text(["not UTF-8"] * 2)
    assert [row[0] for row in download_csv(page, "Download CSV")[1:]] == ["visit/", "visit/", "visit/back.jpg"]
