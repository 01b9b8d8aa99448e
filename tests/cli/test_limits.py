"""Input over a limit is rejected by a process whose resource limits would not allow reading it."""

import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from lesionkit.utils import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")


def run_check_with_resource_limits(data):
    import resource

    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = ["env", "OMP_NUM_THREADS=1", sys.executable, "-m", "lesionkit", "check", data]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=set_limits)
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def test_ten_gigapixel_image_is_reported_without_decoding(tmp_path):
    for name in ("a/1.png", "a/2.png", "b/3.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.effect_noise((32, 32), 50).save(tmp_path / name)
    content = bytearray((tmp_path / "a/2.png").read_bytes())
    content[16:24] = struct.pack(">II", 100_000, 100_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a/2.png").write_bytes(content)
    output = run_check_with_resource_limits(tmp_path)
    assert "2.png" in output and "80" in output


def test_four_gigabyte_table_is_rejected_without_reading(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "1.png")
    with (tmp_path / "labels.csv").open("w") as table:
        table.write("image,label\n1,a\n")
        table.truncate(2**32)
    output = run_check_with_resource_limits(tmp_path / "labels.csv")
    assert "labels.csv" in output and "limit" in output


def test_table_over_the_row_limit_is_rejected(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "1.png")
    (tmp_path / "labels.csv").write_text("image,label\n" + "1,a\n" * 10 * limits.MAX_TABLE_ROWS)
    assert f"{limits.MAX_TABLE_ROWS:,}" in run_check_with_resource_limits(tmp_path / "labels.csv")
