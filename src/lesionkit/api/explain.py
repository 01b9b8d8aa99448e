"""`explain`: a heat map, feature maps or involution kernels for each image."""

import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from lesionkit.api.load import load
from lesionkit.config.options import PathLike
from lesionkit.data.dataset import PIXELS
from lesionkit.data.io.images import Geometry, UnreadableImageError, preprocess_image, read_image
from lesionkit.data.io.listing import Paths
from lesionkit.errors import LesionkitError
from lesionkit.explanation.drawing import add_caption, blend_heat_map, draw_kernels, draw_tile_grid
from lesionkit.explanation.explainer import Explainer
from lesionkit.explanation.layers import Layer
from lesionkit.inference.predictor import PreparedImage, find_images
from lesionkit.runs.directory import RunDirectory, require_empty
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.files import make_private_directory, write_atomically
from lesionkit.utils.progress import track_progress
from lesionkit.utils.spreadsheet import write_csv

INDEX_FILE = "explanations.csv"
_MIN_SIZE, _MAX_SIZE = 256, 2048  # the longer side of an output image is the input's, clamped to this range


@dataclass(frozen=True)
class Explanation:
    """One row of explanations.csv.

    Attributes:
        image: The path of the input image.
        picture: The path of the output image, relative to the output directory.
        explained_class: The class whose evidence is shown. Empty for the methods "features" and "kernels".
        layer: The layer that the maps are computed from.
        prediction: The model's prediction for the image.
        informative: False if every map is nearly constant.
        unfamiliar: Whether the image is out-of-distribution.
        error: Why the file could not be read, or "".
    """

    image: str
    picture: str = ""
    explained_class: str = ""
    layer: str = ""
    prediction: str = ""
    informative: bool = False
    unfamiliar: bool = False
    error: str = ""


@validate_arguments
def explain(
    model: PathLike,
    paths: Paths,
    out: PathLike,
    *,
    method: Literal["gradcam", "features", "kernels", "routing"] = "gradcam",
    class_name: str | None = None,
    layer: str | None = None,
) -> list[Explanation]:
    """Write one PNG file for each image, and the index explanations.csv.

    Args:
        model: A run directory.
        paths: Image files and directories.
        out: A new or empty directory.
        method: Grad-CAM, feature maps, involution kernels, or the capsules' contributions to a class capsule.
        class_name: The class for "gradcam" and "routing". By default, the predicted class of each image.
        layer: A name from `lesionkit explain MODEL --layers`, or the comma-separated names of layers of equal size.

    Returns:
        The rows of explanations.csv. That of an unreadable file has an `error`.
    """
    directory, images = Path(out), find_images(paths).images
    require_empty(directory)
    writer = _ExplanationWriter(model, directory, method, class_name, layer)
    make_private_directory(directory)
    path_pairs = zip(images, _build_output_paths(images, method), strict=True)
    rows = [writer.write_explanation(*pair) for pair in track_progress(path_pairs, "explaining", len(images))]
    cells = ([int(cell) if isinstance(cell, bool) else cell for cell in astuple(row)] for row in rows)
    write_csv(directory / INDEX_FILE, [field.name for field in fields(Explanation)], cells)
    return rows


def list_layers(model: PathLike) -> tuple[list[Layer], str]:
    """Return the layers of the run `model` that output a feature map, and the default value of `layer`."""
    explainer = _load_explainer(model)
    return list(explainer.layers.values()), explainer.default_layer


def _load_explainer(model: PathLike) -> Explainer:
    if Path(model).suffix.lower() == ".onnx" and not Path(model).is_dir():
        raise LesionkitError(f"The export {model} has neither gradients nor named layers. Give its run directory.")
    return Explainer(RunDirectory(Path(model)))


def _build_output_paths(images: Sequence[Path], method: str) -> list[Path]:
    """Return a unique relative path for each image: its path below the common directory, with a further suffix."""
    parts = [(image.parent.resolve() / image.name).parts for image in images]
    depth = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071  # of tuples, not of strings
    # Images on several Windows drives have no common directory. Each drive then becomes a directory.
    relative_parts = (each[depth:] if depth else [Path(each[0]).drive.strip("\\:"), *each[1:]] for each in parts)
    return [Path(*each[:-1], f"{each[-1]}.{method}.png") for each in relative_parts]


class _ExplanationWriter:
    """The constructor validates the arguments of `explain`, before anything is written."""

    def __init__(self, model: PathLike, directory: Path, method: str, class_name: str | None, layer: str | None):
        self.directory, self.method, self.class_name = directory, method, class_name
        self.explainer, self.is_class_specific = _load_explainer(model), method in ("gradcam", "routing")
        if class_name is not None:
            if not self.is_class_specific:
                raise LesionkitError(f"--method {method} is the same for every class. Omit --class {class_name}.")
            self.explainer.get_class_index(class_name)
        if method == "routing":
            if layer:
                raise LesionkitError(f"--method routing always uses the class capsules. Omit --layer {layer}.")
            self.layer = self.explainer.find_routing_layers()[1]
        elif method == "kernels":
            self.layer = self.explainer.resolve_involution(layer)
        else:
            self.layer = ",".join(each.name for each in self.explainer.resolve_layers(layer))
        self.predictor = load(model, "cpu")

    def write_explanation(self, path: Path, output_path: Path) -> Explanation:
        try:
            pixels, geometry = preprocess_image(path, self.predictor.card.preprocessing)
            background = self._read_background(path, geometry)
        except UnreadableImageError as error:
            return Explanation(str(path), error=str(error))
        (result,) = self.predictor.predict_prepared([PreparedImage(str(path), {PIXELS: pixels}, geometry)])
        class_name = ""
        if self.is_class_specific:
            class_name = self.class_name or self.predictor.task.select_explained_output(result)
        image, is_informative = self._draw_maps(background, pixels, geometry, class_name)
        if result.unfamiliar:
            image = add_caption(image, "Out-of-distribution: no prediction")
        elif not is_informative:
            image = add_caption(image, "Uninformative: the map is flat")
        elif class_name:
            legend = f"Yellow: most evidence for {class_name}"
            image = add_caption(image, legend, f"Prediction: {result.prediction}. Research only")
        (self.directory / output_path).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(self.directory / output_path) as temporary_path:
            image.save(temporary_path, "PNG", compress_level=1)
        paths = str(path), output_path.as_posix()
        return Explanation(*paths, class_name, self.layer, result.prediction, is_informative, result.unfamiliar)

    def _read_background(self, path: Path, geometry: Geometry) -> Image.Image:
        longer_side = max(geometry.size)
        scale = min(max(longer_side, _MIN_SIZE), _MAX_SIZE if self.is_class_specific else _MIN_SIZE) / longer_side
        width, height = (max(1, round(length * scale)) for length in geometry.size)
        return read_image(path, min(width, height)).resize((width, height), Image.Resampling.BILINEAR)

    def _draw_maps(
        self, background: Image.Image, pixels: np.ndarray, geometry: Geometry, class_name: str
    ) -> tuple[Image.Image, bool]:
        """Return the output image without its caption, and whether any map is informative."""
        if self.is_class_specific:
            if self.method == "routing":
                heat_map = self.explainer.compute_routing_map(pixels, class_name)
            else:
                heat_map = self.explainer.compute_grad_cam(pixels, class_name, self.layer)
            return blend_heat_map(background, heat_map, geometry), heat_map.is_informative
        if self.method == "features":
            channels = self.explainer.compute_feature_maps(pixels, self.layer)
            tiles, maps = {}, {f"channel {index}": heat_map for index, heat_map in channels.items()}
        else:
            kernels, norms = self.explainer.kernels(pixels, self.layer)
            tiles = {
                f"group {i}: kernels (red +, blue -)": draw_kernels(k, background.size) for i, k in enumerate(kernels)
            }
            maps = {f"group {index}: L1 norm": heat_map for index, heat_map in enumerate(norms)}
        for title, heat_map in maps.items():
            caption = title if heat_map.is_informative else f"{title} (flat)"
            tiles[caption] = blend_heat_map(background, heat_map, geometry)
        return draw_tile_grid(tiles), any(heat_map.is_informative for heat_map in maps.values())
