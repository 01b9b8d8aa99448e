"""Atomic file writes, and the permissions of the files and directories that lesionkit creates."""

import os
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
PRIVATE_MODE = 0o600  # for anything that can hold patient ids, image names or images
SHARED_MODE = 0o666  # less the umask


@contextmanager
def write_atomically(path: Path, mode: int = PRIVATE_MODE) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block ends without an error.

    A new file gets `mode`, less the umask. An existing file keeps its permissions.
    """
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        temporary_path.unlink(missing_ok=True)
        temporary_path.touch(PRIVATE_MODE if path.exists() else mode, exist_ok=False)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        replace_file(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, with the owner, group, mode and ACL of any file that it replaces."""
    if target.exists():
        with suppress(OSError):  # `source` then stays private: the same mode could admit another group
            if sys.platform != "win32":
                status = target.stat()
                os.chown(source, -1, status.st_gid)
                with suppress(OSError):  # only root can change the owner
                    os.chown(source, status.st_uid, -1)
            shutil.copystat(target, source)
            os.utime(source)
    source.replace(target)


def write_bytes(path: Path, content: bytes, mode: int = PRIVATE_MODE) -> None:
    with write_atomically(path, mode) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def expand_user(path: str | Path) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, treat `~name` as a file name if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def make_private_directory(path: Path) -> None:
    """Create `path` for its owner only, or restrict an existing directory to its owner."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # another user's directory, such as a mounted volume: its files are still private
        path.chmod(stat.S_IMODE(path.stat().st_mode) & ~0o077)
