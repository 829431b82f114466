"""Reductions of entries, in which the elements that are not stored count too."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import InvalidError
from tilewise.notation.form import Form
from tilewise.runtime.evaluate import evaluate
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.indices import Indices, Runs
from tilewise.storage.compressed.points import Points, check_count
from tilewise.structure.rows import Ints, offsets_of
from tilewise.tables.elementwise import ReduceOp
from tilewise.tensors import convert

_VECTOR = convert.identity(1)
_SUM = Form("sum", (_VECTOR, _VECTOR))


def folded(entries: Entries, fill: Any, op: ReduceOp, over: Collection[int]) -> Entries:
    """``op`` over some indices of a tensor that is ``fill`` wherever it has no entry."""
    if op == "sum" and fill == 0:
        return entries.summed(over)
    kept = tuple(index for index in entries.indices if index not in over)
    entries = entries.leading(kept)
    shape, length = entries.points.shape[: len(kept)], math.prod(entries.points.shape[len(kept) :])
    if not length and op in ("min", "max"):
        raise InvalidError(f"an axis with no elements has no {op}")
    groups, runs = entries.points.groups(len(kept))
    # A product must meet its zero before it can overflow. Other folds shrink each run at once.
    stored = entries.values if op == "prod" else dense.reduced(entries.values, runs, op)
    if _of_absent(fill, op, np.array([length]))[0] != 0:
        check_count(math.prod(shape))
        groups = Points(shape, np.arange(math.prod(shape)))
        runs = entries.points.rows(len(kept), len(entries.points))

    # One more entry at the head of a run stands for all that the run does not store.
    counts = np.diff(runs.host).astype(np.int64)
    gains = (counts < length) | (counts == 0)
    starts = offsets_of((counts if op == "prod" else np.minimum(counts, 1)) + gains)
    size, heads = int(starts[-1]), starts[:-1][gains]
    stand_ins = convert.uploaded(entries.backend, _of_absent(fill, op, length - counts[gains]))
    parts = [
        dense.scattered(stored, Indices(np.delete(np.arange(size), heads), size), size),
        dense.scattered(stand_ins, Indices(heads, size), size),
    ]
    merged = evaluate(_SUM, _VECTOR.names, parts)[0]
    return Entries(groups, kept, dense.reduced(merged, Runs(starts, size), op))


def _of_absent(fill: Any, op: ReduceOp, counts: Ints) -> NDArray[Any]:
    """``op`` over each of these numbers of copies of ``fill``."""
    fills = np.full(len(counts), fill)
    if op in ("min", "max"):
        return fills
    # Integers wrap round alike in any order, and floats are rounded once.
    times = counts.astype(fills.dtype) if fills.dtype.kind in "iu" else counts
    with np.errstate(all="ignore"):
        values = np.where(counts > 0, fills * times, 0) if op == "sum" else fills**times
        return np.asarray(values).astype(fills.dtype)
