"""A whole calculation: the reference, MP2 and CCSD, and then whatever else was asked for."""

import math
import numbers
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

import tilewise as tw
from tilewise.chem import closed_shell, memory, open_shell, properties, rehearsal
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.checkpoint import Checkpoint, State
from tilewise.chem.events import Event, Log, Resumed, Started
from tilewise.chem.excitations import check_roots
from tilewise.chem.hamiltonian import Hamiltonian, Occupied
from tilewise.chem.integrals import make_integrals
from tilewise.chem.linearised import Linearised
from tilewise.chem.occupation import reference_determinant
from tilewise.chem.orbitals import correlated_spaces
from tilewise.chem.point_group import point_group
from tilewise.chem.problem import Problem
from tilewise.chem.results import Result
from tilewise.chem.stages import Stages, t1_diagnostic
from tilewise.chem.triples import Triples
from tilewise.disk import as_path
from tilewise.errors import InvalidError, within_limits

# A calculation that needs this many bytes is long enough to show its progress unasked.
_LONG = 1 << 28

_Fields: TypeAlias = dict[str, Any]  # of the result


@within_limits("ccsd")
def ccsd(
    hamiltonian: Hamiltonian,
    *,
    triples: bool = False,
    roots: int = 0,
    density: bool = False,
    frequencies: Iterable[float] = (),
    frozen: int = 0,
    occupied: Occupied | None = None,
    device: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    tolerance: float = 1e-8,
    max_iterations: int = 100,
    progress: Callable[[Event], object] | bool | None = None,
) -> Result:
    """MP2 and CCSD; optionally (T), excited states, the density and polarisabilities.

    Parameters
    ----------
    hamiltonian
        As ``read_fcidump`` or ``from_pyscf`` returns it. Its orbitals need not be canonical.
    triples
        Whether to add (T).
    roots
        How many EOM-EE-CCSD singlets to find, for a closed shell.
    density
        Whether to solve the Λ equations and form the one-particle density.
    frequencies
        At which to find the polarisability, in hartree; ``[0]`` asks for the static one.
    frozen
        How many of the lowest occupied orbitals of each spin stay uncorrelated.
    occupied
        The doubly occupied orbitals, numbered from 1 as in the file; or a list for α and a list
        for β. By default they are the Hamiltonian's, or else they are found.
    device
        Where to compute; by default, where ``tw.options`` puts new arrays.
    checkpoint
        A file that is written as CCSD and (T) go along, and from which they resume if it exists.
    tolerance
        The accuracy wanted of the ground state, in hartree. Roots get a hundred times it.
    max_iterations
        After this many in one stage, the result comes back with ``converged`` False.
    progress
        A function to call with each ``Event``; or whether to print them on stderr, which by
        default a long calculation does.
    """
    if not isinstance(hamiltonian, Hamiltonian):
        makers = "read_fcidump(path) or from_pyscf(mean_field)"
        raise InvalidError(
            f"expected a Hamiltonian from {makers}, not {type(hamiltonian).__name__}"
        )
    frozen, roots = _whole_number("frozen", frozen, 0), _whole_number("roots", roots, 0)
    max_iterations = _whole_number("max_iterations", max_iterations, 1)
    if not isinstance(tolerance, numbers.Real) or not 0 < float(tolerance) < math.inf:
        raise InvalidError(f"tolerance must be a positive number, not {tolerance!r}")
    path = None if checkpoint is None else as_path(checkpoint, "checkpoint")
    for name, flag in (("triples", triples), ("density", density)):
        if not isinstance(flag, int | np.bool_ | np.integer) or flag not in (0, 1):
            raise InvalidError(f"{name} is True or False, not {flag!r}")
    if not (callable(progress) or isinstance(progress, bool | None)):
        raise InvalidError(f"progress must be a function, True or False, not {progress!r}")
    omegas = _frequencies(frequencies, hamiltonian)

    with nullcontext() if device is None else tw.options(device=device):
        device = tw.zeros(()).device  # over ranks, each has its own card
        reference, group = reference_determinant(hamiltonian, occupied), point_group(hamiltonian)
        o, v = correlated_spaces(reference, group.irreps, frozen)
        check_roots(roots, reference, o, v)
        wanted = bool(triples), roots, bool(density or omegas), omegas
        problem = Problem(hamiltonian, reference, group, (o, v), *wanted)
        needed, ranks = memory.require(problem, device), tw.world().size
        file = None if path is None else Checkpoint(path, problem)
        state = file.load() if file else None

        report = _reporter(progress, needed * ranks)
        report(
            Started(
                e_hf=reference.energy,
                occupied=reference.numbers,
                correlated=(len(o), len(v)),
                irreps=group.order,
                device=device,
                ranks=ranks,
                memory=needed,
                host_memory=hamiltonian.two_electron.nbytes,
            )
        )
        if state is not None:
            report(Resumed(iterations=state.iterations, slices=state.slices))
        stages = Stages(tolerance, max_iterations, report, file.save if file else lambda _: None)
        if o and v:
            rehearses = problem.triples and rehearsal.pays(device, needed)
            state, found = _correlate(problem, stages, state, rehearses)
        else:
            state, found = _uncorrelated(problem)

    if not math.isfinite(state.e_mp2 + state.e_ccsd + (found.get("e_triples") or 0.0)):
        raise InvalidError("the energy is not finite: an excited determinant ties with this one")
    return Result(
        e_hf=reference.energy,
        e_mp2=state.e_mp2,
        e_ccsd=state.e_ccsd,
        iterations=state.iterations,
        seconds_per_iteration=state.seconds_per_iteration,
        t1_diagnostic=t1_diagnostic(state.t),
        occupied=reference.numbers,
        frozen=frozen,
        device=device,
        t1=state.t.t1,
        t2=state.t.t2,
        orbitals=problem.orbitals,
        unconverged=tuple(stages.unconverged),
        **found,
    )


def _correlate(
    problem: Problem, stages: Stages, saved: State | None, rehearses: bool
) -> tuple[State, _Fields]:
    method = closed_shell.METHOD if problem.reference.closed else open_shell.METHOD
    g = make_integrals(problem)
    state = saved or stages.mp2(method, g)
    if rehearses:
        rehearsal.rehearse(problem, method, g, state.t)
    state = stages.ccsd(method, g, state)
    if stages.unconverged:
        return state, {}
    found: _Fields = {}
    if problem.roots:
        found |= stages.excited(problem, Linearised(method, g, state.t))
    if problem.density:
        found |= _properties(problem, Linearised(method, g, state.t), stages, state.t)
    if problem.triples:
        g = replace(g, half_ladder=lambda tau: tau)  # which frees the four-virtual integrals
        found["e_triples"] = stages.triples(Triples(problem, g, state.t), state)
    return state, found


def _properties(problem: Problem, cc: Linearised, stages: Stages, t: Amplitudes) -> _Fields:
    solve = partial(stages.linear, cc.g)
    z = properties.solve_multipliers(cc, t, solve)
    l1, l2 = cc.method.lambdas(z)
    alpha = properties.polarizabilities(problem, cc, z, solve)
    density = properties.density(problem, cc, z)
    return {"l1": l1, "l2": l2, "density": density, "polarizabilities": alpha}


def _uncorrelated(problem: Problem) -> tuple[State, _Fields]:
    """With no occupied or no virtual orbital left."""
    o, v = map(len, problem.spaces)
    t = Amplitudes(tw.zeros((o, v)), tw.zeros((o, o, v, v)))
    found: _Fields = {"e_triples": 0.0} if problem.triples else {}
    if problem.density:
        density = properties.reference_density(problem.reference)
        found |= {"l1": t.t1.copy(), "l2": t.t2.copy(), "density": density}
    if problem.frequencies:
        found["polarizabilities"] = np.zeros((len(problem.frequencies), 3, 3))
    return State(t), found


def _reporter(
    progress: Callable[[Event], object] | bool | None, needed: int
) -> Callable[[Event], object]:
    if callable(progress):
        return progress
    shown = needed >= _LONG if progress is None else progress
    return Log() if shown and tw.world().rank == 0 else lambda event: None


def _whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _frequencies(given: Any, hamiltonian: Hamiltonian) -> list[float]:
    values = list(given) if np.iterable(given) else [given]
    if not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values):
        raise InvalidError(f"frequencies must be finite real numbers, not {given!r}")
    if values and hamiltonian.dipole is None:
        raise InvalidError("polarisabilities need the Hamiltonian's dipole; from_pyscf supplies it")
    return [float(x) for x in values]
