"""Selection of the device and the numeric precision, and hardware-specific setup."""

import ctypes
import platform
from contextlib import AbstractContextManager

import torch
from torch import nn

from lesionkit.errors import LesionkitError
from lesionkit.ops.int8_linear import Int8LinearMode


def select_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """Return the device `name` after a test allocation on it. "cuda" is the GPU with the index `local_rank`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise LesionkitError(
            f"The device '{name}' can't be used on this machine. Give --device auto, cpu, cuda, cuda:N or mps."
        ) from error
    return device


def select_precision(name: str, device: torch.device, is_mostly_linear: bool = False) -> str:
    """Resolve the precision `name`. "auto" selects mixed precision only with native support: emulation is slower."""
    if name == "int8" and device.type != "cpu":
        raise LesionkitError(f"precision=int8 requires a CPU, got the device {device.type}. Remove the option.")
    if name != "auto":
        return name
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device.type != "cpu":
        return "float32"
    # VNNI's int8 throughput is twice AVX-512's in bfloat16. With AMX, matrix products are not the bottleneck.
    if is_mostly_linear and torch.cpu._is_vnni_supported() and not torch.cpu._is_amx_tile_supported():
        return "int8"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Return a context in which forward passes on `device` run in `precision`."""
    if precision == "int8":
        return Int8LinearMode()
    dtype = torch.float16 if precision == "float16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision != "float32")


def convert_to_channels_last(model: nn.Module) -> None:
    """Convert the convolutions to channels-last. `model.to` would also reorder the 4-D capsule weights."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.to(memory_format=torch.channels_last)


def configure_allocator() -> None:
    """Make glibc reuse large allocations, which avoids page faults on every step's temporary tensors.

    The setting is process-wide, so only the command line calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD in malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**30)
