"""Any classifier of the timm library, as `timm/NAME`."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lesionkit.errors import LesionkitError
from lesionkit.models.pretrained import PretrainedConfig, read_weights, translate_load_errors
from lesionkit.models.spec import ModelSpec, Recipe
from lesionkit.nn.blocks import Normalize
from lesionkit.nn.patches import patch_layers
from lesionkit.utils.text import create_unknown_name_error


class TimmClassifier(nn.Module):
    """RGB [B,3,H,W] in [0, 1] -> logits [B,classes], with the pretrained weights' input normalization."""

    def __init__(self, name: str, config: PretrainedConfig, num_classes: int, input_size: int) -> None:
        import timm

        super().__init__()
        timm_config = get_timm_config(name)
        size_options: dict[str, Any] = {"img_size": input_size} if timm_config.fixed_input_size else {}
        self.normalise = Normalize(timm_config.mean, timm_config.std)
        try:
            self.network = patch_layers(timm.create_model(name, num_classes=num_classes, **size_options))
            with torch.no_grad():
                self.network.eval()(torch.zeros(1, 3, input_size, input_size))
        except (RuntimeError, AssertionError, ValueError, ZeroDivisionError) as error:
            raise LesionkitError(
                f"timm/{name} does not support input_size={input_size} ({error}). "
                f"Use its native size: --set input_size={timm_config.input_size[-1]}."
            ) from error
        self.network.train()
        if config.should_load_weights:
            self.network.load_state_dict(read_backbone_weights(name, config, **size_options), strict=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(images))


def get_timm_config(name: str) -> Any:
    """Return timm's `PretrainedCfg` for `name`: its input size, normalization and hub repository."""
    import timm

    if timm.is_model(name):
        with suppress(RuntimeError):  # the architecture is known, and the tag after the dot is not
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    known_names = timm.list_models(include_tags="." in name)
    raise create_unknown_name_error("timm model", name, known_names, "timm.list_models() lists them.")


def read_backbone_weights(name: str, config: PretrainedConfig, **size_options: Any) -> dict[str, Tensor]:
    """Return the pretrained weights without the classifier, with position embeddings resampled to any `img_size`.

    timm silently skips missing weights when the class count changes. So they are first loaded, strictly, into a network
    with their own class count.
    """
    import timm

    timm_config = get_timm_config(name)
    state = read_weights(config, timm_config.hf_hub_id)
    heads = (timm_config.classifier,) if isinstance(timm_config.classifier, str) else timm_config.classifier or ()
    head_sizes = (len(state[key]) for head in heads if (key := f"{head}.weight") in state)
    class_count = next(head_sizes, timm_config.num_classes)
    overlay = {"state_dict": state, "num_classes": class_count, "label_offset": 0}
    with translate_load_errors(config, name):
        source = timm.create_model(
            name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=class_count, **size_options
        )
    head_prefixes = tuple(f"{head}." for head in heads)
    return {key: value for key, value in source.state_dict().items() if not key.startswith(head_prefixes)}


def create_timm_spec(name: str) -> ModelSpec:
    timm_config = get_timm_config(name)
    # Nearly all fixed-size models are transformers, whose pretrained features degrade at a CNN's learning rate.
    fixed_size_recipe = Recipe(input_size=timm_config.input_size[-1], learning_rate=1e-4, clip_norm=1.0)
    return ModelSpec(
        name=f"timm/{name}",
        summary=f"{name} from timm",
        config=PretrainedConfig(),
        build=partial(TimmClassifier, name),
        recipes={"default": fixed_size_recipe if timm_config.fixed_input_size else Recipe()},
        has_fixed_size=bool(timm_config.fixed_input_size),
    )
