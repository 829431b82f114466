"""What a function can reach beside its arguments, so that a change in it is never missed.

The search starts at the function's variables, and goes on through containers, through the
attributes that its code names, and through the user's functions that it may call.
"""

import sys
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tilewise.api.numpy_like.sharing import root_of
from tilewise.arrays.array import Array

_MOST_LINKS, _LONGEST_CONTAINER = 4096, 1024
_PLAIN = (int, float, complex, str, bytes, type(None), np.generic, range, slice)
_ABSENT = object()


class _Link(NamedTuple):
    read: Callable[..., Any]
    where: tuple[Any, ...]  # the arguments of ``read``
    value: Any


def checksum(values: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


class Surroundings:
    def __init__(self, function: Callable[..., Any], others: Iterable[Any]) -> None:
        self._roots = [function, *others]
        self._before = _Search(self._roots).links

    def settle(self, arrays: Sequence[Array]) -> None:
        """After the trace, in which the function read these arrays from outside.

        What it changed itself, such as a count of its calls, is not watched.
        """
        numbers = {id(array): number for number, array in enumerate(arrays)}
        self._arrays: list[Any] = list(arrays)
        self._named: list[tuple[int, _Link]] = []
        self._links: list[_Link] = []
        for key, link in _Search(self._roots).links.items():
            if key not in self._before or not _is_same(self._before[key].value, link.value):
                continue
            if id(link.value) in numbers:
                self._named.append((numbers[id(link.value)], link._replace(value=None)))
                self._arrays[numbers[id(link.value)]] = None
            elif type(link.value) is not Array:
                self._links.append(link)
        values = {id(x.value): x.value for x in self._links if isinstance(x.value, np.ndarray)}
        self._sums = [(x, checksum(x)) for x in values.values() if not x.dtype.hasobject]
        # A view stays with the array that it was made of, whatever that one's name now means.
        for link in self._links:
            root = root_of(link.value) if isinstance(link.value, Array) else None
            if (number := numbers.get(id(root))) is not None:
                self._arrays[number] = arrays[number]
        del self._before

    def arrays(self) -> list[Array] | None:
        """The arrays that now have the names of those; None if anything else has changed."""
        try:
            for read, where, value in self._links:
                if (now := read(*where)) is not value and not _is_same(now, value):
                    return None
            arrays = self._arrays.copy()
            for number, (read, where, _) in self._named:
                now = read(*where)
                if type(now) is not Array or (
                    arrays[number] is not None and arrays[number] is not now
                ):
                    return None
                arrays[number] = now
        except (LookupError, AttributeError, ValueError):  # it is gone
            return None
        for values, expected in self._sums:
            if checksum(values) != expected:
                return None
        return arrays


def _is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if type(one) is tuple:
        return len(one) == len(other) and all(map(_is_same, one, other))
    return isinstance(one, _PLAIN) and repr(one) == repr(other)


class _Search:
    def __init__(self, roots: Sequence[Any]) -> None:
        self.links: dict[Hashable, _Link] = {}
        self._names: dict[str, None] = {}
        self._home = _package(roots[0])
        found = {id(root): root for root in roots}
        # A function that is found late may name more attributes of an object that was found early.
        size = None
        while size != (size := (len(found), len(self._names))):
            for holder in list(found.values()):
                for read, where in self._ways_from(holder):
                    key = (read, id(where[0]), *where[1:])
                    if key not in self.links and len(self.links) < _MOST_LINKS:
                        self.links[key] = link = _Link(read, where, read(*where))
                        found[id(link.value)] = link.value

    def _ways_from(self, holder: Any) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...]]]:
        if isinstance(holder, (*_PLAIN, Array, np.ndarray)):
            return
        if isinstance(holder, FunctionType):
            yield from self._variables(holder)
        elif isinstance(holder, MethodType | partial | property | staticmethod | classmethod):
            names = ("__func__", "__self__", "func", "args", "keywords", "fget")
            yield from ((getattr, (holder, name)) for name in names if hasattr(holder, name))
        elif isinstance(holder, tuple | list | dict):
            kind: Any = next(x for x in (tuple, list, dict) if isinstance(holder, x))
            if len(holder) <= _LONGEST_CONTAINER:
                yield len, (holder,)
                keys = list(holder) if kind is dict else range(len(holder))
                yield from ((kind.__getitem__, (holder, key)) for key in keys)
        if not isinstance(holder, FunctionType) and self._is_open(holder):
            for owner in (holder, *(holder if isinstance(holder, type) else type(holder)).__mro__):
                own = getattr(owner, "__dict__", {}) if self._is_open(owner) else {}
                slots = getattr(owner, "__slots__", ()) if isinstance(owner, type) else ()
                for name in (*self._names, "__call__", "__wrapped__"):
                    if name in own and name not in slots:
                        yield type(own).__getitem__, (own, name)
                    elif name in own and owner is not holder and hasattr(holder, name):
                        yield getattr, (holder, name)

    def _variables(self, function: FunctionType) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        for cell in function.__closure__ or ():
            if _contents(cell) is not _ABSENT:
                yield _contents, (cell,)
        if self._is_users(function):
            names = dict.fromkeys(_names_in(function.__code__))
            self._names |= names
            scope = function.__globals__
            yield from ((dict.__getitem__, (scope, name)) for name in names if name in scope)
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    yield getattr, (function, name)

    def _is_open(self, holder: Any) -> bool:
        return not isinstance(holder, ModuleType | type) or self._is_users(holder)

    def _is_users(self, thing: Any) -> bool:
        """Whether it belongs with the traced function, or at least to no installed library."""
        if (package := _package(thing)) == self._home:
            return True
        top = package.partition(".")[0]
        path = getattr(sys.modules.get(top), "__file__", None) or ""
        return top != "tilewise" and top not in sys.stdlib_module_names and "-packages" not in path


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    parts = str(name).split(".")
    return ".".join(parts[: 2 if parts[0] == "tilewise" else 1])


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
