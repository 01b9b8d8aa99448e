"""The papers' split protocols. Their data leakage is preserved, so that scores are comparable with the papers'."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lesionkit.config.options import DataOptions
from lesionkit.data.dataset import Dataset
from lesionkit.data.splitting import splits
from lesionkit.data.splitting.split_file import EXCLUDED_SPLIT
from lesionkit.data.splitting.stratification import sample_images
from lesionkit.errors import LesionkitError


@dataclass(frozen=True)
class Protocol:
    summary: str
    layouts: tuple[str, ...]
    classes: tuple[str, ...] = ()
    test_percent: int | None = None  # sampled by image; None for the official split
    single_image_lesions: bool = False  # sample the test images only from lesions that have one image
    validation_fraction: float = 0.15  # of the training images
    task: str = "classify"  # the `--task` value that the protocol implies


PROTOCOLS = {
    "ham10000-828": Protocol(
        "the test set is a stratified 15% of the lesions that have one image",
        ("HAM10000", "ISIC 2018"),
        test_percent=15,
        single_image_lesions=True,
    ),
    "isic2017-mel-nv": Protocol("melanoma versus nevus on the official split", ("ISIC 2017",), ("melanoma", "nevus")),
    "isic2017-seb-nv": Protocol(
        "seborrheic keratosis versus nevus on the official split", ("ISIC 2017",), ("seborrheic_keratosis", "nevus")
    ),
    "isic2019-811": Protocol("8:1:1 by image", ("ISIC 2019",), test_percent=10, validation_fraction=1 / 9),
    "odir-70-30": Protocol(
        "70:30 by image, one label per eye, without class O", ("ODIR",), tuple("NDGCAHM"), test_percent=30
    ),
}


def _get_protocol(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise LesionkitError(f"There is no protocol '{name}'. Choose from: {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]


def apply_protocol_options(name: str, options: DataOptions) -> DataOptions:
    """Return `options` with the task and classes that the protocol `name` implies."""
    protocol = _get_protocol(name)
    has_other_classes = options.classes and set(options.classes) != set(protocol.classes)
    if options.task not in (None, protocol.task) or options.versus_rest or has_other_classes:
        raise LesionkitError(f"The protocol {name} sets task and classes. Omit --task, --classes and --versus-rest.")
    return replace(options, task=protocol.task, classes=protocol.classes)


def split_by_protocol(name: str, dataset: Dataset, groups: np.ndarray, seed: int) -> splits.SplitAssignment:
    protocol = _get_protocol(name)
    if dataset.layout not in protocol.layouts:
        raise LesionkitError(
            f"The protocol {name} is for {protocol.layouts[0]}, and this data's layout is '{dataset.layout}'. "
            "For a grouped split, pass --leak-free to a study, or omit --protocol in other commands."
        )
    split = splits.get_predefined_split(dataset)
    if protocol.test_percent is not None:
        split = _sample_test_split(protocol, protocol.test_percent, dataset, split == "train", seed)
    created = splits.create_holdout(split, dataset, groups, seed, protocol.validation_fraction)
    notes = []
    if "test" in created:
        notes.append("The data lacks the official test set, so this score is not comparable with published ones.")
    if leaked_count := int(splits.find_leaked_images(split, groups).sum()):
        notes.append(f"Data leakage as published: {leaked_count:,} of the images share a group with a held-out image.")
    description = f"Protocol {name}, kept as published despite possible data leakage: {protocol.summary}"
    return splits.SplitAssignment(split, f"{description}{splits.describe_holdout(created, seed)}.", tuple(notes))


def _sample_test_split(protocol: Protocol, percent: int, dataset: Dataset, pool: np.ndarray, seed: int) -> np.ndarray:
    """Return a split with `percent` of the images in `pool` as the test set.

    The papers split only the official training images, which the boolean mask `pool` marks.
    """
    pool = pool if pool.any() else ~pool
    split = np.where(pool, "train", EXCLUDED_SPLIT).astype(object)
    if protocol.single_image_lesions:
        lesions = dataset.rows["lesion"]
        if (lesions == "").all():
            raise LesionkitError("This protocol needs lesion ids. Add HAM10000's metadata or LesionGroupings table.")
        pool = pool & ~lesions.duplicated(keep=False).to_numpy()
    rows = np.flatnonzero(pool)
    if not len(rows):
        raise LesionkitError("This protocol tests on lesions that have one image, and there are none. Omit --protocol.")
    names = dataset.rows["image"].iloc[rows].tolist()
    count = math.ceil(len(rows) * percent / 100)
    split[rows[sample_images(names, dataset.labels[rows].argmax(axis=1), count, seed)]] = "test"
    return split
