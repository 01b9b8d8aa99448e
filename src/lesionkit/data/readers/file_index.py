"""Lookup of the file that a table cell names, with or without extension or directory, in any letter case."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from lesionkit.data.class_names import normalize_name
from lesionkit.data.io.listing import IMAGE_SUFFIXES
from lesionkit.data.readers.split_names import infer_split
from lesionkit.errors import LesionkitError

_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")


def _split_path(name: str) -> list[str]:
    return [part.strip() for part in normalize_name(name).replace("\\", "/").split("/") if part != "."] or [""]


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0] if name.endswith(IMAGE_SUFFIXES) else name


def _count_common_directories(cell: list[str], file: list[str]) -> int:
    pairs = list(zip(cell[-2::-1], file[-2::-1], strict=False))
    return next((count for count, (first, second) in enumerate(pairs) if first != second), len(pairs))


def has_same_content(first: str, second: str) -> bool:
    if _split_path(first) == _split_path(second):  # Kaggle has one directory in two letter cases: skip reading both
        return Path(first).stat().st_size == Path(second).stat().st_size
    return filecmp.cmp(first, second, shallow=False)


class FileIndex:
    """An index of files by name. Construction and lookups take time linear in their input."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._parts = {path: _split_path(path) for path in paths}
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_directory: dict[tuple[str, str], list[str]] = defaultdict(list)
        for path, parts in self._parts.items():
            self._by_stem[_get_stem(parts[-1])].append(path)
            self._by_directory["".join(parts[-2:-1]), _get_stem(parts[-1])].append(path)
        self._by_number: dict[str, list[str]] = defaultdict(list)
        for stem in self._by_stem:
            if number := _NUMBER.fullmatch(stem):
                self._by_number[number[1]].append(stem)

    def count_matches(self, cells: list[str]) -> int:
        """Return the number of distinct file names that `cells` match."""
        return len(set(self._match_stems([_split_path(cell) for cell in set(cells)])) - {""})

    def match_files(self, cells: list[str], hints: list[str] | None = None, split: str = "") -> list[str]:
        """Return the file of each cell, or "". Ties go to the directories named in the row's `hints` and in `split`."""
        paths = [_split_path(cell) for cell in cells]
        stems = self._match_stems(paths)
        in_directory = [
            self._by_directory.get((parts[-2], stem), []) if len(parts) > 1 else None
            for parts, stem in zip(paths, stems, strict=True)
        ]
        # If the table's directories exist, a/1.jpg is not b/1.jpg. If none does, they are from another machine.
        use_directory = any(in_directory)
        files = []
        for row, (stem, matches) in enumerate(zip(stems, in_directory, strict=True)):
            candidates = matches if use_directory and matches is not None else self._by_stem.get(stem, [])
            if len(candidates) > 1:
                candidates = [self._select_candidate(cells[row], candidates, hints[row] if hints else "", split)]
            files.append(candidates[0] if candidates else "")
        return files

    def _match_stems(self, paths: list[list[str]]) -> list[str]:
        """Return the matching stem of each path. A number such as 7 also matches 007, unless another path names that.

        Spreadsheets remove leading zeros from ids.
        """
        stems = [_get_stem(parts[-1]) for parts in paths]
        claimed = set(stems)

        def match_number(stem: str) -> str:
            number = _NUMBER.fullmatch(stem)
            matches = self._by_number.get(number[1], []) if number else []
            return matches[0] if len(matches) == 1 and matches[0] not in claimed else ""

        return [stem if stem in self._by_stem else match_number(stem) for stem in stems]

    def _select_candidate(self, cell: str, candidates: list[str], hint: str, split: str) -> str:
        parts, hint_parts = _split_path(cell), set(_split_path(hint))

        def score_path(path: str) -> tuple[int, ...]:
            file = self._parts[path]
            return (
                _count_common_directories(parts, file),
                file[-1] == parts[-1],
                cell.replace("\\", "/").rpartition("/")[2] in path,
                len(hint_parts.intersection(file[:-1])),
                bool(split) and infer_split(*file[-2::-1]) == split,
                not file[-1].endswith(".dcm"),  # ISIC 2020 comes as both JPEG and DICOM
                -len(file) if len(parts) > 1 else 0,
            )

        scores = {path: score_path(path) for path in candidates}
        best = max(scores.values())
        first, *others = (path for path in candidates if scores[path] == best)
        for other in others:
            if not has_same_content(first, other):
                raise LesionkitError(
                    f"'{cell}' could be {first} or {other}, which differ. "
                    "Add each image's directory and extension to the table, or select a directory with --images."
                )
        return first
