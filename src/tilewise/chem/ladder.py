"""The particle-particle ladder Σ_cd <ab|cd> τ[i,j,c,d], over packed pairs of orbitals.

Since τ[i,j,c,d] = τ[j,i,d,c], the part of τ that is symmetric in (i, j) is symmetric in (c, d)
too, and likewise the antisymmetric part. Each meets only the matching part of the integrals and
needs only i ≥ j, a ≥ b and c ≥ d: a quarter of the flops and half of the memory (Scuseria,
Janssen and Schaefer, 1988). Below, s picks the part, and ij, ab and cd number the pairs.
"""

from dataclasses import dataclass

import numpy as np

import tilewise as tw
from tilewise.chem.hamiltonian import Floats, Hamiltonian, Indices, pair_count
from tilewise.chem.orbitals import Space


@dataclass(frozen=True, eq=False)
class Ladder:
    vvvv: tw.Array  # [s, ab, cd] = <ab|cd> ± <ab|dc>, halved for a = b and again for c = d
    triangle: tw.Array  # [ab, a, b] = 1 where ab is the pair a ≥ b
    parts: tw.Array  # [s, ij, i, j]: an orthonormal basis of (anti)symmetric matrices
    # The integrals stay over the Hamiltonian's own orbitals; τ is far cheaper to rotate.
    rotation: tw.Array | None

    def add_half(self, half: tw.Array, tau: tw.Array) -> None:
        """Add to ``half`` a term X such that X[i,j,a,b] + X[j,i,b,a] is the ladder."""
        u = self.rotation
        if u is None:
            self._add_unrotated(half, tau)
            return
        source, term = tw.Array(), tw.Array()
        source["i,j,p,q"] = tau["i,j,c,d"] * u["p,c"] * u["q,d"]
        self._add_unrotated(term, source)
        half["i,j,a,b"] += term["i,j,p,q"] * u["p,a"] * u["q,b"]

    def _add_unrotated(self, half: tw.Array, tau: tw.Array) -> None:
        o, pairs = tau.shape[0], self.triangle.shape[0]
        lower, packed, product = tw.zeros((o, o, pairs)), tw.Array(), tw.Array()
        lower["i,j,cd"] = tau["i,j,c,d"] * self.triangle["cd,c,d"]
        packed["s,ij,cd"] = self.parts["s,ij,i,j"] * lower["i,j,cd"]
        product["s,ij,ab"] = packed["s,ij,cd"] * self.vvvv["s,ab,cd"]
        lower["i,j,ab"] = self.parts["s,ij,i,j"] * product["s,ij,ab"]
        half["i,j,a,b"] += lower["i,j,ab"] * self.triangle["ab,a,b"]


def make_ladder(hamiltonian: Hamiltonian, occupied: Space, virtual: Space) -> Ladder:
    """Unpack the four-virtual integrals onto the current device."""
    return Ladder(
        vvvv=tw.asarray(_packed_integrals(hamiltonian, virtual.source), copy=None),
        triangle=_triangle(len(virtual)),
        parts=tw.asarray(_parts(len(occupied))),
        rotation=None if virtual.rotation is None else tw.asarray(virtual.rotation),
    )


def _packed_integrals(hamiltonian: Hamiltonian, virtual: Indices) -> Floats:
    rows, columns = np.tril_indices(len(virtual))
    packed = np.empty((2, len(rows), len(rows)))
    for n, a in enumerate(virtual, 1):
        # The matrices are symmetric, so b, c and d all need go no further than a.
        start, stop = pair_count(n - 1), pair_count(n)
        b, c, d = np.ix_(*[virtual[:n]] * 3)
        slab = hamiltonian.repulsion(a, c, b, d).reshape(n, n * n)
        slab[-1] *= 0.5
        slab[:, :: n + 1] *= 0.5
        direct = slab.take(n * rows[:stop] + columns[:stop], axis=1)
        exchange = slab.take(n * columns[:stop] + rows[:stop], axis=1)
        for matrix, part in zip(packed, (direct + exchange, direct - exchange), strict=True):
            matrix[start:stop, :stop] = part
            matrix[:start, start:stop] = part[:, :start].T
    return packed


def _triangle(n: int) -> tw.Array:
    """Block-sparse with one tile for each a, which makes applying it n times cheaper."""
    rows: dict[tuple[int, ...], Floats] = {
        (a, a, 0): np.eye(a + 1, n)[:, None, :] for a in range(n)
    }
    return tw.from_tiles(rows, shape=(pair_count(n), n, n), tiles=(tuple(range(1, n + 1)), 1, n))


def _parts(n: int) -> Floats:
    i, j = np.tril_indices(n)
    lower = np.zeros((len(i), n, n))
    lower[np.arange(len(i)), i, j] = np.where(i == j, 0.5, np.sqrt(0.5))
    upper = lower.transpose(0, 2, 1)
    return np.stack([lower + upper, lower - upper])
