"""Calls of the library's functions that need values, such as factorisations. Each is one step.

The statements before it and those after it are then optimised apart.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np

from tilewise.arrays.array import Array, holding
from tilewise.arrays.derived import Derived
from tilewise.arrays.expression import Expression
from tilewise.arrays.traced import NeedsValues, TracedNumber
from tilewise.compute.scope import current, overridden
from tilewise.ir.program import Place
from tilewise.notation.form import Form
from tilewise.programs.hollow import cell_of
from tilewise.programs.trace import Trace, Untraceable
from tilewise.programs.trees import Leaves, Tree, fixed_values, is_traced, rebuilt
from tilewise.runtime.steps import Changed, duplicate
from tilewise.runtime.tensor import Packed, Tensor, is_differentiated, tensor_of
from tilewise.structure.axis import Axis
from tilewise.structure.rule import Rule
from tilewise.tensors.convert import identity

# Arguments that will mean the same on every replay. A function or an object may not.
_VALUES = (
    *(int, float, complex, str, bytes, range, type, type(None), type(...), os.PathLike),
    *(np.generic, np.dtype, np.ndarray, Axis, Rule, Form),
)
# These take a traced number as they take any other.
_TAKE_NUMBERS = ("_operate", "__setitem__")


def call(trace: Trace, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
    """Trace through a function if it needs no values, or else record the call."""
    if function.__module__ == "tilewise.autodiff.transforms":  # they run the user's own code
        return function(*args, **keywords)
    leaves = Leaves(is_traced)
    is_lazy = any(isinstance(x, Expression) for x in args)
    if not _is_algebra(function):
        has_numbers = function.__name__ not in _TAKE_NUMBERS and _has_numbers((args, keywords))
        try:
            if has_numbers and not is_lazy:
                raise NeedsValues
            with trace.attempt():
                return function(*args, **keywords)
        except NeedsValues:
            if is_lazy:
                raise
    tree = leaves.tree((args, keywords))
    return _recorded(trace, function, tree, leaves.found)


def assign(array: Array, value: Any) -> None:
    """Give an array the values that a stand-in for it ended with."""
    if isinstance(array, Derived):
        names = identity(array.ndim).names
        array._evaluate(names, holding(value)._indexed(names))
    else:
        array._store(value, 0.0)


def _is_algebra(function: Callable[..., Any]) -> bool:
    """Factorisations keep tensors of their own from call to call, which must never be hollow."""
    home = function.__module__
    return home.startswith("tilewise.linalg") and home != "tilewise.linalg._derived"


def _has_numbers(value: Any) -> bool:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, tuple | list | dict):
        return any(map(_has_numbers, value.values() if isinstance(value, dict) else value))
    return isinstance(value, TracedNumber)


class _Watched(Array):
    __slots__ = ("is_written",)

    def _store(self, value: Any, screening_error: float) -> None:
        self.is_written = True
        super()._store(value, screening_error)


@dataclass(eq=False)
class _Call:
    """Gives the values of its result's leaves, and then those of the arguments that it wrote."""

    function: Callable[..., Any]
    arguments: Tree
    scalars: Sequence[bool | None]  # of each leaf: whether it is a scalar array; None if a number
    written: Sequence[int] | None = None  # None until the first call has shown it
    result: Tree | None = None
    results: Sequence[bool | None] = ()
    borrows: bool = False  # whether the result shows an argument's memory
    graded: bool = field(default_factory=lambda: current().graded)

    def __call__(self, *values: Any) -> list[Any]:
        is_first = self.written is None
        given = [self._argument(number, x) for number, x in enumerate(values)]
        args, keywords = rebuilt(self.arguments, given)
        with overridden({"graded": self.graded, "tape": None}):
            result = self.function(*args, **keywords)
        written = [n for n, x in enumerate(given) if getattr(x, "is_written", False)]
        leaves = Leaves(
            lambda x: isinstance(x, Array | np.ndarray | np.generic | int | float | complex)
        )
        for argument in given:
            leaves.add(argument)
        tree, found = leaves.tree(result), leaves.found[len(given) :]
        if is_first:
            self.written, self.result = written, tree
            self.results = [x._is_scalar if isinstance(x, Array) else None for x in found]
            self.borrows = any(_overlap(x, y) for x in found for y in given)
        elif (written, tree) != (self.written, self.result):
            raise Changed
        found += [given[number] for number in written]
        return [x._value if isinstance(x, Array) else x for x in found]

    def _argument(self, number: int, value: Any) -> Any:
        if self.scalars[number] is None:
            return value
        array = _Watched()
        may_write = self.written is None or number in self.written
        array._store(duplicate(value) if may_write and value is not None else value, 0.0)
        array._is_scalar, array.is_written = bool(self.scalars[number]), False
        return array


def _overlap(one: Any, other: Any) -> bool:
    if not isinstance(one, Array) or not isinstance(other, Array) or other._is_empty:
        return False
    if isinstance(one, Derived):
        return True
    a, b = (tensor_of(x._held()) for x in (one, other))
    return (a.base or a) is (b.base or b)


def _recorded(trace: Trace, function: Callable[..., Any], tree: Tree, leaves: list[Any]) -> Any:
    name = function.__name__.strip("_")
    if name in ("to_numpy", "tolist", "local_tiles") or function.__qualname__ == "Array.tile":
        raise NeedsValues
    if (
        current().graded != trace.options.graded
        and trace.is_attempting
        and not _is_algebra(function)
    ):
        raise NeedsValues  # so the function that chose that is the step
    for value in fixed_values(tree):
        if not isinstance(value, _VALUES):
            raise Untraceable(f"it calls {name} with a {type(value).__name__}")
        if isinstance(value, np.ndarray):
            trace.rely_on(value)
    trace.check_options()
    values: list[Any] = [x._value if isinstance(x, Array) else x for x in leaves]
    if is_differentiated(*(x for x in values if isinstance(x, Tensor | Packed))):
        raise Untraceable(f"it differentiates through {name}")
    work = _Call(function, tree, [x._is_scalar if isinstance(x, Array) else None for x in leaves])
    places = [trace.constant(None) if x is None else trace.place(x) for x in values]
    register = trace.act(name, work, *places, has_effect=True)
    with trace.holding(register):
        count = len(trace.probed(register))
        parts = [trace.act("part", itemgetter(n), Place(register)) for n in range(count)]
        trace.checked.update(parts)
        with trace.holding(*parts):
            found = [trace.found(part, work.borrows) for part in parts]
    assert work.written is not None and work.result is not None
    if trace.is_attempting and any(getattr(x, "kind", None) is np.ndarray for x in found):
        raise NeedsValues  # the library's own code would go on to read it
    for number, value in zip(work.written, found[len(work.results) :], strict=True):
        if values[number] is not None:
            trace.check_writable(values[number])
        assign(leaves[number], value)
    for value in values if work.borrows else ():
        if isinstance(value, Tensor) and (cell := cell_of(value)):
            cell.is_lent = True
    for value, is_scalar in zip(found, work.results, strict=False):
        leaves.append(value if is_scalar is None else holding(value))
        if is_scalar:
            leaves[-1]._is_scalar = True
    return rebuilt(work.result, leaves)
