"""Integration of the CPU kernels with `torch.ops`, `torch.compile` and autograd."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor


def register_cpu_operator(name: str, allocate_results: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that registers a function as `torch.ops.lesionkit.<name>` and returns that operator.

    `allocate_results` takes the same arguments, and returns uninitialized results for tracing.

    `torch.library.custom_op` is not used because its first call spends over a second importing the compiler.
    """

    def register_function(function: Callable[..., Any]) -> Any:
        get_untraced = cache(lambda: torch.compiler.disable(function))

        def run_untraced(*arguments: Any) -> Any:  # Dynamo, once imported, must not trace into a kernel
            return (get_untraced() if "torch._dynamo" in sys.modules else function)(*arguments)

        schema = torch.library.infer_schema(function, mutates_args=())
        torch.library.define(f"lesionkit::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(f"lesionkit::{name}", "cpu", run_untraced)
        torch.library.register_fake(f"lesionkit::{name}", allocate_results)
        return getattr(torch.ops.lesionkit, name).default

    return register_function


def differentiate_reference(
    reference: Callable[..., Any], inputs: Sequence[Tensor], options: Sequence[object], output_grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """Return differentiable gradients of `reference(*inputs, *options)`, with None for inputs that require none.

    A backward kernel has no derivative, so a backward pass calls this instead whenever `torch.is_grad_enabled()`,
    which there means `create_graph=True`.
    """
    # New views keep the partial derivatives separate if one input was computed from another.
    inputs = [tensor.view_as(tensor) for tensor in inputs]
    outputs, variables = reference(*inputs, *options), [tensor for tensor in inputs if tensor.requires_grad]
    grads = iter(torch.autograd.grad(outputs, variables, output_grads, create_graph=True, allow_unused=True))
    return [next(grads) if tensor.requires_grad else None for tensor in inputs]
