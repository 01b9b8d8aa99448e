"""The cache directory: private to its owner, bounded in size, and safe to share between processes.

An entry is one file, named after a hash of all its inputs, so it is never stale. It is written atomically. Reading
takes no lock; writing and deleting take an exclusive one.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
import PIL

from lesionkit import __version__
from lesionkit.errors import LesionkitError
from lesionkit.utils.files import PARTIAL_SUFFIX, expand_user, write_atomically
from lesionkit.utils.progress import logger

_DEFAULT_LIMIT_GB = 32

_ENTRY_NAME_PATTERN = re.compile(rf"\.?lesionkit-[0-9a-f]{{32}}\.(cache|html)(\.\d+{re.escape(PARTIAL_SUFFIX)})?")
_REMEDY = "Free disk space, or set LESIONKIT_CACHE to a writable directory with enough free space."


def get_cache_directory() -> Path:
    if directory := os.environ.get("LESIONKIT_CACHE"):
        return expand_user(directory).absolute()
    from platformdirs import user_cache_path

    return user_cache_path("lesionkit", appauthor=False)


def get_cache_size() -> int:
    """Return the total size of the entries in bytes."""
    return sum(status.st_size for _, status in _list_entries())


def clear_cache() -> int:
    """Delete every cache entry, and no other file in the cache directory.

    Returns:
        The number of bytes freed.
    """
    if not _list_entries():
        return 0
    with _acquire_write_lock():
        return sum(status.st_size for path, status in _list_entries() if _delete_file(path))


def compute_entry_name(settings: object, sources: Iterable[str | Path | np.ndarray]) -> str:
    """Return a file name that changes with `settings`, the decoder's version, or any file or array in `sources`."""
    digest = hashlib.sha256(repr((settings, __version__, PIL.__version__)).encode())
    for source in sources:
        if isinstance(source, np.ndarray):
            digest.update(repr(source.shape).encode())
            digest.update(np.ascontiguousarray(source).data)
        else:
            digest.update(repr((os.path.abspath(source), _get_file_signature(source))).encode())  # noqa: PTH100
    return f"lesionkit-{digest.hexdigest()[:32]}.cache"


def load_or_create_entry(name: str, size: int, write: Callable[[BinaryIO], object]) -> np.ndarray:
    """Return the `size` bytes of the entry `name` as a read-only memory map. If it is missing, `write` creates it.

    `write` receives a file instead of a memory map, because with a map a full disk would kill the process.
    """
    if size == 0:
        return np.zeros(0, np.uint8)
    path = get_cache_directory() / name
    with suppress(OSError, ValueError):
        return _map_entry(path, size)
    limit = _get_size_limit()
    if size > limit:
        raise LesionkitError(
            f"This data needs {size / 1e9:.3g} GB of cache, and the cache is limited to {limit / 1e9:.3g} GB. "
            "Set LESIONKIT_CACHE_GB to a larger number, or use a smaller input size."
        )
    with _acquire_write_lock():
        with suppress(OSError, ValueError):  # another process may have created it while this one waited
            return _map_entry(path, size)
        _evict_entries(size, limit)
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            write(file)
        return _map_entry(path, size)


def _get_file_signature(path: str | Path) -> tuple[int, ...]:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns  # ctime: copying tools restore mtime


def _map_entry(path: Path, size: int) -> np.ndarray:
    memory_map = np.memmap(path, np.uint8, "r", shape=size)  # raises if the file is shorter
    with suppress(OSError):
        os.utime(path)  # the modification time orders the eviction
    return memory_map


def _get_size_limit() -> float:
    text = os.environ.get("LESIONKIT_CACHE_GB") or _DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if float(text) > 0:
            return float(text) * 1e9
    raise LesionkitError(f"LESIONKIT_CACHE_GB must be a number of gigabytes > 0, such as 50, got {text!r}.")


@contextmanager
def _acquire_write_lock() -> Iterator[None]:
    from filelock import FileLock, Timeout

    directory = get_cache_directory()
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(directory / "lesionkit-cache.lock", mode=0o600)
        try:
            acquired_lock = lock.acquire(timeout=2)
        except Timeout:
            logger.info(f"Waiting for another process that is writing to the cache in {directory}")
            acquired_lock = lock.acquire()
        with acquired_lock:
            yield
    except OSError as error:
        raise LesionkitError(
            f"Cannot write to the cache in {directory}: {error.strerror or error}. {_REMEDY}"
        ) from error


def _list_entries() -> list[tuple[Path, os.stat_result]]:
    """Return the path and status of each entry, least recently used first."""
    files = []
    for path in get_cache_directory().glob("*lesionkit-*"):
        with suppress(FileNotFoundError):
            if _ENTRY_NAME_PATTERN.fullmatch(path.name):
                files.append((path, path.lstat()))
    return sorted(files, key=lambda file: file[1].st_mtime_ns)


def _delete_file(path: Path) -> bool:
    """Delete `path` and return whether that succeeded."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:  # on Windows, while a process has it mapped
        return False
    return True


def _evict_entries(size: int, limit: float) -> None:
    # While the lock is held, a partial file can only come from a killed process.
    files = [file for file in _list_entries() if not (file[0].suffix == PARTIAL_SUFFIX and _delete_file(file[0]))]
    used_bytes = sum(status.st_size for _, status in files)
    available_bytes = shutil.disk_usage(get_cache_directory()).free + used_bytes
    if size > available_bytes:
        raise LesionkitError(
            f"This data needs {size / 1e9:.3g} GB of cache, and the disk of {get_cache_directory()} has space for "
            f"{available_bytes / 1e9:.3g} GB. {_REMEDY}"
        )
    for path, status in files:
        if used_bytes + size > min(limit, available_bytes) and _delete_file(path):
            used_bytes -= status.st_size
