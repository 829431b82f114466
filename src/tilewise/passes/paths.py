"""The order in which the factors of a product are paired, by the work on their stored tiles.

Stored tiles are taken to be scattered independently. So a pair costs its dense work times both
densities, and a tile of its result is stored if any pair of tiles along the sums is.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from math import prod
from typing import NamedTuple

from tilewise.ir.nodes import Node
from tilewise.passes.network import Network, Path, searched_path
from tilewise.structure.pattern import common_cuts

# Up to so many factors every order is tried, and up to so many sparse ones get a greedy search.
_EXHAUSTIVE, _GREEDY = 6, 48
# Patterns are often far from independent, so their estimate must promise this to be followed.
_CLEAR_GAIN = 0.8


class _Factor(NamedTuple):
    indices: frozenset[int]
    density: float
    members: int  # a bit for each of the given factors within it
    cost: float = 0.0  # of making it
    parts: tuple["_Factor", ...] = ()


def cheapest_path(tensors: Sequence[Node], summed: Collection[int]) -> Path:
    if len(tensors) <= 2:
        return [range(len(tensors))]
    if is_small := len(tensors) <= _EXHAUSTIVE:
        dense = _Network(tensors, summed, sees_tiles=False)
        path = dense.path_to(dense.best())
    else:
        path = _dense_path(tensors, summed)
    if len(tensors) > _GREEDY or not any(tensor.sparse for tensor in tensors):
        return path
    network = _Network(tensors, summed, sees_tiles=True)
    found = network.best() if is_small else network.greedy()
    return network.path_to(found) if found.cost < _CLEAR_GAIN * network.along(path).cost else path


def _dense_path(tensors: Sequence[Node], summed: Collection[int]) -> Path:
    extents = {index: n for tensor in tensors for index, n in tensor.shape.items()}
    output = tuple(index for index in extents if index not in summed)
    terms = tuple(tuple(tensor.shape) for tensor in tensors)
    return searched_path(Network(terms, output, tuple(extents.items())))


class _Network:
    def __init__(self, tensors: Sequence[Node], summed: Collection[int], sees_tiles: bool) -> None:
        self.extents = {i: float(max(n, 1)) for tensor in tensors for i, n in tensor.shape.items()}
        sparse = [tensor for tensor in tensors if sees_tiles and tensor.sparse]
        # Estimates of contractions run low, so a scaling's exact count would mislead beside them.
        self.scaling_weight = 0.05 if sees_tiles else 1.0
        cuts = common_cuts(tensor.pattern for tensor in sparse)
        self.segments = {index: max(len(own) - 1, 1) for index, own in cuts.items()}
        self.factors = [
            _Factor(frozenset(x.shape), self._density(x) if x in sparse else 1.0, 1 << n)
            for n, x in enumerate(tensors)
        ]
        pairs = zip(self.factors, tensors, strict=True)
        self.guides = [factor for factor, x in pairs if x in sparse and not x.args]
        # A sum can be done once all the factors that have its index are in.
        self.holders = {
            index: sum(factor.members for factor in self.factors if index in factor.indices)
            for index in summed
        }

    def best(self) -> _Factor:
        best = {factor.members: factor for factor in self.factors}
        for members in range(3, 1 << len(self.factors)):
            lowest, part = members & -members, members
            while part := (part - 1) & members:
                if part & lowest:
                    pair = self._pair(best[part], best[members ^ part])
                    if members not in best or pair.cost < best[members].cost:
                        best[members] = pair
        return best[(1 << len(self.factors)) - 1]

    def greedy(self) -> _Factor:
        """Each step takes the cheapest pair, of those that share an index if there are any."""
        factors = list(self.factors)
        while len(factors) > 1:
            pairs = list(itertools.combinations(factors, 2))
            linked = [(a, b) for a, b in pairs if a.indices & b.indices] or pairs
            pair = min(
                itertools.starmap(self._pair, linked),
                key=lambda pair: pair.cost - sum(part.cost for part in pair.parts),
            )
            factors = [factor for factor in factors if not factor.members & pair.members] + [pair]
        return factors[0]

    def along(self, path: Path) -> _Factor:
        factors = list(self.factors)
        for positions in path:
            factor, *others = [factors.pop(n) for n in sorted(positions, reverse=True)]
            for other in others:
                factor = self._pair(other, factor)
            factors.append(factor)
        return factors[0]

    def path_to(self, root: _Factor) -> Path:
        pairs, waiting = [], [root]
        while waiting:
            if (factor := waiting.pop()).parts:
                pairs.append(factor)
                waiting += factor.parts
        present, path = [factor.members for factor in self.factors], []
        for pair in reversed(pairs):
            path.append([present.index(part.members) for part in pair.parts])
            present = [own for own in present if not own & pair.members] + [pair.members]
        return path

    def _pair(self, left: _Factor, right: _Factor) -> _Factor:
        members, indices = left.members | right.members, left.indices | right.indices
        summed = [i for i in indices if i in self.holders and not self.holders[i] & ~members]
        kept, both = indices.difference(summed), left.density * right.density
        density = min(1.0, both * prod(self.segments.get(index, 1) for index in summed))
        # A multiplication for each term, an addition too if there are sums, and writing the result.
        work = (1 + bool(summed)) * both * self._size(indices) + density * self._size(kept)
        if not summed and kept in (left.indices, right.indices):
            work *= self.scaling_weight
        # A contraction is computed only where the sparse operands that it will meet store tiles.
        for guide in self.guides if summed else ():
            work *= guide.density if not guide.members & members and guide.indices <= kept else 1
        return _Factor(kept, density, members, left.cost + right.cost + work, (left, right))

    def _size(self, indices: Iterable[int]) -> float:
        return prod(self.extents[index] for index in indices)

    def _density(self, tensor: Node) -> float:
        stored = tensor.pattern.extents.prod(axis=1, dtype=float).sum()
        return max(float(stored), 1.0) / self._size(tensor.shape)
