"""The models by name: the built-in ones, those that users register, and those of timm and smp."""

from importlib.metadata import entry_points

from torch import nn

from lesionkit.errors import LesionkitError
from lesionkit.models import abinn, capsnet, dino, em_capsnet, invcnet, mcpunet
from lesionkit.models.configuration import resolve_model_options, validate_spec
from lesionkit.models.smp_models import create_smp_spec
from lesionkit.models.spec import ModelSpec
from lesionkit.models.timm_models import create_timm_spec
from lesionkit.utils.arguments import validate_arguments
from lesionkit.utils.text import create_unknown_name_error

MODELS: dict[str, ModelSpec] = {}
_SPEC_FACTORIES = {"timm": create_timm_spec, "smp": create_smp_spec}


def register_model(spec: ModelSpec) -> None:
    """Make a model available by name to `train`, `load` and every other call in this process.

    A run stores only the name, so the model must be registered again wherever the run directory is opened. For the
    command line, publish `spec` as an entry point in the group "lesionkit.models". An export needs neither.

    Args:
        spec: The model. Its name must be new, and must not contain "/".

    Raises:
        LesionkitError: If the name is already registered, or a field of `spec` is invalid.
    """
    validate_spec(spec)
    if spec.name in MODELS:
        raise LesionkitError(f"A model called {spec.name!r} is already registered. Give `spec.name` another value.")
    MODELS[spec.name] = spec


def list_models() -> list[str]:
    """List the registered models, including those that installed packages publish as entry points.

    Returns:
        The names in alphabetical order. `timm/NAME` and `smp/ARCHITECTURE/ENCODER` are models too, and are not listed.
    """
    for entry_point in entry_points(group="lesionkit.models"):
        try:
            if (spec := entry_point.load()) not in MODELS.values():
                register_model(spec)
        except (ImportError, AttributeError, LesionkitError) as error:
            raise LesionkitError(f"Fix or uninstall the model entry point {entry_point.value}: {error}") from error
    return sorted(MODELS)


def get_model_spec(name: str) -> ModelSpec:
    """Return the spec of a registered model, of `timm/NAME` or of `smp/ARCHITECTURE/ENCODER`."""
    library, _, library_name = name.partition("/")
    if library in _SPEC_FACTORIES and name not in MODELS:
        return _SPEC_FACTORIES[library](library_name)
    if name not in MODELS and name not in list_models():
        remedy = (
            "`lesionkit models` lists the registered ones, and baselines are timm/NAME or smp/ARCHITECTURE/ENCODER. "
            "For a custom model, call `lesionkit.register_model` first, or install the package that provides it."
        )
        raise create_unknown_name_error("model", name, MODELS, remedy)
    return MODELS[name]


@validate_arguments
def create_model(name: str, num_classes: int = 7, input_size: int = 224, **options: object) -> nn.Module:
    """Build a model as a plain PyTorch module.

    Args:
        name: A name from `list_models`, `timm/NAME` or `smp/ARCHITECTURE/ENCODER`.
        num_classes: The number of outputs.
        input_size: The side length of the square input, in pixels.
        **options: The model's own `--set` keys.

    Returns:
        A module from RGB [B,3,H,W] in [0, 1] to raw class scores, [B,num_classes] or [B,num_classes,H,W].
    """
    spec = get_model_spec(name)
    if num_classes < 1:
        raise LesionkitError(f"`num_classes` must be >= 1, got {num_classes}.")
    config, recipe = resolve_model_options(spec, "default", {**options, "input_size": input_size, "start_size": 0})
    if recipe_keys := [key for key in options if not hasattr(config, key)]:
        raise LesionkitError(f"`{recipe_keys[0]}` is a recipe key, not an option of the model {name}. Remove it.")
    return spec.build(config, num_classes, recipe.input_size)


for _module in (abinn, capsnet, dino, em_capsnet, invcnet, mcpunet):
    for _spec in _module.SPECS:
        register_model(_spec)
