"""Amplitudes from one set of orbitals to another."""

from typing import NamedTuple

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, amplitudes_of
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.orbitals import Space
from tilewise.chem.problem import Problem
from tilewise.chem.ranks import from_first_rank
from tilewise.chem.results import Result
from tilewise.errors import InvalidError


def rotated_axes(x: Floats, *overlaps: Floats) -> Floats:
    """Each axis of x taken through an overlap [old, new]."""
    for overlap in overlaps:
        x = np.tensordot(x, overlap, (0, 0))
    return x


def on_device(t1: Floats, t2: Floats, o: Space, v: Space) -> Amplitudes:
    """The parts that have the symmetry of the ground state."""
    return amplitudes_of(lambda *at: t1[at], lambda *at: t2[at], o, v)


class Guess(NamedTuple):
    """What ``carried_over`` reads of a ``Result``."""

    t1: tw.Array
    t2: tw.Array
    orbitals: Floats
    coefficients: Floats | None

    @staticmethod
    def of(t: Amplitudes, problem: Problem) -> "Guess":
        basis = problem.hamiltonian.coefficients
        return Guess(
            t.t1, t.t2, problem.own_orbitals, None if basis is None else problem.over(basis)
        )


def carried_over(guess: Result | Guess, problem: Problem) -> Amplitudes:
    """Another calculation's amplitudes, projected on this one's orbitals. Collective."""
    t1, t2 = guess.t1.to_numpy(), guess.t2.to_numpy()

    def project() -> tuple[Floats, Floats]:
        old, new = guess.orbitals, problem.orbitals
        # Orthogonalised atomic orbitals move with their atoms, so they serve for any geometry.
        if guess.coefficients is not None and problem.hamiltonian.coefficients is not None:
            old, new = guess.coefficients, problem.over(problem.hamiltonian.coefficients)
        if len(old) != len(new):
            raise InvalidError(
                "guess must come from the same basis set and the same kind of reference: its "
                f"orbitals have {len(old)} coefficients each, and these have {len(new)}"
            )
        overlap, rows, columns = old.T @ new, len(t1), len(problem.spaces[0])
        o, v = overlap[:rows, :columns], overlap[rows:, columns:]
        return rotated_axes(t1, o, v), rotated_axes(t2, o, o, v, v)

    return on_device(*from_first_rank(project), *problem.spaces)
