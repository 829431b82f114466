"""One tensor from others that each fill a box of its tiles."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tilewise.dtypes import promote
from tilewise.runtime.tensor import Tensor, allocate
from tilewise.structure.axis import Tiling, cuts_of
from tilewise.structure.layout import Layout, dense_layout, sparse_layout
from tilewise.structure.pattern import Pattern
from tilewise.structure.rule import Rule, obeying
from tilewise.structure.views import Selected
from tilewise.tensors.stores import home_of, overwrite, through


class Piece(NamedTuple):
    box: tuple[range, ...]
    tensor: Tensor


def assembled(tiling: Tiling, pieces: Sequence[Piece], rule: Rule | None) -> Tensor:
    """Sparse if any piece is, or if they leave gaps. The result has ``rule`` if it obeys it."""
    layout = (
        dense_layout(tiling) if _fill_densely(tiling, pieces) else _layout(tiling, pieces, rule)
    )
    tensors = [piece.tensor for piece in pieces]
    dtype = promote({tensor.dtype for tensor in tensors})
    result = allocate(tensors[0].backend, layout, dtype, home_of(tensors, tiling))
    _fill(result, (0,) * len(tiling), pieces)
    return result


def _fill_densely(tiling: Tiling, pieces: Sequence[Piece]) -> bool:
    layouts = [piece.tensor.layout for piece in pieces]
    size = prod(axis.extent for axis in tiling)
    return not any(x.sparse for x in layouts) and sum(x.elements for x in layouts) == size


def _layout(tiling: Tiling, pieces: Sequence[Piece], rule: Rule | None) -> Layout:
    cuts, rows = tuple(map(cuts_of, tiling)), []
    for box, tensor in pieces:
        ends = [np.searchsorted(c, (r.start, r.stop)) for c, r in zip(cuts, box, strict=True)]
        own = {n: cuts[n][first : last + 1] - box[n].start for n, (first, last) in enumerate(ends)}
        tiles = tensor.layout.blocks.pattern.regrid(own)[0]
        rows.append(tiles.coords + np.array([first for first, _ in ends], np.int64))
    axes = tuple(range(len(cuts)))
    pattern = Pattern(axes, cuts, np.concatenate(rows)).project(axes)[0]
    suits = rule and all(axis.group for s, axis in zip(rule.signs, tiling, strict=True) if s)
    holds = rule and suits and obeying(rule, tiling, pattern)[1].all()
    return sparse_layout(tiling, pattern, rule if holds else None)


def _fill(target: Tensor, corner: Sequence[int], pieces: Sequence[Piece]) -> None:
    """By halves, so that no piece's view is cut from all the blocks of a sparse result."""
    starts = [min(piece.box[n].start for piece in pieces) for n in range(len(corner))]
    stops = [max(piece.box[n].stop for piece in pieces) for n in range(len(corner))]
    spans = (range(a - at, b - at) for a, b, at in zip(starts, stops, corner, strict=True))
    view, middle = through(target, Selected(tuple(spans))), len(pieces) // 2
    if not middle:
        overwrite(view, pieces[0].tensor)
        return
    _fill(view, starts, pieces[:middle])
    _fill(view, starts, pieces[middle:])
