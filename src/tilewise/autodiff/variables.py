"""What stands on a tape for the values of an allocation, and how their gradient adds up.

A view is a layout in its owner's memory. The same layout in a gradient that lies as the owner does
picks the view's part of it, so no kind of view needs a rule of its own.
"""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.scope import current, overridden
from tilewise.dtypes import DType, arithmetic_type
from tilewise.errors import InvalidError
from tilewise.ir.request import Structure, cover_of
from tilewise.notation.form import SCALAR, Form
from tilewise.programs.trace import Untraceable
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import (
    Home,
    Tensor,
    Value,
    allocate,
    allocate_as_placed,
    mask_of,
)
from tilewise.storage.base import plain
from tilewise.structure.axis import Axis, Tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, dense_layout, empty_layout, interned, packed_layout
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import Pattern
from tilewise.structure.rule import Rule
from tilewise.tensors import convert
from tilewise.tensors.stores import overwrite

# Elements up to which planning takes longer than the work; and how many times as many a gradient
# without a mask may have at worst.
_SMALL, _MOST_SPILL = 1 << 18, 64


class Variable:
    """The values that a tensor or a storage held between two writes."""

    def __init__(self, owner: Value) -> None:
        self.structure, self.dtype, self.backend = owner.structure, owner.dtype, owner.backend
        self.home = owner.spread and Home(owner.spread.comm, owner.spread.distribution)
        # Only entries can show where a compressed array has entries.
        self.entries = owner if getattr(owner, "kind", "") == "compressed" else None
        self.value: Any = None  # only while a checkpoint's steps are undone
        self.segment: object = None  # the checkpoint that can compute it again

    def unset(self, dtype: DType) -> Tensor:
        """Memory in which each element lies where the owner's did."""
        layout = self.structure
        assert isinstance(layout, Layout)
        if self.home:
            return allocate_as_placed(self.backend, layout, dtype, self.home)
        if layout is _pattern_of(layout):
            return allocate(self.backend, layout, dtype)
        blocks = layout.blocks
        reaches = ((blocks.pattern.extents - 1) * blocks.strides.clip(0)).sum(axis=1)
        length = int((blocks.offsets + reaches).max(initial=0)) + 1
        flat = allocate(self.backend, dense_layout((Axis([length]),)), dtype)
        return Tensor(self.backend, flat.buffer, layout, dtype)

    def laid_out(self, values: Value | None, dtype: DType | None = None) -> Tensor:
        """The values, or zeros, in such memory. They are not copied if they lie so already."""
        dtype = dtype or arithmetic_type(self.dtype)
        is_laid_out = isinstance(values, Tensor) and values.layout is self.structure
        if is_laid_out and values.dtype == dtype and not values.shared:  # type: ignore[union-attr]
            return values  # type: ignore[return-value]
        result = self.unset(dtype)
        if values is None:
            fill(result, 0)
        else:
            overwrite(result, plain(values))
        return result


class Part:
    """All of a variable, or a view of it."""

    def __init__(self, variable: Variable, value: Value) -> None:
        self.variable, self.structure = variable, value.structure
        self.start, self.repeats = (value.start, value.repeats) if value.base else (0, False)
        self.is_whole = value.structure is variable.structure and not self.start

    def of(self, whole: Any) -> Any:
        if self.is_whole:
            return whole
        view = whole.viewed(self.structure, self.start)
        view.repeats = self.repeats
        return view

    @property
    def is_ruled(self) -> bool:
        """Whether its rule confines a gradient well enough, which spares planning a mask.

        Tiles beyond its pattern can reach no stored element, and are dropped at the end.
        """
        return self.is_whole and _is_ruled(self.structure)

    @cached_property
    def guide(self) -> Value:
        """For a mask with its pattern."""
        own = self.variable
        return own.entries or mask_of(own.backend, _pattern_of(self.structure))

    def target(self, is_confined: bool) -> Layout | None:
        """For a statement that gives its gradient."""
        if self.variable.entries:
            return None
        return like(self.structure, is_confined)


class Gradients:
    """Those found so far. Each has memory of its own, and its variable's arithmetic type.

    They are *confined* if each is computed only where its variable stores values.
    """

    def __init__(self, is_confined: bool = True) -> None:
        self.is_confined, self._found = is_confined, dict[Variable, Value]()

    def has_any(self, variables: Iterable[Variable]) -> bool:
        return not self._found.keys().isdisjoint(variables)

    def take(self, variable: Variable) -> Value | None:
        return self._found.pop(variable, None)

    def add(self, part: Part, values: Value) -> None:
        """The values are handed over, and may be written to."""
        variable, rank = part.variable, len(part.structure.shape)
        old = self.take(variable)
        if part.is_whole and old is None:
            self._found[variable] = values
        elif part.is_whole:
            # Special storage may not suit the sum.
            target = old if isinstance(old, Tensor) else part.target(self.is_confined)
            self._found[variable] = evaluate(*_sum(rank), [old, values], (), target)[0]  # type: ignore[list-item]
        else:
            self._found[variable] = whole = self.laid_out(variable, old)
            if self.is_confined or not part.structure.sparse:
                for view, piece in _disjoint(part.of(whole), plain(values)):
                    if (total := evaluate(*_sum(rank), [view, piece], (), view)[0]) is not view:
                        overwrite(view, total)

    def laid_out(self, variable: Variable, values: Value | None) -> Tensor:
        if variable.structure.sparse and not self.is_confined:
            raise InvalidError("a view of a sparse array has derivatives only within its pattern")
        return variable.laid_out(values)


def followed(value: Any) -> Any:
    """What has the variable: a nested array's tensor, and else the value itself."""
    if type(value) is Tensor or not getattr(value, "is_transparent", False):
        return value
    if current().trace is not None:
        raise Untraceable("it differentiates a nested array")
    return value.tensor


@lru_cache(maxsize=256)
def _is_ruled(own: Structure) -> bool:
    if not (own.rule and isinstance(own, Layout)):
        return False
    return own.elements <= _SMALL and prod(own.shape) <= _MOST_SPILL * own.elements


@lru_cache(maxsize=256)
def _pattern_of(structure: Structure) -> Layout:
    return packed_layout(cover_of(structure))


@lru_cache(maxsize=1024)
def _target(tiling: Tiling, sparse: bool, rule: Rule | None) -> Layout:
    return empty_layout(tiling, rule) if sparse else dense_layout(tiling)


def like(structure: Structure, keeps_rule: bool = True) -> Layout:
    """The target that gives a new plain tensor with these tiles."""
    return _target(structure.tiling, structure.sparse, structure.rule if keeps_rule else None)


def copied(value: Value, target: Any = None, dtype: DType | None = None) -> Any:
    """By a statement on the elements, in the storage that it chooses if there is no target."""
    operand = convert.identity(len(value.structure.shape))
    with overridden({"graded": False}):
        return evaluate(Form("astype", (operand,)), operand.names, [value], (), target, dtype)[0]


def fill(tensor: Tensor, number: float) -> None:
    operand, numbers = (
        convert.identity(len(tensor.layout.shape)),
        [np.full((), number, tensor.dtype)[()]],
    )
    if tensor.layout.sparse:
        evaluate(Form("mask", (SCALAR, operand)), operand.names, [tensor], numbers, tensor)
    else:
        evaluate(SCALAR, operand.names, [], numbers, tensor)


@cache
def _sum(rank: int) -> tuple[Form, tuple[str, ...]]:
    operand = convert.identity(rank)
    return Form("sum", (operand, operand)), operand.names


class _Cut(NamedTuple):
    tiling: Tiling
    blocks: Blocks

    def rows(self, rows: Any) -> Layout:
        own = self.blocks
        part = Blocks(own.pattern.take(rows), own.offsets[rows], own.strides[rows])
        return interned(self.tiling, True, part)


def _disjoint(view: Tensor, values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Parts of a view that each reach no element twice, with the values to add to them."""
    if not view.repeats or not view.layout.elements:
        yield view, values
        return
    blocks, names = view.layout.blocks, convert.identity(len(view.layout.shape)).names
    cuts, is_simple = list(blocks.pattern.cuts), not view.layout.sparse and view.spread is None
    still = [n for n, own in enumerate(cuts) if len(own) == 2 and not blocks.strides[:, n].any()]
    if still:
        cuts = [np.arange(2) if n in still else own for n, own in enumerate(cuts)]
        total = Form("total", (convert.identity(len(names)),), tuple(names[n] for n in still))
        tiling = tuple(Axis(np.diff(own)) for own in cuts)
        target = empty_layout(tiling) if view.layout.sparse else dense_layout(tiling)
        left = tuple(f"one{n}" if n in still else name for n, name in enumerate(names))
        values = evaluate(total, left, [values], (), target)[0]
        pattern = Pattern(blocks.pattern.indices, tuple(cuts), blocks.pattern.coords)
        blocks = Blocks(pattern, blocks.offsets, blocks.strides)
    # Cut into single positions along its lists, a dense view has blocks that are equal or apart.
    fine = {
        n: np.arange(own[-1] + 1)
        if (is_simple and len(own) > 2) or not blocks.strides[:, n].all()
        else own
        for n, own in enumerate(cuts)
    }
    blocks = blocks.locate(blocks.pattern.regrid(fine)[0])
    cut = _Cut(tuple(Axis(np.diff(own)) for own in fine.values()), blocks)
    waiting, operand = np.arange(len(blocks.offsets)), convert.identity(len(names))
    while len(waiting):
        first = np.unique(blocks.offsets[waiting], return_index=True)[1] if is_simple else [0]
        part = view.viewed(cut.rows(np.sort(waiting[first])))
        waiting = np.delete(waiting, first)
        form, target = Form("mask", (operand, operand)), empty_layout(cut.tiling)
        yield part, evaluate(form, names, [values, part], (), target)[0]
