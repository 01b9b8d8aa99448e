"""Adam or AdamW, with the parameters grouped by weight decay and learning rate factor."""

import torch
from torch import nn

from lesionkit.models.spec import Recipe


def create_optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Return the optimizer of `recipe`. The learning rate of each parameter group is multiplied by its "factor"."""
    get_learning_rate_factor = getattr(model, "get_learning_rate_factor", lambda _: 1.0)
    parameters_by_key: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameters_by_key.setdefault((parameter.ndim <= 1, get_learning_rate_factor(name)), []).append(parameter)
    groups = [
        {"params": parameters, "weight_decay": 0.0 if is_bias_or_norm else recipe.weight_decay, "factor": factor}
        for (is_bias_or_norm, factor), parameters in sorted(parameters_by_key.items())
    ]
    optimizer_class = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return optimizer_class(groups, lr=recipe.learning_rate, fused=True)
