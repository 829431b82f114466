"""Sums of products with sparse factors: one factor after another joins a sparse one."""

from collections.abc import Collection, Iterable, Sequence
from itertools import permutations
from typing import NamedTuple, TypeAlias

from tilewise.dtypes import DType
from tilewise.notation.scope import Term, operands
from tilewise.runtime.tensor import Tensor
from tilewise.sparse.forms import cast, free
from tilewise.sparse.terms import Terms
from tilewise.storage.compressed import tiled
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.sampling import sampled

# A listed entry takes about as much memory as this many dense elements.
_ELEMENTS_PER_ENTRY = 8

_Holders: TypeAlias = dict[int, set[int]]  # the numbers of the sparse factors that have each index


class _Cluster(NamedTuple):
    """Dense factors that are tied together by sums in which no sparse factor takes part."""

    factors: list[Term]
    summed: tuple[int, ...]

    @property
    def outer(self) -> set[int]:
        return _indices(self.factors) - set(self.summed)


def multiply(terms: Terms, factors: Sequence[Term], summed: Iterable[int], dtype: DType) -> Term:
    """The sum of a product that has entries among its factors, computed in ``dtype``."""
    return _Product(terms, factors, summed, dtype).value()


def _indices(factors: Iterable[Term]) -> set[int]:
    return {index for factor in factors for index in free(factor)}


def _neighbours(holders: _Holders) -> list[tuple[int, int]]:
    """The pairs of sparse factors that share an index, both ways round."""
    return sorted({pair for numbers in holders.values() for pair in permutations(numbers, 2)})


class _Product:
    def __init__(
        self, terms: Terms, factors: Sequence[Term], summed: Iterable[int], dtype: DType
    ) -> None:
        self.terms, self.summed, self.dtype = terms, set(summed), dtype
        self.sparse: list[Entries] = []
        self.dense: list[Term] = []
        for factor in factors:
            leaf = terms.leaves[factor.slot] if factor.kind == "operand" else None
            if (
                isinstance(leaf, Tensor)
                and not leaf.layout.blocks.pattern.is_full
                and factor.labels
            ):
                leaf = tiled.from_tensor(leaf).labelled(factor.labels)
                self.summed.update(factor.summed)
            if isinstance(leaf, Entries):
                self.sparse.append(leaf.typed(dtype))
            else:
                self.dense.append(self._typed(factor))

    def value(self) -> Term:
        # The steps that cannot make anything larger come first.
        steps = (self._sum_alone, self._intersect, self._apply, self._absorb, self._join)
        while self.sparse and (any(step() for step in steps) or self._broadcast()):
            pass
        if self.sparse:
            return self.terms.leaf(self.sparse[0])
        if len(self.dense) == 1 and not self.summed:
            return self.dense[0]
        return Term("product", self._with_numerator(self.dense), tuple(sorted(self.summed)))

    def _sum_alone(self) -> bool:
        holders, of_dense = self._holders(), _indices(self.dense)
        for n, entries in enumerate(self.sparse):
            if alone := self._own_sums([n], holders) - of_dense:
                self.summed -= alone
                self.sparse[n] = entries.summed(alone)
                self.terms.note("sum of runs", entries)
                return True
            if not entries.indices:
                self.dense.append(self.terms.leaf(self.sparse.pop(n)))
                return True
        return False

    def _intersect(self) -> bool:
        for n, m in _neighbours(self._holders()):
            if set(self.sparse[m].indices) <= set(self.sparse[n].indices):
                return self._merge(n, m, self.sparse[n].times(self.sparse[m]), "common entries")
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
            mine = [factor for factor in self.dense if index in free(factor)]
            rest = [factor for factor in self.dense if index not in free(factor)]
            inner = self._own_sums([n], holders) - _indices(rest)
            kept = [i for i in entries.indices if i not in inner]
            shared = [i for i in entries.indices if i in _indices(mine)]
            others = [i for i in free(Term("product", tuple(mine))) if i not in shared]
            # Dense tensors that span more axes than those given could dwarf the entries.
            made = size(shared) * (len(shared) > 1) + size(kept) * (len(kept) > 1)
            is_lookup = len(shared) == len(entries.indices) and not others
            if is_lookup or made > _ELEMENTS_PER_ENTRY * len(entries.points):
                continue
            whole = mine[0] if len(mine) == 1 and mine[0].kind != "inverse" else None
            term = whole or Term("product", self._with_numerator(mine))
            self.dense = [*rest, self.terms.applied(self.sparse.pop(n), term, shared, kept)]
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
                term = Term("product", (self.terms.leaf(entries), *factors), summed)
                found = sampled(self.terms, term, entries.points, entries.indices)
                self.sparse[n] = found.typed(self.dtype)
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
        a, b = (self.sparse[n] for n in pair)
        if not is_matrix_product(pair):
            return self._merge(*pair, a.times(b), "pairs of entries")
        self.summed -= set(shared(pair))
        return self._merge(*pair, a.contracted(b, shared(pair)), "sparse times sparse")

    def _broadcast(self) -> bool:
        """The last sparse factor takes on the indices of the dense factors that have fewest."""
        (entries,) = self.sparse
        lacking = [sorted(c.outer - set(entries.indices)) for c in self._clusters()]
        if lacking:
            new = min(lacking, key=self.terms.size)
            self.sparse[0] = entries.extended({index: self.terms.extents[index] for index in new})
            self.terms.note("broadcast", self.sparse[0], 0)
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
            tied = [c for c in clusters if not set(c.summed).isdisjoint(free(factor))]
            factors = [*(member for cluster in tied for member in cluster.factors), factor]
            clusters = [cluster for cluster in clusters if cluster not in tied]
            clusters.append(_Cluster(factors, tuple(sorted(_indices(factors) & ties))))
        return clusters

    def _merge(self, n: int, m: int, product: Entries, kernel: str) -> bool:
        self.sparse[n] = product
        del self.sparse[m]
        self.terms.note(kernel, product)
        return True

    def _typed(self, factor: Term) -> Term:
        """Narrow factors must not overflow, nor be rounded, among themselves."""
        if factor.kind == "inverse":
            return factor._replace(parts=(self._typed(factor.parts[0]),))
        if not any(operands(factor)) or self.terms.probe(factor).dtype == self.dtype:
            return factor
        return cast(factor, self.dtype)

    def _with_numerator(self, factors: Sequence[Term]) -> tuple[Term, ...]:
        """A product cannot start with a divisor."""
        ordered = sorted(factors, key=lambda factor: factor.kind == "inverse")
        return (self.terms.number(1), *ordered) if ordered[0].kind == "inverse" else (*ordered,)
