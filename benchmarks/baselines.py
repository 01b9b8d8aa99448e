"""Involution and dynamic routing in idiomatic plain PyTorch: the baselines that the kernels are timed against."""

import math

import torch
from torch.nn import functional


def involve_by_unfold(x, kernel, stride=1, dilation=1):
    """Compute involution with `unfold`, as the code of the involution paper does."""
    batch_size, groups, tap_count, height, width = kernel.shape
    size = math.isqrt(tap_count)
    windows = functional.unfold(x, size, dilation, dilation * (size // 2), stride)
    return (windows.view(batch_size, groups, -1, tap_count, height, width) * kernel.unsqueeze(2)).sum(3).flatten(1, 2)


def involve_by_shifts(x, kernel, stride=1, dilation=1):
    """Compute involution with one fused multiply-add per tap, on views of the padded input."""
    _, groups, tap_count, height, width = kernel.shape
    size = math.isqrt(tap_count)
    padded = functional.pad(x, [dilation * (size // 2)] * 4).unflatten(1, (groups, -1))
    y = None
    for tap, plane in enumerate(kernel.unbind(2)):
        rows = slice(tap // size * dilation, tap // size * dilation + (height - 1) * stride + 1, stride)
        columns = slice(tap % size * dilation, tap % size * dilation + (width - 1) * stride + 1, stride)
        factors = padded[..., rows, columns], plane.unsqueeze(2)
        y = torch.mul(*factors) if y is None else y.addcmul_(*factors)
    return y.flatten(1, 2)


def squash(s):
    length = torch.linalg.vector_norm(s, dim=-1, keepdim=True)
    return s * (length / (1 + length * length))


def route_by_einsum(u, weight, iterations=3):
    """Compute dynamic routing with `einsum`."""
    votes = torch.einsum("bid,jidk->bjik", u, weight).contiguous()
    logits = votes.new_zeros(votes.shape[:3])
    for remaining in reversed(range(iterations)):
        parents = squash(torch.einsum("bji,bjik->bjk", logits.softmax(1), votes))
        if remaining:
            logits = logits + torch.einsum("bjik,bjk->bji", votes, parents)
    return parents


def route_by_matmul(u, weight, iterations=3):
    """Compute dynamic routing with a broadcast matrix product, as most public capsule networks do."""
    votes = (u[:, None, :, None] @ weight).squeeze(3)
    logits = votes.new_zeros(*votes.shape[:3], 1)
    for remaining in reversed(range(iterations)):
        parents = squash((logits.softmax(1) * votes).sum(2, keepdim=True))
        if remaining:
            logits = logits + (votes * parents).sum(3, keepdim=True)
    return parents.squeeze(2)
