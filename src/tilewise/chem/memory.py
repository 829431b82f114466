"""The memory that a calculation will need, worked out before it starts."""

import mmap

import numpy as np

import tilewise as tw
from tilewise.chem import excitations, fitting
from tilewise.chem.hamiltonian import Indices
from tilewise.chem.host import in_bytes, memory_of, ranks_on_a_node, require_host_memory
from tilewise.chem.orbitals import Space
from tilewise.chem.problem import Problem
from tilewise.chem.sectors import BETA, pair_labels
from tilewise.chem.triples import slicing
from tilewise.errors import TooLargeError

# How many arrays the size of the doubles each stage holds at its peak, the integrals' included.
_ITERATION = 34
_DERIVATIVE = 40
_RESPONSE = 50
_TRIPLES = 10
_SLICES = 12


def require(problem: Problem, device: str) -> int:
    """The bytes that each rank will need on its device, unless they cannot fit."""
    needed, what = _peak(problem, device), "the integrals and the amplitudes"
    hint = "; try the point group, a frozen core, density fitting or more nodes"
    if device == "cpu":
        integrals, ranks = problem.hamiltonian.two_electron, ranks_on_a_node()
        copies = 1 if _is_mapped(integrals) else ranks
        require_host_memory(ranks * needed + copies * integrals.nbytes, what, hint)
    elif (installed := memory_of(device)) is not None and needed > installed:
        sizes = f"{in_bytes(needed)}, and {device} has {in_bytes(installed)}"
        raise TooLargeError(f"{what} need {sizes}{hint}")
    return needed


def _is_mapped(array: object) -> bool:
    """Whether it lies in a mapped file, whose pages the ranks of a machine share."""
    return _is_mapped(array.base) if isinstance(array, np.ndarray) else isinstance(array, mmap.mmap)


def _peak(problem: Problem, device: str) -> int:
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
        ladder = int(vv @ vv) / (2 if problem.reference.closed else 4)
    arrays = _RESPONSE if problem.frequencies else _DERIVATIVE if problem.density else _ITERATION
    if problem.roots:
        states = excitations.followed_states(problem.roots)
        arrays = max(arrays, _DERIVATIVE + 2 * excitations.subspace_size(states) + 3 * states)
        small += 4 * (len(o) * len(v)) ** 2 * ranks  # the estimates that start the search
    # A product may gather a copy of <ia|bc>, and set-up holds one while it rotates them.
    peak = (ladder + small + 2 * ovvv + arrays * doubles) / ranks
    if problem.triples:
        triples = slicing(o, v, device)
        # Each rank has the operands of (T) to itself, and those of its disconnected term dense.
        dense = (len(o) * len(v)) ** 2
        own = (
            ovvv + 2 * doubles + 2 * dense if triples.charged else len(o) * len(v) ** 3 + 5 * dense
        )
        spread = small + 2 * ovvv + _TRIPLES * doubles
        peak = max(peak, spread / ranks + own + _SLICES * triples.elements)
    return int(8 * peak)


def _pairs(p: Space, q: Space) -> Indices:
    """How many pairs have each label."""
    return np.bincount(pair_labels(p.labels[:, None], q.labels).ravel(), minlength=3 * BETA)
