"""The particle-particle ladder Σ_cd <ab|cd> τ[i,j,c,d], over packed pairs of orbitals.

Since τ[i,j,c,d] = τ[j,i,d,c], the part of τ that is symmetric in (i, j) is symmetric in (c, d)
too, and likewise the antisymmetric part, which is all that spin orbitals have. Each meets only the
matching part of the integrals and needs only i ≥ j, a ≥ b and c ≥ d: a quarter of the flops and
half of the memory (Scuseria, Janssen and Schaefer, 1988). Below, s picks the part, and ij, ab and
cd number the pairs. Those are sorted by their charges, so each sector is one matrix.
"""

from typing import NamedTuple

import numpy as np

import tilewise as tw
from tilewise.chem.hamiltonian import Floats, Hamiltonian, Indices, repulsion
from tilewise.chem.orbitals import Space
from tilewise.chem.sectors import pair_labels, runs, sampled, shared_axis

_PAIR_EDGE = 512


class _Pairs(NamedTuple):
    first: Indices
    second: Indices  # at most ``first``
    labels: Indices

    @staticmethod
    def of(labels: Indices) -> "_Pairs":
        p, q = np.tril_indices(len(labels))
        both = pair_labels(labels[p], labels[q])
        order = np.argsort(both, kind="stable")
        return _Pairs(p[order], q[order], both[order])


class PackedLadder:
    """Holds the four-virtual integrals, and gives ``Integrals.half_ladder``."""

    def __init__(self, hamiltonian: Hamiltonian, o: Space, v: Space, antisymmetric: bool) -> None:
        signs = np.array([-1.0] if antisymmetric else [1.0, -1.0])
        holes, particles = _Pairs.of(o.labels), _Pairs.of(v.source_labels)
        part = tw.Axis([len(signs)])
        ij, ab = (shared_axis(pairs.labels, _PAIR_EDGE, v.group) for pairs in (holes, particles))
        first, second = v.source[particles.first], v.source[particles.second]
        weights = np.where(first == second, 0.5, 1.0)

        def integrals(s: Indices, ab: Indices, cd: Indices) -> Floats:
            a, b, c, d = first[ab], second[ab], first[cd], second[cd]
            direct = repulsion(hamiltonian, a, c, b, d)
            exchange = repulsion(hamiltonian, a, d, b, c)
            return np.asarray((direct + signs[s] * exchange) * (weights[ab] * weights[cd]))

        def basis(s: Indices, ij: Indices, i: Indices, j: Indices) -> Floats:
            p, q = holes.first[ij], holes.second[ij]
            both = (i == p) * (j == q) + signs[s] * (i == q) * (j == p)
            return np.asarray(both * np.where(p == q, 0.5, np.sqrt(0.5)))

        # [s, ab, cd] = <ab|cd> ± <ab|dc>, halved for a = b and again for c = d.
        self.vvvv = sampled(integrals, (part, ab, ab), (0, 1, -1))
        # [s, ij, i, j]: an orthonormal basis of the symmetric and the antisymmetric matrices.
        self.parts = sampled(basis, (part, ij, o.axis, o.axis), (0, 1, -1, -1))
        self.triangle = _triangle(particles, v.source_labels)
        # The integrals stay over the Hamiltonian's own orbitals; τ is far cheaper to rotate.
        self.rotation = v.rotation

    def __call__(self, tau: tw.Array) -> tw.Array:
        u = self.rotation
        if u is None:
            return self._unrotated(tau)
        source, half = tw.Array(), tw.Array()
        source["i,j,p,q"] = tau["i,j,c,d"] * u["p,c"] * u["q,d"]
        half["i,j,a,b"] = self._unrotated(source)["i,j,p,q"] * u["p,a"] * u["q,b"]
        return half

    def _unrotated(self, tau: tw.Array) -> tw.Array:
        split, packed, product, half = tw.Array(), tw.Array(), tw.Array(), tw.Array()
        split["s,ij,c,d"] = self.parts["s,ij,i,j"] * tau["i,j,c,d"]
        packed["s,ij,cd"] = split["s,ij,c,d"] * self.triangle["cd,c,d"]
        product["s,ij,ab"] = packed["s,ij,cd"] * self.vvvv["s,ab,cd"]
        split["s,ij,a,b"] *= 0  # which keeps its large blocks, where the triangle's are thin
        split["s,ij,a,b"] += product["s,ij,ab"] * self.triangle["ab,a,b"]
        half["i,j,a,b"] = self.parts["s,ij,i,j"] * split["s,ij,a,b"]
        return half


def _triangle(pairs: _Pairs, labels: Indices) -> tw.Array:
    """[ab, a, b] = 1 where ab is the pair a ≥ b. A tile for each a makes it cheap to apply."""
    n, columns = len(labels), runs(labels)
    rows = runs(pairs.labels * n + pairs.first)
    heights, widths = np.diff(rows), np.diff(columns)
    first, column = pairs.first[rows[:-1]], columns.searchsorted(pairs.second[rows[:-1]])
    tiles: dict[tuple[int, ...], Floats] = {
        (row, a, b): np.eye(heights[row], widths[b])[:, None]
        for row, (a, b) in enumerate(zip(first.tolist(), column.tolist(), strict=True))
    }
    return tw.from_tiles(tiles, (len(pairs.first), n, n), (heights.tolist(), 1, widths.tolist()))
