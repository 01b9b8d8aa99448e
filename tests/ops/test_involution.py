from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lesionkit.errors import LesionkitError
from lesionkit.ops import blended_involution, involution, use_definitions
from tests.ops.references import (
    KernelRecorder,
    assert_matches,
    compute_involution_by_loop,
    compute_value_and_gradients,
    randn,
)

LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "channels-last": lambda tensor: tensor.movedim((-2, -1), (1, 2)).contiguous().movedim((1, 2), (-2, -1)),
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "stride 2": lambda tensor: torch.stack([tensor, torch.full_like(tensor, torch.nan)], -1)[..., 0],
    "NaN-padded": lambda tensor: torch.nn.functional.pad(tensor, [1] * 4, value=torch.nan)[..., 1:-1, 1:-1],
    "expanded": lambda tensor: tensor[..., :1].expand_as(tensor),
}


def create_inputs(batch_size=2, groups=2, channels=3, height=5, width=6, size=3, stride=1):
    rows, columns = -(-height // stride), -(-width // stride)
    return randn(batch_size, groups * channels, height, width), randn(batch_size, groups, size * size, rows, columns)


def run_reference(*arguments, **options):
    with use_definitions():
        return involution(*arguments, **options)


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 19), st.integers(1, 7), st.integers(1, 19)),
    size=st.sampled_from([1, 3, 5, 7, 9]),
    stride=st.integers(1, 4),
    dilation=st.integers(1, 3),
)
def test_kernel_and_reference_match_formula(shape, size, stride, dilation):
    for function in involution, run_reference:
        operator, loop = (partial(f, stride=stride, dilation=dilation) for f in (function, compute_involution_by_loop))
        assert_matches(operator, loop, *create_inputs(*shape, size, stride))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3), (torch.float16, 5e-4)])
def test_kernel_matches_reference_for_each_layout_and_dtype(layout, stride, dtype, tolerance):
    x, kernel = (LAYOUTS[layout](tensor.to(dtype)) for tensor in create_inputs(2, 2, 18, 5, 35, 5, stride))
    assert involution(x, kernel, stride).dtype == dtype
    operator, reference = partial(involution, stride=stride), partial(run_reference, stride=stride)
    assert_matches(operator, reference, x, kernel, tolerance=tolerance)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 3)])
def test_kernel_matches_reference_for_bands_of_unequal_height(stride, dilation):
    operator, reference = (partial(f, stride=stride, dilation=dilation) for f in (involution, run_reference))
    assert_matches(operator, reference, *create_inputs(2, 1, 3, 37, 150, 7, stride))


@pytest.mark.parametrize(("rank", "stride", "dilation"), [(3, 1, 1), (1, 2, 1), (4, 1, 2), (9, 3, 2)])
def test_blended_involution_matches_kernels_from_pointwise_conv(rank, stride, dilation):
    def compute_with_explicit_kernels(x, blend, basis):
        kernel = torch.nn.functional.conv2d(blend, basis[:, :-1, None, None], basis[:, -1])
        return run_reference(x, kernel.unsqueeze(1), stride, dilation)

    tensors = randn(2, 3, 37, 150), randn(2, rank, -(-37 // stride), 150 // stride, seed=1), randn(49, rank + 1)
    blended = partial(blended_involution, stride=stride, dilation=dilation)
    assert_matches(blended, compute_with_explicit_kernels, *tensors)
    assert_matches(
        partial(blended, *tensors[:2]),
        lambda basis: compute_with_explicit_kernels(*(t.double() for t in tensors[:2]), basis),
        tensors[2],
    )
    with use_definitions():
        assert_matches(blended, compute_with_explicit_kernels, *tensors)


def test_blended_involution_raises_for_wrong_basis_width():
    with pytest.raises(LesionkitError, match=r"`basis` must be \[K\*K,4\]"):
        blended_involution(torch.zeros(1, 3, 5, 5), torch.zeros(1, 3, 5, 5), torch.zeros(9, 3))


def test_bfloat16_rounding_matches_torch():
    x, kernel = (tensor.bfloat16() for tensor in create_inputs(height=20, width=20))
    assert torch.equal(involution(x, kernel), involution(x.float(), kernel.float()).bfloat16())


def test_channels_last_layout_is_preserved():
    x, kernel = map(LAYOUTS["channels-last"], create_inputs())
    y, x_grad, kernel_grad = compute_value_and_gradients(involution, x, kernel)
    assert (y.stride(), x_grad.stride(), kernel_grad.stride()) == (x.stride(), x.stride(), kernel.stride())


@pytest.mark.parametrize("index", [0, 1])
def test_single_required_gradient_matches_reference(index):
    pair = create_inputs()
    expected = torch.func.grad(lambda *pair: involution(*pair).sum(), index)(*pair)
    pair[index].requires_grad_()
    with KernelRecorder() as recorder:
        involution(*pair).sum().backward()
    assert recorder.names == ["involution", "involution_backward"]
    torch.testing.assert_close(pair[index].grad, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("nan_index", [0, 1])
def test_nan_propagates_like_reference(nan_index, dtype):
    pair = [tensor.to(dtype) for tensor in create_inputs()]
    pair[nan_index][0, 0, ..., 2, -1] = torch.nan
    actual, expected = compute_value_and_gradients(involution, *pair), compute_value_and_gradients(run_reference, *pair)
    assert actual[0][0].isnan().any()
    assert all(torch.equal(a.isnan(), b.isnan()) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("function", [involution, partial(torch.ops.lesionkit.involution, basis=None)])
@pytest.mark.parametrize(
    ("x", "kernel", "stride", "message"),
    [
        ((4, 5, 5), (1, 1, 9, 5, 5), 1, r"must be \[B,C,H,W\]"),
        ((1, 4, 5, 5), (1, 1, 4, 5, 5), 1, "odd K"),
        ((1, 4, 5, 5), (1, 1, 7, 5, 5), 1, "odd K"),
        ((1, 4, 5, 5), (1, 3, 9, 5, 5), 1, "must divide"),
        ((2, 4, 5, 5), (1, 1, 9, 5, 5), 1, r"must be \[2, 1, 9, 5, 5\]"),
        ((1, 4, 5, 5), (1, 1, 9, 2, 2), 2, r"must be \[1, 1, 9, 3, 3\]"),
        ((1, 4, 5, 5), (1, 1, 9, 5, 5), 0, ">= 1, got 0"),
    ],
)
def test_raises_for_invalid_shapes(function, x, kernel, stride, message):
    with pytest.raises(LesionkitError, match=message):
        function(torch.zeros(x), torch.zeros(kernel), stride, 1)


def test_direct_backward_call_raises_for_invalid_inputs():
    x, kernel = create_inputs()
    with pytest.raises(LesionkitError, match="shape of the result"):
        torch.ops.lesionkit.involution_backward(x[:1], x, kernel, 1, 1, None, [True, True])
    with pytest.raises(LesionkitError, match="requires non-empty CPU tensors"):
        torch.ops.lesionkit.involution_backward(x.half(), x, kernel, 1, 1, None, [True, True])


@pytest.mark.parametrize("layout", ["contiguous", "channels-last"])
def test_registered_operators_pass_opcheck(layout):
    x, kernel = (LAYOUTS[layout](tensor) for tensor in create_inputs(stride=2))
    y_grad = involution(x, kernel, 2)
    torch.library.opcheck(torch.ops.lesionkit.involution_backward, (y_grad, x, kernel, 2, 1, None, [False, True]))
    torch.library.opcheck(torch.ops.lesionkit.involution, (x.requires_grad_(), kernel.requires_grad_(), 2, 1, None))
    torch.library.opcheck(torch.ops.lesionkit.involution, (x, kernel, 2, 1, randn(25, 10).requires_grad_()))
