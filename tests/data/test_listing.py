"""Which files of a directory `predict` reads, and which it counts as skipped."""

import os
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lesionkit.data.io.listing import scan_paths
from lesionkit.errors import LesionkitError
from tests.data.mixed_directory import IMAGE_NAMES, SKIPPED_NAMES, write_mixed_directory


@pytest.fixture
def directory(tmp_path):
    Image.new("RGB", (16, 16), "tan").save(tmp_path / "source.jpg")
    return write_mixed_directory(tmp_path / "visit", tmp_path / "source.jpg")


def test_images_are_detected_by_suffix_or_signature_and_other_files_skipped(directory):
    listing = scan_paths(directory)
    assert sorted(listing.images) == sorted(directory / name for name in IMAGE_NAMES)
    assert sorted(listing.skipped) == sorted(directory / name for name in SKIPPED_NAMES)


def test_heic_without_a_suffix_is_an_image(tmp_path):
    pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (16, 16))).save(tmp_path / "IMG_1")
    assert scan_paths(tmp_path).images == [tmp_path / "IMG_1"]


def test_system_directory_from_a_shell_glob_is_skipped(directory):
    listing = scan_paths([directory / "@eaDir", directory / "back.JPG"])
    assert (listing.images, len(listing.skipped)) == ([directory / "back.JPG"], 2)
    with pytest.raises(LesionkitError, match=r"no images in .*@eaDir"):
        scan_paths(directory / "@eaDir")


def test_explicit_file_and_explicit_hidden_directory_are_not_skipped(directory):
    listing = scan_paths([directory, directory / "notes.txt", directory / ".thumbnails"])
    explicit_paths = {directory / "notes.txt", directory / ".thumbnails/1.jpg"}
    assert explicit_paths <= set(listing.images) and explicit_paths.isdisjoint(listing.skipped)


@pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes and symlinks")
def test_named_pipe_and_broken_symlink_are_skipped_without_being_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name in ("link", "link.jpg"):
        (tmp_path / name).symlink_to(tmp_path / "absent")
    listing = scan_paths(tmp_path)
    assert (listing.images, listing.skipped) == ([tmp_path / "link.jpg"], [tmp_path / "link", tmp_path / "pipe"])


@given(
    st.dictionaries(
        st.tuples(
            st.lists(st.sampled_from(["arm", ".git", "@eaDir", "b.jpg"]), max_size=3).map(tuple),
            st.sampled_from(["a", "a.PNG", ".a.jpg", "a.txt", "a.dng", "Thumbs.db"]),
        ),
        st.sampled_from([b"", b"text", b"\xff\xd8\xff"]),
    )
)
def test_every_file_is_listed_exactly_once(files):
    with tempfile.TemporaryDirectory() as root:
        contents = {Path(root, *parents, name): content for (parents, name), content in files.items()}
        contents[Path(root, "image.jpg")] = b""
        for path, content in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        listing = scan_paths(root)
    assert sorted(listing.images + listing.skipped) == sorted(contents)
