"""Datasets whose images are packed in one file: IDX files, and three benchmarks that are downloaded by name."""

import gzip
import re
import zlib
from pathlib import Path

import numpy as np
import pandas as pd

from lesionkit.config.options import Modality
from lesionkit.data.cache_store import get_cache_directory
from lesionkit.data.dataset import COLUMNS, Dataset, TargetType
from lesionkit.errors import LesionkitError

_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_CIFAR_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
BENCHMARKS = ("fashion-mnist", "cifar10", "svhn")
_IDX_IMAGES = re.compile(r"(.*)images([-.])idx3-ubyte(\.gz)?")

SplitArrays = dict[str, tuple[np.ndarray, np.ndarray]]  # images [N,H,W] or [N,H,W,C] and class indices [N]


def find_idx_files(directory: Path) -> dict[str, Path]:
    """Return the image file of each split, from `directory` or from torchvision's 'raw' subdirectory."""
    files = sorted([*directory.glob("*idx3-ubyte*"), *directory.glob("raw/*idx3-ubyte*")], reverse=True)
    return {
        "test" if re.search("t10k|test", file.name) else "train": file
        for file in files
        if _IDX_IMAGES.fullmatch(file.name) and file.is_file()
    }


def read_idx(files: dict[str, Path]) -> Dataset:
    arrays = {split: _read_idx_pair(file) for split, file in files.items()}
    if len({images.shape[1:] for images, _ in arrays.values()}) > 1:
        raise LesionkitError(f"The images of {files['train']} and {files['test']} differ in size. Use one dataset.")
    # MNIST and Fashion-MNIST have the same file names, so only the directory name distinguishes them.
    is_fashion = "fashion" in "/".join(next(iter(files.values())).parts[-3:]).lower()
    if is_fashion and all(labels.max(initial=0) < len(_FASHION_CLASSES) for _, labels in arrays.values()):
        return _build_dataset("Fashion-MNIST", "upright", arrays, _FASHION_CLASSES)
    return _build_dataset("IDX files", "digits", arrays)


def _read_idx_pair(image_path: Path) -> tuple[np.ndarray, np.ndarray]:
    label_path = image_path.with_name(_IDX_IMAGES.sub(r"\1labels\2idx1-ubyte", image_path.name))
    images = _read_idx_array(image_path, 3)
    labels = _read_idx_array(label_path if label_path.is_file() else Path(f"{label_path}.gz"), 1)
    if len(images) != len(labels):
        raise LesionkitError(f"{image_path} has {len(images):,} images for {len(labels):,} labels. Replace both files.")
    return images, labels


def _read_idx_array(path: Path, dimensions: int) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if file.read(4) != bytes((0, 0, 8, dimensions)):
                raise ValueError("it does not have the header of a uint8 IDX file")
            shape = np.frombuffer(file.read(4 * dimensions), ">u4")
            return np.frombuffer(file.read(), np.uint8).reshape(shape)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise LesionkitError(f"Cannot read {path}: {error}. Download it again.") from error


def read_benchmark(name: str) -> Dataset:
    """Read the benchmark `name`, and download it into the cache directory on first use."""
    from torchvision import datasets

    directory = get_cache_directory() / "downloads"
    arrays: SplitArrays = {}
    try:
        for split in ("train", "test"):
            if name == "svhn":
                source = datasets.SVHN(directory, split=split, download=True)
                arrays[split] = (source.data.transpose(0, 2, 3, 1), source.labels)
            else:
                loader = datasets.CIFAR10 if name == "cifar10" else datasets.FashionMNIST
                source = loader(directory, train=split == "train", download=True)
                arrays[split] = (np.asarray(source.data), np.asarray(source.targets))
    except (OSError, RuntimeError, EOFError) as error:
        cause = " ".join(str(error).split())
        raise LesionkitError(
            f"Could not download {name} ({cause}). Check the network, or copy {directory} from a machine that has it."
        ) from error
    if name == "svhn":
        return _build_dataset("SVHN", "digits", arrays)
    layout, classes = ("CIFAR-10", _CIFAR_CLASSES) if name == "cifar10" else ("Fashion-MNIST", _FASHION_CLASSES)
    return _build_dataset(layout, "upright", arrays, classes)


def _build_dataset(layout: str, modality: Modality, arrays: SplitArrays, names: tuple[str, ...] = ()) -> Dataset:
    arrays = dict(sorted(arrays.items()))
    images = np.concatenate([images for images, _ in arrays.values()])
    targets = np.concatenate([labels for _, labels in arrays.values()])
    present = np.unique(targets)
    rows = dict.fromkeys(COLUMNS, [""] * len(images))
    rows["split"] = [split for split, (_, labels) in arrays.items() for _ in range(len(labels))]
    rows["image"] = [f"{split}/{row:05}" for split, (_, labels) in arrays.items() for row in range(len(labels))]
    return Dataset(
        layout=layout,
        target_type=TargetType.SINGLE_LABEL,
        modality=modality,
        classes=tuple(names[index] if names else str(index) for index in present),
        rows=pd.DataFrame(rows, dtype=str),
        labels=targets[:, None] == present,
        packed_images=images if images.ndim == 4 else images[..., None],
        is_benchmark=True,
    )
