import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from lesionkit.ops.int8_linear import Int8LinearMode
from lesionkit.ops.int8_linear.cpu.kernels import quantize_rows


def create_operands(rows=150, inputs=130, outputs=140, seed=0):
    torch.manual_seed(seed)
    return (
        torch.randn(2, rows, inputs),
        torch.randn(outputs, inputs) * torch.rand(outputs, 1).exp(),
        torch.randn(outputs),
    )


def compute_in_int8(x, weight, bias, y_grad):
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
    with Int8LinearMode():
        y = functional.linear(*leaves)
    y.backward(y_grad)
    return y.detach(), *(leaf.grad for leaf in leaves)


def compute_by_formula(x, weight, bias, y_grad):
    x, weight, bias, y_grad = (tensor.double() for tensor in (x, weight, bias, y_grad))
    return x @ weight.T + bias, y_grad @ weight, torch.einsum("bto,bti->oi", y_grad, x), y_grad.sum((0, 1))


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@given(st.integers(64, 200), st.integers(128, 200), st.integers(128, 200), st.integers(0, 99), st.integers(-8, 2))
def test_results_and_gradients_are_close_to_float64(rows, inputs, outputs, seed, exponent):
    tensors = create_operands(rows, inputs, outputs, seed)
    # As in a transformer, a few rows hold most of the gradient.
    y_grad = torch.randn(2, rows, outputs) * torch.randn(2, rows, 1).exp() * 10.0**exponent
    errors = list(map(compute_relative_error, compute_in_int8(*tensors, y_grad), compute_by_formula(*tensors, y_grad)))
    assert 1e-4 < errors[0] < 0.02  # the lower bound shows that the operands were quantized
    assert errors[1] < 0.02 and errors[2] < 0.06 and errors[3] < 1e-5


def test_quantize_rows_rounds_to_nearest_multiple_of_row_scale():
    matrix = torch.randn(300, 37) * torch.logspace(-6, 6, 300)[:, None]
    integers, scales = quantize_rows(matrix)
    assert (integers.abs().amax(1) == 127).all()
    assert ((integers * scales[:, None] - matrix).abs() <= 0.501 * scales[:, None]).all()


def test_zero_weights_get_correct_gradient():
    x, weight, bias = create_operands()
    y_grad = torch.randn(2, 150, 140)
    y, x_grad, weight_grad, _ = compute_in_int8(x, weight * 0, bias, y_grad)
    assert torch.equal(y, bias.expand_as(y)) and not x_grad.any()
    assert compute_relative_error(weight_grad, compute_by_formula(x, weight, bias, y_grad)[2]) < 0.03


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_value_affects_only_its_row(value):
    x, weight, bias = create_operands()
    x[1, 7, 3] = value
    with Int8LinearMode():
        finite = functional.linear(x, weight, bias).isfinite()
    assert not finite[1, 7].any() and finite.sum() == 299 * 140


def test_small_layers_and_other_dtypes_are_not_quantized():
    x, weight, _ = create_operands()
    for pair in ((x, weight[:7]), (x[0, :5], weight), (x.double(), weight.double())):
        with Int8LinearMode():
            actual = functional.linear(*pair)
        assert torch.equal(actual, functional.linear(*pair))
