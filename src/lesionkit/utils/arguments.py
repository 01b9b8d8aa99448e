"""Type checks for the arguments of the public Python calls."""

import inspect
import reprlib
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, get_args, get_type_hints

from lesionkit.errors import LesionkitError


def convert_argument(name: str, annotation: Any, value: object) -> Any:
    """Return `value` as the type `annotation`, such as 3 for "3", or raise a `LesionkitError` that names `name`."""
    from pydantic import TypeAdapter, ValidationError

    expected = inspect.formatannotation(annotation).replace("collections.abc.", "")
    message = f"`{name}` must be {expected}, got {reprlib.repr(value)}."
    try:
        converted = TypeAdapter(annotation).validate_python(value)
        converted = list(converted) if isinstance(converted, Iterator) else converted  # its items are checked lazily
    except ValidationError as error:
        raise LesionkitError(message) from error
    if isinstance(value, bool) and not isinstance(converted, bool):
        raise LesionkitError(message)
    return converted


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Apply `convert_argument` to each named argument of `function`. A `torch.device` is accepted as `device`.

    If `function` takes `**keywords: Unpack[T]`, a keyword that is not a key of `T` raises `LesionkitError`.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def call_validated(*args: P.args, **kwargs: P.kwargs) -> R:
        bound, annotations = signature.bind(*args, **kwargs), get_type_hints(function)
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                known = [key for keyword_type in get_args(annotations[name]) for key in keyword_type.__annotations__]
                if known and (unknown := [key for key in value if key not in known]):
                    raise LesionkitError(
                        f"Unknown argument '{unknown[0]}'. The further keywords are {', '.join(known)}; "
                        "a model's or recipe's keys go in options={...}."
                    )
            elif value is not parameter.default:
                value = str(value) if name == "device" else value
                bound.arguments[name] = convert_argument(name, annotations[name], value)
        return function(*bound.args, **bound.kwargs)

    return call_validated
