"""Listing of the image files in a directory.

The server sends the patterns below to its page, which applies them to dropped directories. They must therefore mean
the same in Python and in JavaScript: `.` matches any character, and names are matched whole and in lower case.
"""

import os
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from lesionkit.errors import LesionkitError
from lesionkit.utils.text import format_truncated_list

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    *(".avif", ".jp2", ".heic", ".heif", ".dcm", ".dicom"),
)
# Thumbnail caches, recycle bins, snapshots and indexes of operating systems, network storage and DICOM media.
SYSTEM_NAME_PATTERN = (
    r"__macosx|__pycache__|thumbs\.db|\$recycle\.bin|system volume information|lost\+found|dicomdir"
    r"|@eadir|#recycle|#snapshot|@__thumb|@recycle|@recently-snapshot"
)
IGNORED_NAME_PATTERN = rf"{SYSTEM_NAME_PATTERN}|(?:\.|~\$).*|.*_superpixels\.png"
# Camera raw files and thumbnail sidecars have a TIFF or JPEG signature, but decode to a thumbnail or not at all.
EXCLUDED_SUFFIXES = (
    *(".3fr", ".arw", ".cr2", ".dcr", ".dng", ".erf", ".fff", ".iiq", ".kdc", ".mef", ".mos", ".nef", ".nrw"),
    *(".pef", ".sr2", ".srf", ".srw", ".thm"),
)
SIGNATURE_BYTES = 132
# Matched at the start of a file's first SIGNATURE_BYTES bytes, decoded as Latin-1.
SIGNATURE_PATTERN = "|".join(
    (
        r"\xff\xd8\xff",  # JPEG
        r"\x89PNG\r\n",
        r"GIF8[79]a",
        r"BM.{12}[\x0c-\x7c]\x00{3}",  # BMP, with its header size: "BM" alone also starts text files
        r"II[*+]\x00|MM\x00[*+]",  # TIFF and BigTIFF
        r"RIFF.{4}WEBP",
        r"P[1-6](?:[ \t\r\n]|#[^\n]*\n)+[0-9]+[ \t\r\n]+[0-9]+[ \t\r\n]",  # Netpbm, with its width and height
        r".{4}ftyp(?:avi[fs]|hei[cxms]|hev[cx]|mif1|msf1)",  # AVIF and HEIF
        r"\x00{3}\x0cjP  |\xff\x4f\xff\x51",  # JPEG 2000
        r".{128}DICM",
    )
)


@dataclass
class ImageListing:
    """Each scanned file is in exactly one of the two lists."""

    images: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)


def list_images(directory: Path | str) -> list[Path]:
    """Return the files below `directory` that have an image suffix, sorted. No file is opened."""
    file_paths, _ = _walk_directory(directory)
    return _sort_paths(path for path in file_paths if path.lower().endswith(IMAGE_SUFFIXES))


def scan_paths(paths: Paths) -> ImageListing:
    """List the files in `paths`, which all count as images, and those below the directories in `paths`, each once."""
    input_paths = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    images: dict[Path, None] = {}
    skipped: dict[Path, None] = {}
    for path in input_paths:
        if not path.is_dir():
            listing = ImageListing(images=[path])
        elif re.fullmatch(SYSTEM_NAME_PATTERN, path.name.lower()):  # a shell glob passes these directories too
            listing = ImageListing(skipped=_sort_paths(_list_ignored_files(str(path))))
        elif not (listing := _scan_directory(path)).images:
            raise _make_no_images_error([path])
        images |= dict.fromkeys(listing.images)
        skipped |= dict.fromkeys(listing.skipped)
    if input_paths and not images:
        raise _make_no_images_error(input_paths)
    return ImageListing(list(images), [path for path in skipped if path not in images])


def _make_no_images_error(directories: list[Path]) -> LesionkitError:
    names = format_truncated_list(directories)
    return LesionkitError(f"There are no images in {names}. Pass image files, or a directory that contains some.")


def _scan_directory(directory: Path) -> ImageListing:
    """Partition all files below `directory` into images, recognised by suffix or signature, and skipped files."""
    file_paths, ignored_paths = _walk_directory(directory)
    image_paths = set(filter(_is_image_file, file_paths))
    skipped_paths = [path for path in file_paths if path not in image_paths]
    skipped_paths += [file_path for path in ignored_paths for file_path in _list_ignored_files(path)]
    return ImageListing(_sort_paths(image_paths), _sort_paths(skipped_paths))


def _is_image_file(path: str) -> bool:
    if path.lower().endswith(IMAGE_SUFFIXES):
        return True
    if path.lower().endswith(EXCLUDED_SUFFIXES) or not Path(path).is_file():  # opening a named pipe would block
        return False
    try:
        with Path(path).open("rb") as file:
            header = file.read(SIGNATURE_BYTES)
    except OSError:  # it may be an image, so it gets an error row with the cause
        return True
    return re.match(SIGNATURE_PATTERN, header.decode("latin-1"), re.DOTALL) is not None


def _walk_directory(directory: Path | str) -> tuple[list[str], list[str]]:
    """Return the file paths, and the paths of the entries with ignored names. Each real directory is visited once."""
    file_paths: list[str] = []
    ignored_paths: list[str] = []
    visited: set[str] = set()
    queue = deque([os.fspath(directory)])
    while queue:
        current = queue.popleft()
        real_path = os.path.realpath(current)
        if real_path in visited:
            continue
        visited.add(real_path)
        for entry in _list_entries(current):
            if re.fullmatch(IGNORED_NAME_PATTERN, entry.name.lower(), re.DOTALL):
                ignored_paths.append(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112
                # Symlinks go last, so that a directory is listed under its own name. One to an ancestor is a cycle.
                if not Path(real_path).is_relative_to(os.path.realpath(entry)):
                    queue.append(entry.path)
            elif entry.is_dir(follow_symlinks=False):
                queue.appendleft(entry.path)
            else:
                file_paths.append(entry.path)
    return file_paths, ignored_paths


def _list_entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError as error:
        raise LesionkitError(f"Cannot list {directory}: {error.strerror}. Check the path and permissions.") from error


def _list_ignored_files(path: str) -> list[str]:
    """Return the files below `path`. A file, a symlink and a directory that cannot be listed each count as one."""
    if Path(path).is_symlink():
        return [path]
    unlisted_paths: list[str] = []
    tree = os.walk(path, onerror=lambda error: unlisted_paths.append(error.filename))
    return [str(Path(parent, name)) for parent, _, names in tree for name in names] + unlisted_paths


def _sort_paths(paths: Iterable[str]) -> list[Path]:
    return [Path(path) for path in sorted(paths, key=lambda path: path.replace(os.sep, "\0"))]
