"""The leaves of a statement while its sparse steps are written: tensors, and entries."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.scope import overridden
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType
from tilewise.ir.draft import Draft
from tilewise.ir.nodes import Call, Input, Node, Scalar, copy_as, is_op, summed_at
from tilewise.ir.program import Place
from tilewise.ir.request import Request
from tilewise.ir.statement import Statement
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.programs import Running
from tilewise.runtime.tensor import Spread, Tensor
from tilewise.storage.compressed import shares, tiled
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.points import Points
from tilewise.structure.layout import Layout
from tilewise.tensors import convert


class Sparse(NamedTuple):
    """Entries, as far as they are known before the program runs."""

    place: Place
    indices: tuple[int, ...]  # in the order of their keys
    dtype: DType
    size: float  # a guess at their number


class Dense(NamedTuple):
    """A term whose value a sparse step needs, row-major over some indices."""

    statement: Statement
    shape: list[int]
    is_bare: bool  # whether it is its one operand, perhaps in another type

    def packed(
        self, run: Running, tensors: Sequence[Tensor], cut: tuple[Spread, int] | None = None
    ) -> Tensor:
        """Whole on each rank, unless it is ``cut`` along an axis into a slab for each."""
        first, dtype = tensors[0], self.statement.value.dtype
        if self.is_bare and first.spread is None and dense.is_packed(first.layout):
            return dense.typed(first, dtype)
        if cut is None:
            target = dense.blank(
                first.backend, self.shape, dtype, "a packed copy of a dense operand"
            )
        else:
            target = shares.slabs(cut[0], first.backend, self.shape, cut[1], dtype)
        return evaluate(self.statement, (), tensors, run.numbers, target)[0]


def spread_of(tensors: Sequence[Tensor]) -> Spread | None:
    return next((tensor.spread for tensor in tensors if tensor.spread), None)


class Terms:
    def __init__(self, request: Request, numbers: Sequence[complex]) -> None:
        self.draft, self.extents, self.numbers = Draft(request), request.extents(), numbers
        self.reads_numbers = False  # whether the program holds for these numbers alone
        self.result_bytes = 0  # of a dense result that a step makes
        self.layouts: dict[int, Layout] = {}  # of the tensors that were given, by slot
        self._sparse: dict[Input, Sparse] = {}

    def size(self, indices: Sequence[int]) -> int:
        return prod(self.extents[index] for index in indices)

    def entries(self, node: Node) -> Sparse | None:
        return self._sparse.get(node) if isinstance(node, Input) else None

    def is_elementwise(self, node: Node) -> bool:
        """Whether it is a function of entries alone, with no sum."""
        leaves = list(node.inputs())
        has_sums = any(map(summed_at, node.walk()))
        return bool(leaves) and all(map(self.entries, leaves)) and not has_sums

    def leaf(self, sparse: Sparse, is_exact: bool = False) -> Input:
        if not sparse.indices:
            number = self.draft.act("as a number", tiled.as_dense, sparse.place)
            return self.draft.read(number, sparse.dtype, ())
        leaf = replace(
            self.draft.read(sparse.place, sparse.dtype, sparse.indices), is_exact=is_exact
        )
        self._sparse[leaf] = sparse
        return leaf

    def step(
        self,
        kernel: str,
        function: Callable[..., Entries],
        operands: Sequence[Sparse],
        indices: Sequence[int],
        count: float,
    ) -> Sparse:
        """A step on entries that ``explain`` shows."""
        noted, places = (
            partial(_noted, kernel, function, self.draft.names),
            (x.place for x in operands),
        )
        place = self.draft.act(kernel, noted, *places, takes_run=True)
        return Sparse(place, tuple(indices), operands[0].dtype, min(count, self.size(indices)))

    def typed(self, sparse: Sparse, dtype: DType) -> Sparse:
        if sparse.dtype == dtype:
            return sparse
        place = self.draft.act("convert", partial(Entries.typed, dtype=dtype), sparse.place)
        return sparse._replace(place=place, dtype=dtype)

    def extended(self, sparse: Sparse, indices: Sequence[int]) -> Sparse:
        if not (new := {i: self.extents[i] for i in indices if i not in sparse.indices}):
            return sparse
        extend, count = partial(Entries.extended, extents=new), sparse.size * self.size(list(new))
        return self.step("broadcast", extend, [sparse], (*sparse.indices, *new), count)

    def listed(self, leaf: Input) -> Sparse:
        """The elements of a block-sparse tensor that are not zero."""
        place, labels = self.draft.places[leaf.slot], leaf.labels
        place = self.draft.act(
            "list entries", lambda x: tiled.from_tensor(x).labelled(labels), place
        )
        return Sparse(place, leaf.free, leaf.dtype, self.layouts[leaf.slot].elements)

    def tiled(self, node: Node) -> Node:
        """With entries as tiles, for the tiled planner."""

        def as_tiles(leaf: Input) -> Input:
            if (sparse := self.entries(leaf)) is None:
                return leaf
            scatter = partial(_scattered, self.draft.names)
            place = self.draft.act("scatter into tiles", scatter, sparse.place, takes_run=True)
            return self.draft.moved(leaf, place)

        return node.with_inputs(as_tiles)

    def dense(
        self, node: Node, indices: Sequence[int], dtype: DType
    ) -> tuple[Dense, tuple[Place, ...]]:
        statement, places = self.draft.part(copy_as(self.tiled(node), dtype), indices)
        core = node.args[0] if is_op(node, "cast") and node.dtype == dtype else node
        is_bare = isinstance(core, Input) and core.labels == tuple(indices)
        return Dense(statement, [self.extents[index] for index in indices], is_bare), places

    def union(self, node: Node) -> tuple[Place, tuple[int, ...], float]:
        """The points where an elementwise function of entries may differ from its value at zero."""
        leaves = [self._sparse[leaf] for leaf in dict.fromkeys(node.inputs())]
        first = max(leaves, key=lambda leaf: len(leaf.indices))
        extents = {index: self.extents[index] for index in (*first.indices, *node.free)}
        count = sum(x.size * self.size([i for i in extents if i not in x.indices]) for x in leaves)
        place = self.draft.act("union", partial(_union, extents), *(leaf.place for leaf in leaves))
        return place, tuple(extents), count

    def at_zero(self, node: Node) -> Any:
        """An elementwise function's value where all its operands are zero, as a NumPy scalar."""
        if not any(isinstance(part, Call | Scalar) or is_op(part, "recip") for part in node.walk()):
            return node.dtype.type(0)
        self.reads_numbers |= any(type(part) is Scalar for part in node.walk())
        host, types = get_backend("reference"), list({leaf.dtype for leaf in node.inputs()})
        value = node.with_inputs(lambda leaf: Input(leaf.dtype, (), types.index(leaf.dtype), ()))
        zeros = [convert.uploaded(host, np.zeros((), dtype)) for dtype in types]
        with overridden(
            dict.fromkeys(("recorder", "rehearsal", "execution_space", "memory_limit"))
        ):
            return convert.to_numpy(evaluate(Statement(value, (), ()), (), zeros, self.numbers)[0])[
                ()
            ]


def note(
    run: Running, kernel: str, names: Sequence[str], entries: Entries, flops_each: int
) -> None:
    if run.options.rehearsal is not None:
        count, indices = len(entries.points), ",".join(names[index] for index in entries.indices)
        detail = f"[{indices}]: {count:,} entries"
        run.note(kernel, detail, flops_each * count, count * entries.dtype.itemsize)


def _noted(
    kernel: str,
    function: Callable[..., Entries],
    names: Sequence[str],
    run: Running,
    *given: Entries,
) -> Entries:
    result = function(*given)
    # A sum's work is in what it reads, and a product's in what it makes.
    note(
        run,
        kernel,
        names,
        given[0] if kernel.endswith("of runs") else result,
        kernel != "broadcast",
    )
    return result


def _scattered(names: Sequence[str], run: Running, entries: Entries) -> Tensor:
    note(run, "scatter into tiles", names, entries, 0)
    return tiled.as_tiles(entries)


def _union(extents: dict[int, int], *leaves: Entries) -> Points:
    union = None
    for points, own, _ in leaves:
        if new := tuple([index for index in extents if index not in own]):
            points = points.extended(tuple(extents[index] for index in new)).points or points
        points = points.permuted(tuple(map((own + new).index, extents))).points or points
        union = points if union is None else union.union(points)
    assert union is not None
    return union
