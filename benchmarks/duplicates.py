"""Recall, false positives and speed of duplicate detection.

    LESIONKIT_DATA=/path/to/data python benchmarks/duplicates.py

The directory holds ham10000/, odir/, isic2017/ and label-files/ham10000-duplicate-pairs.csv.
"""

import argparse
import os
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from lesionkit.data.dataset import Dataset, TargetType
from lesionkit.data.io.listing import list_images
from lesionkit.data.scan import scan_dataset
from lesionkit.data.splitting.duplicates import find_duplicates, label_components, match_duplicates

TRANSFORMS = ("renamed", "resized", "recompressed", "flipped", "rotated", "combined")
ODIR_PAIRS = [(f"{a}_{eye}", f"{b}_{eye}") for a, b in ((352, 973), (2487, 3185)) for eye in ("left", "right")]
ISIC_2017_PAIRS = [("ISIC_0012127", "ISIC_0012970"), ("ISIC_0012290", "ISIC_0013594")]


def write_duplicate(original: Path, transform: str, duplicate: Path, rng: np.random.Generator) -> None:
    """Save a duplicate at 0.4 to 2 times the size (half of them as a square), and at JPEG quality 30 to 90."""
    if transform == "renamed":
        duplicate.write_bytes(original.read_bytes())
        return
    image = Image.open(original).convert("RGB")
    if transform in ("resized", "combined"):
        width, height = np.array(image.size) * 0.4 * 5 ** rng.random()
        size = (round(width), round(rng.choice([width, height])))
        image = image.resize(size, Image.Resampling(rng.integers(6)))
    if transform == "flipped" or (transform == "combined" and rng.random() < 0.5):
        image = image.transpose(Image.Transpose(rng.integers(2)))
    if transform in ("rotated", "combined"):
        image = image.rotate(90 * rng.integers(1, 4), expand=True)
    image.save(duplicate, quality=int(rng.integers(30, 91)) if transform in ("recompressed", "combined") else 75)


def compute_hashes(paths: list[Path]) -> np.ndarray:
    rows = pd.DataFrame({"path": [str(path) for path in paths]})
    dataset = Dataset("benchmark", TargetType.SINGLE_LABEL, "skin", (), rows, np.zeros((len(rows), 0), bool))
    return scan_dataset(dataset).perceptual_hashes


def benchmark_dataset(
    name: str, paths: list[Path], ids: list[str], known_pairs: list[tuple[str, str]], seed: int
) -> np.ndarray:
    """Print the results for one dataset, and return its hashes. `ids` holds each image's lesion or patient."""
    start_time = time.perf_counter()
    hashes = compute_hashes(paths)
    pairs = find_duplicates(hashes)
    print(f"\n{name}: {len(paths):,} images, decoded and searched in {time.perf_counter() - start_time:.1f} s, cold")

    stems = [path.stem for path in paths]
    group = dict(zip(stems, label_components(pairs, len(paths)), strict=True))
    print(f"  known pairs found: {sum(group[a] == group[b] for a, b in known_pairs)} of {len(known_pairs)}")
    expected = {frozenset(pair) for pair in known_pairs}
    false_pairs = [(stems[a], stems[b]) for a, b in pairs if ids[a] != ids[b] and {stems[a], stems[b]} not in expected]
    rate = 1000 * len(false_pairs) / len(paths)
    print(
        f"  links: {len(pairs)}, of which counted as false: {len(false_pairs)} ({rate:.2f} per 1,000 images)",
        *false_pairs,
    )

    rng = np.random.default_rng(seed)
    originals = rng.choice(len(paths), 1800, replace=False)
    transforms = np.resize(TRANSFORMS, len(originals))
    with tempfile.TemporaryDirectory() as directory:
        duplicates = [Path(directory, f"{index}.jpg") for index in range(len(originals))]
        for original, transform, duplicate in zip(originals, transforms, duplicates, strict=True):
            write_duplicate(paths[original], transform, duplicate, rng)
        injected_hashes = compute_hashes(duplicates)
    groups = label_components(
        find_duplicates(np.concatenate([hashes, injected_hashes])), len(paths) + len(injected_hashes)
    )
    is_found = groups[originals] == groups[len(paths) :]
    by_transform = ", ".join(f"{transform} {is_found[transforms == transform].mean():.1%}" for transform in TRANSFORMS)
    print(f"  injected duplicates found: {is_found.sum():,} of {len(is_found):,} ({by_transform})")
    print(f"  recognised as training images: {match_duplicates(injected_hashes, hashes).sum():,}")
    return hashes


def benchmark_scaling(real_hashes: np.ndarray, seed: int) -> None:
    """Time the search on synthetic hashes in which each bit is set as often as in `real_hashes`."""
    rng = np.random.default_rng(seed)
    frequencies = np.unpackbits(real_hashes, axis=1).mean(axis=0)
    print("\nSearch alone, on synthetic hashes")
    for count in (10_000, 100_000):
        distinct = np.packbits(rng.random((count, len(frequencies)), np.float32) < frequencies, axis=1)
        noise = np.packbits(rng.random((count, len(frequencies)), np.float32) < 0.03, axis=1)
        cases = {"distinct": distinct, "identical": real_hashes[[0] * count], "near-identical": real_hashes[0] ^ noise}
        for case, hashes in cases.items():
            tracemalloc.start()
            start_time = time.perf_counter()
            links = len(find_duplicates(hashes))
            seconds, peak = time.perf_counter() - start_time, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(f"  {count:>7,} {case:<14} {seconds:5.1f} s  {peak / 1e6:4.0f} MB  {links:,} links")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=2024, help="for the injected duplicates; the detector was tuned with 0"
    )
    seed = parser.parse_args().seed
    if not os.environ.get("LESIONKIT_DATA"):
        parser.error("set LESIONKIT_DATA to the directory that holds the datasets")
    data = Path(os.environ["LESIONKIT_DATA"])

    with tempfile.TemporaryDirectory() as cache:
        os.environ["LESIONKIT_CACHE"] = cache
        paths = list_images(data / "ham10000")
        lesions = pd.read_csv(data / "ham10000" / "HAM10000_metadata.csv", index_col="image_id")["lesion_id"]
        table = pd.read_csv(data / "label-files" / "ham10000-duplicate-pairs.csv")
        published = [(Path(a).stem, Path(b).stem) for a, b in zip(table["from_img"], table["to_img"], strict=True)]
        real_hashes = benchmark_dataset("HAM10000", paths, [lesions[path.stem] for path in paths], published, seed)

        # A link between a patient's two eyes counts as false too.
        paths = list_images(data / "odir")
        benchmark_dataset("ODIR", paths, [path.stem for path in paths], ODIR_PAIRS, seed)
        paths = [path for path in list_images(data / "isic2017") if path.suffix == ".jpg"]
        benchmark_dataset("ISIC 2017", paths, [path.stem for path in paths], ISIC_2017_PAIRS, seed)
    benchmark_scaling(real_hashes, seed)


if __name__ == "__main__":
    main()
