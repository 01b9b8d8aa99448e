import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_expit, softmax
from scipy.stats import norm
from torch.profiler import profile

from lesionkit.errors import LesionkitError
from lesionkit.ops import em_assignments, em_routing, use_definitions
from lesionkit.ops.em_routing.reference import PRIOR_MASS, VARIANCE_FLOOR


def create_inputs(batch_size=2, size=(5, 6), types=3, window=(3, 3), parents=4, iterations=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(batch_size, *size, types, 4, 4, generator=generator),
        torch.rand(batch_size, *size, types, generator=generator),
        torch.randn(*window, types, parents, 4, 4, generator=generator) * 0.5,
        torch.randn(parents, generator=generator) * 0.3,
        torch.randn(parents, generator=generator),
        torch.rand(iterations, generator=generator) * 0.05 + 0.01,
    ]


def to_float64(inputs):
    return [tensor.double() for tensor in inputs]


def compute_results(inputs, *options, function=em_routing):
    """Return both outputs of `function`, and the gradients of all inputs."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs, *options)
    output_grads = [torch.arange(output.numel()).cos().view_as(output).to(output) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, output_grads)]


def assert_all_close(actual, expected, tolerance):
    for tensor, target in zip(actual, expected, strict=True):
        torch.testing.assert_close(
            tensor.double(), target, rtol=0, atol=tolerance * max(target.abs().max().item(), 0.1)
        )


def route_by_formula(pose, activation, weight, beta_u, beta_a, inverse_temperature, stride, add_coordinates):
    """Route one image in float64, one capsule at a time."""
    rows, columns, types, parent_types = weight.shape[:4]
    shape = (pose.shape[0] - rows) // stride + 1, (pose.shape[1] - columns) // stride + 1, parent_types
    votes, parents_of = {}, {}
    for parent, (dy, dx, t) in itertools.product(np.ndindex(shape), np.ndindex(rows, columns, types)):
        child = parent[0] * stride + dy, parent[1] * stride + dx, t
        vote = pose[child] @ weight[dy, dx, t, parent[2]]
        if add_coordinates:
            vote[:2, 3] += (dy + 0.5) / rows, (dx + 0.5) / columns
        votes.setdefault(parent, {})[child] = vote
        parents_of.setdefault(child, []).append(parent)

    assigned = {child: dict.fromkeys(parents, 1 / len(parents)) for child, parents in parents_of.items()}
    mean, sigma, score = np.zeros((*shape, 4, 4)), np.zeros((*shape, 4, 4)), np.zeros(shape)
    for step, temperature in enumerate(inverse_temperature):
        for child, parents in parents_of.items() if step else ():
            logs = [log_expit(score[j]) + norm.logpdf(votes[j][child], mean[j], sigma[j]).sum() for j in parents]
            assigned[child] = dict(zip(parents, softmax(logs), strict=True))
        for j, child_votes in votes.items():
            r = [PRIOR_MASS, *(assigned[child][j] * activation[child] for child in child_votes)]
            v = np.array([np.zeros((4, 4)), *child_votes.values()])
            mean[j] = np.average(v, 0, r)
            sigma[j] = np.sqrt(np.average((v - mean[j]) ** 2, 0, r) + VARIANCE_FLOOR)
            score[j] = temperature * (beta_a[j[2]] - sum(r) * (beta_u[j[2]] + np.log(sigma[j])).sum())
    return torch.from_numpy(mean), torch.from_numpy(expit(score))


@pytest.mark.parametrize(
    ("shapes", "stride", "add_coordinates"),
    [
        ({"size": (4, 5)}, 1, False),
        ({"size": (5, 6)}, 2, False),
        ({"size": (6, 5), "window": (2, 1), "iterations": 2}, 3, True),
        ({"size": (3, 4), "window": (3, 4), "parents": 18}, 1, True),
        ({"iterations": 1}, 2, False),
    ],
)
def test_reference_and_kernel_match_formulas(shapes, stride, add_coordinates):
    inputs = create_inputs(types=2, **shapes)
    pose, activation, *parameters = (tensor.numpy() for tensor in to_float64(inputs))
    expected = route_by_formula(pose[1], activation[1], *parameters, stride, add_coordinates)
    assert_all_close([output[1] for output in em_routing(*to_float64(inputs), stride, add_coordinates)], expected, 1e-8)
    assert_all_close([output[1] for output in em_routing(*inputs, stride, add_coordinates)], expected, 1e-4)


def test_reference_gradients_match_finite_differences():
    inputs = [tensor.requires_grad_() for tensor in to_float64(create_inputs(size=(3, 3), window=(2, 2), parents=2))]
    assert torch.autograd.gradcheck(em_routing, inputs, fast_mode=True)


@pytest.mark.parametrize("parents", [1, 2, 7, 8, 10, 16, 20, 32, 50])
def test_kernel_gradients_match_reference(parents):
    inputs = create_inputs(types=max(3, parents // 2), parents=parents)
    assert_all_close(compute_results(inputs, 2), compute_results(to_float64(inputs), 2), 1e-4)


@given(
    window=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    extra=st.tuples(st.integers(0, 4), st.integers(0, 4)),
    types=st.integers(8, 11),
    parents=st.integers(1, 35),
    iterations=st.integers(1, 4),
    stride=st.integers(1, 4),
    add_coordinates=st.booleans(),
)
def test_kernel_matches_reference_for_any_shape(window, extra, types, parents, iterations, stride, add_coordinates):
    inputs = create_inputs(2, np.add(window, extra), types, window, parents, iterations)
    inputs[0] *= 0.1  # with few children and large votes, routing amplifies float32 rounding errors
    assert_all_close(
        compute_results(inputs, stride, add_coordinates),
        compute_results(to_float64(inputs), stride, add_coordinates),
        2e-3,
    )


@pytest.mark.parametrize("iterations", [1, 3])
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_assignments_of_covered_child_sum_to_one(stride, iterations):
    assignments = em_assignments(*create_inputs(size=(7, 8), iterations=iterations), stride)
    sums, covered = torch.zeros(2, 7, 8, 3), torch.zeros(2, 7, 8, 3)
    for y, x in np.ndindex(assignments.shape[1:3]):
        window = np.s_[:, y * stride : y * stride + 3, x * stride : x * stride + 3]
        sums[window] += assignments[:, y, x].sum(-1)
        covered[window] = 1
    torch.testing.assert_close(sums, covered)


def test_uncovered_child_has_no_effect():
    inputs = create_inputs(size=(5, 6))
    before = compute_results(inputs, 2)
    inputs[0][:, :, 5] = 100
    assert all(map(torch.equal, compute_results(inputs, 2), before))
    assert not before[2][:, :, 5].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_child_activations_weight_the_votes(dtype):
    pose, activation, *parameters = (tensor.to(dtype) for tensor in create_inputs())
    parent_pose, parent_activation = em_routing(pose, activation, *parameters)
    assert (em_routing(pose, activation / 2, *parameters)[1] - parent_activation).abs().max() > 0.01
    assert (em_routing(pose, activation.flip(3), *parameters)[0] - parent_pose).abs().max() > 0.1

    activation[:, 2, 2] = 0
    expected = em_routing(pose, activation, *parameters)
    pose[:, 2, 2] += 5
    torch.testing.assert_close(em_routing(pose, activation, *parameters), expected)


EXTREME_CASES = {
    "zero activations": ({}, 1, 0),
    "zero poses": ({}, 0, 1),
    "large poses": ({}, 1e3, 1),
    "one child": ({"types": 1, "window": (1, 1)}, 1, 1),
    "more parents than children": ({"size": (1, 1), "types": 2, "window": (1, 1), "parents": 40}, 1, 1),
}


@pytest.mark.parametrize(("shapes", "pose_scale", "activation_scale"), EXTREME_CASES.values(), ids=EXTREME_CASES)
def test_results_are_finite_for_extreme_inputs(shapes, pose_scale, activation_scale):
    pose, activation, *parameters = create_inputs(**shapes)
    inputs = [pose * pose_scale, activation * activation_scale, *parameters]
    with use_definitions():
        from_reference = compute_results(inputs)
    assert all(tensor.isfinite().all() for tensor in [*compute_results(inputs), *from_reference])


def test_small_variance_of_large_votes_is_preserved():
    pose, activation, weight, *rest = create_inputs(iterations=1)
    inputs = [pose * 0.01 + 10, activation, torch.eye(4).expand_as(weight), *rest]
    assert_all_close(em_routing(*inputs), em_routing(*to_float64(inputs)), 1e-5)


def test_nan_in_one_image_does_not_affect_other_images():
    pose, activation, *parameters = create_inputs()
    single_results = em_routing(pose[1:], activation[1:], *parameters)
    pose[0, 0, 0] = math.nan
    for batch_result, expected in zip(em_routing(pose, activation, *parameters), single_results, strict=True):
        assert batch_result[0, 0, 0].isnan().all()
        assert torch.equal(batch_result[1:], expected)


def test_multithreaded_results_are_deterministic(three_threads):
    inputs = create_inputs(batch_size=5, types=8, parents=20)
    first, second = compute_results(inputs), compute_results(inputs)
    assert all(map(torch.equal, first, second))
    assert_all_close(first, compute_results(to_float64(inputs)), 1e-3)


def test_kernels_do_not_allocate_vote_tensor():
    with profile(profile_memory=True) as profiler:
        compute_results(create_inputs(batch_size=8, size=(8, 8), types=16, parents=16))
    assert {"lesionkit::em_routing", "lesionkit::em_routing_backward"} <= {event.name for event in profiler.events()}
    vote_bytes = 8 * 6 * 6 * 9 * 16 * 16 * 16 * 4
    per_thread = max(event.self_cpu_memory_usage for event in profiler.events()) / min(torch.get_num_threads(), 8)
    assert 0 < per_thread < vote_bytes / 10


@pytest.mark.parametrize("parents", [1, 16, 18])
def test_registered_operator_passes_opcheck(parents):
    inputs = [tensor.requires_grad_() for tensor in create_inputs(size=(3, 4), parents=parents)]
    torch.library.opcheck(torch.ops.lesionkit.em_routing, (*inputs, 1, True))


def test_gradients_match_reference_for_strided_inputs_and_unused_output():
    inputs = [tensor.requires_grad_() for tensor in create_inputs()]
    views = [tensor.transpose(0, -1).contiguous().transpose(0, -1) for tensor in inputs]
    for output in (0, 1):
        expected = torch.autograd.grad(em_routing(*to_float64(inputs))[output].sum(), inputs)
        assert_all_close(torch.autograd.grad(em_routing(*views)[output].sum(), inputs), to_float64(expected), 1e-4)


def test_second_derivatives_match_reference():
    def compute_second_derivative(inputs):
        pose = inputs[0].clone().requires_grad_()
        (grad,) = torch.autograd.grad(em_routing(pose, *inputs[1:])[1].sum(), pose, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), pose)

    assert_all_close(
        compute_second_derivative(create_inputs()), compute_second_derivative(to_float64(create_inputs())), 1e-3
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sums_stay_in_float32_for_autocast_and_half_precision(dtype):
    inputs = create_inputs()
    inputs[:2] = (tensor.to(dtype) for tensor in inputs[:2])
    expected = compute_results(to_float64(inputs))
    with torch.autocast("cpu", dtype):
        actual = compute_results(inputs)
        with use_definitions():
            assert_all_close(em_routing(*inputs), expected[:2], 1e-4)
    assert [tensor.dtype for tensor in actual[:5]] == [torch.float32, torch.float32, dtype, dtype, torch.float32]
    assert_all_close(actual[:2], expected[:2], 1e-4)
    assert_all_close(actual[2:], expected[2:], 1e-2)
    assert em_routing(*(tensor.to(dtype) for tensor in inputs))[0].dtype == dtype


def test_empty_batch_gives_empty_outputs():
    pose, activation = em_routing(*create_inputs(batch_size=0))
    assert (pose.shape, activation.shape) == ((0, 3, 4, 4, 4, 4), (0, 3, 4, 4))


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [
        (0, torch.zeros(2, 5, 6, 3, 16), r"`pose` must be \[B,H,W,T,4,4\]"),
        (1, torch.zeros(2, 5, 6, 4), r"`activation` \[B,H,W,T\]"),
        (1, torch.zeros(2, 5, 6, 3, dtype=torch.int64), "floating point"),
        (2, torch.zeros(3, 3, 2, 4, 4, 4), "for 3 child types"),
        (2, torch.zeros(6, 3, 3, 4, 4, 4), r"window \[6, 3\] .* map \[5, 6\]"),
        (3, torch.zeros(5), r"must be \[4\]"),
        (5, torch.zeros(0), "S >= 1 iterations"),
        (6, 0, "stride"),
    ],
)
def test_raises_for_invalid_arguments(index, value, message):
    arguments = [*create_inputs(), 1]
    arguments[index] = value
    with pytest.raises(LesionkitError, match=message):
        em_routing(*arguments)
