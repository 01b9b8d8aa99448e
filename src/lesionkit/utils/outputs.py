"""Recognition of lesionkit's own output files by a checksum. Only an unmodified output is ever overwritten."""

import hashlib
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lesionkit.errors import LesionkitError
from lesionkit.utils.files import PRIVATE_MODE, write_atomically, write_text

_SIDECAR_SUFFIX = ".lesionkit-sha256"
_HEADER_BYTES = 512
_MARKER_BYTES = 8

type Content = bytes | memoryview


@dataclass(frozen=True)
class OutputType:
    """A type of output file, and where it stores its checksum.

    Attributes:
        description: The noun for messages. A sidecar stores it too, so one type never overwrites another.
        encode_checksum: Returns the fixed-length bytes that embed the checksum of the preceding content. Their first
            8 bytes are a constant marker. If None, as for CSV, a hidden sidecar file holds the checksum.
        footer_length: The number of bytes that follow an embedded checksum.
        signature: Bytes that occur in the file's header.
        mode: The permissions of a new file.
    """

    description: str
    encode_checksum: Callable[[Content], bytes] | None = None
    footer_length: int = 0
    signature: bytes = b""
    mode: int = PRIVATE_MODE

    def append_checksum(self, content: bytes) -> bytes:
        assert self.encode_checksum is not None
        offset = len(content) - self.footer_length
        return content[:offset] + self.encode_checksum(content[:offset]) + content[offset:]

    def strip_checksum(self, content: Content) -> Content | None:
        """Return the bytes that the embedded checksum covers, or None if that checksum is missing or wrong."""
        assert self.encode_checksum is not None
        template, end = self.encode_checksum(b""), len(content) - self.footer_length
        body = memoryview(content)[: max(0, end - len(template))]
        checksum, header = bytes(content[len(body) : end]), bytes(body[:_HEADER_BYTES])
        if self.signature not in header or not checksum.startswith(template[:_MARKER_BYTES]):
            return None  # without hashing a foreign file, which may be very large
        return body if checksum == self.encode_checksum(body) else None


class OverwriteError(LesionkitError):
    """An existing file is not an unmodified earlier output."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(
            f"{path} exists and {reason}, so it is not overwritten. Move or delete it, or give another --out."
        )


def is_unmodified_output(path: Path, output_type: OutputType) -> bool:
    """Return whether `path` is an output of `output_type` that still matches its checksum."""
    if not path.is_file() or not path.stat().st_size:
        return False
    if output_type.encode_checksum is None:
        sidecar = _get_sidecar_path(path)
        return sidecar.is_file() and _compute_entry(path, output_type).encode() in sidecar.read_bytes().splitlines()
    with path.open("rb") as file:
        return output_type.strip_checksum(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))) is not None


def require_replaceable(path: Path, output_type: OutputType) -> None:
    """Raise `OverwriteError` unless `path` is missing, empty, or an unmodified output of `output_type`."""
    if not path.exists(follow_symlinks=False):
        return
    if path.is_symlink() or not path.is_file():
        raise OverwriteError(path, "is a directory" if path.is_dir() else "is not a regular file")
    if not path.stat().st_size or is_unmodified_output(path, output_type):
        return
    sidecar, description = _get_sidecar_path(path), output_type.description
    if output_type.encode_checksum is None and not sidecar.is_file():
        raise OverwriteError(path, f"has no checksum file {sidecar.name} to show that it is an unedited {description}")
    raise OverwriteError(path, f"was edited after lesionkit wrote it, or is not a {description}")


@contextmanager
def write_output(path: Path, output_type: OutputType) -> Iterator[Path]:
    """Yield a temporary file that replaces `path`, if it has the same content or passes `require_replaceable`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path, output_type.mode) as temporary_path:
        yield temporary_path
        has_same_size = path.is_file() and path.stat().st_size == temporary_path.stat().st_size
        is_same = has_same_size and _compute_entry(path, output_type) == _compute_entry(temporary_path, output_type)
        if not is_same or path.is_symlink():
            require_replaceable(path, output_type)
        if output_type.encode_checksum is None:
            # Both checksums are stored, so either file is recognized after a crash before the rename.
            entries = {_compute_entry(file, output_type) for file in (temporary_path, path) if file.is_file()}
            write_text(_get_sidecar_path(path), "".join(f"{entry}\n" for entry in sorted(entries)))


def _get_sidecar_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{_SIDECAR_SUFFIX}")


def _compute_entry(path: Path, output_type: OutputType) -> str:
    with path.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()} {output_type.description}"
