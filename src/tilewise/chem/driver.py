"""A whole calculation: the reference, MP2 and CCSD, and then whatever else was asked for."""

import math
import numbers
import os
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

import tilewise as tw
from tilewise.chem import closed_shell, excitations, memory, open_shell, properties
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.checkpoint import Checkpoint, State
from tilewise.chem.events import Event, Log, Resumed, Started
from tilewise.chem.hamiltonian import Hamiltonian, Occupied
from tilewise.chem.integrals import make_integrals
from tilewise.chem.linearised import Linearised
from tilewise.chem.occupation import reference_determinant
from tilewise.chem.orbitals import correlated_spaces
from tilewise.chem.point_group import point_group
from tilewise.chem.results import Result
from tilewise.chem.stages import Stages, t1_diagnostic
from tilewise.chem.triples import Triples, slicing
from tilewise.errors import InvalidError

# A calculation that needs this many bytes is long enough to show its progress unasked.
_LONG = 1 << 28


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
    if not isinstance(checkpoint, str | os.PathLike | None):
        raise InvalidError(f"checkpoint must be a path, not {checkpoint!r}")
    omegas = _frequencies(frequencies, hamiltonian)

    with nullcontext() if device is None else tw.options(device=device):
        backend = tw.compute.get_backend(tw.zeros(()).device)  # over ranks, each has its own card
        reference, group = reference_determinant(hamiltonian, occupied), point_group(hamiltonian)
        o, v = spaces = correlated_spaces(reference, group.irreps, frozen)
        excitations.check_roots(roots, reference, o, v)
        orbitals = np.hstack([o.coefficients, v.coefficients])
        orbitals = orbitals[: hamiltonian.orbitals] if reference.closed else orbitals
        correlated = bool(len(o) and len(v))
        cut = slicing(o, v, backend.on_host) if triples and correlated else None

        ranks = tw.world().size
        needed = memory.device_bytes(
            hamiltonian, spaces, reference.closed, cut, roots, density, bool(omegas)
        )
        memory.require_memory(needed, hamiltonian, backend.device)
        file = None
        if checkpoint is not None:
            file = Checkpoint(checkpoint, hamiltonian, reference, spaces, orbitals)
        state = file.load() if file else None
        report = _reporter(progress, needed * ranks)
        sizes = (len(o), len(v)), group.order, backend.device, ranks
        host_bytes = hamiltonian.two_electron.nbytes
        report(Started(reference.energy, reference.numbers, *sizes, needed, host_bytes))
        if state is not None:
            report(Resumed(state.iterations, state.slices))

        stages = Stages(tolerance, max_iterations, report, file.save if file else lambda _: None)
        method = closed_shell.METHOD if reference.closed else open_shell.METHOD
        found: dict[str, Any] = {}
        if not correlated:
            o_, v_ = len(o), len(v)
            state = State(Amplitudes(tw.zeros((o_, v_)), tw.zeros((o_, o_, v_, v_))))
            found["e_triples"] = 0.0 if triples else None
            if density or omegas:
                found |= {"l1": state.t.t1.copy(), "l2": state.t.t2.copy()}
                found["density"] = properties.reference_density(reference)
                found["polarizabilities"] = np.zeros((len(omegas), 3, 3)) if omegas else None
        else:
            g = make_integrals(hamiltonian, reference, group.irreps, o, v)
            state = stages.ccsd(method, g, state or stages.mp2(method, g))
            if not stages.unconverged:
                cc, solve = Linearised(method, g, state.t), partial(stages.linear, g)
                if roots:
                    found |= stages.excited(cc, spaces, roots, group)
                if density or omegas:
                    z = properties.solve_multipliers(cc, state.t, solve)
                    found["l1"], found["l2"] = method.lambdas(z)
                    found["density"] = properties.density(cc, z, reference, o, v)
                    if hamiltonian.dipole is not None and omegas:
                        found["polarizabilities"] = properties.polarizabilities(
                            cc, z, hamiltonian.dipole, omegas, spaces, solve
                        )
                if cut:
                    correction = Triples(g, state.t, spaces, reference.closed, cut)
                    del cc, solve, g  # which frees the four-virtual integrals
                    found["e_triples"] = stages.triples(correction, state)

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
        device=backend.device,
        t1=state.t.t1,
        t2=state.t.t2,
        orbitals=orbitals,
        unconverged=tuple(stages.unconverged),
        **found,
    )


def _reporter(
    progress: Callable[[Event], object] | bool | None, needed: int
) -> Callable[[Event], object]:
    if callable(progress):
        return progress
    if not isinstance(progress, bool | None):
        raise InvalidError(f"progress must be a function, True or False, not {progress!r}")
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
