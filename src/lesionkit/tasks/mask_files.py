"""Writing a directory of predicted masks. Only an unmodified predicted mask is ever replaced."""

import io
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath

from lesionkit.data.io.masks import write_mask
from lesionkit.data.io.predicted_masks import MASK_SUFFIX, PREDICTED_MASK
from lesionkit.errors import LesionkitError
from lesionkit.tasks.types import Prediction
from lesionkit.utils.files import PARTIAL_SUFFIX, PRIVATE_MODE, replace_file
from lesionkit.utils.outputs import require_replaceable
from lesionkit.utils.progress import logger
from lesionkit.utils.text import format_truncated_list


def write_masks(
    predictions: Iterable[Prediction], mask_values: Sequence[int], directory: Path, allow_renaming: bool
) -> None:
    """Write the masks to a temporary directory, and move them once every name is known to be available.

    Images that share a stem get longer names if `allow_renaming`, and are refused otherwise.
    """
    if (directory.exists() or directory.suffix.lower() in (".csv", ".png")) and not directory.is_dir():
        raise LesionkitError(f"{directory} is a file name, and this model predicts masks. Give --out a directory.")
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL_SUFFIX, dir=directory) as staging_directory:
        staged: dict[str, Path] = {}
        for index, prediction in enumerate(predictions):
            if prediction.mask is not None:
                require_replaceable(directory / _get_default_name(prediction.image), PREDICTED_MASK)  # fail early
                write_mask(prediction.mask, mask_values, png := io.BytesIO())
                path = staged[prediction.image] = Path(staging_directory, f"{index}.png")
                path.touch(PRIVATE_MODE)
                path.write_bytes(PREDICTED_MASK.append_checksum(png.getvalue()))
        names = assign_mask_names(list(staged))
        if renamed := {image: name for image, name in names.items() if name != _get_default_name(image)}:
            if not allow_renaming:
                images = format_truncated_list(renamed)
                raise LesionkitError(f"These images share an id: {images}. Give only one image for each id.")
            logger.info(f"Masks of images that share a name were renamed: {format_truncated_list(renamed.values())}.")
        for name in names.values():
            require_replaceable(directory / name, PREDICTED_MASK)
        for image, name in names.items():
            replace_file(staged[image], directory / name)


def assign_mask_names(images: Sequence[str]) -> dict[str, str]:
    """Return `<stem>_segmentation.png` for each image. If stems collide, a/x.jpg gets `a_x_jpg_segmentation.png`."""
    images_by_stem = defaultdict(list)
    for image in images:
        images_by_stem[PurePath(image).stem.casefold()].append(image)  # Windows and macOS ignore letter case
    stems, used_stems = {image: PurePath(image).stem for image in images}, set(images_by_stem)
    for colliding in (group for group in images_by_stem.values() if len(group) > 1):
        parts_by_image = {image: Path(image).absolute().parts for image in sorted(colliding)}
        levels = zip(*parts_by_image.values(), strict=False)
        common_depth = next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), -1)
        for image, parts in parts_by_image.items():
            stem = "_".join(parts[common_depth:]).translate(str.maketrans(".:/\\", "____"))
            while stem.casefold() in used_stems:
                stem += "_"
            stems[image] = stem
            used_stems.add(stem.casefold())
    return {image: stem + MASK_SUFFIX for image, stem in stems.items()}


def _get_default_name(image: str) -> str:
    return PurePath(image).stem + MASK_SUFFIX
