"""Takes arrays and numbers out of tuples, lists, dicts and dataclasses, and puts others in."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, is_dataclass
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from tilewise.arrays.array import Array
from tilewise.arrays.expression import Expression
from tilewise.arrays.traced import TracedNumber
from tilewise.errors import TooLargeError
from tilewise.notation.form import Form

_DEEPEST = 64
_ATOMS = frozenset((str, type(None), type, FunctionType, ModuleType))
# A named tuple's own constructor runs in Python, and every call takes its arguments apart.
_new: Callable[..., "Tree"] = tuple.__new__


class Fixed(NamedTuple):
    """What is compared by value. The class and the text tell 1 from 1.0, and 0.0 from -0.0."""

    kind: type
    value: Any
    text: str = ""


class Branch(NamedTuple):
    kind: type
    keys: tuple[Hashable, ...]  # of a dict
    names: tuple[str, ...]  # of attributes, whose values are the last parts
    parts: tuple["Tree", ...]


# A number is the position of a leaf.
Tree = int | Fixed | Branch


class Leaves:
    """Collects the leaves of trees. An array that stands twice is one leaf."""

    def __init__(self, is_leaf: Callable[[Any], bool]) -> None:
        self.found: list[Any] = []
        self._is_leaf = is_leaf
        self._positions: dict[int, int] = {}

    def add(self, leaf: Any) -> int:
        position = len(self.found)
        if isinstance(leaf, (Array, np.ndarray)):
            position = self._positions.setdefault(id(leaf), position)
        if position == len(self.found):
            self.found.append(leaf)
        return position

    def tree(
        self, value: Any, is_leaf: Callable[[Any], bool] | None = None, depth: int = 0
    ) -> Tree:
        if (kind := type(value)) is Array:
            return self.add(value)
        if kind in _ATOMS:
            return _new(Fixed, (kind, value, ""))
        is_leaf = is_leaf or self._is_leaf
        if (kind is list or kind is tuple) and depth <= _DEEPEST:
            parts = tuple([self.tree(x, is_leaf, depth + 1) for x in value])
            return _new(Branch, (kind, (), (), parts))
        if is_leaf(value):
            return self.add(value)
        if depth > _DEEPEST:
            raise TooLargeError(f"tw.jit follows containers {_DEEPEST} deep; does one hold itself?")
        if (opened := _opened(value)) is None:
            return _fixed(value)
        keys, names, values = opened
        if is_dataclass(value) and not any(map(has_arrays, values)):
            if type(value).__hash__ is not object.__hash__ and is_hashable(value):
                return _fixed(value)
            is_leaf = is_traced
        return Branch(
            type(value), keys, names, tuple([self.tree(x, is_leaf, depth + 1) for x in values])
        )


def is_traced(value: Any) -> bool:
    return isinstance(value, Array | TracedNumber)


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def has_arrays(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Array | np.ndarray | TracedNumber):
        return True
    opened = _opened(value) if depth < _DEEPEST else None
    return opened is not None and any(has_arrays(part, depth + 1) for part in opened[2])


def rebuilt(tree: Tree, leaves: Sequence[Any]) -> Any:
    if type(tree) is int:
        return leaves[tree]
    if type(tree) is Fixed:
        return tree.value
    assert isinstance(tree, Branch)
    kind: Any = tree.kind
    parts = [leaves[part] if type(part) is int else rebuilt(part, leaves) for part in tree.parts]
    if kind in (tuple, list, set):
        return kind(parts)
    if kind is slice:
        return slice(*parts)
    count = len(parts) - len(tree.names)
    new = tuple.__new__(kind, parts[:count]) if issubclass(kind, tuple) else kind.__new__(kind)
    for name, part in zip(tree.names, parts[count:], strict=True):
        object.__setattr__(new, name, part)
    if isinstance(new, list):
        list.extend(new, parts[:count])
    for key, part in zip(tree.keys, parts, strict=False):
        new[key] = part
    return new


def fixed_values(tree: Tree) -> Iterator[Any]:
    if isinstance(tree, Fixed):
        yield tree.value
    elif isinstance(tree, Branch):
        for part in tree.parts:
            yield from fixed_values(part)


def _fixed(value: Any) -> Fixed:
    is_float = isinstance(value, float | complex | np.inexact)
    return Fixed(type(value), value, repr(value) if is_float else "")


def _opened(value: Any) -> tuple[tuple[Hashable, ...], tuple[str, ...], Sequence[Any]] | None:
    """A container's keys, the names of its attributes, and all its parts."""
    kind = type(value)
    if kind in (tuple, list, set):
        return (), (), list(value)
    if kind is slice:
        return (), (), (value.start, value.stop, value.step)
    if isinstance(value, Expression):
        names = ("_form", "_arrays", "_scalars", "_depth")
        return (), names, [getattr(value, name) for name in names]
    is_record = is_dataclass(value) and not isinstance(value, type)
    if kind is Form or not (is_record or isinstance(value, tuple | list | dict)):
        return None
    attributes = dict(getattr(value, "__dict__", {}))
    if is_record:
        attributes |= {
            f.name: getattr(value, f.name) for f in fields(value) if hasattr(value, f.name)
        }
    if isinstance(value, defaultdict):
        attributes["default_factory"] = value.default_factory
    keys = tuple(value) if isinstance(value, dict) else ()
    items = value.values() if isinstance(value, dict) else () if is_record else value
    return keys, tuple(attributes), [*items, *attributes.values()]
