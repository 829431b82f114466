"""Spells a transposed view by the order of its indices, so that ``A.T`` is known to be ``A``."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tilewise.ir.nodes import Input
from tilewise.ir.program import Place, Program, Step, Update
from tilewise.passes.editing import is_plain
from tilewise.structure.layout import Layout
from tilewise.structure.views import Transposed


def without_transposes(program: Program) -> Program:
    return replace(program, steps=tuple(_turned(step, program.types) for step in program.steps))


def _turned(step: Step, types: Mapping[Any, Any]) -> Step:
    if not any(place.layout for place in step.operands) or not is_plain(step, types):
        return step
    assert isinstance(step, Update)
    places, orders = list(step.operands), {}
    for slot, (register, layout) in enumerate(step.operands):
        if layout is not None and len(layout.blocks.offsets):
            whole = types[register].structure
            orders[slot], layout = _as_it_lies(layout, whole)
            places[slot] = Place(register, None if layout is whole else layout)

    def relabelled(leaf: Input) -> Input:
        order = orders.get(leaf.slot, range(len(leaf.labels)))
        return replace(leaf, labels=tuple(leaf.labels[axis] for axis in order))

    statement = replace(step.statement, value=step.statement.value.with_inputs(relabelled))
    return step._replace(operands=tuple(places), statement=statement)


@lru_cache(maxsize=256)
def _as_it_lies(view: Layout, whole: Any) -> tuple[tuple[int, ...], Layout]:
    """The view with its axes in the whole's order if it is all of that, and else in memory's."""
    order = _by_stride(view)
    if isinstance(whole, Layout) and len(whole.shape) == len(order) and len(whole.blocks.offsets):
        places = _by_stride(whole)
        turned = tuple(order[places.index(axis)] for axis in range(len(order)))
        if whole.elements == view.elements and Transposed(turned).of(view) is whole:
            return turned, whole
    if view.sparse or order == tuple(range(len(order))):
        return tuple(range(len(order))), view
    return order, Transposed(order).of(view)


def _by_stride(layout: Layout) -> tuple[int, ...]:
    strides = abs(layout.blocks.strides).sum(axis=0).tolist()
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
