"""Frozen natural orbitals: the virtual space, less the directions that MP2 hardly occupies."""

from dataclasses import replace

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.integrals import Blocks, one_body_blocks
from tilewise.chem.orbitals import most_occupied
from tilewise.chem.problem import Problem
from tilewise.chem.ranks import from_first_rank


def truncated(problem: Problem, cutoff: float) -> tuple[Problem, float]:
    """The problem without the orbitals that hold fewer electrons, and MP2's energy with them."""
    (o, v), closed = problem.spaces, problem.closed
    oovv, fov = Blocks(problem)(o, o, v, v), one_body_blocks(problem.reference.fock, o, v)[1]
    eo, ev = (tw.asarray(space.energies, tiles=[space.axis]) for space in (o, v))
    t, density = Amplitudes(tw.Array(), tw.Array()), tw.Array()
    t.t1["i,a"] = fov["i,a"] / (eo["i"] - ev["a"])
    t.t2["i,j,a,b"] = oovv["i,j,a,b"] / (eo["i"] + eo["j"] - ev["a"] - ev["b"])
    # Both kinds count the electrons of two spins, so that one cutoff gives them one space.
    weights = 2 * t.t2["i,j,a,c"] - t.t2["i,j,c,a"] if closed else 0.5 * t.t2["i,j,a,c"]
    density["a,b"] = 2 * (t.t1["i,a"] * t.t1["i,b"] + weights * t.t2["i,j,b,c"])
    singles, doubles = fov["i,a"].dot(t.t1["i,a"]), oovv["i,j,a,c"].dot(weights)
    energy = float(2 * singles + doubles if closed else singles + doubles / 2)
    matrix = density.to_numpy()
    kept = from_first_rank(lambda: most_occupied(problem.reference, v, matrix, cutoff))
    return replace(problem, spaces=(o, kept)), energy
