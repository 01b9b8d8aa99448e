"""Validation of the operators' inputs."""

import torch

from lesionkit.errors import LesionkitError


def check_floats(operator: str, **tensors: torch.Tensor) -> None:
    """Raise `LesionkitError` unless all `tensors` are floating point and on one device."""
    device = next(iter(tensors.values())).device
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise LesionkitError(f"{operator}: `{name}` must be floating point, got {tensor.dtype}. Use .float().")
        if tensor.device != device:
            raise LesionkitError(f"{operator}: `{name}` is on {tensor.device}, not {device}. Use one device for all.")


def check_kernel_inputs(operator: str, dtypes: tuple[torch.dtype, ...], *tensors: torch.Tensor) -> None:
    """Validate the inputs of a CPU kernel, which reads raw memory and can be called directly through `torch.ops`."""
    for tensor in tensors:
        if not (tensor.is_cpu and tensor.dtype in dtypes and tensor.numel() > 0):
            raise LesionkitError(
                f"The {operator} kernel requires non-empty CPU tensors with a dtype in {dtypes}, got {tensor.dtype} "
                f"{list(tensor.shape)} on {tensor.device}. Call lesionkit.ops.{operator} instead."
            )
