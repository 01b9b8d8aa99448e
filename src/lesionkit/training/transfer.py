"""Asynchronous transfer of training data to the device."""

import numpy as np
import torch
from torch import Tensor

_MAX_MEMORY_FRACTION = 0.25  # of a GPU's free memory that one array may occupy


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to `device`. On a GPU the copy is asynchronous, from pinned memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class RowSource:
    """The rows of an array, which stays on the GPU if it fits there and is otherwise read from the host."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        self.array, self.device = array, device
        is_small = device.type == "cuda" and array.nbytes <= _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        self.resident = torch.tensor(array, device=device) if is_small else None

    def load_rows(self, indices: np.ndarray) -> Tensor:
        if self.resident is None:
            return copy_to_device(self.array[indices], self.device)
        return self.resident[copy_to_device(indices, self.device)]
