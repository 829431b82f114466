"""Calling a kernel. Its machine code comes from the disk cache, so most runs never import Numba."""

import ctypes
import inspect
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args, get_type_hints

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise.compute.host import address_of
from tilewise.errors import CompileError, InvalidError
from tilewise.structure.axis import as_integer
from tilewise.structure.lazy import cached_property


class HostKernel:
    """A Python function that Numba compiles, with the functions it calls, on first use.

    All of them annotate each parameter and the result: as ``int``, ``float``, ``bool``,
    ``NDArray[np.uint32]`` and the like, or a ``NamedTuple`` of those. An array arrives as a bare
    pointer to its first element: ``a[i]`` is an unchecked 64-bit integer or float, and ``a[i:]``
    is another pointer. Globals are numbers, tuples or such functions. A kernel returns an ``int``
    or None, neither allocates nor raises, and never fuses a multiplication with an addition.
    """

    def __init__(self, function: Callable[..., int | None]) -> None:
        if not isinstance(function, FunctionType):
            raise InvalidError(f"a kernel is made from a Python function, not from {function!r}")
        self._function = function

    def __call__(self, *arguments: Any) -> int:
        """Run on this thread, without the interpreter's lock."""
        return int(self._whole(_pack(self._kinds, arguments), 0, 0, 0))

    def spread(self, ranges: ArrayLike, threads: int, *arguments: Any) -> None:
        """Run ``function(begin, end, thread, *arguments)`` for rows ``(begin, end, after)``.

        A row's range starts once ``after`` items, those of rows before it, are finished.
        ``thread`` is under ``threads``, and no two calls that overlap have the same.
        """
        from tilewise.compute.cpu.jitted.ordered import run_in_order

        if self._kinds[:3] != [int] * 3:
            raise InvalidError("a kernel that is spread starts with the ints begin, end and thread")
        if (threads := as_integer(threads, "threads")) < 1:
            raise InvalidError(f"a kernel needs at least one thread, not {threads}")
        packed, rows = _pack(self._kinds[3:], arguments), _as_rows(ranges)
        if len(rows):
            run_in_order(self._ranged, packed, rows, threads)

    @cached_property
    def _kinds(self) -> list[Any]:
        return signature_of(self._function)[:-1]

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
        description = repr((sys.version, compiler, ranged, describe(self._function)))
        return loaded("jitted", description, emit)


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


def _as_rows(ranges: ArrayLike) -> NDArray[np.int64]:
    refusal = "ranges are rows of three whole numbers: begin, end and after"
    try:
        rows = np.asarray(ranges)
    except ValueError as error:
        raise InvalidError(refusal) from error
    if rows.size and (rows.shape[1:] != (3,) or rows.dtype.kind not in "iu"):
        raise InvalidError(refusal)
    return rows.astype(np.int64, copy=False).reshape(-1, 3)


def _pack(kinds: Sequence[Any], values: Sequence[Any]) -> bytes:
    return b"".join(_words(kinds, values))


def _words(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[bytes]:
    if len(kinds) != len(values):
        raise InvalidError(f"the kernel takes {len(kinds)} arguments, not {len(values)}")
    for kind, value in zip(kinds, values, strict=True):
        if kind in (int, bool, float):
            yield _number(kind, value)
        elif hasattr(kind, "_fields"):
            if not isinstance(value, tuple):
                raise InvalidError(f"the kernel takes a {kind.__name__} here, not {value!r}")
            yield from _words(list(annotations_of(kind).values()), value)
        elif (
            isinstance(value, np.ndarray)
            and value.dtype == element_type(kind)
            and value.flags.c_contiguous
        ):
            yield struct.pack("Q", address_of(value))
        else:
            raise InvalidError(f"the kernel takes a contiguous array of {element_type(kind)} here")


def _number(kind: type, value: Any) -> bytes:
    try:
        if not isinstance(value, np.complexfloating):  # which would lose its imaginary part
            number = bool(value) if isinstance(value, np.bool_) else value
            return struct.pack("d" if kind is float else "q", number)
    except (struct.error, TypeError):
        pass
    raise InvalidError(f"the kernel takes a 64-bit {kind.__name__} here, not {value!r}")
