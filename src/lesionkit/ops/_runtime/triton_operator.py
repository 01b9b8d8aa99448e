"""Integration of the Triton kernels with autograd and `torch.compile`, their self-test, and recovery from errors.

Triton is slow to import and may be missing, so an operator imports its kernels inside `forward` and `backward`.
"""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Options = Sequence[int]
Gradients = Sequence[Tensor | None]
Flags = Sequence[bool]

TRITON_OPERATORS: dict[str, "TritonOperator"] = {}
_self_test_lock = threading.Lock()


class TritonOperator(ABC):
    """Triton kernels of one operator. After a failure, calls fall back to the reference implementation.

    `run`, `supports_shapes` and `get_input_dtypes` receive the operator's own arguments. The other methods receive the
    `inputs` and `options` that `run` passes to `apply`.

    Attributes:
        name: The operator's name in warnings and in traced graphs.
        run_reference: The kernels' equivalent in plain PyTorch, a static method that takes `(*inputs, *options)`.
        output_count: The number of results that are outputs. The remaining results are saved for the backward pass.
        self_test_shapes: Input shapes of a small call that needs several programs and has only partial tiles.
        self_test_options: The options of that call.
    """

    name: str
    run_reference: Callable[..., Any]
    output_count = 1
    self_test_shapes: Sequence[tuple[int, ...]]
    self_test_options: Options

    def __init__(self) -> None:
        self.has_failed = False
        self.tested_signatures: set[tuple[object, ...]] = set()
        TRITON_OPERATORS[self.name] = self

    @abstractmethod
    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Convert the operator's arguments for the kernels, call `apply`, and return the operator's result."""

    @abstractmethod
    def allocate_results(self, inputs: Tensors, options: Options) -> list[Tensor]:
        """Return uninitialized outputs, followed by the tensors that are saved for the backward pass."""

    @abstractmethod
    def forward(self, inputs: Tensors, options: Options, results: Tensors) -> None:
        """Launch the kernels that write `results`."""

    @abstractmethod
    def backward(
        self, inputs: Tensors, options: Options, saved: Tensors, output_grads: Tensors, needs_grad: Flags
    ) -> Gradients:
        """Return each input's gradient, with the strides of `empty_like`. It may be None where `needs_grad` is not."""

    def supports_shapes(self, *args: Any, **kwargs: Any) -> bool:
        """Return whether the arguments are within the kernels' size limits."""
        return True

    def get_input_dtypes(self, tensors: Tensors) -> list[torch.dtype]:
        """Return the dtypes of the inputs that `run` passes to `apply` for `tensors`."""
        return [tensor.dtype for tensor in tensors]

    def compute_reference(self, inputs: Tensors, options: Options) -> tuple[Tensor, ...]:
        """Return the outputs, computed in plain PyTorch."""
        outputs = self.run_reference(*inputs, *options)
        return outputs if self.output_count > 1 else (outputs,)

    def apply(self, inputs: Tensors, options: Options) -> tuple[Tensor, ...]:
        """Run the kernels as one autograd node, and return the outputs."""
        return _TritonFunction.apply(self.name, options, *inputs)

    def passes_self_test(self, device: torch.device, dtypes: Sequence[torch.dtype]) -> bool:
        """Return whether the kernels are usable. The first call for each `device` and `dtypes` runs the self-test."""
        signature = device, *dtypes
        if not self.has_failed and signature not in self.tested_signatures:
            # A new thread is outside the caller's autocast, inference mode and checkpointing.
            with _self_test_lock, ThreadPoolExecutor(1) as pool, self.disable_on_error():
                if not self.has_failed and signature not in self.tested_signatures:
                    pool.submit(self._run_self_test, device, dtypes).result()
                    self.tested_signatures.add(signature)
        return not self.has_failed

    @contextmanager
    def disable_on_error(self) -> Iterator[None]:
        """Suppress an error in the block, warn once, and disable the kernels for the rest of the process."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise  # not a kernel failure, and the reference implementation needs more memory
        except Exception as error:
            if not self.has_failed:
                self.has_failed = True
                message = (
                    f"lesionkit runs {self.name} in plain PyTorch, which is slower and needs more memory, because its "
                    f"Triton kernels failed. {type(error).__name__}: {error}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=1)

    def differentiate_reference(self, inputs: Tensors, options: Options, output_grads: Tensors) -> Tensors:
        """Return differentiable gradients. Unlike `torch.autograd`, `torch.func` works inside a custom operator."""
        outputs, compute_vjp = torch.func.vjp(lambda *tensors: self.compute_reference(tensors, options), *inputs)[:2]
        return compute_vjp(tuple(grad.to(output) for grad, output in zip(output_grads, outputs, strict=True)))

    def _run_self_test(self, device: torch.device, dtypes: Sequence[torch.dtype]) -> None:
        """Raise unless outputs and gradients match the reference implementation in float64 on the CPU."""
        options, generator = self.self_test_options, torch.Generator().manual_seed(0)

        def create_random(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            return (torch.rand(shape, generator=generator, dtype=torch.float32) / 2).to(device, dtype)

        inputs = [create_random(shape, dtype) for shape, dtype in zip(self.self_test_shapes, dtypes, strict=True)]
        results = self.allocate_results(inputs, options)
        outputs, saved = results[: self.output_count], results[self.output_count :]
        output_grads = [create_random(output.shape, output.dtype) for output in outputs]
        with torch.cuda.device_of(inputs[0]):
            self.forward(inputs, options, results)
            grads: Any = self.backward(inputs, options, saved, output_grads, [True] * len(inputs))

        inputs = [tensor.cpu().double() for tensor in inputs]
        targets = *self.compute_reference(inputs, options), *self.differentiate_reference(inputs, options, output_grads)
        for actual, expected in zip((*outputs, *grads), targets, strict=True):
            error = ((actual.cpu() - expected).abs().max() / expected.abs().max()).item()
            if not error <= 2e-4 + torch.finfo(actual.dtype).eps:
                raise ArithmeticError(f"The self-test has a relative error of {error:.1e}.")


def is_traced() -> bool:
    """Return whether `torch.compile` or a dispatch mode is recording the calls."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _allocate_results(name: str, inputs: Tensors, options: Options) -> list[Tensor]:
    return TRITON_OPERATORS[name].allocate_results(inputs, options)


def _forward(name: str, inputs: Tensors, options: Options) -> list[Tensor]:
    """Return the results. If a launch fails, or a compiled graph has disabled kernels, the reference writes them."""
    operator, results = TRITON_OPERATORS[name], _allocate_results(name, inputs, options)
    if operator.passes_self_test(inputs[0].device, [tensor.dtype for tensor in inputs]):
        with operator.disable_on_error(), torch.cuda.device_of(inputs[0]):
            operator.forward(inputs, options, results)
            return results
    # The saved tensors stay uninitialized. A failure is permanent, so no backward kernel will read them.
    for result, output in zip(results, operator.compute_reference(inputs, options), strict=False):
        result.copy_(output)
    return results


def _allocate_gradients(name: str, inputs: Tensors, options: Options, needs_grad: Flags, *_: Tensors) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in _select_tensors(inputs, needs_grad)]


def _backward(
    name: str, inputs: Tensors, options: Options, needs_grad: Flags, saved: Tensors, output_grads: Tensors
) -> list[Tensor]:
    """Return the gradients of only those inputs for which `needs_grad` is true."""
    operator = TRITON_OPERATORS[name]
    if not operator.has_failed:
        with operator.disable_on_error(), torch.cuda.device_of(inputs[0]):
            return _select_tensors(operator.backward(inputs, options, saved, output_grads, needs_grad), needs_grad)
    grads = _select_tensors(operator.differentiate_reference(inputs, options, output_grads), needs_grad)
    return list(map(Tensor.copy_, _allocate_gradients(name, inputs, options, needs_grad), grads))


def _select_tensors(tensors: Sequence[Any], mask: Flags) -> list[Tensor]:
    return [tensor for tensor, is_selected in zip(tensors, mask, strict=True) if is_selected]


# Tracers need custom operators. Eager calls bypass them, because their dispatch takes longer than the smaller kernels.
_opaque_forward = torch.library.custom_op("lesionkit::gpu_forward", _forward, mutates_args=())
_opaque_backward = torch.library.custom_op("lesionkit::gpu_backward", _backward, mutates_args=())
_opaque_forward.register_fake(_allocate_results)
_opaque_backward.register_fake(_allocate_gradients)


class _TritonFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, options: Options, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = (_opaque_forward if is_traced() else _forward)(name, inputs, options)
        output_count = TRITON_OPERATORS[name].output_count
        ctx.operator_name, ctx.options = name, options
        ctx.save_for_backward(*inputs, *results[output_count:])
        return tuple(results[:output_count])

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        name, needs_grad, tensors = ctx.operator_name, ctx.needs_input_grad[2:], ctx.saved_tensors
        inputs, saved = tensors[: len(needs_grad)], tensors[len(needs_grad) :]
        if torch.is_grad_enabled():  # create_graph=True, and a backward kernel has no derivative
            return None, None, *TRITON_OPERATORS[name].differentiate_reference(inputs, ctx.options, output_grads)
        run_backward = _opaque_backward if is_traced() else _backward
        grads = iter(run_backward(name, inputs, ctx.options, needs_grad, saved, output_grads))
        return None, None, *[next(grads) if is_needed else None for is_needed in needs_grad]
