"""Checking the types and ranges of a public function's arguments."""

import ast
import inspect
import numbers
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import wraps
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, Unpack, get_args, get_origin

from mlxq.runtime.errors import OptionError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_KINDS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a dict",
}


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _accepts(annotation: Any, value: object) -> bool:
    """Return whether a value matches a basic type. Other types are not checked here."""
    if len(_alternatives(annotation)) > 1:
        return any(_accepts(alternative, value) for alternative in _alternatives(annotation))
    kind = get_origin(annotation) or annotation
    if kind is bool:
        return value is None or (isinstance(value, numbers.Integral) and value in (0, 1))
    if kind in (int, float):
        wanted = numbers.Integral if kind is int else numbers.Real
        return isinstance(value, wanted) and not isinstance(value, bool)
    if kind is Sequence and get_args(annotation) == (int | str,):
        return isinstance(value, list | tuple | range) and all(
            _accepts(int | str, x) for x in value
        )
    if kind in (NoneType, *_KINDS):
        return isinstance(value, kind)
    return value is not None


def _wrong_type(name: str, annotation: Any, value: object) -> OptionError:
    kinds = [get_origin(x) or x for x in _alternatives(annotation)]
    expected = " or ".join(_KINDS[kind] for kind in kinds if kind in _KINDS) or "given"
    message = f"{name} must be {expected}, not {value!r}"
    meant = value
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError):
            meant = ast.literal_eval(value.strip().capitalize())
    if isinstance(meant, float) and meant.is_integer():
        meant = int(meant)
    if meant is not None and _accepts(annotation, meant):
        message += f"; write {name}={meant!r}"
    elif name == "bits" and isinstance(meant, float):
        message += f"; for a size between two widths, convert or load with target_bpw={meant}"
    return OptionError(message)


def _unknown_name(function: str, name: str, known: Sequence[str]) -> OptionError:
    """Suggest a replacement for an unknown keyword, such as `mlx_lm.convert`'s `q_bits`."""
    near = get_close_matches(name.removeprefix("q_"), known, n=1, cutoff=0.7)
    advice = f"write {near[0]}=" if near else f"its options are {', '.join(known)}"
    return OptionError(f"{function} has no option {name}=; {advice}")


def _explicit_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature with `**options: Unpack[SomeTypedDict]` expanded into keywords."""
    signature = inspect.signature(function)
    parameters = []
    for parameter in signature.parameters.values():
        if get_origin(parameter.annotation) is not Unpack:
            parameters.append(parameter)
            continue
        [keywords] = get_args(parameter.annotation)
        for name, annotation in keywords.__annotations__.items():
            default = False if annotation is bool else None
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
    return signature.replace(parameters=parameters)


def checked_arguments(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a function raise OptionError for an unknown keyword or a value of the wrong type.

    `help` and `inspect.signature` also show each keyword of an unpacked TypedDict.
    """
    signature = _explicit_signature(function)

    @wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for name in kwargs:
            if name not in signature.parameters:
                raise _unknown_name(function.__name__, name, list(signature.parameters))
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            annotation = signature.parameters[name].annotation
            if not _accepts(annotation, value):
                raise _wrong_type(name, annotation, value)
            if isinstance(value, numbers.Integral) and not isinstance(value, int):
                # NumPy integers cannot be saved as JSON.
                bound.arguments[name] = operator.index(value)
        return function(*bound.args, **bound.kwargs)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return checked


PathLike = str | os.PathLike[str]


# An upper limit for any text, context or answer.
MOST_TOKENS = 1_000_000_000


def check_range(flag: str, value: float | None, least: float, most: float) -> None:
    """Raise OptionError if a value is given and is outside the range. NaN is always outside."""
    if value is not None and not least <= value <= most:
        raise OptionError(f"{flag} must be at least {least:,} and at most {most:,}")
