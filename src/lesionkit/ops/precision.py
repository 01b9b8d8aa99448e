"""Floating-point precision of the operators' reductions."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def upcast_to_float32(tensor: Tensor) -> Tensor:
    """Return `tensor` in at least float32, the precision in which every operator accumulates."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def disable_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """Disable autocast on the device of `tensor`, so that a reference implementation agrees with its kernels."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()
