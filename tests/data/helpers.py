"""Small generated images and tables, and shortcuts that load them, for the tests of layouts and splits."""

import zlib

import numpy as np
import pandas as pd
from PIL import Image

from lesionkit.config.options import DataOptions, SplitOptions
from lesionkit.data.dataset import Dataset, TargetType
from lesionkit.data.loading import load_data, load_split
from lesionkit.tasks.registry import get_target_types

IMAGE_SIZE = 80  # smaller images are detected as the modality "upright"


def write_images(directory, *names, content=None):
    """Write a random image for each of `names`. Images are duplicates only if they have the same `content` key."""
    for name in names:
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(zlib.crc32((content or name).encode()))
        Image.fromarray(rng.integers(0, 256, (20, 20, 3), np.uint8)).resize((IMAGE_SIZE, IMAGE_SIZE)).save(path)


def write_mask_images(directory, *names, values=(255,)):
    pixels = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    for index, value in enumerate(values):
        pixels[8 + 8 * index : 40, 8:40] = value
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / name)


def write_lines(path, *lines, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\n" for line in lines).encode(encoding))
    return path


def create_dataset(paths, masks=(), **fields):
    """Return an unlabeled dataset of the image files `paths`, with `masks` if there are any."""
    rows = pd.DataFrame({"path": list(map(str, paths)), "mask": list(map(str, masks)) or ""})
    target_type = TargetType.MASK if masks else TargetType.SINGLE_LABEL
    return Dataset("test", target_type, "skin", (), rows, np.zeros((len(rows), 0), bool), **fields)


def load_directory(data, tasks=None, strict=True, **options):
    return load_data(data, DataOptions(**options), get_target_types(tasks) if tasks else get_target_types(), strict)


def split_directory(data, strict=True, group=None, **split_options):
    return load_split(data, DataOptions(group=group), SplitOptions(**split_options), get_target_types(), strict)


def get_labels(dataset):
    """Return each image's classes, joined by '+'."""
    classes = np.array(dataset.classes)
    return {image: "+".join(classes[row]) for image, row in zip(dataset.rows["image"], dataset.labels, strict=True)}


def get_column(dataset, name):
    return dict(zip(dataset.rows["image"], dataset.rows[name], strict=True))


def join_notes(loaded):
    return " ".join(loaded.dataset.notes)
