import os
from pathlib import Path

import pytest
from PIL import Image

import lesionkit
from lesionkit.data.cache_store import get_cache_directory
from lesionkit.data.synthetic import CLASSES, write_synthetic_lesions
from lesionkit.errors import LesionkitError
from lesionkit.reporting import check_page
from tests.reporting.pages import Page


@pytest.fixture(scope="module")
def flawed_dataset(tmp_path_factory):
    """A given split with data leakage, a duplicate with another label, an unreadable file and a class of one image."""
    directory = tmp_path_factory.mktemp("flawed")
    train, test = (write_synthetic_lesions(directory / name, 6, seed) for seed, name in enumerate(("train", "test")))
    first, second, third = (sorted((train / name).iterdir()) for name in CLASSES)
    Image.open(first[0]).save(test / CLASSES[0] / "leak.png")
    Image.open(third[0]).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(train / CLASSES[1] / "错 & 'flipped'.png")
    (train / CLASSES[0] / "broken.jpg").write_bytes(b"not an image")
    (train / "rare").mkdir()
    second[0].rename(train / "rare" / "only.jpg")
    return directory


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path, monkeypatch):
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.setenv("LESIONKIT_CACHE", str(tmp_path / "cache"))


def test_page_shows_every_finding_with_conflicts_first(flawed_dataset, tmp_path):
    result = lesionkit.check(flawed_dataset, tmp_path / "page.html")
    page = Page(Path(result["page"]))
    assert len(result["copies"]) == 2 and len(page.pictures) == 4
    assert page.text.index("The labels differ") < page.text.index("Duplicates, one excluded")
    assert result["copies_with_different_labels"][0] in page.rows
    assert list(*result["unreadable"].items()) in page.rows
    assert page.rows[-1][0] == f"train/{CLASSES[0]}/synthetic_0_00000.jpg" and result["left_out_for_leaks"] == 1
    assert "missing from a splitrare" in page.text
    assert page.get_row("Images") == [str(count) for count in result["images"].values()]


def test_page_limits_the_pairs_and_can_omit_images(flawed_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(check_page, "MAX_PAIRS", 1)
    for photographs in (True, False):
        lesionkit.check(flawed_dataset, tmp_path / "page.html", photographs)
        page = Page(tmp_path / "page.html")
        assert len(page.pictures) == 2 * photographs
        assert "The labels differ" in page.text and "The first 1 of 2" in page.text


def test_default_page_is_an_owner_only_file_in_the_cache(flawed_dataset):
    before = set(flawed_dataset.rglob("*"))
    path = Path(lesionkit.check(flawed_dataset)["page"])
    assert path.parent == get_cache_directory() and path.suffix == ".html" and Page(path).pictures
    assert os.name == "nt" or path.stat().st_mode & 0o077 == 0
    assert set(flawed_dataset.rglob("*")) == before and not list(Path.cwd().iterdir())


def test_cache_contains_no_file_name_or_label(flawed_dataset):
    result = lesionkit.check(flawed_dataset)
    assert len(Page(Path(result["page"])).pictures) == 4
    content = b"".join(path.read_bytes() for path in get_cache_directory().iterdir())
    for text in (flawed_dataset.name, "synthetic_", "leak.png", "flipped", "broken.jpg", *CLASSES):
        assert text.encode() not in content


@pytest.mark.parametrize(
    ("first_split", "second_split", "statement", "expected_row"),
    [
        ("train", "train", "Both images are used", ["a/1.png", "b/2.png"]),
        ("train", "test", "Only the first image is used", ["b/2.png", "a/1.png"]),
        ("test", "left-out", "Only the first image is used", ["a/1.png", "b/2.png"]),
        ("left-out", "left-out", "Neither image is used", ["a/1.png", "b/2.png"]),
    ],
)
def test_page_states_which_images_of_a_conflicting_pair_are_used(
    first_split, second_split, statement, expected_row, tmp_path
):
    sources = sorted(write_synthetic_lesions(tmp_path / "sources", 3).glob("*/*.jpg"))
    splits = {"a/1.png": first_split, "b/2.png": second_split}
    splits |= {f"{'ab'[index % 2]}/{index + 3}.png": ("train", "val", "test")[index % 3] for index in range(6)}
    for name, source in zip(splits, [sources[0], *sources], strict=False):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(source).save(tmp_path / "data" / name)
    (tmp_path / "split.csv").write_text("image,split\n" + "".join(f"{name},{s}\n" for name, s in splits.items()))
    lesionkit.check(tmp_path / "data", tmp_path / "page.html", split=tmp_path / "split.csv")
    page = Page(tmp_path / "page.html")
    statements = ("Both images are used", "Only the first image is used", "Neither image is used")
    assert [text for text in statements if text in page.text] == [statement]
    assert expected_row in page.rows


def test_clear_cache_removes_the_page(flawed_dataset):
    path = Path(lesionkit.check(flawed_dataset)["page"])
    lesionkit.clear_cache()
    assert not path.exists()


def test_no_default_page_is_written_without_images_to_show(flawed_dataset, class_dataset):
    assert lesionkit.check(class_dataset)["page"] is None
    assert lesionkit.check(flawed_dataset, photographs=False)["page"] is None


def test_check_does_not_overwrite_an_unrelated_file(flawed_dataset, tmp_path):
    (tmp_path / "labels.csv").write_text("user content")
    with pytest.raises(LesionkitError, match="not a lesionkit check page"):
        lesionkit.check(flawed_dataset, tmp_path / "labels.csv")
    assert (tmp_path / "labels.csv").read_text() == "user content"
