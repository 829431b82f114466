"""What every public function checks of how it is called, and warnings that name the caller."""

import inspect
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from tilewise.arrays.traced import open_tapes, open_traces
from tilewise.compute.scope import current
from tilewise.errors import InvalidError, within_limits

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)

# The annotations that make a parameter a flag, and whether it may be None too.
_FLAGS = {"bool": False, "<class 'bool'>": False, "bool | None": True}


class InvalidTypeError(InvalidError, TypeError):
    """A ``TypeError`` too, which is how Python's and NumPy's protocols are refused."""


def guarded(function: _Function) -> _Function:
    """The function as users get it. Its flags must be truth values, and arguments that do not fit
    its signature, or the exhaustion of memory or stack, raise errors of tilewise's."""
    signature = inspect.signature(function)
    flags = [
        (sys.maxsize if p.kind is p.KEYWORD_ONLY else place, p.name, _FLAGS[str(p.annotation)])
        for place, p in enumerate(signature.parameters.values())
        if str(p.annotation) in _FLAGS
    ]

    @wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        for place, name, optional in flags:
            if place < len(args):
                args = (*args[:place], _as_flag(args[place], name, optional), *args[place + 1 :])
            elif name in keywords:
                keywords[name] = _as_flag(keywords[name], name, optional)
        try:
            if open_tapes and (tape := current().tape) and tape.takes(function, args, keywords):
                return tape.call(function, call, args, keywords)
            if open_traces and (trace := current().trace) is not None:
                return trace.call(function, args, keywords)
            return function(*args, **keywords)
        except TypeError:
            try:
                signature.bind(*args, **keywords)
            except TypeError as misfit:
                raise InvalidTypeError(f"tilewise's {call.__qualname__}: {misfit}") from None
            raise
        except (MemoryError, RecursionError):
            with within_limits(call.__name__):
                raise

    return cast(_Function, call)


def with_guarded_methods(kind: _Class) -> _Class:
    """The class, with each of its own public methods ``guarded``."""
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(kind, name, guarded(method))
    return kind


def _as_flag(value: Any, name: str, optional: bool) -> bool | None:
    if value is None and optional:
        return None
    if isinstance(value, int | np.bool_ | np.integer) and value in (0, 1):
        return bool(value)
    shown = repr(value) if value is None or np.isscalar(value) else f"a {type(value).__name__}"
    choices = "True, False or None" if optional else "True or False"
    raise InvalidTypeError(f"{name} is {choices}, not {shown}")


def warn_the_caller(message: str, category: type[Warning]) -> None:
    """A warning that points at the nearest line outside tilewise."""
    level, frame = 1, sys._getframe()
    inside = ("tilewise.", "contextlib.")
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(inside):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
