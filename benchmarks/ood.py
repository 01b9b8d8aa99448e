"""The fraction of several image sets that a skin model flags as out-of-distribution, as a Markdown table.

    LESIONKIT_DATA=... python benchmarks/ood.py MODEL

The blank frames and the noise are synthetic.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import lesionkit
from lesionkit.data.io.listing import list_images

FRAME_COUNT = 300
FRAME_SHAPE = (225, 300, 3)


def generate_frames(set_name, rng):
    for index in range(FRAME_COUNT):
        is_gray = index <= FRAME_COUNT // 2
        color = np.full(3, index * 255 // (FRAME_COUNT // 2)) if is_gray else rng.integers(0, 256, 3)
        if set_name == "blank frames":
            yield np.broadcast_to(color, FRAME_SHAPE)
        elif index % 2:
            yield rng.integers(0, 256, FRAME_SHAPE)
        else:
            yield rng.normal(color, rng.uniform(10, 60), FRAME_SHAPE).clip(0, 255)


def main():
    predictor, data_directory = lesionkit.load(sys.argv[1]), Path(os.environ["LESIONKIT_DATA"])
    rng = np.random.default_rng(0)
    full_size_directory = data_directory / "full-size"
    image_sets = {
        "full-size skin images": sorted(full_size_directory.glob("ISIC_???????.jpg")),
        "ODIR fundus images": list_images(data_directory / "odir")[::5],
        "uncropped fundus images": [path for path in list_images(full_size_directory) if path.name[0].isdigit()],
    }
    with tempfile.TemporaryDirectory() as directory:
        for name in ("blank frames", "noise"):
            image_sets[name] = [Path(directory, f"{name} {index}.png") for index in range(FRAME_COUNT)]
            for path, pixels in zip(image_sets[name], generate_frames(name, rng), strict=True):
                Image.fromarray(pixels.astype(np.uint8)).save(path, compress_level=0)
        print("| Images | Count | Flagged |\n|---|---|---|")
        print(f"| its own test split | {predictor.metrics['images']:,} | {predictor.metrics['unfamiliar']:.1%} |")
        for name, paths in image_sets.items():
            flagged_fraction = np.mean([prediction.unfamiliar for prediction in predictor.stream(paths)])
            print(f"| {name} | {len(paths):,} | {flagged_fraction:.1%} |")


if __name__ == "__main__":
    main()
