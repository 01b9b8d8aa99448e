import errno
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from lesionkit.data.cache import load_cached_images
from lesionkit.data.cache_store import (
    clear_cache,
    compute_entry_name,
    get_cache_directory,
    get_cache_size,
    load_or_create_entry,
)
from lesionkit.data.io.images import Preprocessing, preprocess_image
from lesionkit.errors import LesionkitError
from tests.data.helpers import create_dataset

PREPROCESSING = Preprocessing(16)

# Creates an entry of 8 bytes, and blocks halfway until it reads a line.
WRITER_SCRIPT = """
from lesionkit.data.cache_store import compute_entry_name, load_or_create_entry
def write_entry(file):
    file.write(b"half")
    file.flush()
    print("writing", flush=True)
    input()
    file.write(b"rest")
print(bytes(load_or_create_entry(compute_entry_name("test", []), 8, write_entry)).decode())
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LESIONKIT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def dataset(tmp_path):
    rng = np.random.default_rng(0)
    paths = [str(tmp_path / f"{index}.bmp") for index in range(5)]
    for index, path in enumerate(paths):
        Image.fromarray(rng.integers(256, size=(20 + index, 30, 3), dtype=np.uint8)).save(path)
    return create_dataset(paths)


def list_entries():
    return set(get_cache_directory().glob("*.cache"))


def start_writer():
    return subprocess.Popen([sys.executable, "-c", WRITER_SCRIPT], stdin=-1, stdout=-1, stderr=-1, text=True)


def test_cached_pixels_equal_preprocess_image(dataset):
    cached = load_cached_images(dataset, PREPROCESSING)
    pixels, geometries = zip(*(preprocess_image(path, PREPROCESSING) for path in dataset.rows["path"]), strict=True)
    np.testing.assert_array_equal(cached.pixels, pixels)
    assert tuple(cached.geometries) == geometries
    assert cached.masks is None
    assert isinstance(cached.pixels, np.memmap)
    assert not cached.pixels.flags.writeable
    assert load_cached_images(dataset.take(np.arange(0)), PREPROCESSING).pixels.shape == (0, 16, 16, 3)


def test_second_load_does_not_decode(dataset, monkeypatch):
    first = load_cached_images(dataset, PREPROCESSING)
    monkeypatch.delattr("lesionkit.data.cache.preprocess_image")
    np.testing.assert_array_equal(load_cached_images(dataset, PREPROCESSING).pixels, first.pixels)


def test_modified_file_invalidates_entry(dataset):
    load_cached_images(dataset, PREPROCESSING)
    Image.new("RGB", (30, 20), (1, 2, 3)).save(dataset.rows["path"][0])  # of the same length in bytes
    assert (load_cached_images(dataset, PREPROCESSING).pixels[0] == (1, 2, 3)).all()


def test_packed_images_are_cached_by_content():
    packed = np.random.default_rng(0).integers(256, size=(6000, 28, 28, 1), dtype=np.uint8)
    dataset = create_dataset([""] * 6000, packed_images=packed)
    for images in (packed, packed[::-1]):
        cached = load_cached_images(replace(dataset, packed_images=images), Preprocessing(28))
        np.testing.assert_array_equal(cached.pixels, images.repeat(3, axis=3))


def test_mask_of_different_size_is_aligned_with_cropped_image(tmp_path):
    pixels = np.zeros((100, 200, 3), np.uint8)
    pixels[10:90, 60:140] = 100
    pixels[10:50, 60:80] = 250
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    Image.fromarray(pixels[::2, ::2, 0] == 250).save(tmp_path / "mask.png")
    dataset = create_dataset([tmp_path / "photo.png"], [tmp_path / "mask.png"], mask_values=(0, 255))
    cached = load_cached_images(dataset, Preprocessing(16, crop_borders=True))
    assert cached.masks.sum() == 32
    np.testing.assert_array_equal(cached.masks, cached.pixels[..., 0] > 175)

    Image.new("L", (50, 50)).save(tmp_path / "mask.png")
    with pytest.raises(LesionkitError, match=r"mask\.png.*photo\.png"):
        load_cached_images(dataset, PREPROCESSING)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_cache_is_readable_only_by_owner(dataset):
    load_cached_images(dataset, PREPROCESSING)
    assert all(path.stat().st_mode & 0o077 == 0 for path in [get_cache_directory(), *get_cache_directory().iterdir()])


def test_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setenv("LESIONKIT_CACHE_GB", "2.5e-6")
    names = [compute_entry_name(index, []) for index in range(3)]
    for age, name in enumerate(names[:2]):
        load_or_create_entry(name, 1000, lambda file: file.write(bytes(1000)))
        os.utime(get_cache_directory() / name, (age, age))
    for name in (names[0], names[2]):
        load_or_create_entry(name, 1000, lambda file: file.write(bytes(1000)))
    assert {path.name for path in list_entries()} == {names[0], names[2]}
    assert get_cache_size() == 2000


@pytest.mark.parametrize("limit", ["1e-6", "lots", "0", "nan"])
def test_invalid_or_exceeded_size_limit_raises(dataset, monkeypatch, limit):
    monkeypatch.setenv("LESIONKIT_CACHE_GB", limit)
    with pytest.raises(LesionkitError, match="LESIONKIT_CACHE_GB"):
        load_cached_images(dataset, PREPROCESSING)


def test_clear_cache_keeps_unrelated_files(dataset):
    get_cache_directory().mkdir()
    unrelated_paths = [get_cache_directory() / name for name in ("thesis.cache", "lesionkit-notes.txt", ".a.1.partial")]
    for path in unrelated_paths:
        path.write_text("mine")
    load_cached_images(dataset, PREPROCESSING)
    size = get_cache_size()
    assert clear_cache() == size > 0
    assert get_cache_size() == 0
    assert all(path.read_text() == "mine" for path in unrelated_paths)


def test_full_disk_raises_and_leaves_no_entry():
    def write_entry(file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(LesionkitError, match=r"No space left.*LESIONKIT_CACHE"):
        load_or_create_entry(compute_entry_name("test", []), 8, write_entry)
    assert get_cache_size() == 0


def test_truncated_entry_is_recreated(dataset):
    expected = np.array(load_cached_images(dataset, PREPROCESSING).pixels)
    os.truncate(list_entries().pop(), 100)
    np.testing.assert_array_equal(load_cached_images(dataset, PREPROCESSING).pixels, expected)


def test_partial_file_of_killed_writer_is_removed():
    with start_writer() as writer:
        assert writer.stdout.readline() == "writing\n"
        writer.kill()
    entry = load_or_create_entry(compute_entry_name("test", []), 8, lambda file: file.write(b"complete"))
    assert bytes(entry) == b"complete"
    assert get_cache_size() == 8


def test_concurrent_process_waits_and_reuses_entry():
    with start_writer() as first:
        assert first.stdout.readline() == "writing\n"
        with start_writer() as second:
            assert "Waiting" in second.stderr.readline()
            assert first.communicate("\n")[0] == second.communicate()[0] == "halfrest\n"
