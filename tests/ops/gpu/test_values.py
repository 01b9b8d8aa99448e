"""Values and gradients of the Triton kernels, compared with float64 references."""

from functools import partial

import pytest
import torch
from torch.nn import functional

from lesionkit import ops
from tests.ops import test_dynamic_routing, test_em_routing, test_involution
from tests.ops.gpu.devices import DEVICE, IS_INTERPRETED, wrap_for_device
from tests.ops.references import assert_matches, compute_involution_by_loop, compute_value_and_gradients, randn
from tests.ops.test_em_routing import assert_all_close, to_float64

pytestmark = [pytest.mark.usefixtures("launches"), pytest.mark.filterwarnings("error:lesionkit runs")]

# The interpreter truncates to bfloat16, whereas a GPU rounds.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-4, torch.bfloat16: 8e-3 if IS_INTERPRETED else 4e-3}
for_each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def create_involution(stride=1, dilation=1, layout="contiguous"):
    function = partial(ops.involution, stride=stride, dilation=dilation)
    return wrap_for_device(function, "involution", test_involution.LAYOUTS[layout])


def compute_with_explicit_kernels(x, blend, basis, stride=1, dilation=1):
    kernel = torch.einsum("tr,brhw->bthw", basis[:, :-1], blend) + basis[:, -1, None, None]
    return compute_involution_by_loop(x, kernel.unsqueeze(1), stride, dilation)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "dilation"),
    [
        ((2, 2, 3, 5, 6), 3, 1, 1),
        ((1, 1, 3, 11, 13), 7, 1, 1),
        ((1, 1, 18, 7, 6), 3, 2, 1),
        ((1, 1, 2, 7, 8), 5, 3, 2),
        ((1, 1, 1, 6, 5), 3, 2, 2),
        ((2, 1, 1, 1, 1), 1, 1, 1),
        ((1, 1, 2, 2, 9), 3, 4, 3),
        ((2, 1, 17, 2, 3), 3, 1, 1),  # several programs share a group
    ],
)
def test_involution_matches_formula(shape, size, stride, dilation):
    reference = partial(compute_involution_by_loop, stride=stride, dilation=dilation)
    assert_matches(create_involution(stride, dilation), reference, *test_involution.create_inputs(*shape, size, stride))


@pytest.mark.parametrize("layout", test_involution.LAYOUTS)
def test_involution_matches_formula_in_each_layout(layout):
    def reference(*pair):
        return compute_involution_by_loop(*map(test_involution.LAYOUTS[layout], pair))

    assert_matches(create_involution(layout=layout), reference, *test_involution.create_inputs(2, 2, 9, 3, 5))


@for_each_dtype
def test_involution_keeps_dtype_and_channels_last(dtype):
    pair = [
        test_involution.LAYOUTS["channels-last"](t.to(dtype)) for t in test_involution.create_inputs(1, 1, 70, 5, 7)
    ]
    assert_matches(create_involution(), compute_involution_by_loop, *pair, tolerance=TOLERANCES[dtype])
    for actual, like in zip(compute_value_and_gradients(create_involution(), *pair), [pair[0], *pair], strict=True):
        assert (actual.dtype, actual.stride()[-2:]) == (dtype, like.stride()[-2:])


@pytest.mark.parametrize("nan_index", [0, 1])
def test_involution_propagates_nan_like_reference(nan_index):
    pair = test_involution.create_inputs(groups=1)
    pair[nan_index][0, 0, ..., 2, -1] = torch.nan
    actual, expected = (
        compute_value_and_gradients(f, *pair) for f in (create_involution(), test_involution.run_reference)
    )
    assert all(torch.equal(a.isnan(), b.isnan()) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("index", [0, 1])
def test_involution_computes_single_gradient_in_one_launch(index, launches):
    pair = test_involution.create_inputs(1, 1)
    expected = torch.func.grad(lambda *pair: compute_involution_by_loop(*pair).sum(), index)(*pair)
    pair[index].requires_grad_()
    y = create_involution()(*pair)
    launches.clear()
    y.sum().backward()
    assert launches == ["compute_gradients"]
    torch.testing.assert_close(pair[index].grad, expected)


@pytest.mark.parametrize(("index", "axis"), [(0, 0), (0, 1), (0, 2), (1, 2)])
def test_involution_supports_offsets_above_32_bits(index, axis):
    pair = [tensor.half() for tensor in test_involution.create_inputs(3, 1, 3, 3, 3)]
    strides = list(pair[index].stride())
    strides[axis] = 2**31 // (pair[index].shape[axis] - 1) + 1000
    strided = [tensor.to(DEVICE) for tensor in pair]
    strided[index] = strided[0].new_empty_strided(pair[index].shape, strides).copy_(pair[index])  # sparsely written
    function = wrap_for_device(ops.involution, "involution")
    assert all(
        map(torch.equal, *([t.cpu() for t in compute_value_and_gradients(function, *ts)] for ts in (strided, pair)))
    )


@pytest.mark.parametrize(
    ("dtype", "channels", "rank", "size", "stride", "dilation"),
    [
        (torch.float32, 3, 3, 5, 1, 1),
        (torch.float32, 18, 4, 3, 2, 2),
        (torch.float16, 1, 1, 3, 1, 2),
        (torch.bfloat16, 3, 2, 3, 1, 1),
    ],
)
def test_blended_involution_matches_explicit_kernels(dtype, channels, rank, size, stride, dilation):
    x, blend = randn(1, channels, 10, 14), randn(1, rank, 10 // stride, 14 // stride, seed=1)
    function, reference = (
        partial(f, stride=stride, dilation=dilation) for f in (ops.blended_involution, compute_with_explicit_kernels)
    )
    tensors = x.to(dtype), blend.to(dtype), randn(size**2, rank + 1)
    assert_matches(wrap_for_device(function, "blended_involution"), reference, *tensors, tolerance=TOLERANCES[dtype])


@for_each_dtype
@pytest.mark.parametrize(
    ("shape", "outputs", "size", "stride", "grid"),
    [((2, 3, 20, 23), 5, 4, 2, 3), ((1, 2, 11, 9), 130, 5, 3, 4), ((1, 1, 6, 6), 2, 3, 1, 4)],
)
def test_pooled_conv_matches_conv_then_pool(shape, outputs, size, stride, grid, dtype, launches):
    def reference(x, weight):
        return functional.adaptive_max_pool2d(functional.conv2d(x, weight, stride=stride), grid)

    # Sums of small integers are exact in every dtype, and their ties test which of equal maxima gets the gradient.
    tensors = randn(*shape).round().to(dtype), randn(outputs, shape[1], size, size, seed=1).round().to(dtype)
    function = wrap_for_device(partial(ops.pooled_conv, stride=stride, grid=grid))
    assert_matches(function, reference, *tensors, tolerance=2 * TOLERANCES[dtype])
    assert launches[-2:] == ["find_maxima", "gather_gradients"]


def create_dynamic_routing(iterations=3):
    return wrap_for_device(partial(ops.dynamic_routing, iterations=iterations), "dynamic_routing")


@pytest.mark.parametrize(
    ("shape", "iterations"),
    [
        ((5, 9, 10, 8, 16), 3),
        ((1, 5, 1, 1, 2), 1),
        ((2, 3, 2, 12, 20), 2),
        ((2, 3, 3, 3, 5), 4),
        ((1, 2, 100, 3, 16), 2),
        ((2, 2, 20, 3, 100), 2),  # the largest tile
        ((1, 13, 2, 1, 1000), 2),  # more spans of children than one load takes
    ],
)
def test_dynamic_routing_matches_formula(shape, iterations):
    reference = partial(test_dynamic_routing.compute_parents_by_loop, iterations=iterations)
    assert_matches(create_dynamic_routing(iterations), reference, *test_dynamic_routing.create_inputs(*shape))


@for_each_dtype
def test_dynamic_routing_matches_formula_for_each_dtype_with_strides(dtype):
    u, weight = (tensor.to(dtype).mT.contiguous().mT for tensor in test_dynamic_routing.create_inputs(2, 4, 3))
    assert_matches(
        create_dynamic_routing(), test_dynamic_routing.compute_parents_by_loop, u, weight, tolerance=TOLERANCES[dtype]
    )


def test_dynamic_routing_handles_zeros_and_large_logits_and_isolates_nan():
    u, weight = test_dynamic_routing.create_inputs(3, 4, 3)
    u *= torch.tensor([0, 200, torch.nan])[:, None, None]
    actual = compute_value_and_gradients(create_dynamic_routing(), u, weight)
    expected = compute_value_and_gradients(ops.dynamic_routing, u.double(), weight.double())
    assert_all_close([tensor[:2] for tensor in actual[:2]], [tensor[:2] for tensor in expected[:2]], 2e-3)
    assert actual[0][2].isnan().all()


def compute_em_results(inputs, *options):
    """Return the outputs and all gradients of the Triton kernels, and those of the reference in float64."""
    function = wrap_for_device(lambda *tensors: ops.em_routing(*tensors, *options), "em_routing")
    return test_em_routing.compute_results(inputs, function=function), test_em_routing.compute_results(
        to_float64(inputs), *options
    )


@pytest.mark.parametrize(
    ("shapes", "stride", "add_coordinates"),
    [
        ({"size": (5, 5), "types": 1, "parents": 8}, 1, False),  # nine positions compete for the middle child
        ({"size": (5, 6), "types": 2, "parents": 3}, 2, False),
        ({"size": (6, 5), "window": (2, 1), "iterations": 2}, 3, True),
        ({"size": (2, 3), "types": 2, "window": (2, 3), "parents": 35, "iterations": 2}, 1, True),
        ({"size": (2, 3), "window": (1, 2), "parents": 1, "iterations": 4}, 1, False),
        ({"size": (3, 3), "types": 1, "window": (2, 2), "iterations": 1}, 1, False),
    ],
)
def test_em_routing_matches_reference(shapes, stride, add_coordinates):
    inputs = test_em_routing.create_inputs(**shapes)
    inputs[0] *= 0.1  # with few children and large votes, routing amplifies float32 rounding errors
    assert_all_close(*compute_em_results(inputs, stride, add_coordinates), 2e-4)


SMALL_EM_SHAPES = {"size": (2, 3), "types": 2, "window": (1, 2), "iterations": 2}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_em_routing_matches_reference_for_strided_half_precision(dtype):
    inputs = [
        t.to(dtype).transpose(0, -1).contiguous().transpose(0, -1)
        for t in test_em_routing.create_inputs(**SMALL_EM_SHAPES)
    ]
    actual, expected = compute_em_results(inputs)
    assert {tensor.dtype for tensor in actual} == {dtype}
    assert_all_close(actual, expected, 20 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("case", test_em_routing.EXTREME_CASES)
def test_em_routing_is_finite_for_extreme_inputs(case):
    shapes, pose_scale, activation_scale = test_em_routing.EXTREME_CASES[case]
    pose, activation, *parameters = test_em_routing.create_inputs(**SMALL_EM_SHAPES | shapes)
    actual, _ = compute_em_results([pose * pose_scale, activation * activation_scale, *parameters])
    assert all(tensor.isfinite().all() for tensor in actual)


def test_em_routing_preserves_small_variance_of_large_votes_and_isolates_nan():
    pose, activation, weight, *rest = test_em_routing.create_inputs(**SMALL_EM_SHAPES | {"iterations": 1})
    pose[0] = torch.nan
    actual, expected = compute_em_results([pose * 0.01 + 10, activation, torch.eye(4).expand_as(weight), *rest])
    assert_all_close([tensor[1] for tensor in actual[:2]], [tensor[1] for tensor in expected[:2]], 1e-5)
    assert actual[0][0].isnan().all() and actual[1][0].isnan().all()
