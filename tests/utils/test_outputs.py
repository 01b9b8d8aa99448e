"""Recognition and overwrite protection of all four output types."""

import io
import os
import tarfile
import time
from functools import partial
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from lesionkit.data.io.predicted_masks import PREDICTED_MASK
from lesionkit.inference.onnx_file import EXPORT
from lesionkit.reporting.page import get_page_type
from lesionkit.utils.outputs import OutputType, OverwriteError, is_unmodified_output, require_replaceable, write_output

TABLE, PAGE = OutputType("predictions file"), get_page_type("report")
OUTPUT_TYPES = {"table": TABLE, "page": PAGE, "mask": PREDICTED_MASK, "export": EXPORT}


@pytest.fixture(scope="module", params=OUTPUT_TYPES)
def output_type(request):
    return OUTPUT_TYPES[request.param]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "output"


def write_payload(path, output_type, payload):
    """Write an output that contains `payload`, and return the file's content."""
    content = output_type.signature + payload
    if output_type is PREDICTED_MASK:
        Image.frombytes("L", (len(payload), 1), payload).save(png := io.BytesIO(), "PNG")
        content = png.getvalue()
    with write_output(path, output_type) as temporary_path:
        temporary_path.write_bytes(output_type.append_checksum(content) if output_type.encode_checksum else content)
    return path.read_bytes()


def assert_protected(path, output_type, message="not overwritten"):
    entries = set(path.parent.iterdir())
    for write in (require_replaceable, partial(write_payload, payload=b"the next version")):
        with pytest.raises(OverwriteError, match=message):
            write(path, output_type)
    assert set(path.parent.iterdir()) == entries


def test_unmodified_output_is_recognized_and_replaced(path, output_type):
    first = write_payload(path, output_type, b"1")
    assert is_unmodified_output(path, output_type)
    assert write_payload(path, output_type, b"2") != first and is_unmodified_output(path, output_type)


@given(payload=st.binary(min_size=1, max_size=600), data=st.data())
def test_edited_output_is_not_replaced(tmp_path_factory, output_type, payload, data):
    path = tmp_path_factory.mktemp("edited") / "output"
    original = write_payload(path, output_type, payload)
    length = len(original) - output_type.footer_length  # a PNG's constant IEND chunk holds no data
    start = data.draw(st.integers(0, length))
    end = data.draw(st.integers(start, min(start + 2, length)) | st.integers(start, length))
    edited = original[:start] + data.draw(st.binary(max_size=4)) + original[end:]
    assume(edited not in (original, b""))
    path.write_bytes(edited)
    assert_protected(path, output_type, "was edited")
    assert path.read_bytes() == edited


def test_any_bit_flip_truncation_or_appended_byte_is_detected(path, output_type):
    original = write_payload(path, output_type, b"payload")
    indices = range(len(original) - output_type.footer_length)
    flips = [original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :] for index in indices]
    for edited in [*flips, *(original[:length] for length in range(len(original))), original + b"\n"]:
        path.write_bytes(edited)
        assert not is_unmodified_output(path, output_type)


def test_output_of_another_type_is_not_replaced(path, output_type):
    content = write_payload(path, output_type, b"1")
    for other_type in {*OUTPUT_TYPES.values(), OutputType("study table"), get_page_type("check")} - {output_type}:
        assert_protected(path, other_type)
    assert path.read_bytes() == content


@pytest.mark.parametrize("size", [1, 11, 12, 13, 100])
def test_tiny_foreign_file_is_not_replaced(path, output_type, size):
    path.write_bytes(b"x" * size)
    assert_protected(path, output_type, "no checksum file" if output_type is TABLE else "is not a")
    assert path.read_bytes() == b"x" * size


@pytest.mark.skipif(os.name == "nt", reason="needs sparse files")
def test_huge_foreign_file_is_rejected_without_hashing_it(path, output_type):
    path.write_bytes(output_type.signature)
    os.truncate(path, 2**34)
    start = time.process_time()
    assert_protected(path, output_type)
    assert time.process_time() - start < 1 and path.stat().st_size == 2**34
    path.unlink()


def test_empty_file_is_replaced(path, output_type):
    path.touch()
    assert not is_unmodified_output(path, output_type)
    assert write_payload(path, output_type, b"1")


def test_missing_parent_directory_is_created(path, output_type):
    assert write_payload(path / "nested" / "output", output_type, b"1")


def test_directory_is_not_replaced(path, output_type):
    path.mkdir()
    assert not is_unmodified_output(path, output_type)
    assert_protected(path, output_type, "is a directory")


@pytest.mark.parametrize("target_name", ["missing", "empty", "identical"])
def test_symlink_is_not_replaced(path, output_type, target_name):
    path.with_name("empty").touch()
    write_payload(path.with_name("identical"), output_type, b"the next version")
    path.symlink_to(target_name)
    assert_protected(path, output_type, "not a regular file")
    assert path.is_symlink()


def test_table_without_a_sidecar_is_adopted_if_it_has_the_new_content(path):
    path.write_bytes(b"1")
    write_payload(path, TABLE, b"1")
    assert write_payload(path, TABLE, b"2") == b"2"


def test_table_with_a_corrupt_sidecar_is_not_replaced(path):
    write_payload(path, TABLE, b"1")
    path.with_name(".output.lesionkit-sha256").write_bytes(b"\xff\xfe")
    assert_protected(path, TABLE)


def test_output_is_replaceable_after_a_failed_rename(path, output_type, monkeypatch):
    original, replace = write_payload(path, output_type, b"1"), os.replace

    def fail_for_output(source, target):
        if os.fspath(target) == str(path):
            raise OSError("disk failure")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk failure"):
        patch.setattr(os, "replace", fail_for_output)
        write_payload(path, output_type, b"2")
    assert path.read_bytes() == original
    assert write_payload(path, output_type, b"3") != original


def test_outputs_of_format_1_are_recognized(tmp_path):
    output_types = {
        "runs/invcnet.onnx": EXPORT,
        "predictions/unet/synthetic_1_00000_segmentation.png": PREDICTED_MASK,
    }
    with tarfile.open(Path(__file__).parents[1] / "compatibility" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, [archive.getmember(f"./{name}") for name in output_types], filter="data")
    (tmp_path / "p.csv").write_bytes(b"1")
    sidecar = "6b86b273ff34fce19d6b804eff5a3f5747ada4eaa22f1d49c01e52ddb7875b4b predictions file\n"
    (tmp_path / ".p.csv.lesionkit-sha256").write_text(sidecar)
    page = b'<meta name="generator" content="lesionkit report">\n<!-- sha256 %s -->\n'
    (tmp_path / "page.html").write_bytes(page % b"16d18906b013474964f95f24e063ed072b20e3894deacd1f1f971fbad2699b7e")
    for name, output_type in (output_types | {"p.csv": TABLE, "page.html": PAGE}).items():
        assert is_unmodified_output(tmp_path / name, output_type), name
