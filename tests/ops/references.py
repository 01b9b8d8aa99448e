"""Float64 loops that transcribe the operators' formulas, and helpers that compare an operator with them."""

import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def compute_involution_by_loop(x, kernel, stride=1, dilation=1):
    _, channels, height, width = x.shape
    _, groups, taps, rows, columns = kernel.shape
    size = math.isqrt(taps)
    group_indices = torch.arange(channels) // (channels // groups)
    pixels = []
    for row in range(rows):
        for column in range(columns):
            inside = [
                (dy * size + dx, y, z)
                for dy in range(size)
                for dx in range(size)
                if 0 <= (y := stride * row + dilation * (dy - size // 2)) < height
                and 0 <= (z := stride * column + dilation * (dx - size // 2)) < width
            ]
            tap, ys, zs = map(list, zip(*inside, strict=True))
            pixels.append((kernel[..., row, column][:, group_indices][:, :, tap] * x[:, :, ys, zs]).sum(-1))
    return torch.stack(pixels, -1).unflatten(-1, (rows, columns))


def compute_routing_by_loop(u, weight, iterations=3):
    """Return the parents [B,J,D] and the last couplings [B,I,J], computed one image at a time."""
    results = []
    for image in u:
        votes = torch.stack([child @ weight[:, i] for i, child in enumerate(image)])  # [I,J,D]
        logits = torch.zeros(votes.shape[:2], dtype=u.dtype)
        for _ in range(iterations):
            couplings = logits.exp() / logits.exp().sum(1, keepdim=True)
            s = (couplings[..., None] * votes).sum(0)
            length = s.norm(dim=1, keepdim=True)
            parents = s * length / (1 + length**2)
            logits = logits + (votes * parents).sum(2)
        results.append((parents, couplings))
    return [torch.stack(column) for column in zip(*results, strict=True)]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + len(shape)))


def compute_value_and_gradients(function, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*inputs)
    result_grad = randn(*result.shape, seed=9).bfloat16().to(result.dtype)  # exactly representable in every dtype
    return [result.detach(), *torch.autograd.grad(result, inputs, result_grad)]


def assert_matches(function, reference, *inputs, tolerance=1e-5):
    """Assert that the value and each gradient match `reference` in float64, relative to its largest entry."""
    targets = compute_value_and_gradients(reference, *(tensor.double() for tensor in inputs))
    for actual, expected in zip(compute_value_and_gradients(function, *inputs), targets, strict=True):
        atol = tolerance * expected.abs().max().item() + 1e-9
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=atol)


class KernelRecorder(TorchDispatchMode):
    """Record the names of the `torch.ops.lesionkit` operators that are dispatched."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "lesionkit":
            self.names.append(function.name().removeprefix("lesionkit::"))
        return function(*args, **(kwargs or {}))
