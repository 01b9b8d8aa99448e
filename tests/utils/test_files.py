import os
import stat

import pytest

from lesionkit.utils import files

posix_only = pytest.mark.skipif(os.name == "nt", reason="POSIX permissions")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_replaced_file_keeps_its_mode_and_its_temporary_file_is_private(mode, tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    with files.write_atomically(path, files.SHARED_MODE) as temporary_path:
        temporary_path.write_text("new")
        assert get_mode(temporary_path) == 0o600
    assert (get_mode(path), path.read_text()) == (mode, "new") and path.stat().st_mtime > 0


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="only root can change a file's owner")
def test_replaced_file_keeps_its_owner_and_group(tmp_path):
    path = tmp_path / "file"
    path.touch()
    os.chown(path, 1234, 5678)
    files.write_text(path, "new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@posix_only
def test_replaced_file_is_private_if_its_group_cannot_be_kept(tmp_path, monkeypatch):
    def deny_permission(*arguments):
        raise PermissionError

    path = tmp_path / "file"
    path.touch()
    path.chmod(0o640)
    monkeypatch.setattr(os, "chown", deny_permission)
    files.write_text(path, "new")
    assert (get_mode(path), path.read_text()) == (0o600, "new")
