"""A whole calculation: the reference, MP2 and CCSD, and then whatever else was asked for."""

import inspect
import math
import os
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias

import numpy as np

import tilewise as tw
from tilewise.chem import memory, natural, properties, wick
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.checkpoint import Checkpoint, State
from tilewise.chem.determinant import numbered
from tilewise.chem.events import Event, Log, Resumed, Started
from tilewise.chem.generated import Generated, highest_rank
from tilewise.chem.hamiltonian import Hamiltonian, Occupied
from tilewise.chem.integrals import make_integrals, no_ladder
from tilewise.chem.linearised import Linearised
from tilewise.chem.manifolds import Manifold, manifold_of, method_of
from tilewise.chem.problem import Problem, settled
from tilewise.chem.ranks import require_same
from tilewise.chem.request import (
    Request,
    as_lists,
    flag,
    positive,
    request_of,
    scheme_of,
    whole_number,
)
from tilewise.chem.results import Result
from tilewise.chem.stages import Stages, t1_diagnostic
from tilewise.chem.states import excited_states
from tilewise.chem.transfer import carried_over
from tilewise.chem.triples import Triples
from tilewise.disk import as_path
from tilewise.errors import InvalidError, within_limits
from tilewise.solvers import ConvergenceError

# A calculation that needs this many bytes is long enough to show its progress unasked.
_LONG = 1 << 28

_Fields: TypeAlias = dict[str, Any]  # of the result
_P = ParamSpec("_P")


@within_limits("coupled cluster")
def cc(
    hamiltonian: Hamiltonian,
    method: str | wick.Method,
    *,
    triples: bool = False,
    roots: int = 0,
    states: str = "singlet",
    density: bool = False,
    frequencies: Iterable[float] = (),
    frozen: int | Occupied = 0,
    natural_cutoff: float | None = None,
    occupied: Occupied | None = None,
    device: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    tolerance: float = 1e-8,
    max_iterations: int = 100,
    guess: Result | None = None,
    level_shift: float = 0.0,
    damping: float = 0.0,
    diis_size: int = 8,
    strict: bool = True,
    progress: Callable[[Event], object] | bool | None = None,
) -> Result:
    """Coupled cluster of any order; for CCSD also excited states, densities and polarisabilities.

    Args:
        hamiltonian: As ``read_fcidump`` or ``from_pyscf`` returns it. Its orbitals need not be
            canonical.
        method: ``"ccd"``, ``"ccsd"``, ``"ccsd(t)"``, ``"cc3"``, ``"ccsdt"``, ``"ccsdt(q)"``,
            ``"ccsdtq"`` or another name that ``wick.method`` knows; or a ``wick.Method`` of your
            own.
        triples: Whether to add (T) to CCSD.
        roots: How many of the lowest EOM-CCSD states to find.
        states: Their kind. A closed shell has ``"singlet"`` and ``"triplet"``. Any reference has
            ``"ee"``, which keeps the spin's projection; ``"sf"``, which flips one spin; ``"ip"``,
            ionised; and ``"ea"``, with an electron attached.
        density: Whether to solve the Λ equations and form the one-particle density.
        frequencies: At which to find the polarisability, in hartree; ``[0]`` asks for the static
            one.
        frozen: How many of the lowest occupied orbitals of each spin stay uncorrelated; or a list
            of any orbitals, occupied or virtual, written as ``occupied`` is.
        natural_cutoff: Drop the virtual natural orbitals of MP2 that hold fewer electrons than
            this.
        occupied: The doubly occupied orbitals, numbered from 1 as in the file; or a list for α and
            a list for β. By default they are the Hamiltonian's, or else they are found.
        device: Where to compute; by default, where ``tw.options`` puts new arrays.
        checkpoint: A file that is written as the iterations and (T) go along, and from which they
            resume.
        tolerance: The accuracy wanted of the ground state, in hartree. Roots get a hundred times
            it.
        max_iterations: The most in one stage.
        guess: An earlier result whose amplitudes start the iterations; it may be of a nearby
            geometry.
        level_shift: What each step adds to the gaps, in hartree. Iterations that stall raise it.
        damping: The share of the old amplitudes that each step keeps.
        diis_size: How many steps DIIS combines. Iterations that stall raise it.
        strict: Whether not converging raises ``tw.solvers.ConvergenceError``, which has the result,
            or only sets ``converged``.
        progress: A function to call with each ``Event``; or whether to print them on stderr, which
            by default a long calculation does.

    Examples:
        >>> from tilewise import chem
        >>> water = chem.read_fcidump("examples/molecules/h2o_sto3g.fcidump.gz")
        >>> round(chem.cc(water, "ccsd(t)").e_total, 4)
        -75.0125
    """
    if not isinstance(hamiltonian, Hamiltonian):
        makers = "read_fcidump(path) or from_pyscf(mean_field)"
        raise InvalidError(
            f"expected a Hamiltonian from {makers}, not {type(hamiltonian).__name__}"
        )
    if not (callable(progress) or isinstance(progress, bool | None)):
        raise InvalidError(f"progress must be a function, True or False, not {progress!r}")
    if not isinstance(guess, Result | None):
        raise InvalidError(f"guess must be a result of cc or ccsd, not {type(guess).__name__}")
    request = request_of(method, triples, roots, states, density, frequencies)
    if request.frequencies and hamiltonian.dipole is None:
        raise InvalidError("polarisabilities need the Hamiltonian's dipole; from_pyscf supplies it")
    stages = Stages(
        positive("tolerance", tolerance),
        whole_number("max_iterations", max_iterations, 1),
        scheme_of(level_shift, damping, diis_size),
    )
    frozen = as_lists(frozen) if np.iterable(frozen) else whole_number("frozen", frozen, 0)
    occupied, strict = as_lists(occupied), flag("strict", strict)
    cutoff = None if natural_cutoff is None else positive("natural_cutoff", natural_cutoff)
    path = None if checkpoint is None else as_path(checkpoint, "checkpoint")
    require_same(
        vars(request)
        | {"method": request.method and vars(request.method)}
        | vars(stages.scheme)
        | {"tolerance": tolerance, "max_iterations": max_iterations, "strict": strict}
        | {"frozen": frozen, "occupied": occupied, "natural_cutoff": cutoff}
        | {"checkpoint": path and os.fspath(path), "the use of a guess": guess is not None}
    )

    with nullcontext() if device is None else tw.options(device=device):
        problem, whole_mp2 = settled(hamiltonian, occupied, frozen), None
        if cutoff and all(problem.spaces):
            problem, whole_mp2 = natural.truncated(problem, cutoff)
        result = _run(problem, request, stages, path, guess, progress)
    if whole_mp2 is not None:
        result = replace(result, e_fno=whole_mp2 - result.e_mp2)
    if not math.isfinite(result.e_mp2 + result.e_total):
        raise InvalidError("the energy is not finite: an excited determinant ties with this one")
    if strict and not result.converged:
        cause = failure(result, f"max_iterations={max_iterations}")
        raise ConvergenceError(f"{cause}; the last iteration is in this error's result", result)
    return result


class _Ccsd(Protocol[_P]):
    def __call__(self, hamiltonian: Hamiltonian, *_: _P.args, **options: _P.kwargs) -> Result: ...


def _for_ccsd(general: Callable[Concatenate[Hamiltonian, str, _P], Result]) -> _Ccsd[_P]:
    def ccsd(hamiltonian: Hamiltonian, *arguments: _P.args, **options: _P.kwargs) -> Result:
        """``cc(hamiltonian, "ccsd")``: MP2 and CCSD, and whatever else its keywords ask for.

        Examples:
            >>> from tilewise import chem
            >>> water = chem.read_fcidump("examples/molecules/h2o_sto3g.fcidump.gz")
            >>> round(chem.ccsd(water, roots=1, states="ip").excitations[0], 2)
            0.31
        """
        return general(hamiltonian, "ccsd", *arguments, **options)

    first, _, *keywords = (signature := inspect.signature(general)).parameters.values()
    vars(ccsd)["__signature__"] = signature.replace(parameters=[first, *keywords])
    ccsd.__qualname__ = "ccsd"
    # The keywords are described once, in the general function.
    own, described = inspect.getdoc(ccsd) or "", inspect.getdoc(general) or ""
    section = described.partition("Args:")[2].partition("Examples:")[0]
    section = re.sub(r"\n    method:.*(\n     .*)*", "", section)
    ccsd.__doc__ = own.replace("Examples:", f"Args:{section}Examples:")
    return ccsd


ccsd = _for_ccsd(cc)


def failure(result: Result, limit: str) -> str:
    """Why a result has not converged, given the limit of iterations as its user writes it."""
    cause = f"{' and '.join(result.unconverged)} did not converge within {limit}"
    if result.e_cc > 0:
        return f"{cause} to a state below the reference, which is a poor start"
    return cause


def _run(
    problem: Problem,
    request: Request,
    stages: Stages,
    path: Path | None,
    guess: Result | None,
    progress: Callable[[Event], object] | bool | None,
) -> Result:
    device = tw.zeros(()).device  # over ranks, each has its own card
    hamiltonian, reference, (o, v) = problem.hamiltonian, problem.reference, problem.spaces
    manifold = manifold_of(problem, request.kind, request.roots) if request.roots else None
    needed, stages.scheme = memory.require(problem, request, manifold, device, stages.scheme)
    ranks = tw.world().size
    state = None
    if path is not None:
        file = Checkpoint(path, problem, request.method)
        state, stages.save = file.load(), file.save

    stages.report = _reporter(progress, needed * ranks)
    stages.report(
        Started(
            e_hf=reference.energy,
            occupied=reference.numbers,
            correlated=(len(o), len(v)),
            irreps=problem.group.order,
            device=device,
            ranks=ranks,
            memory=needed,
            host_memory=hamiltonian.two_electron.nbytes,
        )
    )
    if state is not None:
        stages.report(Resumed(iterations=state.iterations, slices=state.slices))
    if o and v and request.method:
        state, found = _generated(problem, request.method, stages, state, guess)
    elif o and v:
        state, found = _correlate(problem, request, manifold, stages, state, guess)
    else:
        state, found = _uncorrelated(problem, request)

    frozen, basis = problem.frozen, hamiltonian.coefficients
    t1, t2, *higher = state.t
    return Result(
        e_hf=reference.energy,
        e_mp2=state.e_mp2,
        e_ccsd=found.pop("e_ccsd", state.e_ccsd),
        e_method=state.e_ccsd if request.method else None,
        method=request.method.name if request.method else "CCSD" + "(T)" * request.triples,
        iterations=state.iterations,
        seconds_per_iteration=state.seconds_per_iteration,
        t1_diagnostic=t1_diagnostic(state.t),
        occupied=reference.numbers,
        frozen=frozen if isinstance(frozen, int) else numbered(frozen, not problem.closed),
        device=device,
        t1=t1,
        t2=t2,
        higher_amplitudes=tuple(higher),
        orbitals=problem.own_orbitals,
        coefficients=None if basis is None else problem.over(basis),
        unconverged=tuple(stages.unconverged),
        **found,
    )


def _correlate(
    problem: Problem,
    request: Request,
    manifold: Manifold | None,
    stages: Stages,
    saved: State | None,
    guess: Result | None,
) -> tuple[State, _Fields]:
    method = method_of(problem)
    start = None if guess is None else carried_over(guess, problem)
    g = make_integrals(problem)
    state = saved or stages.mp2(method, g)
    state = stages.ccsd(method, g, state, start)
    if stages.unconverged:
        return state, {}
    found: _Fields = {}
    z = None
    if request.density:
        z, found = _properties(problem, request, Linearised(method, g, state.t), stages, state.t)
    # Roots over other orbitals make integrals of their own, once these are freed.
    shares = manifold is not None and manifold.problem is problem
    if manifold is not None and shares:
        found["states"] = excited_states(manifold, request.roots, stages, state.t, g, z)
    if request.triples:
        g = replace(g, half_ladder=no_ladder)  # which frees the four-virtual integrals
        found["e_triples"] = stages.triples(Triples(problem, g, state.t), state)
    del g
    if manifold is not None and not shares:
        found["states"] = excited_states(manifold, request.roots, stages, state.t, None, z)
    roots = found.get("states", ())
    found["excitations"] = tuple(root.energy for root in roots)
    found["excitation_irreps"] = tuple(root.irrep for root in roots if root.irrep is not None)
    return state, found


def _generated(
    problem: Problem, method: wick.Method, stages: Stages, saved: State | None, guess: Result | None
) -> tuple[State, _Fields]:
    """A method beyond doubles starts from CCSD, which costs little beside it."""
    lower, beyond = method_of(problem), highest_rank(method) > 2
    g = make_integrals(problem, ladder=beyond)
    generated = Generated(problem, method, g)
    start = None if guess is None else carried_over(guess, problem)
    first = replace(stages, save=lambda state: None, unconverged=[])
    state, e_ccsd = first.mp2(lower, g), None
    if beyond:
        solved = first.ccsd(lower, g, state, start)
        if not first.unconverged:
            start, e_ccsd, stages.scheme = solved.t, solved.e_ccsd, first.scheme
    state = stages.amplitudes(generated.equations, g, saved or state, start)
    correction = None if stages.unconverged else generated.correction(state.t)
    return state, {"e_ccsd": e_ccsd, "e_correction": correction}


def _properties(
    problem: Problem, request: Request, cc: Linearised, stages: Stages, t: Amplitudes
) -> tuple[Amplitudes, _Fields]:
    """The multipliers, and what follows from them."""
    solve = partial(stages.linear, cc.g)
    z = properties.solve_multipliers(cc, t, solve)
    l1, l2 = cc.method.lambdas(z)
    alpha = properties.polarizabilities(problem, cc, z, solve, request.frequencies)
    density = problem.own_matrix(properties.density(problem, cc, z))
    return z, {"l1": l1, "l2": l2, "density": density, "polarizabilities": alpha}


def _uncorrelated(problem: Problem, request: Request) -> tuple[State, _Fields]:
    """With no occupied or no virtual orbital left."""
    o, v = map(len, problem.spaces)
    t = Amplitudes(tw.zeros((o, v)), tw.zeros((o, o, v, v)))
    found: _Fields = {"e_triples": 0.0} if request.triples else {}
    if request.method and request.method.correction:
        found["e_correction"] = 0.0
    if request.density:
        density = problem.own_matrix(properties.reference_density(problem.reference))
        found |= {"l1": t.t1.copy(), "l2": t.t2.copy(), "density": density}
    if request.frequencies:
        found["polarizabilities"] = np.zeros((len(request.frequencies), 3, 3))
    return State(t), found


def _reporter(
    progress: Callable[[Event], object] | bool | None, needed: int
) -> Callable[[Event], object]:
    if callable(progress):
        return progress
    shown = needed >= _LONG if progress is None else progress
    return Log() if shown and tw.world().rank == 0 else lambda event: None
