from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import lesionkit
from lesionkit.data.io.images import Geometry
from lesionkit.errors import LesionkitError
from lesionkit.explanation.drawing import render_heat_map, resample_heat_map
from lesionkit.explanation.explainer import ModelExplainer
from lesionkit.explanation.heat_map import HeatMap
from lesionkit.models.registry import get_model_spec
from lesionkit.models.spec import convert_pixels
from tests.inference.untrained import CLASSES, create_network

SMALL_INVCNET = {"grid": 12, "channels": 16}
CAPSULE_MODELS = [("invcnet", 40, SMALL_INVCNET), ("em-capsnet-small", 32, {})]


def create_noise(size):
    return np.random.default_rng(0).integers(0, 256, (size, size, 3), dtype=np.uint8)


def create_explainer(name, input_size, **options):
    is_dense = get_model_spec(name).output == "pixel_logits"
    return ModelExplainer(create_network(name, input_size, **options), CLASSES, input_size, is_dense)


def test_grad_cam_matches_its_formula_before_an_in_place_layer():
    torch.manual_seed(1)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(4 * 36, 3))
    pixels = create_noise(8)
    maps = model[0](convert_pixels(torch.tensor(pixels)[None]))[0].detach().double().numpy()
    weights = model[3].weight.detach().double().numpy().reshape(3, 4, 6, 6)
    explainer, comparison_count = ModelExplainer(model, CLASSES, 8), 0
    for index, name in enumerate(CLASSES):
        expected = np.zeros((6, 6))
        for channel in range(4):
            gradient = sum(weights[index, channel, y, x] for y, x in np.ndindex(6, 6) if maps[channel, y, x] > 0)
            expected += gradient / 36 * maps[channel]
        heat_map = explainer.compute_grad_cam(pixels, name, "0")
        assert heat_map.is_informative == (expected.max() > 0)
        if heat_map.is_informative:
            comparison_count += 1
            np.testing.assert_allclose(heat_map.values, expected.clip(min=0) / expected.max(), atol=1e-5)
    assert comparison_count


@pytest.mark.parametrize(
    ("name", "input_size"),
    [
        *((name, 32 if get_model_spec(name).has_fixed_size else 48) for name in lesionkit.list_models()),
        ("timm/resnet10t", 64),
        ("timm/test_vit", 64),
        ("smp/unet/tu-test_resnet", 40),
    ],
)
def test_every_model_gives_an_informative_grad_cam_and_feature_map(name, input_size):
    explainer, pixels = create_explainer(name, input_size), create_noise(input_size)
    heat_maps = [explainer.compute_grad_cam(pixels, class_name) for class_name in CLASSES]
    assert any(heat_map.is_informative for heat_map in heat_maps)
    for heat_map in heat_maps:
        assert heat_map.values.dtype == np.float32 and min(heat_map.values.shape) > 1
        assert heat_map.values.min() == 0 or heat_map.is_informative
        assert heat_map.values.max() == heat_map.is_informative
    assert any(heat_map.is_informative for heat_map in explainer.compute_feature_maps(pixels).values())


@pytest.mark.parametrize(("name", "input_size", "options"), [*CAPSULE_MODELS, ("timm/test_vit", 32, {})])
def test_every_listed_layer_gives_a_map_of_its_listed_size(name, input_size, options):
    explainer = create_explainer(name, input_size, **options)
    for layer in explainer.layers.values():
        assert explainer.compute_grad_cam(create_noise(input_size), "b", layer.name).values.shape == (
            layer.side,
            layer.side,
        )


def test_abinn_branches_are_explained_jointly_by_default_and_separately_by_name():
    explainer, pixels = create_explainer("abinn", 48), create_noise(48)
    assert [layer.name for layer in explainer.resolve_layers(None)] == ["first.features", "second.features"]
    for layer in explainer.resolve_layers(None):
        assert any(explainer.compute_grad_cam(pixels, name, layer.name).is_informative for name in CLASSES)
    with pytest.raises(LesionkitError, match="different sizes"):
        explainer.compute_grad_cam(pixels, "a", "first.features,first.features.layer1")


@pytest.mark.parametrize("layout", ["tokens", "channels last", "as many channels as rows"])
def test_transformer_feature_map_differs_only_at_the_modified_patch(layout):
    from timm.models import SwinTransformer, VisionTransformer

    sizes = {"img_size": 32, "patch_size": 4, "num_classes": 3, "embed_dim": 8 if "rows" in layout else 12}
    if layout == "tokens":
        model, layer = VisionTransformer(**sizes, depth=2, num_heads=1, reg_tokens=2), "blocks.0.norm1"
    else:
        model, layer = SwinTransformer(**sizes, depths=(1,), num_heads=(1,), window_size=4), "layers.0.blocks.0.norm1"
    explainer, pixels = ModelExplainer(model, CLASSES, 32), np.zeros((32, 32, 3), np.uint8)
    pixels[4:8, 20:24] = create_noise(4)
    for name, parameter in model.named_parameters():
        if name == "pos_embed":
            parameter.zero_()
    values = next(iter(explainer.compute_feature_maps(pixels, layer).values())).values
    assert np.argwhere(np.abs(values - np.median(values)) > 1e-3).tolist() == [[1, 5]]
    assert explainer.default_layer == ("blocks.1.norm1" if layout == "tokens" else "norm")


@given(st.lists(st.tuples(st.integers(2, 5), st.integers(1, 2), st.booleans()), min_size=1, max_size=3))
def test_extent_positions_a_cell_at_the_center_of_its_receptive_field(windows):
    model = nn.Sequential(
        *(nn.Conv2d(3, 3, size, stride, is_padded * (size // 2)) for size, stride, is_padded in windows)
    )
    sizes = [model[:depth](torch.zeros(1, 3, 80, 80)).shape[-1] for depth in range(len(model) + 1)]
    assume(all(before > after for before, after in pairwise(sizes)))  # other convolutions are treated as unshifted
    layer = ModelExplainer(model, CLASSES, 80).layers[str(len(model) - 1)]
    image, cell = torch.zeros(1, 3, 80, 80, requires_grad=True), layer.side // 2
    model(image)[0, 0, cell, cell].backward()
    receptive_field = image.grad.abs().sum((0, 1, 2)).nonzero()
    start, end = layer.extent
    expected = (receptive_field.min() + receptive_field.max() + 1) / 2
    assert 80 * (start + (cell + 0.5) * (end - start) / layer.side) == pytest.approx(expected)


@given(st.integers(0, 4), st.integers(0, 4), st.integers(0, 60), st.integers(0, 30), st.sampled_from([1, 2]))
def test_resampled_cell_is_positioned_inside_the_crop_of_a_wide_image(row, column, left, top, reduction):
    values = np.zeros((7, 7), np.float32)
    values[row + 1, column + 1] = 1
    heat_map, geometry = HeatMap(values, True, (0.2, 0.9)), Geometry((300, 140), (left, top, left + 200, top + 100))
    resampled = resample_heat_map(heat_map, geometry, (300 // reduction, 140 // reduction))
    y, x = ((np.indices(resampled.shape) + 0.5) * resampled).sum((1, 2)) / resampled.sum() * reduction
    assert (x, y) == pytest.approx((left + 200 * (0.35 + 0.1 * column), top + 100 * (0.35 + 0.1 * row)), abs=0.2)
    image = render_heat_map(heat_map, geometry, geometry.size)
    assert (image.mode, image.size, image.getpixel((0, 0))[3]) == ("RGBA", (300, 140), 0)


@pytest.mark.parametrize("attribution", [[0, 0], [-1, -2], [5, 5.01], [np.nan, 1], [np.inf, 1]])
def test_constant_or_non_finite_map_is_uninformative_and_transparent(attribution):
    heat_map = HeatMap.from_attribution(np.array([attribution, attribution]), (0, 1))
    assert not heat_map.is_informative
    assert not np.asarray(render_heat_map(heat_map, Geometry((9, 9), (0, 0, 9, 9)), (9, 9)))[..., 3].any()


@pytest.mark.parametrize(("name", "input_size", "options"), CAPSULE_MODELS)
def test_routing_map_is_nonzero_only_at_the_unmasked_capsule_position(name, input_size, options):
    explainer = create_explainer(name, input_size, **options)
    child_layer = explainer.find_routing_layers()[0]
    mask = torch.zeros(child_layer.side, child_layer.side, 1)
    mask[0, 1] = 1

    def mask_capsules(_module, _inputs, output):
        if isinstance(output, tuple):
            return output[0], output[1] * mask
        return (output.reshape(1, *mask.shape[:2], -1) * mask).reshape(output.shape)

    explainer.model.get_submodule(child_layer.name).register_forward_hook(mask_capsules)
    np.testing.assert_allclose(
        explainer.compute_routing_map(create_noise(input_size), "b").values, mask[..., 0], atol=1e-4
    )


def test_computed_kernels_reproduce_the_involution_output():
    explainer, pixels = create_explainer("invcnet", 40, involution_size=3, **SMALL_INVCNET), create_noise(40)
    kernels, _ = explainer.kernels(pixels)
    x = explainer.model.normalise(convert_pixels(torch.tensor(pixels)[None]))
    output = explainer.model.features.involution(x)[0, :, 7, 21]
    np.testing.assert_allclose((x[0, :, 6:9, 20:23].numpy() * kernels[0, :, :, 7, 21]).sum((1, 2)), output, atol=1e-5)
