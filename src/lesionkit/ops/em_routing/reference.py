"""EM routing in plain PyTorch. It runs on any device and exports to ONNX."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lesionkit.ops.em_routing.windows import create_windows
from lesionkit.ops.precision import disable_autocast, upcast_to_float32

VARIANCE_FLOOR = 5e-4  # a parent with one child would have zero variance
PRIOR_MASS = 1e-4  # the weight of a zero vote that every parent has, so that its mean is always defined


def em_routing(*arguments: Any) -> tuple[Tensor, Tensor]:
    return compute_routing(arguments[:6], *arguments[6:])[:2]


def compute_routing(tensors: tuple[Tensor, ...], stride: int, add_coordinates: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the parents' poses and activations, and the last assignments. Shapes are as in `ops.em_routing`."""
    dtype = torch.promote_types(tensors[0].dtype, tensors[2].dtype)
    pose, weight = upcast_to_float32(tensors[0].to(dtype)), upcast_to_float32(tensors[2].to(dtype))
    activation, beta_u, beta_a, inverse_temperature = map(upcast_to_float32, (tensors[1], *tensors[3:]))
    _, height, width, types = pose.shape[:4]
    rows, columns = weight.shape[:2]
    windows = create_windows(int(height), int(width), int(types), int(rows), int(columns), stride)
    children, links = (torch.as_tensor(table, device=pose.device) for table in (windows.children, windows.links))

    with disable_autocast(pose):
        votes = torch.einsum("bpirk,ijkc->bpijrc", pose.flatten(1, 3)[:, children], weight.flatten(0, 2))
    if add_coordinates:
        votes = votes + torch.as_tensor(windows.coordinates, dtype=votes.dtype, device=votes.device)[:, None]
    votes = votes.flatten(4)  # [B,P,I,J,16]
    child_activation = activation.flatten(1)[:, children, None]  # [B,P,I,1]

    logits = torch.zeros_like(votes[..., 0])
    for step in range(len(inverse_temperature)):
        assignments = _softmax_over_parents(logits, children, links)  # [B,P,I,J]

        # M step: fit each parent's Gaussian to the votes assigned to it.
        link_weights = (assignments * child_activation)[..., None]
        mass = link_weights.sum(2) + PRIOR_MASS  # [B,P,J,1]
        mean = (link_weights * votes).sum(2) / mass  # [B,P,J,16]
        squares = (votes - mean[:, :, None]).square()
        variance = ((link_weights * squares).sum(2) + PRIOR_MASS * mean.square()) / mass + VARIANCE_FLOOR
        log_std = 0.5 * variance.log().sum(-1)  # [B,P,J]
        score = inverse_temperature[step] * (beta_a - mass[..., 0] * (16 * beta_u + log_std))

        # E step: ln(activation x density of the vote), up to a constant that cancels in the softmax.
        if step < len(inverse_temperature) - 1:
            log_peak = -functional.softplus(-score) - log_std
            logits = log_peak[:, :, None] - 0.5 * (squares / variance[:, :, None]).sum(-1)

    return (
        mean.unflatten(3, (4, 4)).unflatten(1, windows.shape).to(dtype),
        score.sigmoid().unflatten(1, windows.shape).to(dtype),
        assignments.unflatten(2, (rows, columns, types)).unflatten(1, windows.shape).to(dtype),
    )


def _softmax_over_parents(logits: Tensor, children: Tensor, links: Tensor) -> Tensor:
    """Normalize `logits` [B,P,I,J] over all parents, of every type and position, that cover a child."""

    def gather_by_child(values: Tensor, fill_value: float) -> Tensor:  # [B,P,I] -> [B,N,M]
        return functional.pad(values.flatten(1), (0, 1), value=fill_value)[:, links]

    max_logit = gather_by_child(logits.detach().amax(-1), -torch.inf).amax(-1)
    weights = (logits - max_logit[:, children, None]).exp()
    return weights / gather_by_child(weights.sum(-1), 0.0).sum(-1)[:, children, None]
