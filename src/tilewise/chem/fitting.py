"""Density-fitted integrals, <pq|rs> = Σ_L B[L,p,r] B[L,q,s]. That of four virtuals is not kept."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import tilewise as tw
from tilewise.chem.hamiltonian import Floats, Hamiltonian, Indices, factors
from tilewise.chem.orbitals import Space, rotated
from tilewise.chem.point_group import fitting_basis
from tilewise.chem.ranks import from_first_rank
from tilewise.chem.sectors import axis_of, sampled

# Elements in a slice of <ab|cd>, and the most values that each of a and b takes in one.
SLICE = 1 << 24
_EDGE = 32
_FITTING_EDGE = 256


class FittedIntegrals:
    def __init__(self, hamiltonian: Hamiltonian, irreps: Indices, o: Space, v: Space) -> None:
        def adapt() -> tuple[Floats, Indices]:
            basis, labels = fitting_basis(hamiltonian, irreps)
            return basis @ hamiltonian.two_electron, labels

        two_electron, labels = from_first_rank(adapt)
        functions = axis_of(labels, _FITTING_EDGE, v.group)
        adapted = replace(hamiltonian, two_electron=two_electron)

        def block(p: Space, q: Space) -> tw.Array:
            def values(function: Indices, first: Indices, second: Indices) -> Floats:
                return factors(adapted, p.source[first], q.source[second], function)

            axes = functions, p.source_axis, q.source_axis
            return rotated(sampled(values, axes, (1, 1, -1)), p, q)

        self._factors = {(p, q): block(p, q) for p, q in ((o, o), (o, v), (v, v))}
        edge = int(np.sqrt(SLICE * len(np.unique(v.labels))) / len(v))
        sliced = axis_of(v.labels, min(max(edge, 1), _EDGE), v.group)
        self.ladder: Callable[[tw.Array], tw.Array] = partial(_ladder, self._factors[v, v], sliced)

    def block(self, p: Space, q: Space, r: Space, s: Space) -> tw.Array:
        """<pq|rs>."""
        block = tw.Array()
        block["p,q,r,s"] = self._factor(p, r, "p", "r") * self._factor(q, s, "q", "s")
        return block

    def _factor(self, p: Space, q: Space, first: str, second: str) -> tw.Expression:
        if (p, q) in self._factors:
            return self._factors[p, q][f"L,{first},{second}"]
        return self._factors[q, p][f"L,{second},{first}"]


def _ladder(vv: tw.Array, sliced: tw.Axis, tau: tw.Array) -> tw.Array:
    """``Integrals.half_ladder``. Half of the slices suffice: the others mirror them."""
    rows = vv.retile((vv.axes[0], sliced, vv.axes[2]))
    half = tau.retile((*tau.axes[:2], sliced, sliced))
    half["i,j,a,b"] *= 0
    for a, b in zip(*np.tril_indices(len(sliced)), strict=True):
        vvvv = tw.Array()
        vvvv["a,b,c,d"] = rows.blocks[:, a]["L,a,c"] * rows.blocks[:, b]["L,b,d"]
        weight = 0.5 if a == b else 1.0
        half.blocks[..., a, b]["i,j,a,b"] += weight * tau["i,j,c,d"] * vvvv["a,b,c,d"]
    return half.retile(tau.axes)
