"""The images of /explain: a preview that any browser can decode, and transparent overlays of the same size."""

from PIL import Image, ImageFilter

from lesionkit.data.dataset import PIXELS
from lesionkit.data.io.decoding import ImageSource
from lesionkit.data.io.images import read_image
from lesionkit.inference.predictor import PreparedImage
from lesionkit.reporting.thumbnails import draw_outline, encode_data_uri
from lesionkit.server.model_host import HostedModel
from lesionkit.server.schemas import Overlay
from lesionkit.tasks.types import Prediction

_PREVIEW_SIZE = 900  # pixels on the longer side


def encode_preview(source: ImageSource) -> tuple[str, tuple[int, int]]:
    """Return a JPEG data URL of `source` without the file's metadata, and its (width, height)."""
    image = read_image(source, _PREVIEW_SIZE)
    width, height = (max(1, round(length * _PREVIEW_SIZE / max(image.size))) for length in image.size)
    return encode_data_uri(image.resize((width, height), Image.Resampling.BICUBIC), "jpeg", quality=90), (width, height)


def draw_overlay(
    model: HostedModel, prepared: PreparedImage, size: tuple[int, int], class_name: str, prediction: Prediction
) -> Overlay | None:
    """Return a segmenter's outline, or the heat map of `class_name`, which defaults to the predicted class."""
    if prediction.unfamiliar or prepared.geometry is None:
        return None
    if prediction.mask is not None:
        # A white line with a dark border is visible on any skin, and over a heat map.
        line = draw_outline(prediction.mask, size).filter(ImageFilter.MaxFilter(3))
        url = encode_data_uri(Image.merge("LA", (line, line.filter(ImageFilter.MaxFilter(3)))), "png")
        return Overlay(model=model.name, model_id=model.id, kind="outline", class_name=None, picture=url)
    if model.explainer is None:
        return None
    from lesionkit.explanation.drawing import render_heat_map

    if class_name not in model.explainer.classes:
        class_name = model.predictor.task.select_explained_output(prediction)
    heat_map, heat_map_url = model.explainer.compute_grad_cam(prepared.inputs[PIXELS], class_name), None
    if heat_map.is_informative:
        heat_map_url = encode_data_uri(render_heat_map(heat_map, prepared.geometry, size), "png", compress_level=3)
    return Overlay(model=model.name, model_id=model.id, kind="heat map", class_name=class_name, picture=heat_map_url)
