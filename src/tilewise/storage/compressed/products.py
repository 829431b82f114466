"""Sums of products with sparse factors: one factor after another joins a sparse one."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import permutations
from math import prod
from typing import NamedTuple, TypeAlias

from tilewise.dtypes import DType
from tilewise.ir.nodes import Input, Node, contract, is_op
from tilewise.runtime.programs import Running
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed import shares
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.sampling import points_of, sampled
from tilewise.storage.compressed.terms import Dense, Sparse, Terms, note, spread_of

# A listed entry takes about as much memory as this many dense elements.
_ELEMENTS_PER_ENTRY = 8
_WORTH_DIVIDING = 1 << 16  # entries of a matrix whose rows the ranks share, if the factor is thin

_Holders: TypeAlias = dict[int, set[int]]  # the numbers of the sparse factors that have each index


class _Cluster(NamedTuple):
    """Dense factors that are tied together by sums in which no sparse factor takes part."""

    factors: list[Node]
    summed: tuple[int, ...]

    @property
    def outer(self) -> set[int]:
        return _indices(self.factors) - set(self.summed)


def multiply(terms: Terms, factors: Sequence[Node], summed: Iterable[int], dtype: DType) -> Node:
    """The sum of a product that has entries among its factors, computed in ``dtype``."""
    return _Product(terms, factors, summed, dtype).value()


def _indices(factors: Iterable[Node]) -> set[int]:
    return {index for factor in factors for index in factor.free}


def _neighbours(holders: _Holders) -> list[tuple[int, int]]:
    """The pairs of sparse factors that share an index, both ways round."""
    return sorted({pair for numbers in holders.values() for pair in permutations(numbers, 2)})


class _Product:
    def __init__(
        self, terms: Terms, factors: Sequence[Node], summed: Iterable[int], dtype: DType
    ) -> None:
        self.terms, self.summed, self.dtype = terms, set(summed), dtype
        self.sparse: list[Sparse] = []
        self.dense: list[Node] = []
        for factor in factors:
            leaf = factor.args[0] if is_op(factor, "cast") else factor
            layout = terms.layouts.get(leaf.slot) if isinstance(leaf, Input) else None
            if (
                isinstance(leaf, Input)
                and layout
                and not layout.blocks.pattern.is_full
                and leaf.labels
            ):
                self.sparse.append(terms.typed(terms.listed(leaf), dtype))
            elif sparse := terms.entries(factor):
                self.sparse.append(sparse)
            else:
                self.dense.append(factor)

    def value(self) -> Node:
        # The steps that cannot make anything larger come first.
        steps = (self._sum_alone, self._intersect, self._apply, self._absorb, self._join)
        while self.sparse and (any(step() for step in steps) or self._broadcast()):
            pass
        if self.sparse:
            return self.terms.leaf(self.sparse[0])
        return contract(self.dense, sorted(self.summed))

    def _sum_alone(self) -> bool:
        holders, of_dense = self._holders(), _indices(self.dense)
        for n, entries in enumerate(self.sparse):
            if alone := self._own_sums([n], holders) - of_dense:
                self.summed -= alone
                kept = [index for index in entries.indices if index not in alone]
                add = partial(Entries.summed, indices=alone)
                self.sparse[n] = self.terms.step("sum of runs", add, [entries], kept, entries.size)
                return True
            # Numbers are absorbed first, so that a sum of no entries stays zero even times NaN.
            if not entries.indices and all(factor.free for factor in self.dense):
                self.dense.append(self.terms.leaf(self.sparse.pop(n)))
                return True
        return False

    def _intersect(self) -> bool:
        for n, m in _neighbours(self._holders()):
            if set(self.sparse[m].indices) <= set(self.sparse[n].indices):
                return self._times(n, m, "common entries")
        return False

    def _apply(self) -> bool:
        """A sparse factor as a matrix, times the dense factors that have one of its sums."""
        holders, of_dense = self._holders(), _indices(self.dense)
        options = [
            (index != entries.indices[-1], n, index)
            for n, entries in enumerate(self.sparse)
            for index in sorted(self._own_sums([n], holders) & of_dense)
        ]
        for _, n, index in sorted(options):
            entries, size = self.sparse[n], self.terms.size
            mine = [factor for factor in self.dense if index in factor.free]
            rest = [factor for factor in self.dense if index not in factor.free]
            inner = self._own_sums([n], holders) - _indices(rest)
            kept = [i for i in entries.indices if i not in inner]
            shared = [i for i in entries.indices if i in _indices(mine)]
            others = [i for i in contract(mine).free if i not in shared]
            # Dense tensors that span more axes than those given could dwarf the entries.
            made = size(shared) * (len(shared) > 1) + size(kept) * (len(kept) > 1)
            is_lookup = len(shared) == len(entries.indices) and not others
            if is_lookup or made > _ELEMENTS_PER_ENTRY * entries.size:
                continue
            del self.sparse[n]
            self.dense = [*rest, self._applied(entries, contract(mine), shared, kept, others)]
            self.summed -= inner
            return True
        return False

    def _absorb(self) -> bool:
        """Dense factors are evaluated only at the entries of a sparse one."""
        clusters = self._clusters()
        for n, entries in enumerate(self.sparse):
            inside = [c for c in clusters if c.outer <= set(entries.indices)]
            if inside:
                factors = [factor for cluster in inside for factor in cluster.factors]
                summed = tuple(index for cluster in inside for index in cluster.summed)
                terms, (_, indices, _, count) = self.terms, entries
                node, points = (
                    contract([terms.leaf(entries), *factors], summed),
                    points_of(terms, entries),
                )
                self.sparse[n] = sampled(terms, node, points, indices, count, entries)
                self.dense = [factor for factor in self.dense if factor not in factors]
                self.summed -= set(summed)
                return True
        return False

    def _join(self) -> bool:
        def shared(pair: tuple[int, int]) -> list[int]:
            return [i for i in self.sparse[pair[0]].indices if i in self.sparse[pair[1]].indices]

        def is_matrix_product(pair: tuple[int, int]) -> bool:
            return set() < set(shared(pair)) <= self._own_sums(pair, holders) - of_dense

        if len(self.sparse) < 2:
            return False
        holders, of_dense = self._holders(), _indices(self.dense)
        pairs = [(n, m) for m, n in _neighbours(holders) if n < m] or [(0, 1)]
        pair = max(pairs, key=lambda pair: (is_matrix_product(pair), len(shared(pair))))
        if not is_matrix_product(pair):
            return self._times(*pair, "pairs of entries")
        inner = shared(pair)
        self.summed -= set(inner)
        product = partial(Entries.contracted, inner=inner)
        return self._merge(*pair, "sparse times sparse", product, inner)

    def _broadcast(self) -> bool:
        """The last sparse factor takes on the indices of the dense factors that have fewest."""
        (entries,) = self.sparse
        lacking = [sorted(c.outer - set(entries.indices)) for c in self._clusters()]
        if lacking:
            new = min(lacking, key=self.terms.size)
            self.sparse[0] = self.terms.extended(entries, new)
        return bool(lacking)

    def _holders(self) -> _Holders:
        holders: _Holders = {}
        for n, entries in enumerate(self.sparse):
            for index in entries.indices:
                holders.setdefault(index, set()).add(n)
        return holders

    def _own_sums(self, numbers: Collection[int], holders: _Holders) -> set[int]:
        """The summed indices that these sparse factors have, and no other sparse one."""
        indices = (index for n in numbers for index in self.sparse[n].indices)
        return {i for i in indices if i in self.summed and holders[i].issubset(numbers)}

    def _clusters(self) -> list[_Cluster]:
        ties = self.summed.difference(*(entries.indices for entries in self.sparse))
        clusters: list[_Cluster] = []
        for factor in self.dense:
            tied = [c for c in clusters if not set(c.summed).isdisjoint(factor.free)]
            factors = [*(member for cluster in tied for member in cluster.factors), factor]
            clusters = [cluster for cluster in clusters if cluster not in tied]
            clusters.append(_Cluster(factors, tuple(sorted(_indices(factors) & ties))))
        return clusters

    def _times(self, n: int, m: int, kernel: str) -> bool:
        return self._merge(n, m, kernel, Entries.times, ())

    def _merge(
        self, n: int, m: int, kernel: str, product: Callable[..., Entries], summed: Sequence[int]
    ) -> bool:
        a, b = self.sparse[n], self.sparse[m]
        indices = [index for index in dict.fromkeys(a.indices + b.indices) if index not in summed]
        count = a.size * b.size / max(self.terms.size([i for i in a.indices if i in b.indices]), 1)
        self.sparse[n] = self.terms.step(kernel, product, [a, b], indices, count)
        del self.sparse[m]
        return True

    def _applied(
        self, entries: Sparse, factor: Node, shared: list[int], kept: list[int], others: list[int]
    ) -> Node:
        terms, draft = self.terms, self.terms.draft
        if set(draft.statement.free) == {*kept, *others}:
            terms.result_bytes = terms.size([*kept, *others]) * self.dtype.itemsize
        value, places = terms.dense(factor, (*shared, *others), self.dtype)
        apply = partial(_times_dense, value, shared, kept)
        place = draft.act("sparse times dense", apply, entries.place, *places, takes_run=True)
        return draft.read(place, self.dtype, (*kept, *others))


def _times_dense(
    value: Dense,
    shared: list[int],
    kept: list[int],
    run: Running,
    entries: Entries,
    *tensors: Tensor,
) -> Tensor:
    rest = value.shape[len(shared) :]
    note(run, "sparse times dense", value.statement.names, entries, 2 * prod(rest))
    if (spread := spread_of(tensors)) and all(value.shape):
        is_large = bool(kept) and len(entries.points) >= _WORTH_DIVIDING
        if is_large and max(rest, default=0) < spread.comm.size:
            return shares.times_by_rows(entries, value.packed(run, tensors), spread, shared, kept)
        if prod(rest) > 1:
            axis = len(shared) + rest.index(max(rest))
            factor = value.packed(run, tensors, (spread, axis))
            return shares.times_slabs(entries, factor, axis, shared, kept)
    return entries.times_dense(value.packed(run, tensors), shared, kept)
