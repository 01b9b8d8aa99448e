"""Layouts that pair images with masks: ISIC's, PH2's directory per lesion, and any two parallel directories."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lesionkit.config.options import Modality
from lesionkit.data.class_names import normalize_name
from lesionkit.data.dataset import TargetType
from lesionkit.data.io.masks import detect_mask_values
from lesionkit.data.readers.class_directories import IMAGE_WORDS, get_directory_names
from lesionkit.data.readers.file_index import has_same_content
from lesionkit.data.readers.records import ImageRecord, ParsedDataset, describe_excluded
from lesionkit.data.readers.split_names import extract_words, infer_split
from lesionkit.errors import LesionkitError

_MASK_WORDS = frozenset(
    ("mask", "masks", "gt", "groundtruth", "truth", "segmentation", "segmentations", "seg", "segs", "label", "labels")
) | {"annotation", "annotations", "manual"}
_ROLE_WORDS = _MASK_WORDS | IMAGE_WORDS
_MASK_AFFIX = re.compile(r"[-_ .](segmentation|mask|seg|gt|label|lesion|manual\d?)$|^(mask|seg|gt|label)[-_ ]")
_IMAGE_AFFIX = re.compile(r"[-_ .](image|img|training|test)$|^(image|img)[-_ ]")
_IGNORED_MASKS = re.compile(r"^isic_\d+_attribute_|^imd\d+_r\d+_label")  # ISIC 2018's task 2, and PH2's color regions
_PUBLIC_ID = re.compile(r"ISIC_\d+|IMD\d{3}")
VALUE_PREFIX = "value "  # the classes of a multi-class mask are named after their pixel values
MASK_LAYOUT = "images and masks"  # a value that runs store


@dataclass(frozen=True)
class ImageFiles:
    images: list[str]
    masks: list[str]
    mask_by_image: dict[str, str]


def partition_files(files: list[str], root: Path, masks: list[str] | None) -> ImageFiles:
    """Partition `files` into images and masks. If `masks` is None, names identify them, provided that some pair up."""
    files = [file for file in files if not _IGNORED_MASKS.match(_get_stem(file))]
    is_explicit = masks is not None
    if masks is None:
        directories = get_directory_names(files, root)
        if len(set(directories.values())) == 1:  # a directory that holds all files does not distinguish them
            directories = dict.fromkeys(files, ())
        masks = [file for file in files if _is_mask_directory(directories[file]) or _MASK_AFFIX.search(_get_stem(file))]
        names = {name for file in masks for name in directories[file]}
        is_explicit = any(set() < extract_words(name) <= {"mask", "masks"} for name in names)
    images = sorted(set(files) - set(masks))
    pairs = _pair_files(images, masks)
    return ImageFiles(images, masks, pairs) if pairs or (is_explicit and images) else ImageFiles(files, [], {})


def _get_stem(file: str) -> str:
    return normalize_name(file.replace("\\", "/").rpartition("/")[2].rpartition(".")[0])


def _is_mask_directory(directories: tuple[str, ...]) -> bool:
    """Return whether the innermost of `directories` that mentions masks or images mentions masks."""
    for name in reversed(directories):
        if extract_words(name) & _ROLE_WORDS:
            return bool(extract_words(name) & _MASK_WORDS)
    return False


def _get_pair_key(file: str) -> str:
    return _IMAGE_AFFIX.sub("", _MASK_AFFIX.sub("", re.sub(r"\.(jpe?g|png|bmp|tiff?)$", "", _get_stem(file))))


def _get_scope(file: str) -> tuple[str, ...]:
    """Return the directory names that an image and its mask have in common, such as the split or the patient."""
    names = [name for name in Path(file).parts[:-1] if infer_split(name) or not extract_words(name) & _ROLE_WORDS]
    return tuple(infer_split(name) or normalize_name(name) for name in names)


def _pair_files(images: list[str], masks: list[str]) -> dict[str, str]:
    """Return the mask of each image that has one.

    Files with the same name pair up within their scope. If none does, all must be duplicates of one pair.
    """
    mask_by_image = {}
    for named_images, named_masks in _group_files(images, masks, _get_pair_key) if masks else ():
        is_ambiguous = len(named_images) + len(named_masks) > 2
        scopes = _group_files(named_images, named_masks, _get_scope) if is_ambiguous else []
        for scope_images, scope_masks in scopes or [(named_images, named_masks)]:
            mask_by_image[_get_unique_file(scope_images)] = _get_unique_file(scope_masks)
    return mask_by_image


def _group_files(images: list[str], masks: list[str], key: Callable[[str], object]) -> list[tuple[list[str], ...]]:
    """Return the images and the masks for each value of `key` that both an image and a mask have."""
    groups: dict[object, tuple[list[str], ...]] = defaultdict(lambda: ([], []))
    for index, files in enumerate((images, masks)):
        for file in files:
            groups[key(file)][index].append(file)
    return [group for group in groups.values() if all(group)]


def _get_unique_file(files: list[str]) -> str:
    if not all(has_same_content(files[0], other) for other in files[1:]):
        raise LesionkitError(
            f"{files[0]} and {files[-1]} differ but have the same name, so images and masks cannot be paired. "
            "Select the directories with --images and --masks, or rename one of the files."
        )
    return files[0]


def read_mask_pairs(files: ImageFiles, root: Path) -> ParsedDataset:
    if not files.mask_by_image:
        raise LesionkitError(
            f"No mask matches an image: the masks look like '{Path(files.masks[0]).name}' and the images like "
            f"'{Path(files.images[0]).name}'. Name each mask after its image, with or without '_mask' at the end."
        )
    stems = {image: Path(image).stem for image in files.mask_by_image}
    is_public = all(map(_PUBLIC_ID.fullmatch, stems.values()))
    is_ph2 = is_public and all(stem.startswith("IMD") for stem in stems.values())
    records = [
        ImageRecord(
            image,
            image=stems[image] if is_public else "",
            mask=mask,
            lesion=stems[image] if is_ph2 else "",
            split=infer_split(*Path(image).relative_to(root).parts[:-1]),
        )
        for image, mask in sorted(files.mask_by_image.items())
    ]
    values = detect_mask_values([record.mask for record in records])
    classes = ["lesion"] if len(values) == 2 else [f"{VALUE_PREFIX}{value}" for value in values[1:]]
    used = set(files.mask_by_image.values())
    notes = describe_excluded([Path(m).name for m in files.masks if m not in used], "mask", "without an image")
    if values[0] > values[-1]:
        notes.append(f"The value {values[0]} surrounds the masks, so it is read as the background.")
    year = re.search(r"ISIC\W?(20\d\d)", Path(records[0].mask).parent.name)
    layout = "PH2" if is_ph2 else f"ISIC {year[1]}" if is_public and year else MASK_LAYOUT
    modality: Modality | None = "skin" if is_public else None
    return ParsedDataset(layout, TargetType.MASK, records, modality, ("background", *classes), values, notes)
