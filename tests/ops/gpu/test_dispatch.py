"""Selection of the Triton kernels, their self-test, and the fallback to the reference implementation."""

import sys
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lesionkit import ops
from lesionkit.ops._runtime.triton_operator import TRITON_OPERATORS
from tests.ops import test_dynamic_routing, test_em_routing, test_involution
from tests.ops.gpu.devices import DEVICE, get_operator_name, wrap_for_device
from tests.ops.references import (
    KernelRecorder,
    assert_matches,
    compute_involution_by_loop,
    compute_value_and_gradients,
    randn,
)
from tests.ops.test_em_routing import to_float64

pytestmark = [pytest.mark.usefixtures("launches"), pytest.mark.filterwarnings("error:lesionkit runs")]


def compute_em_activations(*tensors):
    return ops.em_routing(*tensors)[1]


CALLS = {
    "involution": (ops.involution, test_involution.create_inputs(2, 1)),
    "blended_involution": (ops.blended_involution, (randn(2, 2, 3, 4), randn(2, 1, 3, 4), randn(9, 2))),
    "dynamic_routing": (partial(ops.dynamic_routing, iterations=2), test_dynamic_routing.create_inputs(2, 3, 2, 2, 4)),
    "em_routing": (
        compute_em_activations,
        test_em_routing.create_inputs(size=(1, 3), types=1, window=(1, 2), iterations=2),
    ),
}
for_each_operator = pytest.mark.parametrize("name", CALLS)


def test_pooled_conv_falls_back_to_plain_layers_after_failure(launches, monkeypatch):
    monkeypatch.setattr(TRITON_OPERATORS["pooled_conv"], "has_failed", True)
    x, weight = randn(1, 3, 8, 8).to(DEVICE), randn(2, 3, 4, 4).to(DEVICE).requires_grad_()
    assert ops.pooled_conv(x, weight, 2, 2).grad_fn.name() == "AdaptiveMaxPool2DBackward0"
    assert launches == []


@for_each_operator
def test_torch_compile_gives_one_graph_that_launches_kernels(name, launches):
    function, tensors = CALLS[name]
    expected = compute_value_and_gradients(wrap_for_device(function, name), *tensors)
    launches.clear()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, compute_value_and_gradients(wrap_for_device(compiled), *tensors), expected))
    assert len(launches) >= 2


@for_each_operator
def test_second_derivatives_match_reference_for_dependent_inputs(name):
    function, tensors = CALLS[name]

    def compute_penalty(first, second, *rest):
        result = function(first, second * first.square().mean(), *rest)
        assert get_operator_name(result) == (name if first.dtype == torch.float32 else None)
        return torch.autograd.grad(result.sin().sum(), first, create_graph=True)[0].square()

    assert_matches(wrap_for_device(compute_penalty), compute_penalty, *tensors, tolerance=2e-3)


@for_each_operator
def test_reference_runs_for_float64_use_definitions_and_torch_func(name, launches):
    function, tensors = CALLS[name]
    tensors = [tensor.to(DEVICE) for tensor in tensors]
    expected = function(*to_float64(tensors)).float()
    with ops.use_definitions():
        on_request = function(*tensors)
    under_transform = torch.func.vjp(function, *tensors)[0]
    torch.testing.assert_close([on_request, under_transform], [expected, expected], atol=1e-4, rtol=1e-4)
    assert launches == []


def test_reference_runs_for_export_and_oversized_layers(launches):
    class Layer(torch.nn.Module):
        def forward(self, x, kernel):
            return ops.involution(x, kernel)

    program = torch.export.export(Layer(), tuple(tensor.to(DEVICE) for tensor in test_involution.create_inputs()))
    assert "lesionkit" not in program.graph_module.code
    with KernelRecorder() as run:
        ops.dynamic_routing(*(tensor.to(DEVICE) for tensor in test_dynamic_routing.create_inputs(1, 2, 257)))
    assert launches == run.names == []


@pytest.fixture
def untested_operator(monkeypatch):
    """Involution's Triton operator, before its first self-test."""
    operator = TRITON_OPERATORS["involution"]
    monkeypatch.setattr(operator, "tested_signatures", set())
    return operator


def assert_falls_back_with_one_warning(cause, function=ops.involution):
    with pytest.warns(RuntimeWarning, match=f"runs involution in plain PyTorch.*{cause}") as records:
        for _ in range(2):
            assert_matches(wrap_for_device(function), compute_involution_by_loop, *CALLS["involution"][1])
    assert sum("lesionkit runs" in str(warning.message) for warning in records) == 1


def test_self_test_runs_once_and_preserves_rng_state(untested_operator, launches):
    pair, random_state = [tensor.to(DEVICE) for tensor in CALLS["involution"][1]], torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(DEVICE, torch.float16):
        ops.involution(*pair)
        ops.involution(*pair)
    assert launches == ["compute_output", "compute_gradients", "compute_output", "compute_output"]
    assert torch.equal(torch.get_rng_state(), random_state)


def test_self_test_passes_inside_activation_checkpoint(untested_operator):
    function = wrap_for_device(partial(checkpoint, ops.involution, use_reentrant=False), "involution")
    assert_matches(function, compute_involution_by_loop, *CALLS["involution"][1])


@pytest.mark.parametrize("factor", [1.001, torch.nan])
@pytest.mark.parametrize("method", ["forward", "backward"])
def test_self_test_fails_for_wrong_value_or_gradient(method, factor, untested_operator, monkeypatch):
    original = getattr(untested_operator, method)

    def corrupt_result(*arguments):
        grads = original(*arguments)
        (grads or arguments[2])[-1].mul_(factor)
        return grads

    monkeypatch.setattr(untested_operator, method, corrupt_result)
    assert_falls_back_with_one_warning("relative error")


@pytest.mark.parametrize("function", [ops.involution, partial(checkpoint, ops.involution, use_reentrant=False)])
def test_missing_triton_falls_back_to_reference(function, untested_operator, monkeypatch):
    monkeypatch.delitem(sys.modules, "lesionkit.ops.involution.triton.kernels", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert_falls_back_with_one_warning("ModuleNotFoundError.*triton", function)


def inject_launch_error(method, error, monkeypatch):
    def launch(*_):
        raise error

    operator = TRITON_OPERATORS["involution"]
    assert operator.passes_self_test(torch.empty(0, device=DEVICE).device, [torch.float32] * 2)
    monkeypatch.setattr(operator, method, launch)
    return operator


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("method", ["forward", "backward"])
def test_launch_error_falls_back_within_same_call(method, is_compiled, triton, monkeypatch):
    inject_launch_error(method, triton.OutOfResources(2, 1, "shared memory"), monkeypatch)
    function = torch.compile(ops.involution, backend="aot_eager", fullgraph=True) if is_compiled else ops.involution
    assert_falls_back_with_one_warning("shared memory", function)


def test_out_of_memory_propagates_and_keeps_kernels_enabled(monkeypatch):
    operator = inject_launch_error("forward", torch.OutOfMemoryError(), monkeypatch)
    with pytest.raises(torch.OutOfMemoryError):
        wrap_for_device(ops.involution)(*CALLS["involution"][1])
    assert not operator.has_failed
