"""Calling a kernel. Its machine code comes from the disk cache, so most runs never import Numba."""

import ctypes
import inspect
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.host import address_of
from tilewise.errors import InvalidError


class HostKernel:
    """A Python function that Numba compiles, with the functions it calls, on first use.

    All of them annotate each parameter and the result: as ``int``, ``float``, ``bool``,
    ``NDArray[np.uint32]`` and the like, or a ``NamedTuple`` of those. An array arrives as a bare
    pointer to its first element: ``a[i]`` is an unchecked 64-bit integer or float, and ``a[i:]``
    is another pointer. Globals are numbers, tuples or such functions. A kernel returns an ``int``
    or None, neither allocates nor raises, and never fuses a multiplication with an addition.
    """

    def __init__(self, function: Callable[..., int | None]) -> None:
        self._function = function
        self._kinds = [each.annotation for each in inspect.signature(function).parameters.values()]

    def __call__(self, *arguments: Any) -> int:
        """Run on this thread, without the interpreter's lock."""
        return int(self._whole(_pack(self._kinds, arguments), 0, 0, 0))

    def spread(self, tasks: NDArray[np.int64], threads: int, *arguments: Any) -> None:
        """Run ``function(begin, end, thread, *arguments)`` for rows ``(begin, end, after)``.

        A row's range starts once ``after`` items, those of rows before it, are finished.
        ``thread`` is under ``threads``, and no two calls that overlap have the same.
        """
        from tilewise.compute.cpu.jitted.ordered import run_in_order

        run_in_order(self._ranged, _pack(self._kinds[3:], arguments), tasks, threads)

    @cached_property
    def _whole(self) -> Callable[..., int]:
        integer = ctypes.c_int64
        return ctypes.CFUNCTYPE(integer, ctypes.c_char_p, *[integer] * 3)(self._load(ranged=False))

    @cached_property
    def _ranged(self) -> int:
        return self._load(ranged=True)

    def _load(self, ranged: bool) -> int:
        from tilewise.compute.cpu.native.jit import loaded

        def emit(name: str) -> bytes:
            from tilewise.compute.cpu.jitted.compiler import object_code

            return object_code(self._function, ranged, name)

        compiler = (Path(__file__).parent / "cpu" / "jitted" / "compiler.py").read_bytes()
        description = repr((sys.version, compiler, ranged, _describe(self._function, {})))
        return loaded("jitted", description, emit)


def globals_used(function: Any) -> dict[str, Any]:
    names, scope = function.__code__.co_names, function.__globals__
    return {name: scope[name] for name in names if name in scope}


@cache
def element_type(kind: Any) -> np.dtype[Any]:
    """The ``T`` of ``NDArray[T]``."""
    inner = get_args(kind)[-1]
    return np.dtype((get_args(inner) or [inner])[0])  # type: ignore[no-any-return]


def _describe(value: Any, seen: dict[Any, int]) -> Any:
    """All that the machine code of a function depends on. What was seen before is a number."""
    if isinstance(value, dict):
        return {name: _describe(item, seen) for name, item in value.items()}
    if isinstance(value, int | float | tuple):
        return value
    if value in seen:
        return seen[value]
    seen[value] = len(seen)
    if isinstance(value, FunctionType):
        code, parts = value.__code__, (globals_used(value), value.__annotations__)
        return code.co_code, code.co_consts, code.co_names, [_describe(x, seen) for x in parts]
    return _describe(value.__annotations__, seen) if hasattr(value, "_fields") else repr(value)


def _pack(kinds: Sequence[Any], values: Sequence[Any]) -> bytes:
    return b"".join(_words(kinds, values))


def _words(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[bytes]:
    if len(kinds) != len(values):
        raise InvalidError(f"the kernel takes {len(kinds)} arguments, not {len(values)}")
    for kind, value in zip(kinds, values, strict=True):
        if kind in (int, bool, float):
            yield struct.pack("d" if kind is float else "q", value)
        elif hasattr(kind, "_fields"):
            yield from _words(list(kind.__annotations__.values()), value)
        elif (
            isinstance(value, np.ndarray)
            and value.dtype == element_type(kind)
            and value.flags.c_contiguous
        ):
            yield struct.pack("Q", address_of(value))
        else:
            raise InvalidError(f"the kernel takes a contiguous array of {element_type(kind)} here")
