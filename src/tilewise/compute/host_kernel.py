"""Calling a kernel. Its machine code comes from the disk cache, so most runs never import Numba."""

import ctypes
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise.compute.cpu.jitted.inspection import (
    annotations_of,
    describe,
    element_type,
    signature_of,
)
from tilewise.compute.host import address_of
from tilewise.errors import InvalidError
from tilewise.structure.axis import as_integer
from tilewise.structure.lazy import cached_property


class HostKernel:
    """Compile a Python function of loops with Numba on first use, with the functions it calls.

    Calling the kernel runs it on this thread, without the interpreter's lock. An array arrives as a
    bare pointer to its first element: ``a[i]`` is a 64-bit integer or float with no check of
    bounds, and ``a[i:]`` is another pointer. Globals are numbers, tuples or such functions. A
    kernel neither allocates nor raises, and never fuses a multiplication with an addition.

    Args:
        function: It returns an ``int`` or None. It and all that it calls annotate each parameter
            and the result as ``int``, ``float``, ``bool``, ``NDArray[np.uint32]`` and the like, or
            as a ``NamedTuple`` of those.

    Examples:
        >>> @tw.compute.HostKernel
        ... def square(x: int) -> int:
        ...     return x * x
        >>> square(3)
        9
    """

    def __init__(self, function: Callable[..., int | None]) -> None:
        if not isinstance(function, FunctionType):
            raise InvalidError(f"a kernel is made from a Python function, not from {function!r}")
        self._function = function

    def __call__(self, *arguments: Any) -> int:
        """Run on this thread, without the interpreter's lock."""
        return int(self._whole(self._pack(arguments), 0, 0, 0))

    def spread(self, ranges: ArrayLike, threads: int, *arguments: Any) -> None:
        """Run ``function(begin, end, thread, *arguments)`` for many ranges on the thread pool.

        Args:
            ranges: Rows ``(begin, end, after)``. A row's range starts once ``after`` items of the
                rows before it are finished.
            threads: The number of threads. ``thread`` is less than this, and differs between calls
                that overlap.
            *arguments: The function's further arguments.
        """
        from tilewise.compute.cpu.jitted.ordered import run_in_order

        if [kind is int for kind in self._kinds[:3]] != [True] * 3:
            raise InvalidError("a kernel that is spread starts with the ints begin, end and thread")
        if (threads := as_integer(threads, "threads")) < 1:
            raise InvalidError(f"a kernel needs at least one thread, not {threads}")
        packed, rows = self._pack_spread(arguments), _as_rows(ranges)
        if len(rows):
            run_in_order(self._ranged, packed, rows, threads)

    @cached_property
    def _kinds(self) -> list[Any]:
        return list(map(_resolved, signature_of(self._function)[:-1]))

    @cached_property
    def _pack(self) -> "_Packer":
        return _Packer(self._kinds)

    @cached_property
    def _pack_spread(self) -> "_Packer":
        return _Packer(self._kinds[3:])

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


def _as_rows(ranges: ArrayLike) -> NDArray[np.int64]:
    refusal = "ranges are rows of three whole numbers: begin, end and after"
    try:
        rows = np.asarray(ranges)
    except ValueError as error:
        raise InvalidError(refusal) from error
    if rows.size and (rows.shape[1:] != (3,) or rows.dtype.kind not in "iu"):
        raise InvalidError(refusal)
    return rows.astype(np.int64, copy=False).reshape(-1, 3)


def _resolved(kind: Any) -> Any:
    """An array's annotation as its element type, and a tuple's as itself and its members'."""
    if hasattr(kind, "_fields"):
        return kind, list(map(_resolved, annotations_of(kind).values()))
    return kind if kind in (int, bool, float) else element_type(kind)


class _Packer:
    """Lays arguments out as 64-bit words. Those of just the annotated types take one comparison."""

    def __init__(self, kinds: Sequence[Any]) -> None:
        self._kinds, self._outer = kinds, [x[0] if type(x) is tuple else None for x in kinds]
        flat = list(_leaves(kinds))
        self._arrays = [(n, kind) for n, kind in enumerate(flat) if isinstance(kind, np.dtype)]
        self._types = [np.ndarray if isinstance(kind, np.dtype) else kind for kind in flat]
        self._words = struct.Struct("".join("d" if x is float else "q" for x in self._types)).pack

    def __call__(self, values: Sequence[Any]) -> bytes:
        flat: list[Any] = []
        for value, outer in zip_longest(values, self._outer):
            flat += value if type(value) is outer else (value,)
        if list(map(type, flat)) != self._types:
            flat = list(_converted(self._kinds, values))
        for place, dtype in self._arrays:
            array = flat[place]
            if not (
                isinstance(array, np.ndarray) and array.dtype == dtype and array.flags.c_contiguous
            ):
                raise InvalidError(f"the kernel takes a contiguous array of {dtype} here")
            flat[place] = address_of(array)
        try:
            return self._words(*flat)
        except (struct.error, TypeError, OverflowError) as error:
            raise InvalidError(
                f"the kernel takes 64-bit numbers of its own types: {error}"
            ) from None


def _leaves(kinds: Sequence[Any]) -> Iterator[Any]:
    for kind in kinds:
        yield from _leaves(kind[1]) if type(kind) is tuple else [kind]


def _converted(kinds: Sequence[Any], values: Sequence[Any]) -> Iterator[Any]:
    if len(kinds) != len(values):
        raise InvalidError(f"the kernel takes {len(kinds)} arguments, not {len(values)}")
    for kind, value in zip(kinds, values, strict=True):
        if type(kind) is not tuple:
            yield value.item() if isinstance(value, np.generic) else value
        elif isinstance(value, tuple):
            yield from _converted(kind[1], value)
        else:
            raise InvalidError(f"the kernel takes a {kind[0].__name__} here, not {value!r}")
