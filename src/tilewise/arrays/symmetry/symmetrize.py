"""Symmetrisers such as P(ij)P(ab): signed sums of an expression with its indices permuted."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NoReturn

from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression, index_names
from tilewise.arrays.storage import Storage
from tilewise.arrays.symmetry.check import whole
from tilewise.arrays.symmetry.names import held_within, renamed
from tilewise.errors import InvalidError
from tilewise.notation.form import BINDING, INNER, Form, Names, mentioned
from tilewise.notation.scope import repeated
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Tensor
from tilewise.structure.permutations import Groups, check_order, permutation_count, signed_orders


def symmetrized(expression: Expression, given: Sequence[str], sign: int) -> Expression:
    method = "symmetrize" if sign > 0 else "antisymmetrize"
    groups = [expression._own(index_names(text), method) for text in given]
    names = [name for group in groups for name in group]
    if not groups or min(map(len, groups)) < 2 or len(set(names)) < len(names):
        raise InvalidError(
            f'.{method} takes groups of two or more distinct indices, as in .{method}("i,j", "a,b")'
        )
    check_order(groups)
    waits = any(isinstance(array._storage, _Pending) for array in expression._arrays)
    if waits or repeated(expression._form) or _binds(expression._form):
        pending = _Pending(expression, groups, sign)
        return holding(pending)._indexed(mentioned(expression._form))
    return _permuted_sum(expression, groups, sign)


def mean(array: Array, groups: Groups) -> Expression:
    """The signed mean over each group's permutations, under the names of ``whole(array)``."""
    total = whole(array)
    names = total._form.names
    for axes, sign in groups:
        total = _permuted_sum(total, [tuple(names[axis] for axis in axes)], sign)
    return total / permutation_count([group.axes for group in groups])


def _permuted_sum(expression: Expression, groups: Sequence[Names], sign: int) -> Expression:
    terms = []
    for orders in itertools.product(*(signed_orders(len(group), sign) for group in groups)):
        exchange = {
            group[n]: group[to]
            for group, (order, _) in zip(groups, orders, strict=True)
            for n, to in enumerate(order)
        }
        term = renamed(expression._form, exchange)
        terms.append(term if prod(sign for _, sign in orders) > 0 else Form("minus", (term,)))
    arrays, scalars = expression._arrays * len(terms), expression._scalars * len(terms)
    return Expression(Form("sum", tuple(terms)), arrays, scalars, expression._depth + 2)


def _binds(form: Form) -> bool:
    return form.kind in BINDING or any(map(_binds, form.parts))


def _has_no_values(_: Storage) -> NoReturn:
    raise InvalidError("assign this symmetrised expression to an array first")


@dataclass(eq=False)
class _Pending(Storage):
    """Stands for a symmetriser around a contraction, which must be computed only once.

    That waits for the whole statement, which decides which of its names are summed.
    """

    inner: Expression
    permuted: Sequence[Names]
    sign: int

    kind = "symmetrised"
    precedence = 100
    tiling = dtype = backend = stored_tiles = nbytes = property(_has_no_values)

    def expanded(self) -> Tensor:
        _has_no_values(self)

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage:
        _has_no_values(self)

    def explain(self, expression: Expression, left: Names) -> NoReturn:
        raise InvalidError("a symmetriser's contraction is a statement of its own; explain that")

    def plain(self, expression: Expression, left: Names) -> Expression:
        holds = _held_at_operands(expression._form, frozenset(left))

        def replace(array: Array, names: Names) -> Expression | None:
            held, storage = next(holds), array._storage
            return storage._computed(names, held) if isinstance(storage, _Pending) else None

        return expression._substituted(replace)

    def _summed_unless_held(self) -> set[str]:
        summed = repeated(self.inner._form)
        for array in self.inner._arrays:
            if isinstance(array._storage, _Pending):
                summed |= array._storage._summed_unless_held()
        return summed.difference(*self.permuted)

    def _computed(self, names: Names, held: frozenset[str]) -> Expression:
        outer = dict(zip(mentioned(self.inner._form), names, strict=True))
        summed = self._summed_unless_held()
        free = tuple(name for name in outer if name not in summed or outer[name] in held)
        free = _nested_order(self.inner._form, free) if INNER in outer else free
        values = Array()
        # What screening left out here could not be bounded in the enclosing statement.
        with options(threshold=0):
            values._evaluate(free, self.inner)
        groups = [tuple(outer[name] for name in group) for group in self.permuted]
        return _permuted_sum(
            values._indexed(tuple(map(outer.__getitem__, free))), groups, self.sign
        )


def _nested_order(form: Form, free: Names) -> Names:
    """The free names of a form with nested operands: the outer ones, ";" and the others."""
    outer = [name for name in free if name in _outer_names(form)]
    inner = [name for name in free if name not in (*outer, INNER)]
    return (*outer, INNER, *inner) if inner else tuple(outer)


def _outer_names(form: Form) -> set[str]:
    own = form.names[: form.names.index(INNER)] if INNER in form.names else ()
    return set(own).union(*map(_outer_names, form.parts))


def _held_at_operands(form: Form, held: frozenset[str]) -> Iterator[frozenset[str]]:
    if form.kind == "operand":
        yield held
    for part in form.parts:
        yield from _held_at_operands(part, held_within(form, held))
