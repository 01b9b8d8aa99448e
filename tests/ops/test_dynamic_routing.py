from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lesionkit.errors import LesionkitError
from lesionkit.ops import dynamic_routing, routing_coefficients, squash, use_definitions
from tests.ops.references import assert_matches, compute_routing_by_loop, compute_value_and_gradients, randn


def create_inputs(batch_size=3, children=11, parents=4, child_size=8, parent_size=16):
    return randn(batch_size, children, child_size), randn(parents, children, child_size, parent_size) * 0.1


def run_reference(*arguments, **options):
    with use_definitions():
        return dynamic_routing(*arguments, **options)


def compute_parents_by_loop(u, weight, iterations=3):
    return compute_routing_by_loop(u, weight, iterations)[0]


@given(
    shape=st.tuples(st.integers(1, 35), st.integers(1, 19), st.integers(1, 20), st.integers(1, 8), st.integers(2, 16)),
    iterations=st.integers(1, 4),
)
def test_kernel_and_reference_match_formula(shape, iterations):
    for function in dynamic_routing, run_reference:
        assert_matches(
            partial(function, iterations=iterations),
            partial(compute_parents_by_loop, iterations=iterations),
            *create_inputs(*shape),
        )


def test_kernel_matches_formula_for_capsules_longer_than_one_tile():
    assert_matches(dynamic_routing, compute_parents_by_loop, *create_inputs(17, 9, 3, 12, 20))


def test_kernel_matches_formula_for_100_parents():
    assert_matches(dynamic_routing, compute_parents_by_loop, *create_inputs(parents=100))


def test_softmax_is_stable_for_large_logits():
    u, weight = create_inputs()
    assert_matches(dynamic_routing, run_reference, u * 200, weight, tolerance=2e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3), (torch.float16, 5e-4)])
@pytest.mark.parametrize("batch_size", [3, 16])
def test_kernel_matches_formula_for_each_dtype_with_strides(dtype, tolerance, batch_size):
    u, weight = (tensor.to(dtype).mT.contiguous().mT for tensor in create_inputs(batch_size))
    assert dynamic_routing(u, weight).dtype == dtype
    assert_matches(dynamic_routing, compute_parents_by_loop, u, weight, tolerance=tolerance)


def test_nan_in_one_image_does_not_affect_other_images():
    u, weight = create_inputs(20)
    expected = dynamic_routing(u[16:18], weight)
    u[18, 0, 0] = torch.nan
    parents, u_grad, weight_grad = compute_value_and_gradients(dynamic_routing, u, weight)
    torch.testing.assert_close(parents[16:18], expected)
    assert parents[18].isnan().all() and u_grad[18].isnan().all() and weight_grad.isnan().all()
    assert parents[:18].isfinite().all() and u_grad[:18].isfinite().all()


@pytest.mark.parametrize("function", [dynamic_routing, run_reference])
def test_zero_input_has_finite_gradients(function):
    u, weight = create_inputs()
    for tensor in compute_value_and_gradients(function, u * 0, weight):
        assert tensor.abs().max() < 1e-6


def test_routing_coefficients_match_last_iteration():
    u, weight = create_inputs()
    expected = compute_routing_by_loop(u.double(), weight.double())[1]
    torch.testing.assert_close(routing_coefficients(u, weight), expected.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_squash_matches_formula_and_has_finite_gradient(dtype):
    s = torch.tensor([[3.0, 0.0, 3000.0], [4.0, 0.0, 4000.0]], dtype=dtype)
    value, grad = compute_value_and_gradients(partial(squash, dim=0), s)
    torch.testing.assert_close(value, torch.tensor([[15 / 26, 0, 0.6], [20 / 26, 0, 0.8]], dtype=dtype))
    assert grad.isfinite().all()


@pytest.mark.parametrize("function", [dynamic_routing, torch.ops.lesionkit.dynamic_routing])
@pytest.mark.parametrize(
    ("u", "weight", "iterations", "message"),
    [
        ((5, 8), (3, 5, 8, 16), 3, r"must be \[B,I,d\]"),
        ((2, 6, 8), (3, 5, 8, 16), 3, "same I and d"),
        ((2, 5, 8), (3, 5, 16, 8), 3, "same I and d"),
        ((2, 5, 8), (0, 5, 8, 16), 3, "only B may be 0"),
        ((2, 5, 8), (3, 5, 8, 16), 0, ">= 1, got 0"),
    ],
)
def test_raises_for_invalid_shapes(function, u, weight, iterations, message):
    with pytest.raises(LesionkitError, match=message):
        function(torch.zeros(u), torch.zeros(weight), iterations)


def test_direct_kernel_calls_raise_for_invalid_inputs():
    with pytest.raises(LesionkitError, match="padded capsules"):
        torch.ops.lesionkit.dynamic_routing(*create_inputs(parent_size=5), 3)
    u, weight = create_inputs()
    parents, sums, couplings = torch.ops.lesionkit.dynamic_routing(u, weight, 3)
    with pytest.raises(LesionkitError, match="one forward call"):
        torch.ops.lesionkit.dynamic_routing_backward(parents, u, weight, sums, couplings[:1])


def test_registered_operators_pass_opcheck():
    u, weight = create_inputs()
    parents, *saved = torch.ops.lesionkit.dynamic_routing(u, weight, 3)
    torch.library.opcheck(torch.ops.lesionkit.dynamic_routing_backward, (parents, u, weight, *saved))
    torch.library.opcheck(torch.ops.lesionkit.dynamic_routing, (u.requires_grad_(), weight.requires_grad_(), 3))


def test_sweeps_close_over_integers_only_as_disk_cache_requires():
    from lesionkit.ops.dynamic_routing.cpu.sweeps import create_sweeps

    assert {type(cell.cell_contents) for sweep in create_sweeps(8, 16) for cell in sweep.py_func.__closure__} == {int}
