import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lesionkit.errors import LesionkitError
from lesionkit.nn import AST, ASX, Involution2d

sizes = st.integers(1, 12)


def convolve_by_unfolding(x, kernels, size, stride=1, dilation=1):
    windows = F.unfold(x, size, dilation, dilation * (size // 2), stride)
    windows = windows.view(len(x), kernels.shape[1], -1, size**2, *kernels.shape[3:])
    return (windows * kernels.unsqueeze(2)).sum(3).flatten(1, 2)


@given(sizes, sizes, st.sampled_from([(3, 1, 1), (8, 2, 4)]), st.sampled_from([1, 3, 7]), st.integers(1, 3), sizes)
def test_involution2d_values_and_gradients_match_unfold(height, width, layout, size, stride, seed):
    torch.manual_seed(seed)
    (channels, groups, reduction), dilation = layout, 1 + seed % 2
    layer = Involution2d(channels, size, stride, groups, reduction, dilation).double()
    assert layer.uses_basis == (channels == 3 and size == 7)
    x = torch.randn(2, channels, height, width, dtype=torch.float64, requires_grad=True)
    results = layer(x), convolve_by_unfolding(x, layer.kernels(x), size, stride, dilation)
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in results))


def compute_outer_product(layer, vector):
    vector = vector / max(1, vector.norm() / len(vector) ** 0.5)
    query, key = (conv.weight.flatten(1) @ vector + conv.bias for conv in (layer.query, layer.key))
    return torch.outer(key, query)


@pytest.mark.parametrize("layer_type", [ASX, AST])
@torch.no_grad()
def test_attention_output_is_linear_in_scale_of_large_input(layer_type):
    layer, x = layer_type(8).double(), 100 * torch.rand(1, 8, 9, 9, dtype=torch.float64)
    torch.testing.assert_close(layer(1000 * x), 1000 * layer(x))


def test_asx_kernel_is_outer_product_of_query_and_key():
    layer, x = ASX(8).double(), torch.randn(1, 8, 4, 5, dtype=torch.float64)
    torch.testing.assert_close(layer.kernels(x)[0, :, :, 2, 3], compute_outer_product(layer, x[0, :, 2, 3]))
    torch.testing.assert_close(layer(x), convolve_by_unfolding(x, layer.kernels(x), 3))


@pytest.mark.parametrize(("height", "width"), [(18, 9), (14, 20), (9, 11), (3, 1)])
@torch.no_grad()
def test_ast_matches_loop_over_patches(height, width):
    layer, x = AST(8).double(), torch.randn(8, height, width, dtype=torch.float64)

    def get_patch(row, column):
        h, w = -(-height // 9), -(-width // 9)
        top, left = row * (height - h) // 8, column * (width - w) // 8
        return slice(None), slice(top, top + h), slice(left, left + w)

    total, overlap_count = torch.zeros_like(x), torch.zeros_like(x)
    for row, column in itertools.product(range(9), repeat=2):
        kernel = compute_outer_product(layer, x[get_patch(row, column)].mean((1, 2))).repeat_interleave(2, 0)
        overlap_count[get_patch(row, column)] += 1
        for tap, (dy, dx) in enumerate(itertools.product((-1, 0, 1), repeat=2)):
            if 0 <= row + dy < 9 and 0 <= column + dx < 9:
                total[get_patch(row, column)] += kernel[:, tap, None, None] * x[get_patch(row + dy, column + dx)]
    torch.testing.assert_close(layer(x[None])[0], total / overlap_count)


@pytest.mark.parametrize("layer_type", [Involution2d, ASX, AST])
def test_output_size_rounds_up_and_invalid_arguments_raise(layer_type):
    assert layer_type(8, 3, 2, 4)(torch.rand(2, 8, 7, 10)).shape == (2, 8, 4, 5)
    with pytest.raises(LesionkitError, match="odd"):
        layer_type(8, 4)
    with pytest.raises(LesionkitError, match="must divide"):
        layer_type(6, 3, 1, 4)
