"""From a directory of skin or retina photographs to a trained, honestly measured, deployable model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lesionkit.errors import explain_missing_dependency

if TYPE_CHECKING:
    from lesionkit import nn as nn
    from lesionkit import ops as ops
    from lesionkit.api.check import check as check
    from lesionkit.api.compare import compare as compare
    from lesionkit.api.demo import demo as demo
    from lesionkit.api.evaluate import evaluate as evaluate
    from lesionkit.api.explain import explain as explain
    from lesionkit.api.export import export as export
    from lesionkit.api.load import load as load
    from lesionkit.api.predict import predict as predict
    from lesionkit.api.study import study as study
    from lesionkit.api.train import train as train
    from lesionkit.data.cache_store import clear_cache as clear_cache
    from lesionkit.errors import LesionkitError as LesionkitError
    from lesionkit.models.registry import create_model as create_model
    from lesionkit.models.registry import list_models as list_models
    from lesionkit.models.registry import register_model as register_model
    from lesionkit.models.spec import ModelSpec as ModelSpec
    from lesionkit.models.spec import Recipe as Recipe
    from lesionkit.server.startup import serve as serve

__version__ = "0.1.0"

# Each name is imported at its first use, because torch alone takes seconds.
_CALLS = ("check", "compare", "demo", "evaluate", "explain", "export", "load", "predict", "study", "train")
_MODULES = {
    **{name: f"api.{name}" for name in _CALLS},
    "LesionkitError": "errors",
    "ModelSpec": "models.spec",
    "Recipe": "models.spec",
    "clear_cache": "data.cache_store",
    "create_model": "models.registry",
    "list_models": "models.registry",
    "register_model": "models.registry",
    "serve": "server.startup",
}


@explain_missing_dependency()
def __getattr__(name: str) -> Any:
    if name in ("nn", "ops"):
        return import_module(f"{__name__}.{name}")
    if name in _MODULES:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'lesionkit' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*_MODULES, "nn", "ops", "__version__"]
