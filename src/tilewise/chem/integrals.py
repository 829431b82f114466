"""The blocks of integrals that the equations read, on the device.

Indices i to n are occupied and a to f virtual. Blocks are in physicists' order: ``ovvv["k,a,c,d"]``
is <ka|cd> = (kc|ad) for a closed shell, and <ka||cd> over spin orbitals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import tilewise as tw
from tilewise.chem.fitting import FittedIntegrals
from tilewise.chem.hamiltonian import Floats, Hamiltonian, Indices, repulsion
from tilewise.chem.ladder import PackedLadder
from tilewise.chem.orbitals import Space, both_spins, rotated
from tilewise.chem.problem import Problem
from tilewise.chem.ranks import from_first_rank
from tilewise.chem.sectors import WITH_SPIN, from_matrix, sampled


@dataclass(frozen=True, eq=False)
class Integrals:
    gaps: tw.Array  # ε[i] - ε[a]
    unit: tw.Array  # δ[i, j]
    foo: tw.Array
    fov: tw.Array
    fvv: tw.Array
    oooo: tw.Array
    ooov: tw.Array
    oovv: tw.Array
    ovov: tw.Array
    ovvv: tw.Array  # if fitted, it stores nothing, and is generated from the next two
    bvo: tw.Array  # the factors B[L, a, i] and B[L, a, b] of a density fitting
    bvv: tw.Array
    ovvo: tw.Array  # only a closed shell has it
    loovv: tw.Array  # 2 <ij|ab> - <ij|ba>; only a closed shell has it
    # From τ, an X such that X[i,j,a,b] + X[j,i,b,a] = Σ <ab|cd> τ[i,j,c,d].
    half_ladder: Callable[[tw.Array], tw.Array]
    eightfold: bool  # whether <pq|rs> = <rq|ps>, as for real orbitals
    fitted: bool
    closed: bool
    large: bool  # as ``Problem.is_large`` says of the doubles
    has_large_shares: bool  # the same of each rank's part of them

    def ovvv_times(self, at: str, other: tw.Expression | float) -> tw.Expression:
        """``ovvv[at] * other``; through the factors, if there are any."""
        if not self.fitted:
            return self.ovvv[at] * other
        k, a, c, d = at.split(",")
        direct = self.bvo[f"L,{c},{k}"] * self.bvv[f"L,{a},{d}"] * other
        return (
            direct
            if self.closed
            else direct - self.bvo[f"L,{d},{k}"] * self.bvv[f"L,{a},{c}"] * other
        )


class Blocks:
    """Makes <pq|rs> over any four of a problem's spaces; over spin orbitals, <pq||rs>."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._fitted = problem, None
        if problem.hamiltonian.fitted:
            self._fitted = FittedIntegrals(
                problem.hamiltonian, problem.group.irreps, *problem.spaces
            )

    def __call__(self, p: Space, q: Space, r: Space, s: Space) -> tw.Array:
        fitted = self._fitted
        coulomb = fitted.block if fitted else partial(_unpacked, self._problem.hamiltonian)
        direct = coulomb(p, q, r, s)
        if self._problem.closed:
            return direct
        exchange, both = direct if r is s else coulomb(p, q, s, r), tw.Array()
        both["p,q,r,s"] = direct["p,q,r,s"] - exchange["p,q,s,r"]
        return both

    def three_virtual(self) -> tuple[tw.Array, tw.Array, tw.Array]:
        """``ovvv``, ``bvo`` and ``bvv``."""
        o, v = self._problem.spaces
        if (fitted := self._fitted) is None:
            return self(o, v, v, v), tw.Array(), tw.Array()
        return (
            fitted.three_virtual(self._problem.closed),
            fitted.factors[v, o],
            fitted.factors[v, v],
        )

    def half_ladder(self) -> Callable[[tw.Array], tw.Array]:
        if self._fitted:
            return self._fitted.ladder()
        problem = self._problem
        return PackedLadder(problem.hamiltonian, *problem.spaces, antisymmetric=not problem.closed)


def make_integrals(problem: Problem, ladder: bool = True) -> Integrals:
    """Unpack the blocks onto the current device; without a ladder, <ab|cd> counts as zero."""
    hamiltonian, reference, (o, v) = problem.hamiltonian, problem.reference, problem.spaces
    block = Blocks(problem)
    half_ladder = block.half_ladder() if ladder else no_ladder
    oovv, loovv, ovvo = block(o, o, v, v), tw.Array(), tw.Array()
    # A ghost's charge, unlike an irrep, tells an orbital that is entered from one that is left.
    eightfold = hamiltonian.crossed is None and v.group != WITH_SPIN
    if problem.closed:
        ovvo = oovv.transpose(0, 3, 2, 1) if eightfold else block(o, v, v, o)
        loovv["i,j,a,b"] = 2 * oovv["i,j,a,b"] - oovv["i,j,b,a"]
    ovvv, bvo, bvv = block.three_virtual()
    return Integrals(
        tw.asarray(o.energies[:, None] - v.energies, tiles=[o.axis, v.axis]),
        from_matrix(np.eye(len(o)), o.axis, o.axis),
        *one_body_blocks(reference.fock, o, v),
        oooo=block(o, o, o, o),
        ooov=block(o, o, o, v),
        oovv=oovv,
        ovov=block(o, v, o, v),
        ovvv=ovvv,
        bvo=bvo,
        bvv=bvv,
        ovvo=ovvo,
        loovv=loovv,
        half_ladder=half_ladder,
        eightfold=eightfold,
        fitted=hamiltonian.fitted,
        closed=problem.closed,
        large=problem.is_large(2),
        has_large_shares=problem.is_large(2, tw.world().size),
    )


def no_ladder(tau: tw.Array) -> tw.Array:
    zeros: tw.Array = 0 * tau
    return zeros


def one_body_blocks(
    operator: Floats, o: Space, v: Space, irrep: int = 0
) -> tuple[tw.Array, tw.Array, tw.Array]:
    """The oo, ov and vv blocks of one irrep of a matrix over the Hamiltonian's orbitals."""
    whole, pairs = both_spins(operator), ((o, o), (o, v), (v, v))
    blocks = from_first_rank(lambda: [p.coefficients.T @ whole @ q.coefficients for p, q in pairs])
    oo, ov, vv = (
        from_matrix(block, p.axis, q.axis, irrep)
        for block, (p, q) in zip(blocks, pairs, strict=True)
    )
    return oo, ov, vv


def _unpacked(hamiltonian: Hamiltonian, *spaces: Space) -> tw.Array:
    def values(*positions: Indices) -> Floats:
        p, q, r, s = (space.source[x] for space, x in zip(spaces, positions, strict=True))
        return repulsion(hamiltonian, p, r, q, s)

    return rotated(sampled(values, [x.source_axis for x in spaces], (1, 1, -1, -1)), *spaces)
