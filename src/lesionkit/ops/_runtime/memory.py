"""Allocation hints for the kernels' large results."""

import ctypes
import mmap
import sys

from torch import Tensor

_HUGE_PAGE_BYTES = 2 << 20

if sys.platform == "linux":
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)


def use_huge_pages(tensor: Tensor) -> Tensor:
    """Advise Linux to back the newly allocated `tensor` with 2 MB pages, as NumPy does, and return it.

    The first write to each 4 kB page causes a page fault. For a large result the faults take longer than the kernel.
    """
    if sys.platform == "linux" and tensor.nbytes >= 2 * _HUGE_PAGE_BYTES:
        offset = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + offset, tensor.nbytes - offset, mmap.MADV_HUGEPAGE)
    return tensor
