"""A whole calculation: the reference, MP2, the CCSD iterations and (T)."""

import math
import numbers
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

import tilewise as tw
from tilewise.chem import equations
from tilewise.chem.diis import Diis
from tilewise.chem.equations import Amplitudes
from tilewise.chem.hamiltonian import Hamiltonian
from tilewise.chem.integrals import Integrals, make_integrals
from tilewise.chem.ladder import Ladder, make_ladder
from tilewise.chem.occupation import reference_determinant
from tilewise.chem.orbitals import correlated_spaces
from tilewise.chem.results import Event, Iteration, Result, Started, TriplesSlices
from tilewise.chem.triples import triples_energy
from tilewise.errors import InvalidError

# No sound solution is this far away; stopping here keeps every figure finite.
_DIVERGED = 1e8


class _Solution(NamedTuple):
    t: Amplitudes
    e_mp2: float = 0.0
    e_ccsd: float = 0.0
    iterations: int = 0
    converged: bool = True
    seconds_per_iteration: float = 0.0


def ccsd(
    hamiltonian: Hamiltonian,
    *,
    triples: bool = False,
    frozen: int = 0,
    occupied: Iterable[int] | None = None,
    device: str | None = None,
    tolerance: float = 1e-8,
    max_iterations: int = 100,
    progress: Callable[[Event], object] | None = None,
) -> Result:
    """Closed-shell MP2 and CCSD, and optionally (T).

    Parameters
    ----------
    hamiltonian
        As ``read_fcidump`` returns it. Its orbitals need not be canonical.
    triples
        Whether to add (T).
    frozen
        How many of the lowest occupied orbitals stay uncorrelated.
    occupied
        The doubly occupied orbitals, numbered from 1 as in the file. By default they are found.
    device
        Where to compute; by default, where ``tw.options`` puts new arrays.
    tolerance
        The accuracy wanted of the energies, in hartree.
    max_iterations
        After this many, the result comes back with ``converged`` False.
    progress
        Called with each ``Started``, ``Iteration`` and ``TriplesSlices`` event.
    """
    if not isinstance(hamiltonian, Hamiltonian):
        found = type(hamiltonian).__name__
        raise InvalidError(f"expected a Hamiltonian, as read_fcidump(path) returns, not {found}")
    frozen = _whole_number("frozen", frozen, least=0)
    max_iterations = _whole_number("max_iterations", max_iterations, least=1)
    if not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < math.inf:
        raise InvalidError(f"tolerance must be a positive number, not {tolerance!r}")
    report = progress or (lambda event: None)

    with nullcontext() if device is None else tw.options(device=device):
        device = tw.zeros(()).device
        reference = reference_determinant(hamiltonian, occupied)
        o, v = correlated_spaces(reference, frozen)
        report(Started(reference.energy, reference.numbers, frozen, len(v), device))
        e_triples = 0.0 if triples else None
        if len(o) and len(v):
            g = make_integrals(hamiltonian, reference.fock, o, v)
            # Nothing here keeps the ladder, so its integrals are freed before (T).
            solution = _iterate(
                g, make_ladder(hamiltonian, o, v), tolerance, max_iterations, report
            )
            if not solution.converged:
                e_triples = None
            elif triples:
                e_triples = triples_energy(g, solution.t, lambda *n: report(TriplesSlices(*n)))
        else:
            t1, t2 = tw.zeros((len(o), len(v))), tw.zeros((len(o), len(o), len(v), len(v)))
            solution = _Solution(Amplitudes(t1, t2))

    if not math.isfinite(solution.e_mp2 + solution.e_ccsd + (e_triples or 0.0)):
        raise InvalidError("the energy is not finite: an excited determinant ties with this one")
    return Result(
        e_hf=reference.energy,
        e_mp2=solution.e_mp2,
        e_ccsd=solution.e_ccsd,
        e_triples=e_triples,
        iterations=solution.iterations,
        converged=solution.converged,
        seconds_per_iteration=solution.seconds_per_iteration,
        occupied=reference.numbers,
        frozen=frozen,
        device=device,
        t1=solution.t.t1,
        t2=solution.t.t2,
        orbitals=np.hstack([space.coefficients(hamiltonian.orbitals) for space in (o, v)]),
    )


def _whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _iterate(
    g: Integrals,
    ladder: Ladder,
    tolerance: float,
    max_iterations: int,
    report: Callable[[Event], object],
) -> _Solution:
    start = time.perf_counter()
    e_mp2, t = equations.mp2(g)
    report(Iteration(0, e_mp2, None, None, time.perf_counter() - start))
    diis = Diis(t)
    energy, converged = e_mp2, False
    seconds: list[float] = []
    while not converged and len(seconds) < max_iterations:
        # An iteration waits for the device twice: for the overlaps, and for the energy.
        start = time.perf_counter()
        step = diis.add(t, equations.divide_by_gaps(g, *equations.ccsd_residuals(g, ladder, t)))
        if not step < _DIVERGED:
            break
        t = diis.extrapolate()
        previous, energy = energy, equations.ccsd_energy(g, t)
        converged = abs(energy - previous) < tolerance / 10 and step < tolerance * 10
        seconds.append(time.perf_counter() - start)
        report(Iteration(len(seconds), energy, energy - previous, step, seconds[-1]))
    # The first iteration also plans and compiles.
    typical = float(np.mean(seconds[1:] or seconds or [0.0]))
    return _Solution(t, e_mp2, energy, len(seconds), converged, typical)
