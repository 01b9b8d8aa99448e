"""EM routing in plain PyTorch: the baselines that the kernels are timed against.

They are optimized within what PyTorch offers: windows are views, the M and E steps share the squared deviations, and
no E step follows the last M step. They take the arguments of `lesionkit.ops.em_routing`.
"""

from functools import partial

import torch
from torch.nn import functional

from lesionkit.ops.em_routing.reference import PRIOR_MASS, VARIANCE_FLOOR
from lesionkit.ops.em_routing.windows import create_windows


def route_by_em(
    compute_votes, pose, activation, weight, beta_u, beta_a, inverse_temperatures, stride=1, add_coordinates=False
):
    (rows, columns), child_count = weight.shape[:2], activation[0].numel()

    def extract_windows(x):  # [B,H,W,T,...] -> [B,H',W',K*K*T,...]
        return x.unfold(1, rows, stride).unfold(2, columns, stride).movedim((-2, -1), (3, 4)).flatten(3, 5)

    child_indices = extract_windows(torch.arange(child_count, device=pose.device).view(1, *activation.shape[1:]))
    child_indices = child_indices.flatten(1).expand(len(pose), -1)
    votes = compute_votes(extract_windows(pose), weight.flatten(0, 2))
    if add_coordinates:
        coordinates = create_windows(*pose.shape[1:4], rows, columns, stride).coordinates
        votes = votes + torch.as_tensor(coordinates).to(votes)[:, None]
    votes, child_activation = votes.flatten(-2), extract_windows(activation).unsqueeze(-1)

    logits = votes.new_zeros(votes.shape[:-1])
    for step, inverse_temperature in enumerate(inverse_temperatures, 1):
        r = (compute_assignments(logits, child_indices, child_count) * child_activation).unsqueeze(-1)
        mass = r.sum(3, keepdim=True) + PRIOR_MASS
        r = r / mass
        mu = (r * votes).sum(3, keepdim=True)
        deviations = (votes - mu) ** 2
        sigma2 = (r * deviations).sum(3, keepdim=True) + PRIOR_MASS / mass * mu**2 + VARIANCE_FLOOR
        log_sigma = sigma2.log().sum(-1) / 2
        logit = inverse_temperature * (beta_a - mass.squeeze(-1) * (16 * beta_u + log_sigma))
        if step < len(inverse_temperatures):
            logits = functional.logsigmoid(logit) - log_sigma - (deviations * (0.5 / sigma2)).sum(-1)
    return mu.squeeze(3).unflatten(-1, (4, 4)), logit.squeeze(3).sigmoid()


def compute_assignments(logits, child_indices, child_count):
    """Return the softmax of `logits` over the parent types and over all windows that contain a child."""
    rows = logits.flatten(1, 3)
    zeros = rows.new_zeros(len(rows), child_count)
    max_logits = zeros.scatter_reduce(1, child_indices, rows.detach().amax(-1), "amax", include_self=False)
    weights = (rows - max_logits.gather(1, child_indices).unsqueeze(-1)).exp()
    sums = zeros.scatter_add(1, child_indices, weights.sum(-1))
    return (weights / sums.gather(1, child_indices).unsqueeze(-1)).view_as(logits)


route_em_by_einsum = partial(route_by_em, partial(torch.einsum, "byxirk,ijkc->byxijrc"))
route_em_by_matmul = partial(route_by_em, lambda pose, weight: pose.unsqueeze(4) @ weight)  # as in public code
