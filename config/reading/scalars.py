"""Giving a scalar its key's type. pydantic does so for a user's input, and checks the bounds."""

from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from ..errors import BadInput
from ..limits import WHOLE_NUMBER
from ..schema import Bounds, Key
from .yaml_text import typed

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def validate_scalar(key: Key, value: Any) -> Any:
    """Convert a value that a user gave, or say in plain words what its key takes."""
    from pydantic import ValidationError  # slow to import, so `--help` and `status` do without

    # It is validated as text, wherever it came from, so that `true` is no number and 7 is a name.
    given = str(value) if isinstance(value, str | int | float) else value
    try:
        converted = _adapter(key.kind, key.bounds).validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]["type"]
    else:
        if isinstance(converted, int) and converted > WHOLE_NUMBER:
            raise BadInput(f"{key.name} is too large: a whole number may have 64 bits")
        return converted
    if problem.startswith(("greater_than", "less_than")):
        message = f"{key.name} must be {key.bounds.describe()}, not {value}. {key.bounds.why}"
        raise BadInput(message.removesuffix(". "))
    wanted = "a finite number" if problem == "finite_number" else _describe(key.kind)
    raise BadInput(f"{key.name} must be {wanted}, not {'empty' if value is None else repr(value)}")


def restore_scalar(key: Key, value: Any) -> Any:
    """Convert a value of a saved config, which was validated before it was saved."""
    return str(value) if value is not None and key.kind in (str, str | None) else typed(value)


@cache
def _adapter(kind: Any, bounds: Bounds) -> Any:
    from pydantic import ConfigDict, Field, TypeAdapter

    limits = Field(ge=bounds.ge, gt=bounds.gt, le=bounds.le, lt=bounds.lt)
    return TypeAdapter(Annotated[kind, limits], config=ConfigDict(allow_inf_nan=False))


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(get_args(kind))}"
    return _TYPE_NAMES.get(kind) or _describe(get_args(kind)[0])  # the `int` of `int | None`
