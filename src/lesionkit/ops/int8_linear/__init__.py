"""Linear layers whose three matrix products, one forward and two backward, use 8-bit integers.

A CPU with VNNI instructions multiplies int8 four times as fast as float32. All other values stay in float32. The
reference implementation is `torch.nn.functional.linear`.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lesionkit.ops._runtime.dispatch import Operator
from lesionkit.ops.int8_linear import cpu

INT8_LINEAR = Operator(functional.linear, cpu.linear, can_use_cpu_kernel=cpu.can_use_kernel)


class Int8LinearMode(TorchFunctionMode):
    """A context manager, like autocast, in which every large linear layer on the CPU quantizes its operands to int8."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (_linear if func is functional.linear else func)(*args, **kwargs or {})


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return INT8_LINEAR.run((input, weight), bias)
