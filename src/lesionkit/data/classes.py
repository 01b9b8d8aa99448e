"""Selection of a dataset's classes, and their alignment with a model's classes."""

from dataclasses import replace

import numpy as np

from lesionkit.config.options import DataOptions
from lesionkit.data.class_names import REST_CLASS, find_class_index
from lesionkit.data.dataset import Dataset, TargetType
from lesionkit.data.readers.mask_pairs import VALUE_PREFIX
from lesionkit.errors import LesionkitError
from lesionkit.utils.text import format_count, format_truncated_list


def select_classes(dataset: Dataset, options: DataOptions) -> Dataset:
    """Return `dataset` with `options.classes` and `options.versus_rest` applied."""
    if dataset.has_masks:
        if options.classes or options.versus_rest:
            raise LesionkitError("--classes and --versus-rest apply to labels, but the data has masks. Omit them.")
        return dataset
    if options.classes:
        dataset = keep_classes(dataset, sorted(set(_resolve_class_indices(dataset, options.classes, "--classes"))))
        is_selected = dataset.labels.any(axis=1)
        if dataset.target_type is TargetType.SINGLE_LABEL and not is_selected.all():
            note = f"Excluded {format_count(int((~is_selected).sum()), 'image')} of other classes."
            dataset = replace(dataset.take(np.flatnonzero(is_selected)), notes=(*dataset.notes, note))
    if options.versus_rest:
        (index,) = _resolve_class_indices(dataset, (options.versus_rest,), "--versus-rest")
        is_positive = dataset.labels[:, index]
        labels = np.stack([is_positive, ~is_positive], axis=1)
        classes = (dataset.classes[index], REST_CLASS)
        return replace(dataset, target_type=TargetType.SINGLE_LABEL, classes=classes, labels=labels)
    multilabel_images = dataset.rows["image"][dataset.labels.sum(axis=1) > 1]
    if dataset.target_type is TargetType.SINGLE_LABEL and len(multilabel_images):
        raise LesionkitError(
            f"Some images have several labels: {format_truncated_list(multilabel_images)}. Pass --task multilabel "
            "with a model that supports it, or select mutually exclusive classes with --classes."
        )
    return dataset


def keep_classes(dataset: Dataset, indices: list[int]) -> Dataset:
    classes = tuple(dataset.classes[index] for index in indices)
    return replace(dataset, classes=classes, labels=dataset.labels[:, indices])


def _resolve_class_indices(dataset: Dataset, names: tuple[str, ...], option: str) -> list[int]:
    """Return the class index of each of `names`, and rejoin a name that was split at a comma ('Melanoma, NOS')."""
    indices = []
    while names:
        for count in range(len(names), 0, -1):
            index = find_class_index(", ".join(map(str.strip, names[:count])), dataset.classes, dataset.modality)
            if index is not None:
                break
        else:
            choices = format_truncated_list(dataset.classes, 30)
            raise LesionkitError(f"The data has no class '{names[0]}'. Set {option} to one of: {choices}.")
        indices.append(index)
        names = names[count:]
    return indices


def align_classes(dataset: Dataset, classes: tuple[str, ...]) -> Dataset:
    """Return `dataset` with its labels mapped to a model's `classes`, in that order. Aliases of a disease match."""
    classes = tuple(classes)
    if dataset.has_masks:
        return _align_masks(dataset, classes)
    labels = np.zeros((len(dataset), len(classes)), dtype=bool)
    unknown, renamed = [], []
    for name, has_class in zip(dataset.classes, dataset.labels.T, strict=True):
        index = find_class_index(name, classes, dataset.modality, allow_parent=True)
        if index is None:
            unknown += [name] if has_class.any() else []
            continue
        labels[:, index] |= has_class
        if name.casefold() != classes[index].casefold():
            renamed.append(f"{name} as {classes[index]}")
    if unknown:
        raise LesionkitError(
            f"The data has classes that the model lacks: {format_truncated_list(unknown, 30)}. The model has "
            f"{format_truncated_list(classes, 30)}. Rename them to match, or select the model's classes with --classes."
        )
    if classes[-1] == REST_CLASS:
        labels[:, -1] = ~labels[:, :-1].any(axis=1)
    notes = [f"Classes are mapped to the model's: {format_truncated_list(renamed, 30)}."] if renamed else []
    return replace(dataset, classes=classes, labels=labels, notes=(*dataset.notes, *notes))


def _align_masks(dataset: Dataset, classes: tuple[str, ...]) -> Dataset:
    if len(classes) == len(dataset.classes):  # the same classes may be encoded as 0/1/2 or as 0/128/255
        return replace(dataset, classes=classes)
    data_values = dataset.mask_values
    model_values = (0, *(int(name.removeprefix(VALUE_PREFIX)) for name in classes if name.startswith(VALUE_PREFIX)))
    is_subset = len(data_values) > 2 and data_values[0] == 0 and set(data_values) <= set(model_values)
    if is_subset and len(model_values) == len(classes):
        return replace(dataset, classes=classes, mask_values=model_values)
    raise LesionkitError(
        f"The masks have the classes {format_truncated_list(dataset.classes, 30)}, but the model has "
        f"{format_truncated_list(classes, 30)}. Use masks with the same pixel values as the training masks."
    )
