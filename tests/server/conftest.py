import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect, sync_playwright

import lesionkit
from lesionkit.data.io.listing import list_images
from lesionkit.data.synthetic import write_synthetic_lesions
from lesionkit.server.model_host import load_models
from tests.server.servers import run_server
from tests.tiny import TINY_SEGMENTER


@pytest.fixture(scope="session")
def segmentation_run(mask_dataset, tmp_path_factory):
    return lesionkit.train(mask_dataset, tmp_path_factory.mktemp("served") / "segmenter", epochs=8, **TINY_SEGMENTER)


@pytest.fixture(scope="session")
def classifier(trained_run):
    return load_models([trained_run.path], "cpu")[0]


@pytest.fixture(scope="session")
def segmenter(segmentation_run):
    return load_models([segmentation_run.path], "cpu")[0]


@pytest.fixture(scope="session")
def client(classifier, segmenter):
    """A client of a server with both models."""
    with run_server(classifier, segmenter) as client:
        yield client


@pytest.fixture(scope="session")
def image_paths(tmp_path_factory):
    """By stem: three new synthetic lesions, one with an EXIF rotation, noise, and three unreadable files."""
    directory = tmp_path_factory.mktemp("uploads")
    generated = list_images(
        write_synthetic_lesions(tmp_path_factory.mktemp("generated"), images_per_class=1, seed=5, size=80)
    )
    for path, name in zip(generated, ("dark", "red", "tan"), strict=True):
        path.rename(directory / f"{name}.jpg")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "private"
    Image.open(directory / "tan.jpg").resize((90, 60)).save(directory / "rotated.jpg", exif=exif, quality=95)
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50), np.uint8)).save(directory / "noise.png")
    (directory / "truncated.jpg").write_bytes((directory / "dark.jpg").read_bytes()[:-400])
    (directory / "empty.jpg").touch()
    (directory / "text.jpg").write_text("not an image")
    return {path.stem: path for path in list_images(directory)}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    offline_arguments = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=offline_arguments)


@pytest.fixture
def page_factory(browser):
    """Open a server's page in a new tab. A script error, CSP violation or request to another origin fails the test."""
    pages, errors = [], []

    def open_page(client):
        base_url, page = str(client.base_url), browser.new_page(viewport={"width": 1366, "height": 900})
        pages.append(page)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or errors.append(line.text))
        page.on("request", lambda request: request.url.startswith((base_url, "data:")) or errors.append(request.url))
        page.goto(base_url)
        expect(page.locator("#dropzone:visible, #sign-in:visible")).to_be_visible()
        return page

    yield open_page
    for page in pages:
        page.close()
    assert errors == []
