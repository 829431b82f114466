"""What a kernel's Python function says of itself: its types, and all that its code depends on."""

import inspect
from collections.abc import Sequence
from functools import cache
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args, get_type_hints

import numpy as np

from tilewise.errors import CompileError


def globals_used(function: Any) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in _names(function.__code__) if name in scope}


def signature_of(function: Any) -> list[Any]:
    """The annotations of a function's parameters, and last that of its result."""
    hints, names = annotations_of(function), [*inspect.signature(function).parameters, "return"]
    for name in names:
        if not _is_kind(hints.get(name)) and (name, hints.get(name)) != ("return", type(None)):
            raise CompileError(
                f'{function.__name__} must annotate "{name}" as int, float, bool, an NDArray of '
                "real numbers or a NamedTuple of those"
            )
    return [None if hints[name] is type(None) else hints[name] for name in names]


@cache
def annotations_of(thing: Any) -> dict[str, Any]:
    try:
        return get_type_hints(thing)
    except NameError as error:
        raise CompileError(f"an annotation of {thing.__name__} is unknown: {error}") from error


def describe(function: Any) -> str:
    """All that the machine code of a function depends on."""
    return repr(_describe(function, (), {}))


@cache
def element_type(kind: Any) -> np.dtype[Any]:
    """The ``T`` of ``NDArray[T]``."""
    inner = get_args(kind)[-1]
    return np.dtype((get_args(inner) or [inner])[0])  # type: ignore[no-any-return]


def _is_kind(kind: Any) -> bool:
    if hasattr(kind, "_fields"):
        return all(map(_is_kind, annotations_of(kind).values()))
    try:
        return kind in (int, bool, float) or element_type(kind).kind in "biuf"
    except (IndexError, TypeError):
        return False


def _names(code: CodeType) -> list[str]:
    """Of globals and attributes, in inner functions too."""
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *chain.from_iterable(inner)]


def _describe(value: Any, names: Sequence[str], seen: dict[Any, int]) -> Any:
    """``names`` are those that its user may look up in it. What was seen before is a number."""
    if isinstance(value, np.ndarray):
        return repr(value.dtype), value.shape, value.tobytes()
    if isinstance(value, CodeType):
        return value.co_code, _describe(value.co_consts, names, seen), value.co_names
    if isinstance(value, tuple):
        return getattr(value, "_fields", ()), [_describe(item, names, seen) for item in value]
    if isinstance(value, ModuleType):  # the numbers in it become constants
        found = {name: vars(value)[name] for name in names if name in vars(value)}
        return value.__name__, {
            name: _describe(item, [other for other in names if other != name], seen)
            for name, item in found.items()
            if isinstance(item, int | float | tuple | np.generic | np.ndarray | ModuleType)
        }
    if hasattr(value, "_fields"):
        return {name: _describe(kind, names, seen) for name, kind in annotations_of(value).items()}
    if not isinstance(value, FunctionType):
        return type(value).__name__, repr(value)
    if value in seen:
        return seen[value]
    seen[value] = len(seen)
    parts = (value.__code__, tuple(globals_used(value).items()), tuple(signature_of(value)))
    return _describe(parts, _names(value.__code__), seen)
