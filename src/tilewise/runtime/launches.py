"""Kernels for the steps of a plan.

The slices of a statement, the terms of a long sum and the links of a chain make many tables that
differ at most in where they start. Those share one launch, which gets windows on its buffers.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

from tilewise.compute.backend import Backend, Buffer, Choice, Run, Settings, choose_kernel
from tilewise.tables import Contraction, Map, Placement, Reduction, Table
from tilewise.tables.program import slot_types

# A window costs a microsecond or two on each run, which a short plan would not win back.
_FEW_STEPS = 16
# Windows start at multiples of this many bytes, so a table still shows how its data is aligned.
_ALIGNMENT = 16


class Placed(NamedTuple):
    choice: Choice
    starts: Sequence[int] = ()  # the bytes at which the output and each input begin, if any do

    @property
    def run(self) -> Run:
        run = self.choice.launch.run
        return partial(_run_from, self.starts, run) if any(self.starts) else run


def choose_kernels(backend: Backend, tables: Sequence[Table], settings: Settings) -> list[Placed]:
    with getattr(backend, "preparing", nullcontext)():
        return _choose_kernels(backend, tables, settings)


def _choose_kernels(backend: Backend, tables: Sequence[Table], settings: Settings) -> list[Placed]:
    if len(tables) <= _FEW_STEPS:
        return [Placed(choose_kernel(backend, table, settings)) for table in tables]
    shared: dict[Hashable, Choice] = {}
    choices = []
    for table in tables:
        if (moved := _at_origin(table)) is None:
            choices.append(Placed(choose_kernel(backend, table, settings)))
            continue
        table, key, starts = moved
        choice = shared.get(key) or choose_kernel(backend, table, settings)
        if key not in shared:
            shared[key] = choice._replace(launch=replace(choice.launch, nbytes=0))
        choices.append(Placed(choice, starts))
    return choices


def _at_origin(table: Table) -> tuple[Table, Hashable, list[int]] | None:
    """A table of one box, moved to the start of its buffers; a key that tells it from others; and
    the bytes by which the output and each input were moved."""
    if isinstance(table, Contraction):
        dims = (*table.batch, *table.m, *table.n, *table.k)
        if any(min(dim) < 0 for dim in dims):
            return None
        sizes = (table.dtype.itemsize, table.dtype.itemsize, table.out_dtype.itemsize)
        (a, a_start), (b, b_start), (c, c_start) = map(_split, table.offsets, sizes)
        table = replace(table, offsets=(a, b, c))
        return (
            table,
            tuple([getattr(table, x.name) for x in fields(table)]),
            [c_start, a_start, b_start],
        )
    if not isinstance(table, Map | Reduction) or len(table.extents) > 1:
        return None
    types = (table.program[-1].dtype, *slot_types(table.program, "input"))
    places, starts = [], []
    key: list[Any] = [table.program, table.extents.tobytes()]
    key += (table.op, table.kept) if isinstance(table, Reduction) else ()
    for (offsets, strides), dtype in zip((table.out, *table.inputs), types, strict=True):
        if strides.min() < 0:
            return None
        offset, start = _split(int(offsets[0]), dtype.itemsize)
        places.append(Placement(offsets - start // dtype.itemsize, strides))
        starts.append(start)
        key += (offset, strides.tobytes())
    return replace(table, out=places[0], inputs=tuple(places[1:])), tuple(key), starts


def _split(offset: int, itemsize: int) -> tuple[int, int]:
    """An offset as the elements that stay in a table, and the bytes that a window skips."""
    rest = offset % (_ALIGNMENT // itemsize)
    return rest, (offset - rest) * itemsize


def _run_from(
    starts: Sequence[int],
    run: Run,
    out: Buffer,
    inputs: Sequence[Buffer],
    scalars: Sequence[Any],
    workspace: Buffer,
) -> None:
    out, *windows = (
        buffer.part(start, buffer.nbytes - start) if start else buffer
        for buffer, start in zip((out, *inputs), starts, strict=True)
    )
    run(out, windows, scalars, workspace)
