"""Terms as forms that the tiled planner takes, and what those give on zeros."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from tilewise.compute.scope import overridden
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType
from tilewise.notation.form import BINDING, BROADCAST, SCALAR, Form, Names
from tilewise.notation.scope import Term
from tilewise.runtime.evaluate import evaluate
from tilewise.storage.compressed import values as dense
from tilewise.structure.blocks import UNUSED
from tilewise.tensors import convert

_Operand = TypeVar("_Operand")

ENTRY = -2  # the index that runs over the entries of a pattern


def free(term: Term) -> tuple[int, ...]:
    """The indices of a term's value."""
    inner = term.labels or [index for part in term.parts for index in free(part)]
    return tuple(i for i in dict.fromkeys(inner) if i != UNUSED and i not in term.summed)


def walk(term: Term) -> Iterator[Term]:
    yield term
    for part in term.parts:
        yield from walk(part)


def cast(term: Term, dtype: DType) -> Term:
    return Term("cast", (term,), names=(dtype.name,))


def names_of(indices: Sequence[int]) -> Names:
    return tuple(BROADCAST if i == UNUSED else "p" if i == ENTRY else f"i{i}" for i in indices)


def on_zeros(
    form: Form,
    left: Names,
    operands: Sequence[tuple[DType, int]],
    scalars: Sequence[Any],
    rank: int | None = None,
    dtype: DType | None = None,
) -> Any:
    """A statement's one value, if operands of these types and ranks were single zeros.

    That shows its type, its faults and its value off the pattern. ``rank`` is the target's.
    """
    # Numbers that are equal may differ in type or in the sign of a zero.
    spelling = repr([(type(number), number) for number in scalars])
    return _on_zeros(form, left, tuple(operands), tuple(scalars), spelling, rank, dtype)


@lru_cache(maxsize=1024)
def _on_zeros(
    form: Form,
    left: Names,
    operands: tuple[tuple[DType, int], ...],
    scalars: tuple[Any, ...],
    spelling: str,
    rank: int | None,
    dtype: DType | None,
) -> Any:
    host = get_backend("reference")
    zeros = [dense.uploaded(host, np.zeros((1,) * axes, own)) for own, axes in operands]
    layout = None if rank is None else dense.packed_layout((1,) * rank)
    with overridden({"recorder": None, "execution_space": None, "memory_limit": None}):
        return convert.to_numpy(evaluate(form, left, zeros, scalars, layout, dtype)[0]).flat[0]


def spelled_form(
    term: Term, operand: Callable[[Term], _Operand], numbers: Sequence[Any]
) -> tuple[Form, list[_Operand], list[Any]]:
    parts = list(walk(term))
    given = [operand(part) for part in parts if part.kind == "operand"]
    return _form(term), given, [numbers[part.slot] for part in parts if part.kind == "scalar"]


def _form(term: Term) -> Form:
    if term.kind == "scalar":
        return SCALAR
    parts, summed = tuple(map(_form, term.parts)), names_of(term.summed)
    if term.kind in BINDING:
        return Form(term.kind, parts, summed)
    form = Form(term.kind, parts, names_of(term.labels) or term.names)
    if term.kind in ("sum", "function"):  # which could otherwise look ambiguous
        form = Form("keep", (form,), names_of(free(term)))
    return Form("einsum", (form,), summed) if summed else form
