"""The layout with one directory per class, optionally with train, val and test directories above or below."""

from collections.abc import Collection
from pathlib import Path

from lesionkit.data.class_names import normalize_name
from lesionkit.data.dataset import TargetType
from lesionkit.data.readers.records import ImageRecord, ParsedDataset, describe_excluded
from lesionkit.data.readers.split_names import SPLIT_WORDS, extract_words, infer_split
from lesionkit.errors import LesionkitError

IMAGE_WORDS = frozenset(("image", "images", "img", "imgs", "input", "photo", "photos", "pictures", "data"))
LAYOUT = "class folders"  # a value that runs store


def get_directory_names(images: list[str], root: Path) -> dict[str, tuple[str, ...]]:
    """Return the directory names of each image below `root`, without those that enclose the whole dataset."""
    directories = {image: Path(image).parts[len(root.parts) : -1] for image in images}
    while len({parts[0] for parts in directories.values() if parts}) == 1 and max(map(len, directories.values())) > 1:
        directories = {image: parts[1:] for image, parts in directories.items()}
    return directories


def _find_split_level(directories: Collection[tuple[str, ...]]) -> int | None:
    """Return the depth, 0 or 1, of the directories that name splits, or None."""
    for level in (0, 1):
        names = {parts[level] for parts in directories if len(parts) > level}
        has_train = any(SPLIT_WORDS.get(normalize_name(name)) == "train" for name in names)
        if has_train or (names and all(map(infer_split, names))):
            return level
    return None


def _is_wrapper_directory(directory: str, split: str) -> bool:
    """Return whether `directory` is generic, like 'images_part_1', or repeats `split`, as unpacked archives do."""
    is_generic = bool(extract_words(directory)) and extract_words(directory) <= IMAGE_WORDS | {"part"}
    return is_generic or bool(split and infer_split(directory) == split)


def find_class_directories(images: list[str], root: Path) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Return the split and the directory names, class first, of each image that is in a class directory."""
    directories = get_directory_names(images, root)
    level = _find_split_level(directories.values())
    locations = {}
    for image, parts in directories.items():
        split = "" if level is None else infer_split(*parts[level : level + 1])
        if level is not None:  # a sibling of the split directories is not a class
            parts = parts[:level] + parts[level + 1 :] if split else ()
        if parts := tuple(part for part in parts if not _is_wrapper_directory(part, split)):
            locations[image] = (split, parts)
    return locations


def read_class_directories(images: list[str], root: Path, group: str | None, target_type: TargetType) -> ParsedDataset:
    locations = find_class_directories(images, root)
    if not locations:
        raise LesionkitError(
            f"Found no labels for the images in {root}. Put each class in its own directory, or add a table with "
            "an image column and a label column (--labels FILE), or a directory of masks (--masks DIRECTORY)."
        )
    subdirectories = {image: parts[1] for image, (_, parts) in locations.items() if len(parts) > 1}
    if len(set(subdirectories.values())) > 1 and not group:
        raise LesionkitError(
            f"The class directories have subdirectories, such as {Path(next(iter(subdirectories))).parent}. If each is "
            "one patient or lesion, pass --group folder to keep its images in one split. If not, pass --group none."
        )
    patients = subdirectories if group == "folder" else {}
    records = [
        ImageRecord(image, (parts[0].strip(),), split=split, patient=patients.get(image, ""))
        for image, (split, parts) in locations.items()
    ]
    unlabeled = [Path(image).name for image in images if image not in locations]
    notes = describe_excluded(unlabeled, "image", "outside the class directories")
    return ParsedDataset(LAYOUT, target_type, records, notes=notes)
