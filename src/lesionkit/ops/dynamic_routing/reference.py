"""Dynamic routing in plain PyTorch."""

import torch
from torch import Tensor

from lesionkit.errors import LesionkitError
from lesionkit.ops._runtime.checks import check_floats
from lesionkit.ops.precision import disable_autocast, upcast_to_float32

EPSILON = 1e-20  # added to a squared norm, it keeps the derivatives of the square root finite at zero


def squash(s: Tensor, dim: int = -1) -> Tensor:
    """Scale each vector from length n to length n² / (1 + n²). The value and the gradient are finite at zero.

    Args:
        s: Vectors, of any shape.
        dim: The dimension that holds each vector's components.

    Returns:
        A tensor with the shape and dtype of `s`.
    """
    upcast = upcast_to_float32(s)
    squared = (upcast * upcast).sum(dim, keepdim=True)
    return (upcast * ((squared + EPSILON).sqrt() / (1 + squared))).to(s.dtype)


def dynamic_routing(u: Tensor, weight: Tensor, iterations: int) -> Tensor:
    return compute_routing(u, weight, iterations)[0]


def compute_routing(u: Tensor, weight: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """Return the parents [B,J,D], and the coupling coefficients [B,I,J] of the last iteration."""
    dtype = torch.promote_types(u.dtype, weight.dtype)
    parent_count, _, _, size = weight.shape
    with disable_autocast(u):
        matrices = upcast_to_float32(weight).permute(1, 2, 0, 3).flatten(2)  # [I,d,J*D]
        votes = upcast_to_float32(u).transpose(0, 1) @ matrices  # [I,B,J*D]
        votes = votes.unflatten(2, (parent_count, size)).permute(1, 2, 0, 3).contiguous()  # [B,J,I,D]
        coupling = torch.full_like(votes[..., :1].mT, 1 / parent_count)  # [B,J,1,I]
        parents = query = squash(votes.sum(2, keepdim=True) / parent_count)  # [B,J,1,D]
        for _ in range(iterations - 1):
            # A logit is the dot product of the vote with `query`, the sum of the parents of all earlier iterations.
            coupling = (votes @ query.mT).mT.softmax(dim=1)
            parents = squash(coupling @ votes)
            query = query + parents
    return parents.squeeze(2).to(dtype), coupling.squeeze(2).mT.to(dtype)


def check_inputs(u: Tensor, weight: Tensor, iterations: int) -> None:
    check_floats("dynamic_routing", u=u, weight=weight)
    if iterations < 1:
        raise LesionkitError(f"dynamic_routing: `iterations` must be >= 1, got {iterations}.")
    if u.dim() != 3 or weight.dim() != 4 or u.shape[1:] != weight.shape[1:3] or 0 in weight.shape:
        raise LesionkitError(
            "dynamic_routing: `u` must be [B,I,d] and `weight` [J,I,d,D], with the same I and d, and only B may be 0, "
            f"got {list(u.shape)} and {list(weight.shape)}."
        )
