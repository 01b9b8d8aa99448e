from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from lesionkit.errors import LesionkitError
from lesionkit.nn.fusion import FusedSequential
from lesionkit.nn.pooling import GridMaxPool
from lesionkit.ops import pooled_conv
from tests.ops.references import KernelRecorder, assert_matches, compute_value_and_gradients, randn


def convolve_then_pool(x, weight, stride=2, grid=3):
    return functional.adaptive_max_pool2d(functional.conv2d(x, weight, stride=stride), grid)


@given(
    counts=st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 20)),
    size=st.integers(1, 12),
    extra=st.tuples(st.integers(0, 20), st.integers(0, 20)),
    stride=st.integers(1, 3),
    grid=st.integers(1, 5),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_kernel_matches_conv_then_pool(counts, size, extra, stride, grid, layout):
    batch_size, channels, outputs = counts
    x, weight = (
        randn(batch_size, channels, size + extra[0], size + extra[1]),
        randn(outputs, channels, size, size, seed=1),
    )
    operator, reference = (partial(f, stride=stride, grid=grid) for f in (pooled_conv, convolve_then_pool))
    assert_matches(operator, reference, x.to(memory_format=layout), weight.to(memory_format=layout))


def test_autocast_applies_as_for_conv2d():
    x, weight = randn(2, 3, 20, 20).round(), randn(8, 3, 4, 4).round()  # integers, whose sums are exact in bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = (
            compute_value_and_gradients(partial(f, stride=2, grid=3), x, weight)
            for f in (pooled_conv, convolve_then_pool)
        )
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.1)


def test_raises_for_invalid_shapes():
    for x in (1, 2, 9, 9), (1, 3, 9, 3), (3, 9, 9):
        with pytest.raises(LesionkitError, match=r"must be \[B,C,H,W\]"):
            pooled_conv(torch.zeros(x), torch.zeros(5, 3, 4, 4), 2, 3)


def test_registered_operators_pass_opcheck():
    x, weight = randn(2, 3, 12, 13), randn(5, 3, 4, 4)
    y, indices = torch.ops.lesionkit.pooled_conv(x, weight, 2, 3, torch.float32)
    torch.library.opcheck(torch.ops.lesionkit.pooled_conv_backward, (y, x, weight, indices, 2, True))
    torch.library.opcheck(torch.ops.lesionkit.pooled_conv, (x.requires_grad_(), weight.requires_grad_(), 2, 3, y.dtype))


@pytest.mark.parametrize(("padding", "has_hook", "is_fused"), [(0, False, True), (1, False, False), (0, True, False)])
def test_fused_sequential_fuses_only_unpadded_conv_without_hooks(padding, has_hook, is_fused):
    torch.manual_seed(0)
    layers = nn.Tanh(), nn.Conv2d(3, 8, 4, 2, padding), GridMaxPool(3), nn.ReLU()
    if has_hook:
        layers[1].register_forward_hook(lambda module, inputs, output: -output)

    def run_network(network):
        result = network(randn(2, 3, 20, 20))
        return result, torch.autograd.grad(result.square().sum(), list(network.parameters()))

    with KernelRecorder() as recorder:
        torch.testing.assert_close(
            run_network(FusedSequential(*layers)), run_network(nn.Sequential(*layers)), rtol=1e-4, atol=1e-4
        )
    assert recorder.names == ["pooled_conv", "pooled_conv_backward"] * is_fused
