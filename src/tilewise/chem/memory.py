"""The memory that a calculation will need, worked out before it starts."""

import math
import mmap
from dataclasses import replace

import numpy as np

import tilewise as tw
from tilewise.chem import excitations, fitting, wick
from tilewise.chem.amplitudes import orders
from tilewise.chem.generated import correction_edge, highest_rank, slice_edge
from tilewise.chem.hamiltonian import Indices
from tilewise.chem.host import in_bytes, memory_of, require_host_memory
from tilewise.chem.iteration import Scheme
from tilewise.chem.manifolds import Manifold
from tilewise.chem.orbitals import Space
from tilewise.chem.problem import Problem
from tilewise.chem.ranks import from_all_ranks, from_each_rank, ranks_on_a_node
from tilewise.chem.request import Request
from tilewise.chem.sectors import BETA, pair_labels
from tilewise.chem.triples import triples_elements
from tilewise.errors import TooLargeError

# How many arrays the size of the doubles each stage holds at its peak, the integrals' included.
# DIIS adds two for each step that it combines.
_ITERATION = 14
_DERIVATIVE = 24
_RESPONSE = 34
_TRIPLES = 6
# The same for the highest amplitudes of a generated method: packed arrays, and unpacked slices.
_PACKED = 6
_SLICES = 5


def require(
    problem: Problem, request: Request, manifold: Manifold | None, device: str, scheme: Scheme
) -> tuple[int, Scheme]:
    """The bytes that each rank will need on its device, and a scheme whose history fits."""

    def peak(history: int) -> int:
        needed = _peak(problem, replace(request, roots=0), device, history)
        if manifold is not None:
            states = replace(request, triples=False)
            needed = max(needed, _peak(manifold.problem, states, device, history))
        if request.method:
            needed += _generated(problem, request.method, device, history)
        return needed

    whole, lean, neighbours = peak(2 * scheme.diis_size), peak(0), ranks_on_a_node()
    installed = math.inf if device == "cpu" else memory_of(device) or math.inf
    on_host = any(from_all_ranks(whole > installed))
    integrals, what = problem.hamiltonian.two_electron, "the integrals and the amplitudes"
    hint = "; try the point group, a frozen core, density fitting or more nodes"

    def check() -> None:
        if lean > installed:
            sizes = f"{in_bytes(lean)}, and {device} has {in_bytes(installed)}"
            raise TooLargeError(f"{what} need {sizes}{hint}")
        if device == "cpu" or on_host:
            copies = 1 if _is_mapped(integrals) else neighbours
            rank = max(request.method.residuals) if request.method else 2
            history = int(8 * (2 * scheme.diis_size + 4) * _kept(problem, rank) / tw.world().size)
            held = neighbours * (history if on_host else whole) + copies * integrals.nbytes
            require_host_memory(held, what, hint + ", or a smaller diis_size")

    from_each_rank(check)
    return lean if on_host else whole, replace(scheme, history_on_host=on_host)


def _is_mapped(array: object) -> bool:
    """Whether it lies in a mapped file, whose pages the ranks of a machine share."""
    return _is_mapped(array.base) if isinstance(array, np.ndarray) else isinstance(array, mmap.mmap)


def _peak(problem: Problem, request: Request, device: str, history: int) -> int:
    hamiltonian, (o, v), ranks = problem.hamiltonian, problem.spaces, tw.world().size
    if not (o and v):
        return 0
    oo, ov, vv = _pairs(o, o), _pairs(o, v), _pairs(v, v)
    doubles, ovvv, order = oo @ vv, int(ov @ vv), int(np.count_nonzero(ov))
    small = int(6 * (oo @ ov) + 4 * (oo @ oo))
    if hamiltonian.fitted:
        factors = len(hamiltonian.two_electron) * (len(o) + len(v)) ** 2 / order
        slices = min(fitting.most_elements(device), int(vv @ vv))
        ladder, ovvv = 1.5 * factors + 4 * slices, min(ovvv, 32 * 32 * len(v) ** 2 + slices)
    else:
        ladder = int(vv @ vv) / (2 if problem.closed else 4)
    arrays = _RESPONSE if request.frequencies else _DERIVATIVE if request.density else _ITERATION
    arrays += math.ceil(history * _kept(problem, 2) / max(int(doubles), 1))
    if request.roots:
        # Beside the basis and its products: the roots of all sectors, and the search for more.
        vectors = 2 * excitations.subspace_size(request.roots) + 3 * request.roots + 2 * order
        share = {"ip": 2 / len(v), "ea": 2 / len(o)}.get(request.kind, 1)
        arrays = max(arrays, _DERIVATIVE + math.ceil(share * vectors))
        small += 4 * (len(o) * len(v)) ** 2 * ranks  # the estimates that start the search
    # A product may gather a copy of <ia|bc>, and set-up holds one while it rotates them.
    peak = (ladder + small + 2 * ovvv + arrays * doubles) / ranks
    if request.triples:
        spread = small + ovvv + _TRIPLES * doubles + (factors if hamiltonian.fitted else 0)
        peak = max(peak, spread / ranks + triples_elements(problem, device))
    return int(8 * peak)


def _kept(problem: Problem, rank: int) -> int:
    """The elements of amplitudes as DIIS holds them. Packing stores some of them twice."""
    if rank < 3 and not problem.is_large(2):
        return problem.elements(2)
    return math.ceil(1.2 * problem.elements(rank) / orders(rank, problem.closed))


def _generated(problem: Problem, method: wick.Method, device: str, history: int) -> int:
    """Beside CCSD's: each block of the integrals, bare and dressed, and the highest amplitudes."""
    (o, v), order, top = problem.spaces, problem.group.order, highest_rank(method)
    if not (o and v):
        return 0
    solved = history * _kept(problem, max(method.residuals)) + _PACKED * _kept(problem, top)
    passing = _SLICES * problem.elements(top) * slice_edge(problem, top, device) // len(o)
    if method.correction:
        rank = method.correction.rank
        share = (correction_edge(problem, rank) / len(o)) ** rank
        passing = max(passing, problem.elements(top) + int(6 * share * problem.elements(rank)))
    integrals = 3 * (len(o) + len(v)) ** 4 // (order if problem.closed else 2 * order)
    return 8 * (integrals + solved + passing) // tw.world().size


def _pairs(p: Space, q: Space) -> Indices:
    """How many pairs have each label."""
    labels = pair_labels(p.labels[:, None], q.labels).ravel()
    return np.bincount(labels, minlength=3 * BETA)[: 3 * BETA]  # which leaves out a ghost's
