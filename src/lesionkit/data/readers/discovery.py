"""Detection of a directory's layout, and dispatch to its reader."""

import os
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

from lesionkit.config.options import DataOptions
from lesionkit.data.class_names import normalize_name
from lesionkit.data.dataset import Dataset, TargetType
from lesionkit.data.io.listing import IMAGE_SUFFIXES, list_images
from lesionkit.data.io.predicted_masks import MASK_SUFFIX, PREDICTED_MASK
from lesionkit.data.io.tables import IMAGE_HEADERS, Table, read_tables
from lesionkit.data.readers import class_directories, columns, label_tables, metadata, odir, packed
from lesionkit.data.readers.file_index import FileIndex
from lesionkit.data.readers.mask_pairs import MASK_LAYOUT, ImageFiles, partition_files, read_mask_pairs
from lesionkit.data.readers.records import ParsedDataset, build_dataset, describe_excluded
from lesionkit.data.readers.sheets import Sheet, create_no_match_error, find_table_files, match_table
from lesionkit.data.splitting.split_file import is_run_split
from lesionkit.errors import LesionkitError
from lesionkit.utils.files import expand_user
from lesionkit.utils.outputs import is_unmodified_output
from lesionkit.utils.text import format_truncated_list


def read_dataset(data: str | Path, options: DataOptions, target_types: Set[TargetType]) -> Dataset:
    """Read the labels or pair the masks of `data`, for one of `target_types`. No image is opened."""
    if normalize_name(str(data)) in packed.BENCHMARKS and not Path(data).exists():
        return _adapt_target_type(packed.read_benchmark(normalize_name(str(data))), target_types)
    path = _resolve_path(data, Path(), f"Pass a directory, a label table, or one of {', '.join(packed.BENCHMARKS)}.")
    directory, table_path = (path, None) if path.is_dir() else (path.parent, path)
    if (not table_path or "ubyte" in path.name) and (idx_files := packed.find_idx_files(directory)):
        return _adapt_target_type(packed.read_idx(idx_files), target_types)
    if table_path and path.name.lower().endswith((*IMAGE_SUFFIXES, ".zip", ".tar", ".gz", ".7z", ".rar")):
        raise LesionkitError(f"{data} is neither a directory nor a label table. Unpack it, or pass its directory.")
    if options.labels and options.labels != "none":
        table_path = _resolve_path(options.labels, directory, "Set --labels to a CSV file or a workbook.")
    root = _find_image_root(directory, table_path, options)
    files, predicted_masks = _find_files(root, directory, options)
    paths = find_table_files(directory) if path == directory else find_table_files(directory, depth=1)
    if table_path:
        paths = list(dict.fromkeys([table_path, *paths, *find_table_files(table_path.parent, depth=1)]))
    sheets, lookups, errors, run_splits = _read_sheets(paths, files.images)
    if table_path in errors:
        raise errors[table_path]

    candidates = [sheet for sheet in sheets if table_path in (None, sheet.table.path) and options.labels != "none"]
    labeled_sheets = label_tables.select_label_sheets(candidates, options)
    if _should_use_masks(files, bool(labeled_sheets), table_path is not None, options, target_types):
        parsed = read_mask_pairs(files, root)
    elif labeled_sheets:
        if not (table_path or options.target):
            _check_label_source(labeled_sheets[0], files.images, root, options)
        parsed = label_tables.read_sheets(labeled_sheets, root, options, target_types)
    else:
        if candidates and options.target:
            candidates[0].table.require_header(options.target, "--target")
        if candidates and (table_path or not class_directories.find_class_directories(files.images, root)):
            raise columns.create_no_label_error(candidates[0].table)
        if options.labels != "none":
            _check_no_table_expected(table_path, errors, options.target)
        target_type = TargetType.SINGLE_LABEL if TargetType.SINGLE_LABEL in target_types else TargetType.MULTI_LABEL
        parsed = class_directories.read_class_directories(files.images, root, options.group, target_type)
    _check_group_column(sheets, parsed.layout, options)
    metadata.add_metadata(parsed.records, list(dict.fromkeys([*labeled_sheets, *sheets])), options.group)
    metadata.add_patients_by_lesion(parsed.records, lookups)
    if not any(record.split for record in parsed.records):
        metadata.add_listed_splits(parsed.records, directory)
    parsed.notes += describe_excluded(predicted_masks, "mask", "that lesionkit predicted")
    parsed.notes += _describe_unused_images(files.images, labeled_sheets, parsed)
    parsed.notes += [f"Did not use {path.name}. {error}" for path, error in errors.items() if not table_path]
    parsed.notes += [f"{path.name} is a run's split, which is used only with --split." for path in run_splits]
    return build_dataset(parsed, root)


def _resolve_path(name: str | Path, directory: Path, remedy: str) -> Path:
    """Resolve `name` as given, or else below `directory`. Symlinks are kept, since their names may be the labels."""
    for path in (expand_user(name), directory / name):
        if path.exists():
            return Path(os.path.normpath(path.absolute()))
    raise LesionkitError(f"{name} does not exist. {remedy}")


def _adapt_target_type(dataset: Dataset, target_types: Set[TargetType]) -> Dataset:
    if target_types == {TargetType.MASK}:
        raise LesionkitError(f"{dataset.layout} has no masks. Choose a classifier, or other data.")
    return dataset if TargetType.SINGLE_LABEL in target_types else replace(dataset, target_type=TargetType.MULTI_LABEL)


def _find_image_root(directory: Path, table: Path | None, options: DataOptions) -> Path:
    """Return --images, or else `directory`, unless the paths in `table` point outside it."""
    if options.images:
        return _resolve_path(options.images, directory, "Set --images to a directory.")
    cells = {cell for sheet in (read_tables(table) if table else ()) for cell in sheet.get_column(*IMAGE_HEADERS)}
    names = {cell.replace("\\", "/").rpartition("/")[0] for cell in cells if cell}
    existing = [Path(os.path.normpath(directory / name)) for name in names if os.path.isdir(directory / name)]  # noqa: PTH112
    if all(path.is_relative_to(directory) for path in existing) or len({path.anchor for path in existing}) > 1:
        return directory
    return Path(os.path.commonpath(existing))


def _find_files(root: Path, directory: Path, options: DataOptions) -> tuple[ImageFiles, list[str]]:
    """Return the images and masks, and the names of masks that `predict` wrote, which only --masks makes targets."""
    paths = list_images(root)
    predicted = {p for p in paths if p.name.endswith(MASK_SUFFIX) and is_unmodified_output(p, PREDICTED_MASK)}
    files = [str(path) for path in paths if path not in predicted]
    if not files:
        raise LesionkitError(f"There are no images in {root}. Unpack any archive, or set --images to their directory.")
    masks = None
    if options.masks:
        masks = list(map(str, list_images(_resolve_path(options.masks, directory, "Set --masks to a directory."))))
        if not masks or set(files) <= set(masks):
            raise LesionkitError(f"--masks {options.masks} must be a directory of masks, without the images.")
    return partition_files(files, root, masks), [] if masks else sorted(path.name for path in predicted)


def _read_sheets(
    paths: list[Path], images: list[str]
) -> tuple[list[Sheet], list[Table], dict[Path, LesionkitError], list[Path]]:
    """Read the tables at `paths` and match their rows with `images`.

    Returns:
        The tables that name images; those that name none; the error of each probable label table that is unusable;
        and the paths of runs' split files, which must not override the dataset's official split.
    """
    index = FileIndex(images if paths else ())
    sheets: list[Sheet] = []
    lookups: list[Table] = []
    errors, run_splits = {}, []
    for path in paths:
        try:
            tables = [odir.expand_eye_rows(table) for table in read_tables(path)]
        except LesionkitError as error:
            errors[path] = error
            continue
        if len(tables) == 1 and is_run_split(tables[0]):
            run_splits.append(path)
            continue
        tables = [table for table in tables if not table.has_columns("image", "prediction")]  # the output of `predict`
        matches = [match_table(table, index) for table in tables]
        lookups += [table for table, sheet in zip(tables, matches, strict=True) if not sheet]
        sheets += filter(None, matches)
        if not any(matches) and (label_table := next(filter(_can_hold_labels, tables), None)):
            errors[path] = create_no_match_error(label_table, images[0])
    return sheets, lookups, errors, run_splits


def _can_hold_labels(table: Table) -> bool:
    return table.find_header(*IMAGE_HEADERS) is not None or any(map(columns.is_label_header, table.columns))


def _should_use_masks(
    files: ImageFiles, has_labels: bool, is_table_given: bool, options: DataOptions, target_types: Set[TargetType]
) -> bool:
    needs_masks = target_types == {TargetType.MASK}
    if needs_masks and not files.masks:
        raise LesionkitError("Segmentation needs masks, and none were found. Pass --masks, or choose a classifier.")
    if TargetType.MASK not in target_types or not files.masks:
        return False
    if needs_masks or options.masks or not has_labels:
        return True
    if is_table_given or options.target or options.classes or options.versus_rest:
        return False
    raise LesionkitError("The data has both diagnoses and masks. Pass --task classify or --task segment, or a --model.")


def _check_label_source(sheet: Sheet, images: list[str], root: Path, options: DataOptions) -> None:
    """Raise an error if the only label candidate, such as 'skin type', disagrees with the class directories."""
    if label_tables.detect_format(sheet.table):
        return
    header, *others = columns.find_label_candidates(sheet, options)
    if others or columns.is_label_header(header):
        return
    names = {normalize_name(parts[0]) for _, parts in class_directories.find_class_directories(images, root).values()}
    if len(names) > 1 and names != set(map(normalize_name, sheet.table.columns[header])):
        raise LesionkitError(
            f"The label could be the column '{header}' of {sheet.table.path.name}, or the directory name "
            f'({format_truncated_list(sorted(names))}). Pass --target "{header}" or --labels none, respectively.'
        )


def _check_no_table_expected(path: Path | None, errors: dict[Path, LesionkitError], target: str | None) -> None:
    """Raise an error instead of using directory names as classes if a table was intended to provide the labels."""
    if path:
        raise LesionkitError(f"{path.name} has no labelled images. Add rows under the headers 'image' and 'label'.")
    if errors:
        raise next(iter(errors.values()))
    if target:
        raise LesionkitError(f"--target {target} names a column, but no table names these images. Pass --labels.")


def _check_group_column(sheets: list[Sheet], layout: str, options: DataOptions) -> None:
    if not options.group:
        for sheet in sheets if layout in (class_directories.LAYOUT, MASK_LAYOUT) else ():
            columns.check_unassigned_ids(sheet, options, ())
        return
    if options.group == "none" or (options.group, layout) == ("folder", class_directories.LAYOUT):
        return
    if not sheets:
        raise LesionkitError(f"--group {options.group} names a column, but no table names these images. Add one.")
    if not any(sheet.table.has_columns(options.group) for sheet in sheets):
        sheets[0].table.require_header(options.group, "--group")


def _describe_unused_images(images: list[str], sheets: list[Sheet], parsed: ParsedDataset) -> list[str]:
    """Return a note on the unused images, except second instances of used ones, which Kaggle's archives contain."""
    if parsed.layout == class_directories.LAYOUT:
        return []
    has_masks = parsed.target_type is TargetType.MASK
    used = {record.path for record in parsed.records} if has_masks else {f for sheet in sheets for f in sheet.files}
    unused = [Path(image) for image in images if image not in used]
    if unused and parsed.modality:  # a public dataset's ids are unique
        stems = {Path(file).stem for file in used}
        unused = list({path.stem: path for path in unused if path.stem not in stems}.values())
    return describe_excluded([path.name for path in unused], "image", f"without a {'mask' if has_masks else 'row'}")
