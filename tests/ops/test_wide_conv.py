import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from lesionkit.ops import use_definitions
from lesionkit.ops.wide_conv import wide_conv
from lesionkit.ops.wide_conv.cpu import fourier_conv


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(0, 12), st.integers(0, 12), st.integers(1, 3), st.integers(1, 3), st.booleans())
def test_fourier_conv_matches_conv2d_in_float64(size, extra_height, extra_width, stride, groups, is_padded):
    torch.manual_seed(0)
    padding = size // 2 if is_padded else 0
    inputs = torch.randn(2, 3 * groups, size + extra_height, size + extra_width), torch.randn(2 * groups, 3, size, size)
    reference_inputs = [tensor.requires_grad_().double() for tensor in inputs]
    y = fourier_conv(*inputs, None, stride, padding, 1, groups)
    expected = functional.conv2d(*reference_inputs, None, stride, padding, 1, groups)
    y_grad = torch.randn(y.shape)
    results = y, *torch.autograd.grad(y, inputs, y_grad)
    targets = expected, *torch.autograd.grad(expected, reference_inputs, y_grad.double())
    for result, target in zip(results, targets, strict=True):
        torch.testing.assert_close(result.double(), target, rtol=0, atol=1e-5 * target.abs().max().item())


def test_fourier_conv_is_selected_only_if_it_costs_less():
    x, weight, bias = torch.randn(32, 128, 20, 20), torch.randn(32, 128, 7, 7, requires_grad=True), torch.randn(32)

    def is_direct(y):
        return "Convolution" in y.grad_fn.name()

    fourier = wide_conv(x, weight, bias, 1, 3, 1)
    assert not is_direct(fourier) and is_direct(wide_conv(x[:1], weight, bias, 1, 3, 1))
    with use_definitions():
        direct = wide_conv(x, weight, bias, 1, 3, 1)
    assert is_direct(direct)
    torch.testing.assert_close(fourier, direct, rtol=0, atol=2e-3)
