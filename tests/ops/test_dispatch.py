"""Selection of an operator's implementation on the CPU, and compatibility with torch's transforms."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch
from torch.autograd import forward_ad

from lesionkit import ops
from lesionkit.errors import LesionkitError
from tests.ops.references import (
    KernelRecorder,
    assert_matches,
    compute_involution_by_loop,
    compute_routing_by_loop,
    compute_value_and_gradients,
    randn,
)

LOOPS = {
    "involution": compute_involution_by_loop,
    "dynamic_routing": lambda u, weight: compute_routing_by_loop(u, weight)[0],
}
for_each_operator = pytest.mark.parametrize("name", LOOPS)


def create_inputs(name, batch_size=2, size=4):
    if name == "involution":
        return randn(batch_size, 4, size, 5), randn(batch_size, 2, 9, size, 5)
    return randn(batch_size, size, 8), randn(3, size, 8, 16) * 0.1


def record_kernels(function, *tensors):
    with KernelRecorder() as recorder:
        compute_value_and_gradients(function, *tensors)
    return recorder.names


@for_each_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_cpu_kernel_runs_by_default(name, dtype):
    assert record_kernels(getattr(ops, name), *(t.to(dtype) for t in create_inputs(name))) == [name, f"{name}_backward"]


@for_each_operator
def test_use_definitions_selects_reference_on_calling_thread_only(name):
    operator = getattr(ops, name)
    with ops.use_definitions(), ThreadPoolExecutor() as pool:
        assert record_kernels(operator, *create_inputs(name)) == []
        assert pool.submit(record_kernels, operator, *create_inputs(name)).result() != []
    assert record_kernels(operator, *create_inputs(name)) != []


@for_each_operator
def test_float64_matches_formula_to_full_precision(name):
    assert_matches(getattr(ops, name), LOOPS[name], *(t.double() for t in create_inputs(name)), tolerance=0)


@for_each_operator
def test_meta_tensors_and_empty_batches_give_correct_shapes(name):
    operator = getattr(ops, name)
    shape = operator(*create_inputs(name)).shape
    assert operator(*(t.to("meta") for t in create_inputs(name))).shape == shape
    result, _, second_grad = compute_value_and_gradients(operator, *create_inputs(name, batch_size=0))
    assert result.shape == (0, *shape[1:])
    assert not second_grad.any()


@for_each_operator
def test_raises_for_integers_and_mixed_devices(name):
    first, second = create_inputs(name)
    with pytest.raises(LesionkitError, match="floating point"):
        getattr(ops, name)(first.long(), second)
    with pytest.raises(LesionkitError, match="one device"):
        getattr(ops, name)(first, second.to("meta"))


@for_each_operator
def test_sums_stay_in_float32_under_autocast(name):
    first, second = create_inputs(name)
    with torch.autocast("cpu", torch.bfloat16):
        assert record_kernels(getattr(ops, name), first, second.bfloat16()) != []
        from_kernel = getattr(ops, name)(first, second.bfloat16())
        with ops.use_definitions():
            from_reference = getattr(ops, name)(first, second.bfloat16())
    expected = LOOPS[name](first.double(), second.bfloat16().double()).float()
    torch.testing.assert_close([from_kernel, from_reference], [expected, expected])


@for_each_operator
def test_second_derivatives_match_formula_for_dependent_inputs(name):
    def create_penalty(operator):
        def function(first, second):
            result = operator(first, second * first.square().mean())
            return torch.autograd.grad(result.sin().sum(), first, create_graph=True)[0].square()

        return function

    assert_matches(
        create_penalty(getattr(ops, name)), create_penalty(LOOPS[name]), *create_inputs(name), tolerance=1e-4
    )


@pytest.mark.parametrize(
    ("operator", "second"),
    [
        (lambda x, basis: ops.blended_involution(x, x.sin(), basis), (9, 4)),
        (lambda x, weight: ops.pooled_conv(x, weight, 2, 2), (5, 3, 4, 4)),
    ],
)
def test_second_derivatives_of_stem_operators_match_reference(operator, second):
    def function(x, weight):  # in float64 this runs only the reference implementation
        return torch.autograd.grad(operator(x, weight).square().sum(), x, create_graph=True)[0]

    assert_matches(function, function, randn(2, 3, 9, 9), randn(*second))


@for_each_operator
def test_vmap_and_forward_mode_autograd_give_correct_results(name):
    operator, (first, second) = getattr(ops, name), create_inputs(name)
    stacked = torch.vmap(operator, (0, None))(torch.stack([first, -first]), second)
    torch.testing.assert_close(stacked[1], operator(-first, second))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(operator(forward_ad.make_dual(first, first.cos()), second)).tangent
    torch.testing.assert_close(tangent, torch.func.jvp(lambda t: LOOPS[name](t, second), (first,), (first.cos(),))[1])


@for_each_operator
def test_torch_compile_gives_one_graph_that_contains_kernel(name):
    torch.compiler.reset()  # other tests compile the same functions
    graphs = []

    def backend(graph, examples):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    compiled = torch.compile(getattr(ops, name), backend=backend, fullgraph=True)
    for batch_size in 18, 19, 35:
        assert_matches(compiled, LOOPS[name], *create_inputs(name, batch_size))
    assert len(graphs) == 2  # one for the first batch size, and one with a dynamic batch size
    assert all(f"lesionkit.{name}" in code for code in graphs)


def test_export_gives_standard_onnx_with_dynamic_batch_size():
    class Model(torch.nn.Module):
        def forward(self, x, kernel):
            y = ops.involution(x, kernel, 2)
            return ops.dynamic_routing(y.flatten(2), torch.arange(288.0).view(3, 4, 6, 4).sin() * 0.1)

    def create_example(batch_size):
        return randn(batch_size, 4, 4, 5), randn(batch_size, 2, 9, 2, 3)

    dynamic_batch = {0: torch.export.Dim.DYNAMIC}
    model = torch.onnx.export(
        Model().eval(), create_example(2), dynamic_shapes=(dynamic_batch, dynamic_batch), verbose=False
    ).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for x, kernel in create_example(1), create_example(5):
        (result,) = session.run(None, {"x": x.numpy(), "kernel": kernel.numpy()})
        torch.testing.assert_close(torch.from_numpy(result), Model()(x, kernel))


@for_each_operator
def test_multithreaded_results_are_deterministic_for_concurrent_callers(name, three_threads):
    operator, tensors = getattr(ops, name), create_inputs(name, batch_size=20, size=500)
    first = compute_value_and_gradients(operator, *tensors)
    with ThreadPoolExecutor(2) as pool:
        for repeated in pool.map(lambda _: compute_value_and_gradients(operator, *tensors), range(4)):
            assert all(map(torch.equal, first, repeated))
    torch.set_num_threads(1)
    torch.testing.assert_close(first, compute_value_and_gradients(operator, *tensors), atol=1e-4, rtol=1e-4)


def test_import_does_not_load_numba_or_triton():
    code = "import sys, lesionkit.nn, lesionkit.ops; assert not {'numba', 'triton'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
