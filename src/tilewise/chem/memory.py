"""The memory that a calculation will need, worked out before it starts."""

import math
import mmap
from dataclasses import replace

import numpy as np

import tilewise as tw
from tilewise.chem import excitations, fitting, wick
from tilewise.chem.hamiltonian import Indices
from tilewise.chem.host import in_bytes, memory_of, require_host_memory
from tilewise.chem.manifolds import Manifold, amplitude_count
from tilewise.chem.orbitals import Space
from tilewise.chem.problem import Problem
from tilewise.chem.ranks import from_each_rank, ranks_on_a_node
from tilewise.chem.request import Request
from tilewise.chem.sectors import BETA, pair_labels
from tilewise.chem.triples import slicing
from tilewise.errors import TooLargeError

# How many arrays the size of the doubles each stage holds at its peak, the integrals' included.
_ITERATION = 34
_DERIVATIVE = 40
_RESPONSE = 50
_TRIPLES = 10
_SLICES = 12


def require(
    problem: Problem, request: Request, manifold: Manifold | None, device: str, diis_size: int
) -> int:
    """The bytes that each rank will need on its device, unless they cannot fit."""
    needed, neighbours = _peak(problem, replace(request, roots=0), device), ranks_on_a_node()
    if manifold is not None:
        needed = max(needed, _peak(manifold.problem, replace(request, triples=False), device))
    if request.method is not None:
        needed += _generated(problem, request.method, diis_size)
    integrals, what = problem.hamiltonian.two_electron, "the integrals and the amplitudes"
    hint = "; try the point group, a frozen core, density fitting or more nodes"

    def check() -> None:
        if device == "cpu":
            copies = 1 if _is_mapped(integrals) else neighbours
            require_host_memory(neighbours * needed + copies * integrals.nbytes, what, hint)
        elif (installed := memory_of(device)) is not None and needed > installed:
            sizes = f"{in_bytes(needed)}, and {device} has {in_bytes(installed)}"
            raise TooLargeError(f"{what} need {sizes}{hint}")

    from_each_rank(check)
    return needed


def _is_mapped(array: object) -> bool:
    """Whether it lies in a mapped file, whose pages the ranks of a machine share."""
    return _is_mapped(array.base) if isinstance(array, np.ndarray) else isinstance(array, mmap.mmap)


def _peak(problem: Problem, request: Request, device: str) -> int:
    hamiltonian, (o, v), ranks = problem.hamiltonian, problem.spaces, tw.world().size
    if not (o and v):
        return 0
    oo, ov, vv = _pairs(o, o), _pairs(o, v), _pairs(v, v)
    doubles, ovvv, order = oo @ vv, ov @ vv, int(np.count_nonzero(ov))
    small = int(6 * (oo @ ov) + 4 * (oo @ oo))
    if hamiltonian.fitted:
        factors = len(hamiltonian.two_electron) * (len(o) + len(v)) ** 2 / order
        ladder = 2 * factors + 2 * min(fitting.SLICE, int(vv @ vv))
    else:
        ladder = int(vv @ vv) / (2 if problem.closed else 4)
    arrays = _RESPONSE if request.frequencies else _DERIVATIVE if request.density else _ITERATION
    if request.roots:
        # Beside the basis and its products: the roots of all sectors, and the search for more.
        vectors = 2 * excitations.subspace_size(request.roots) + 3 * request.roots + 2 * order
        share = {"ip": 2 / len(v), "ea": 2 / len(o)}.get(request.kind, 1)
        arrays = max(arrays, _DERIVATIVE + math.ceil(share * vectors))
        small += 4 * (len(o) * len(v)) ** 2 * ranks  # the estimates that start the search
    # A product may gather a copy of <ia|bc>, and set-up holds one while it rotates them.
    peak = (ladder + small + 2 * ovvv + arrays * doubles) / ranks
    if request.triples:
        triples = slicing(o, v, device)
        # Each rank has the operands of (T) to itself, and those of its disconnected term dense.
        dense = (len(o) * len(v)) ** 2
        own = (
            ovvv + 2 * doubles + 2 * dense if triples.charged else len(o) * len(v) ** 3 + 5 * dense
        )
        spread = small + 2 * ovvv + _TRIPLES * doubles
        peak = max(peak, spread / ranks + own + _SLICES * triples.elements)
    return int(8 * peak)


def _generated(problem: Problem, method: wick.Method, diis_size: int) -> int:
    """Beside CCSD's: each block of the integrals, bare and dressed, and the highest amplitudes."""
    (o, v), order = problem.spaces, problem.group.order
    solved = (2 * diis_size + 8) * amplitude_count(problem, max(method.residuals))
    passing = 5 * amplitude_count(problem, max(method.perturbative, default=1))
    integrals = 3 * (len(o) + len(v)) ** 4 // (order if problem.closed else 2 * order)
    return 8 * (integrals + solved + passing) // tw.world().size


def _pairs(p: Space, q: Space) -> Indices:
    """How many pairs have each label."""
    labels = pair_labels(p.labels[:, None], q.labels).ravel()
    return np.bincount(labels, minlength=3 * BETA)[: 3 * BETA]  # which leaves out a ghost's
