"""The densities of CCSD beyond the reference's, from Wick's theorem, on the host.

They are <0|(1 + Λ) exp(-T) {p† q} exp(T)|0> and the like, in normal order and made Hermitian. Each
spin has its own correlated orbitals, occupied and then virtual, as ``columns`` gives them.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from tilewise.chem import wick
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.host import require_host_memory
from tilewise.chem.problem import Problem
from tilewise.chem.sectors import BETA

# The arrays with four indices that coexist while one is completed and transformed.
_COPIES = 4


def columns(problem: Problem) -> list[Floats]:
    """For α and for β, the correlated orbitals over this rank's own."""
    orbitals = problem.own_orbitals
    if problem.closed:
        return [orbitals] * 2
    spins = np.hstack([space.labels for space in problem.spaces]) // BETA
    return [rows[:, spins == spin] for spin, rows in enumerate(np.split(orbitals, 2))]


def one_particle(problem: Problem, t: Amplitudes, left: Amplitudes) -> list[Floats]:
    """For α and for β."""
    found = _expected(problem, wick.F, t, left, [(0,)] if problem.closed else [(0,), (1,)])
    return [(x + x.T) / 2 for x in (found[0], found[-1])]


def two_particle(problem: Problem, t: Amplitudes, left: Amplitudes) -> list[Floats]:
    """[p, q, r, s] = <p† r† s q>: summed over the spins of a closed shell; else αα, αβ and ββ."""
    spins, n = (
        [(0, 0)] if problem.closed else [(0, 0), (0, 1), (1, 1)],
        problem.hamiltonian.orbitals,
    )
    require_host_memory(
        8 * n**4 * (_COPIES + len(spins)), f"two-particle densities of {n} orbitals"
    )
    found = _expected(problem, wick.V, t, left, spins)
    for k, x in enumerate(found):
        x = (4 * x - 2 * x.swapaxes(2, 3) if problem.closed else x).swapaxes(1, 2)
        found[k] = (x + x.transpose(1, 0, 3, 2)) / 2
    return found


def _expected(
    problem: Problem,
    part: wick.Operator,
    t: Amplitudes,
    left: Amplitudes,
    spins: Sequence[tuple[int, ...]],
) -> list[Floats]:
    """The derivative by a part of the Hamiltonian, for each choice of its electrons' spins."""
    bra = 1 + wick.deexcitation(1) + wick.deexcitation(2)
    whole = bra * wick.similarity(part, wick.excitation(1) + wick.excitation(2))
    arrays = {"t1": t.t1, "t2": t.t2, "l1": left.t1, "l2": left.t2}
    # By space and by spin: where those orbitals lie in the space, and among all of their spin.
    sources, targets = {}, {}
    for spin in (0, 1):
        start = 0
        for name, space in zip("ov", problem.spaces, strict=True):
            first, end = space.labels.searchsorted([spin * BETA, (spin + 1) * BETA]).tolist()
            sources[name, spin] = slice(first, end)
            targets[name, spin] = slice(start, start := start + end - first)
    found = [np.zeros([targets["v", spin].stop for spin in x * 2]) for x in spins]
    for spaces in product("ov", repeat=2 * len(spins[0])) if all(problem.spaces) else ():
        block = wick.derivative(whole, part, "".join(spaces), spin_free=problem.closed)(arrays)
        for density, x in zip(found, spins, strict=True):
            keys = list(zip(spaces, x * 2, strict=True))
            density[*map(targets.__getitem__, keys)] = block[
                *map(sources.__getitem__, keys)
            ].to_numpy()
    return found
