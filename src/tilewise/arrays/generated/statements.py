"""Runs a statement with generated operands as one ordinary statement for each slab.

A term that sums over a generated operand's index is evaluated first, into an array of its own. So
the target is written once, at the end, and a function that raises leaves it as it was.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression
from tilewise.arrays.generated.slabs import Slabs, Use, Window, cut
from tilewise.arrays.generated.storage import generated_of
from tilewise.arrays.live import view_on
from tilewise.arrays.trees import IGNORE_ZEROS, LINEAR, Parsed, Tree, operand, parse
from tilewise.dtypes import FLOAT32, DType, is_half, kind_of, promote, sum_type
from tilewise.notation.form import Names
from tilewise.runtime.fit import allowance
from tilewise.runtime.options import current, options
from tilewise.structure.views import Selected
from tilewise.tensors import convert
from tilewise.tensors.assembly import Piece, assembled
from tilewise.tensors.local import from_everyone

# The kinds whose sums can be cut into slices that add up.
_SLICEABLE = (*LINEAR, "operand")

# How the results of a reduction's slabs combine, unless they add. NumPy's min and max keep NaN.
_COMBINE: dict[str, Callable[[list[Any]], Any]] = {
    "norm": lambda values: math.hypot(*values),
    "prod": math.prod,
    **dict.fromkeys(("min", "abs_min"), lambda values: np.min(values).item()),
    **dict.fromkeys(("max", "abs_max"), lambda values: np.max(values).item()),
}


def assign(target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
    parsed = parse(right, left)
    parsed.checked_extents(target)
    tree = _lowered(parsed, parsed.tree)
    if _uses(tree):
        if not target._is_empty:
            # Integers wrap and booleans saturate in their own type, unless einsum has another.
            dtype = None if _is_exact(tree) and tree.kind != "einsum" else target.dtype
        free = [index for index in parsed.free if index in tree.free]
        tree = _evaluated(parsed, tree, free, dtype)
        if target._is_empty and len(free) == len(left) and tree.value._storage is None:
            target._replace(tree.value._contents(), 0.0)
            return
    target._evaluate(left, parsed.expression(tree), dtype)


def reduce(name: str, expression: Expression) -> Any:
    parsed = parse(expression, reduction=name)
    parsed.checked_extents(None)
    tree = parsed.tree
    if name == "sum" and not tree.free and _is_exact(tree):
        tree = _widened(tree, sum_type(promote(array.dtype for array in expression._arrays)))
    tree = _lowered(parsed, tree) if tree.kind == "dot" else _term(parsed, tree)
    if not _uses(tree):
        return parsed.expression(tree)._reduce(name)
    slabs, values = _slabs(tree, tree.free), []
    for window in slabs.windows(tree.free, _factors(tree) if name in IGNORE_ZEROS else []):
        with _within(slabs):
            values.append(parsed.expression(_cropped(tree, window))._reduce(name))
    result = _COMBINE.get(name, sum)(values)
    if type(result) is int and name in ("sum", "prod", "dot", "inner"):
        # Python's integers grow, where those of one pass would wrap round at 64 bits.
        unsigned = promote(array.dtype for array in expression._arrays).kind == "u"
        least = 0 if unsigned and all(value >= 0 for value in values) else -(2**63)
        return (result - least) % 2**64 + least
    return result


def _is_exact(tree: Tree) -> bool:
    return all(kind_of(leaf.value.dtype) in "biu" for leaf in tree.operands())


def _widened(tree: Tree, dtype: DType) -> Tree:
    """A sum with no free index widens its factors, so slabs must not be multiplied in less."""
    if tree.kind == "operand" and generated_of(tree.value):
        return tree.with_arrays(lambda leaf: leaf.value.astype(dtype))
    if tree.kind in ("product", "neg", "conj"):
        return tree.with_parts(_widened(part, dtype) for part in tree.parts)
    return tree


def _lowered(parsed: Parsed, tree: Tree) -> Tree:
    """Such that each index of a generated operand is free, or summed where the tree is linear."""
    return tree.with_parts(
        (_lowered if tree.kind in LINEAR and _adds_up(part) else _term)(parsed, part)
        for part in tree.parts
    )


def _adds_up(factor: Tree) -> bool:
    """Integers wrap round and booleans saturate before a factor's own sum meets wider types."""
    return factor.kind in _SLICEABLE and not (factor.summed and _is_exact(factor))


def _term(parsed: Parsed, tree: Tree) -> Tree:
    """Such that each index of a generated operand is free."""
    tree = _lowered(parsed, tree)
    indices = {label for use in _uses(tree) for label in use.labels}
    return _evaluated(parsed, tree, tree.free) if indices & _summed(tree) else tree


def _evaluated(parsed: Parsed, tree: Tree, free: Iterable[int], dtype: DType | None = None) -> Tree:
    """The tree's value, as an operand with the ``free`` indices."""
    free = tuple(free)
    slabs = _slabs(tree, free, () if tree.kind in _SLICEABLE else tree.summed)
    left, extents, pieces = parsed.named(free), _extents(tree), []
    windows = slabs.windows(free, _factors(tree))
    for box, group in itertools.groupby(windows, lambda window: _box(free, extents, window)):
        with _within(slabs):
            terms = (parsed.expression(_cropped(tree, window)) for window in group)
            part = _added(terms, left, dtype, several=bool(slabs.axes.keys() - free))
        if not slabs.axes.keys() & free:
            return operand(part, free)
        pieces.append(Piece(box, part._contents()))
    first = pieces[0].tensor.layout
    tiling = tuple(slabs.axes.get(i, axis) for i, axis in zip(free, first.tiling, strict=True))
    return operand(holding(assembled(tiling, pieces, first.rule)), free)


def _added(terms: Iterator[Expression], left: Names, dtype: DType | None, several: bool) -> Array:
    """Each term, and with it its slab, goes before the next is made."""
    total, term = Array(), next(terms)
    total._evaluate(left, term, dtype)
    dtype = total.dtype
    if several and is_half(dtype):
        total = Array()
        total._evaluate(left, term, FLOAT32)
    del term
    for term in terms:
        total._evaluate(left, total._indexed(left) + term)
        del term
    return total if total.dtype == dtype else total.astype(dtype)


def _slabs(tree: Tree, free: Iterable[int], uncut: Iterable[int] = ()) -> Slabs:
    uses = _uses(tree)
    first, given = uses[0].storage, current().memory_limit
    limit, home = allowance(first.backend, given), first.nothing.home
    if home is not None and given is None and first.backend.on_host:
        limit //= home.comm.node.ranks
    return cut(uses, set(free), set(uncut), min(from_everyone(home, limit)))


def _within(slabs: Slabs) -> AbstractContextManager[None]:
    """What screening left out of one slab would not bound the error of the whole statement."""
    return options(threshold=0, memory_limit=max(slabs.spare_bytes, 1))


def _cropped(tree: Tree, window: Window) -> Tree:
    alone = len(_uses(tree)) == 1

    def part(leaf: Tree) -> Array:
        array: Array = leaf.value
        box = _box(leaf.labels, dict(zip(leaf.labels, array.shape, strict=True)), window)
        if own := generated_of(array):
            return holding(own.borrow(box) if alone else convert.converted(own.borrow(box)))
        if not window.keys() & leaf.labels:
            return array
        return holding(view_on(array, Selected(box))._contents())

    return tree.with_arrays(part)


def _box(labels: Iterable[int], extents: dict[int, int], window: Window) -> tuple[range, ...]:
    return tuple(window.get(label, range(extents[label])) for label in labels)


def _extents(tree: Tree) -> dict[int, int]:
    return {i: n for x in tree.operands() for i, n in zip(x.labels, x.value.shape, strict=True)}


def _uses(tree: Tree) -> list[Use]:
    return [Use(own, leaf.labels) for leaf in tree.operands() if (own := generated_of(leaf.value))]


def _factors(tree: Tree) -> list[Use]:
    """The generated operands whose absent tiles make the whole tree zero."""
    if tree.kind == "operand":
        return _uses(tree)
    return [use for part in tree.parts for use in _factors(part) if tree.kind in (*LINEAR, "dot")]


def _summed(tree: Tree) -> set[int]:
    return set(tree.summed).union(*map(_summed, tree.parts))
