import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lesionkit.nn import Involution2d
from lesionkit.nn.fusion import FusedSequential


def create_fused_layers(channels):
    return FusedSequential(nn.BatchNorm2d(channels), nn.ReLU())


def assert_matches_unfused(x, tolerance):
    """Compare the fused layers with PyTorch's two layers in float64."""
    fused, reference_norm = create_fused_layers(x.shape[1]), nn.BatchNorm2d(x.shape[1])
    norm = fused[0]
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    reference_norm.double().load_state_dict(norm.state_dict())
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    reference_x, y_grad = x.detach().double().requires_grad_(), torch.randn(x.shape).to(x.dtype)
    y, before_relu = fused(x), reference_norm(reference_x)
    assert "NormReLU" in y.grad_fn.name() and y.dtype == x.dtype
    y_grad *= before_relu.abs() > 1e-3  # near zero, rounding decides whether the ReLU passes the gradient
    y.backward(y_grad)
    before_relu.relu().backward(y_grad.double())
    pairs = [(y, before_relu.relu()), (x.grad, reference_x.grad)]
    pairs += [(getattr(norm, name).grad, getattr(reference_norm, name).grad) for name in ("weight", "bias")]
    pairs += [(getattr(norm, name), getattr(reference_norm, name)) for name in ("running_mean", "running_var")]
    for actual, expected in pairs:
        torch.testing.assert_close(
            actual.double(), expected, rtol=0, atol=tolerance * (1 + expected.abs().max().item())
        )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 5), st.sampled_from([1, 3, 8, 20, 64, 67]), st.integers(2, 40), st.integers(1, 40))
def test_kernel_matches_batch_norm_then_relu(batch_size, channels, height, width):
    torch.manual_seed(0)
    assert_matches_unfused(torch.randn(batch_size, channels, height, width) * 2 + 1, 1e-4)


@pytest.mark.parametrize(("dtype", "offset", "tolerance"), [(torch.bfloat16, 0, 1e-2), (torch.float32, 1000, 1e-3)])
def test_kernel_is_accurate_for_bfloat16_and_large_mean(dtype, offset, tolerance):
    torch.manual_seed(0)
    assert_matches_unfused((torch.randn(8, 12, 61, 47) + offset).to(dtype), tolerance)


def test_nan_propagates_through_relu():
    x = torch.randn(2, 4, 5, 5).contiguous(memory_format=torch.channels_last)
    x[1, 2, 3, 3] = torch.nan
    assert create_fused_layers(4)(x).isnan().any(dim=(0, 2, 3)).tolist() == [False, False, True, False]


def test_sync_batch_norm_conversion_preserves_output():
    layer, x = Involution2d(16, 3, groups=4).eval(), torch.randn(2, 16, 5, 5)
    expected = layer(x)
    assert torch.equal(nn.SyncBatchNorm.convert_sync_batchnorm(layer).eval()(x), expected)


def test_second_derivatives_match_unfused_layers():
    torch.manual_seed(0)
    layer, values, grads = create_fused_layers(3), torch.randn(2, 3, 4, 4), []
    for layout in (torch.channels_last, torch.contiguous_format):
        x = values.clone(memory_format=layout).requires_grad_()
        (grad,) = torch.autograd.grad(layer(x).pow(3).sum(), x, create_graph=True)
        grads += torch.autograd.grad(grad.square().sum(), x)
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-3)
