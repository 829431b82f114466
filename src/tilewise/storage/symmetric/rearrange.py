"""Copies values from one arrangement into another, a bundle at a time."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewise.notation.form import SCALAR, Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import Home, Tensor, allocate_like
from tilewise.storage.symmetric.moves import Corner, Move, Views, target_of, views_of
from tilewise.structure.axis import Tiling, cuts_of
from tilewise.structure.bundles import Arrangement, Column
from tilewise.structure.cache import Cache
from tilewise.structure.distribution import owner_function
from tilewise.structure.layout import Layout, interned
from tilewise.structure.permutations import Group, Order, Signed, linked, moved_by, product_of
from tilewise.structure.rows import are_equal
from tilewise.structure.rule import Rule
from tilewise.structure.views import Selected, Transposed
from tilewise.tensors import convert
from tilewise.tensors.stores import through

# A pass over runs shorter than this, of a tensor larger than that, would waste most of each line
# of the cache. The tensor is transposed first, so that the axes that stay make the runs. One that
# repeats its elements is not, since the copy would be far larger than its memory.
_SHORT_RUN, _FITS_CACHE = 16, 2**15
# A bundle that would be taken apart into more boxes than this is opened one axis at a time.
_MOST_BOXES = 2**13

_targets: Cache[tuple[Arrangement, Layout]] = Cache(8 << 20, 256 << 20, spared=32)
_views: Cache[tuple[Views, Form]] = Cache(32 << 20, 512 << 20, spared=32)
# What is done to the tensor follows from its layout, so it is worked out once.
_Steps: TypeAlias = list[Callable[[Tensor], Tensor]]
_routes: Cache[tuple[_Steps, Arrangement]] = Cache(8 << 20, 256 << 20, spared=32)


class Arranged(NamedTuple):
    tensor: Tensor
    arrangement: Arrangement

    @staticmethod
    def plain(tensor: Tensor) -> "Arranged":
        return Arranged(tensor, Arrangement.of(tensor.layout.tiling))


def rearranged(
    source: Arranged,
    target: Arrangement,
    terms: Sequence[Signed] = (),
    scale: float = 1,
    corner: Corner = (),
) -> Arranged:
    """``scale · Σ sign · source[x[order] + corner]``, perhaps as a view, of the source too.

    A bundle of the target takes the cells that it keeps, whether or not the values have its
    symmetry. One of the source that is taken apart must have it.
    """
    tensor = source.tensor
    key = (tensor.layout, source.arrangement, target, tuple(terms), scale, type(scale), corner)
    if (route := _routes.get(key)) is not None:
        for step in route[0]:
            tensor = step(tensor)
        return Arranged(tensor, route[1])
    steps: _Steps = []
    result = _rearranged(steps, source, target, terms, scale, corner)
    nbytes = tensor.layout.nbytes + len(steps) * result.tensor.layout.nbytes
    _routes.put(key, (steps, result.arrangement), nbytes)
    return result


def _taken(steps: _Steps, function: Callable[..., Tensor], tensor: Tensor, **given: Any) -> Tensor:
    steps.append(partial(function, **given))
    return steps[-1](tensor)


def _rearranged(
    steps: _Steps,
    source: Arranged,
    target: Arrangement,
    terms: Sequence[Signed],
    scale: float,
    corner: Corner,
) -> Arranged:
    rank = len(target.tiling)
    corner, unit = corner or (0,) * rank, ((tuple(range(rank)), 1),)
    permuted = tuple(sorted({axis for order, _ in terms for axis in moved_by(order)}))
    while not permuted and (opened := _opened(source.arrangement, target)):
        own_corner = tuple(x * (n == opened.axis) for n, x in enumerate(corner))
        source = _rearranged(steps, source, opened.arrangement, (), 1, own_corner)
        corner = tuple(x - y for x, y in zip(corner, own_corner, strict=True))
    stages = _stages(source.arrangement, target, permuted)
    if any(corner) or source.arrangement.tiling != target.tiling:
        source = _cropped(
            steps, source, target.tiling, corner, {n for axes in stages for n in axes}
        )
    for axes in stages:
        own = tuple(terms) if permuted and permuted[0] in axes else unit
        source = _moved(
            steps, source, target, axes, own, scale if axes is stages[-1] else 1, corner
        )
    source = _in_order(steps, source, [column.axes for column in target.columns])
    if scale != 1 and not stages:
        source = source._replace(tensor=_taken(steps, _scaled, source.tensor, scale=scale))
    return Arranged(source.tensor, source.arrangement._replace(tiling=target.tiling))


def _scaled(tensor: Tensor, scale: float) -> Tensor:
    whole = convert.identity(len(tensor.layout.shape))
    return evaluate(Form("product", (SCALAR, whole)), whole.names, [tensor], [scale])[0]


def owned(values: Arranged) -> Arranged:
    """In a sparse tensor of its own, with the tiles of its arrangement."""
    tensor, tiling = values.tensor, values.arrangement.fused
    if tensor.shared or not tensor.layout.sparse or tensor.layout.tiling != tiling:
        tensor = convert.converted(tensor, tiling=tiling, sparse=True)
    return Arranged(tensor, values.arrangement)


def own_home(home: Home, tiling: Tiling, own: Arrangement) -> Home:
    """For an arrangement's tensor, since a function or a process grid means the array's tiles."""
    if (rule := home.distribution) is None or isinstance(rule, str):
        return home
    return Home(home.comm, partial(_owner, owner_function(rule, tiling, home.comm.size), own))


def _owner(owner_of: Callable[[Order], int], own: Arrangement, index: Order) -> int:
    numbers = {}
    for (axes, bundle), tile in zip(own.columns, index, strict=True):
        numbers[axes[0]] = tile
        for axis, held in zip(axes, bundle.cells.tiles[tile], strict=True) if bundle else ():
            numbers[axis] = int(np.flatnonzero(own.tiling[axis].sizes)[held])
    return owner_of(tuple(numbers[axis] for axis in range(len(numbers))))


def averaged(values: Arranged, group: Group) -> Arranged:
    """The signed mean over a group, through ever larger stabilisers."""
    tiling, rank = values.arrangement.tiling, group.degree
    for point in (point for point in reversed(range(rank)) if len(group.chain[point]) > 1):
        later, level = range(point, rank), group.chain[point]
        target = Arrangement.packing(tiling, product_of(rank, [(later, group.on(later))]))
        values = rearranged(values, target, tuple(level.values()), 1 / len(level))
    return values


def relabelled(tensor: Tensor, tiling: Tiling, rule: Rule | None) -> Tensor:
    """The same memory, on axes with the same tiles, and known to obey a rule."""
    old = tensor.layout
    if (old.tiling, old.rule) == (tiling, rule if old.sparse else None):
        return tensor
    result = tensor.viewed(_relabelled(old, tiling, rule if old.sparse else None))
    result.shared, result.base = tensor.shared, tensor.base
    return result


@lru_cache(maxsize=64)
def _relabelled(layout: Layout, tiling: Tiling, rule: Rule | None) -> Layout:
    return interned(tiling, layout.sparse, layout.blocks, rule)


class _Opened(NamedTuple):
    arrangement: Arrangement
    axis: int  # which has left its bundle, and is already that of the target


@lru_cache(maxsize=256)
def _opened(source: Arrangement, target: Arrangement) -> _Opened | None:
    """A step on the way, if it saves tables: they list r boxes for each cell, in place of r!."""
    kept = {axis for column in target.bundled for axis in column.axes}
    for column in source.bundled:
        (axes, bundle), others = column, [x for x in source.bundled if x is not column]
        assert bundle is not None
        if not bundle.is_complete or not (loose := set(axes) - kept) or not bundle.cells.starts[-1]:
            continue
        shares = {n: target.tiling[n].extent / source.tiling[n].extent for n in axes}
        left = prod(x.group.size for at, x in target.columns if x and at[0] in axes)
        growth = prod(shares.values()) * bundle.group.size / left
        if (boxes := growth * len(bundle.cells.pattern)) <= _MOST_BOXES:
            continue
        # The last axis leaves first, so that those that have left make long runs.
        axis = min(loose, key=lambda n: (shares[n], -n))
        points = [n for n, own in enumerate(axes) if own != axis]
        group = bundle.group.on(points)
        if not group or 2 * shares[axis] * bundle.group.size / group.size > growth:
            continue
        tiling = tuple(target.tiling[n] if n == axis else x for n, x in enumerate(source.tiling))
        group = product_of(len(tiling), [([axes[n] for n in points], group)])
        rest = Arrangement.packing(tiling, group).bundled
        # Smaller groups may have finer cells, and then the step would list more.
        grids = [x.cells.pattern for _, x in rest if x and x.is_complete]
        pieces = shares[axis] * max([*bundle.cells.pattern.grid, *(max(x.grid) for x in grids)])
        if len(grids) == len(rest) and 2 * pieces * prod(map(len, grids)) <= boxes:
            return _Opened(Arrangement.of(tiling, others + rest), axis)
    return None


@lru_cache(maxsize=256)
def _stages(source: Arrangement, target: Arrangement, permuted: Order) -> list[Order]:
    """The sets of axes that move together. Those that shrink the tensor most come first."""
    old, new = source.bundled, target.bundled

    def growth(axes: Order) -> float:
        own = [[x.group.size for at, x in side if x and at[0] in axes] for side in (old, new)]
        kept = prod((target.tiling[n].extent + 1) / (source.tiling[n].extent + 1) for n in axes)
        return kept * prod(own[0]) / prod(own[1])

    sets = linked([permuted, *(column.axes for column in (*old, *new))])
    idle = {column.axes for column in old if column in new and not {*column.axes} & {*permuted}}
    return sorted((x for x in sets if not any(set(x) == set(y) for y in idle)), key=growth)


def _cropped(
    steps: _Steps, source: Arranged, tiling: Tiling, corner: Corner, moving: set[int]
) -> Arranged:
    """With the target's elements and tiles along each plain axis that takes part in no stage."""
    tensor, (old, columns) = source
    own = tuple(old[n] if n in moving else axis for n, axis in enumerate(tiling))
    arrangement = Arrangement(own, columns)
    spans = [
        range(axis.extent) if bundle or n in moving else range(corner[n], corner[n] + axis.extent)
        for ((n, *_), bundle), axis in zip(columns, arrangement.fused, strict=True)
    ]
    if tuple(map(len, spans)) != tensor.layout.shape:
        tensor = _taken(steps, through, tensor, view=Selected(tuple(spans)))
    cuts = (map(cuts_of, axes) for axes in (tensor.layout.tiling, arrangement.fused))
    if not all(map(are_equal, *cuts)):
        tensor = _taken(steps, convert.converted, tensor, tiling=arrangement.fused)
    return Arranged(tensor, arrangement)


def _in_order(steps: _Steps, source: Arranged, wanted: Sequence[Order]) -> Arranged:
    tensor, (tiling, columns) = source
    order = tuple(map([column.axes for column in columns].index, wanted))
    if not moved_by(order):
        return source
    arrangement = Arrangement(tiling, tuple(columns[n] for n in order))
    return Arranged(_taken(steps, through, tensor, view=Transposed(order)), arrangement)


def _moved(
    steps: _Steps,
    source: Arranged,
    goal: Arrangement,
    axes: Order,
    terms: tuple[Signed, ...],
    scale: float,
    corner: Corner,
) -> Arranged:
    (tensor, (tiling, columns)), new = source, [x for x in goal.columns if x.axes[0] in axes]
    old, staying = ([x for x in columns if (x.axes[0] in axes) is side] for side in (True, False))
    wanted = [*staying, *new]
    if columns[-1] not in old or not staying:
        at = columns.index(old[0])
        wanted = [*staying[:at], *new, *staying[at:]]
    elif (
        tensor.layout.elements > _FITS_CACHE
        and not tensor.repeats
        and _run(columns[-1], new[-1]) < _SHORT_RUN
    ):
        tensor, (_, columns) = _in_order(
            steps, source, [column.axes for column in (*old, *staying)]
        )
        tensor, wanted = _taken(steps, convert.converted, tensor), [*new, *staying]
    own = tuple(goal.tiling[n] if n in axes else axis for n, axis in enumerate(tiling))
    move = Move(Arrangement(tiling, columns), Arrangement(own, tuple(wanted)), axes, terms, corner)
    if (found := _targets.get(key := (move, tensor.layout))) is None:
        found = target_of(move, tensor.layout)
        _targets.put(key, found, tensor.layout.nbytes + found[1].nbytes)
    move = move._replace(target=found[0])
    return Arranged(
        _taken(steps, _filled, tensor, layout=found[1], move=move, scale=scale), found[0]
    )


def _run(*columns: Column) -> int:
    """The longest edge of a cell, in the last axis of whichever bundle has the smaller ones."""
    cuts = (x.cells.pattern.cuts[-1] for _, x in columns if x and x.is_complete)
    return min((int(np.diff(own).max(initial=1)) for own in cuts), default=_SHORT_RUN)


def _filled(source: Tensor, layout: Layout, move: Move, scale: float) -> Tensor:
    result = allocate_like(source, layout, source.dtype)
    if not result.layout.elements:
        return result
    if (found := _views.get(key := (move, source.layout, result.layout, scale == 1))) is None:
        views = views_of(move, source.layout, result.layout)
        nbytes = sum(x.nbytes for x in (views.into, *views.added, *views.subtracted))
        _views.put(key, found := (views, _sum_of(views, scale != 1)), nbytes)
    views, form = found
    operands = [source.viewed(layout) for layout in (*views.added, *views.subtracted)]
    scalars: list[object] = [scale] if operands and scale != 1 else []
    if views.lacking is not None:
        operands.append(result.viewed(views.lacking))
        scalars.append(np.zeros((), source.dtype)[()])
    into, names = result.viewed(views.into), convert.identity(len(views.into.shape)).names
    written = evaluate(form, names, operands, scalars, into)[0]
    assert written is into
    return result


def _sum_of(views: Views, is_scaled: bool) -> Form:
    whole = convert.identity(len(views.into.shape))
    terms = [whole] * len(views.added) + [Form("minus", (whole,))] * len(views.subtracted)
    if terms and not views.added:
        terms[0] = Form("neg", (whole,))
    if terms and is_scaled:
        terms = [Form("product", (SCALAR, Form("sum", tuple(terms))))]
    if views.lacking is not None:
        terms.append(Form("mask", (SCALAR, whole)))
    return Form("sum", tuple(terms))
