import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from sklearn.metrics import jaccard_score

from lesionkit import nn as layers
from lesionkit.nn.blocks import create_batch_norm, create_conv_block


@pytest.fixture(autouse=True)
def random_seed():
    torch.manual_seed(0)


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 20))
def test_exportable_pooling_matches_adaptive_max_pool(height, width, grid):
    pool, x = layers.GridMaxPool(grid), torch.randn(1, 2, height, width)
    assert torch.equal(pool.pool_axis(pool.pool_axis(x, 2), 3), F.adaptive_max_pool2d(x, grid))


def test_batch_norm_uses_frozen_running_statistics_for_single_value():
    norm, x = create_batch_norm(3), torch.randn(1, 3, 1, 1)
    torch.testing.assert_close(norm(x), x, rtol=1e-4, atol=0)
    assert norm.training and norm.num_batches_tracked == 0
    norm(torch.randn(2, 3, 1, 1))
    assert norm.num_batches_tracked == 1


@pytest.mark.parametrize("channels", [8, 32])
def test_dilated_grouped_conv_has_correct_gradient_under_autocast(channels):
    conv = copy.deepcopy(create_conv_block(channels, channels, dilation=2, groups=8)[0]).to(
        memory_format=torch.channels_last
    )
    x, y_grad = (torch.randn(2, 40, 40, channels).permute(0, 3, 1, 2).bfloat16() for _ in range(2))
    with torch.autocast("cpu", torch.bfloat16):
        y = conv(x)
    y.backward(y_grad)
    expected = torch.nn.grad.conv2d_weight(x.double(), conv.weight.shape, y_grad.double(), 1, 2, 2, 8)
    torch.testing.assert_close(conv.weight.grad.double(), expected, rtol=1e-3, atol=1e-2)


def test_primary_capsules_are_squashed_channels_of_each_pixel():
    layer, x = layers.PrimaryCapsules(4, types=2, capsule_size=3, kernel_size=3), torch.randn(1, 4, 7, 7)
    capsules, vector = layer(x), layer.conv(x)[0, 3:, 1, 2]
    assert capsules.shape == (1, layer.count(7), 3)
    torch.testing.assert_close(capsules[0, (1 * 3 + 2) * 2 + 1], vector * vector.norm() / (1 + vector.norm() ** 2))


def test_zero_capsule_length_has_finite_gradient():
    capsules = torch.zeros(1, 2, 4, requires_grad=True)
    layers.capsule_lengths(capsules).sum().backward()
    assert capsules.grad.isfinite().all()


def test_margin_loss_matches_formula_for_indices_and_one_hot():
    lengths = torch.tensor([[0.5, 0.3, 0.05], [0.2, 0.95, 0.1]])
    expected = pytest.approx((0.4**2 + 0.5 * 0.2**2 + 0.5 * 0.1**2) / 2)
    assert layers.MarginLoss()(lengths, torch.tensor([0, 1])).item() == expected
    assert layers.MarginLoss()(lengths, torch.eye(3)[:2]).item() == expected


def test_iou_loss_of_confident_predictions_is_one_minus_jaccard():
    predicted, targets = torch.randint(3, (2, 1, 100, 100))
    loss = layers.IoULoss()(50.0 * F.one_hot(predicted).permute(0, 3, 1, 2), targets)
    jaccard = jaccard_score(targets.flatten(), predicted.flatten(), labels=[1, 2], average="macro")
    assert loss.item() == pytest.approx(1 - jaccard, abs=1e-3)


def test_decoder_gradient_reaches_only_selected_capsule():
    decoder, capsules = layers.ReconstructionDecoder(3, 4, 6), torch.randn(1, 3, 4, requires_grad=True)
    decoder.loss(capsules, torch.tensor([[0.0, 1.0, 0.0]]), torch.rand(1, 3, 6, 6)).backward()
    assert (capsules.grad[0].abs().sum(1) > 0).tolist() == [False, True, False]


@pytest.mark.parametrize("order", ["channel-first", "spatial-first", "parallel"])
def test_gam_matches_formula(order):
    gam, x = layers.GAM(8, order=order).eval(), torch.randn(2, 8, 5, 6)

    def compute_channel_gate(x):
        first, _, second = gam.channel
        hidden = F.conv2d(x, first.weight[..., None, None], first.bias).relu()
        return F.conv2d(hidden, second.weight[..., None, None], second.bias).sigmoid()

    def compute_spatial_gate(x):
        return gam.spatial(x).sigmoid()

    expected = {
        "channel-first": x * compute_channel_gate(x) * compute_spatial_gate(x * compute_channel_gate(x)),
        "spatial-first": x * compute_spatial_gate(x) * compute_channel_gate(x * compute_spatial_gate(x)),
        "parallel": x * compute_channel_gate(x) * compute_spatial_gate(x),
    }
    torch.testing.assert_close(gam(x), expected[order])


@pytest.mark.parametrize(
    "create_layer", [layers.SqueezeExcite, layers.CBAM, layers.BAM, layers.GAM, lambda _: layers.TripletAttention()]
)
def test_attention_gates_scale_input_by_bounded_factor(create_layer):
    x = 1 + torch.rand(2, 32, 5, 7)
    gates = create_layer(32)(x) / x
    assert gates.min() > 0 and gates.max() < 2 and gates.std() > 0


def test_position_attention_matches_dot_product_attention_on_small_map():
    layer, x = layers.PositionAttention(16), torch.randn(2, 16, 4, 5)
    torch.nn.init.ones_(layer.gain)
    query, key, value = (conv(x).flatten(2).mT for conv in (layer.query, layer.key, layer.value))
    expected = x + F.scaled_dot_product_attention(query, key, value, scale=1.0).mT.reshape_as(x)
    torch.testing.assert_close(layer(x), expected)


def test_selective_kernel_matches_formula():
    layer, x = layers.SelectiveKernel(16).eval(), torch.randn(2, 16, 5, 6)
    small, large = (branch(x) for branch in layer.branches)
    a, b = layer.weigh.score(layer.weigh.squeeze((small + large).mean((2, 3)))).exp()[..., None, None].chunk(2, 1)
    torch.testing.assert_close(layer(x), (a * small + b * large) / (a + b))


def test_sc_branch_weights_sum_to_one_per_channel():
    layer, x = layers.SC_AM(8).eval(), torch.randn(2, 8, 9, 9)
    weighted = layer.split(x)
    weights = [out.sum((2, 3)) / conv(x).sum((2, 3)) for out, conv in zip(weighted, layer.split.branches, strict=True)]
    torch.testing.assert_close(sum(weights), torch.ones(2, 8))
    torch.testing.assert_close(layer(x), sum(weighted))


def test_dsc_blocks_give_expected_shapes():
    x = torch.randn(1, 3, 5, 7)
    assert [y.shape for y in layers.DSC_BM(3, 12, branches=4)(x)] == [(1, 12, 5, 7)] * 4
    assert layers.DSC_AM(3, 12)(x).shape == (1, 12, 5, 7)


def test_bilinear_classifier_matches_formula():
    layer, first, second = (
        layers.BilinearClassifier(2, 3, 4),
        50 * torch.randn(5, 2, 3, 3),
        50 * torch.randn(5, 3, 3, 3),
    )
    products = torch.einsum("bihw,bjhw->bij", first, second).flatten(1) / 9
    expected = layer.linear(layer.GAIN * F.normalize(products.sign() * products.abs().sqrt()))
    torch.testing.assert_close(layer(first, second), expected, rtol=1e-3, atol=1e-3)


def test_histogram_equalization_matches_pillow():
    pixels = (np.random.default_rng(0).beta(2, 5, (300, 300, 3)) * 255).astype(np.uint8)
    result = layers.Contrast("equalise")(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    expected = np.asarray(ImageOps.equalize(Image.fromarray(pixels))) / 255
    # Pillow excludes a level's own pixels from its cumulative fraction, a difference of up to 1% here.
    np.testing.assert_allclose(result[0].permute(1, 2, 0), expected, atol=0.015)


def test_contrast_treatments_give_expected_values_for_constant_image():
    flat = torch.tensor([0.0, 0.25, 0.64]).view(1, 3, 1, 1).expand(1, 3, 4, 4)
    expected = {
        "none": [0, 0.25, 0.64],
        "equalise": [0, 0.25, 0.64],
        "contrast": [0, 0.5, 1],
        "gamma": [0, 0.125, 0.512],
    }
    for treatment, values in expected.items():
        assert layers.Contrast(treatment)(flat)[0, :, 0, 0].tolist() == pytest.approx(values)


def test_contrast_raises_for_unknown_treatment():
    with pytest.raises(ValueError, match=r"`treatment` must be one of .* got 'gama'"):
        layers.Contrast("gama")
