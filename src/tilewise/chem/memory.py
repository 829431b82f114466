"""The memory that a calculation will need, worked out before it starts."""

import numpy as np

import tilewise as tw
from tilewise.chem import excitations, fitting
from tilewise.chem.hamiltonian import Hamiltonian, Indices
from tilewise.chem.host import in_bytes, memory_of, ranks_on_a_node, require_host_memory
from tilewise.chem.orbitals import Space
from tilewise.chem.sectors import BETA, pair_labels
from tilewise.chem.triples import Slicing
from tilewise.errors import TooLargeError

# How many arrays the size of the doubles each stage holds at its peak, the integrals' included.
_ITERATION = 34
_DERIVATIVE = 40
_RESPONSE = 50
_TRIPLES = 10
_SLICES = 12


def device_bytes(
    hamiltonian: Hamiltonian,
    spaces: tuple[Space, Space],
    closed: bool,
    triples: Slicing | None,
    roots: int,
    density: bool,
    response: bool,
) -> int:
    """The peak on each rank's device."""
    (o, v), ranks = spaces, tw.world().size
    oo, ov, vv = _pairs(o, o), _pairs(o, v), _pairs(v, v)
    doubles, ovvv, order = oo @ vv, ov @ vv, np.count_nonzero(ov)
    small = 6 * (oo @ ov) + 4 * (oo @ oo)
    if hamiltonian.fitted:
        factors = len(hamiltonian.two_electron) * (len(o) + len(v)) ** 2 / order
        ladder = 2 * factors + 2 * min(fitting.SLICE, int(vv @ vv))
    else:
        ladder = vv @ vv / (2 if closed else 4)
    arrays = _RESPONSE if response else _DERIVATIVE if density else _ITERATION
    if roots:
        states = excitations.followed_states(roots)
        arrays = max(arrays, _DERIVATIVE + 2 * excitations.subspace_size(states) + 3 * states)
        small += 4 * (len(o) * len(v)) ** 2 * ranks  # the estimates that start the search
    # A product may gather a copy of <ia|bc>, and set-up holds one while it rotates them.
    peak = (ladder + small + 2 * ovvv + arrays * doubles) / ranks
    if triples is not None:
        # Each rank has the operands of (T) to itself.
        own = (
            ovvv + 5 * doubles if triples.charged else len(o) * len(v) ** 2 * (len(v) + 5 * len(o))
        )
        spread = small + 2 * ovvv + _TRIPLES * doubles
        peak = max(peak, spread / ranks + own + _SLICES * triples.elements)
    return int(8 * peak)


def require_memory(needed: int, hamiltonian: Hamiltonian, device: str) -> None:
    """Refuse what cannot fit."""
    hint = "; try the point group, a frozen core, density fitting or more nodes"
    if device == "cpu":
        needed = ranks_on_a_node() * (needed + hamiltonian.two_electron.nbytes)
        require_host_memory(needed, "the integrals and the amplitudes", hint)
    elif (installed := memory_of(device)) is not None and needed > installed:
        raise TooLargeError(
            f"the integrals and the amplitudes need {in_bytes(needed)}, and {device} has "
            f"{in_bytes(installed)}{hint}"
        )


def _pairs(p: Space, q: Space) -> Indices:
    """How many pairs have each label."""
    return np.bincount(pair_labels(p.labels[:, None], q.labels).ravel(), minlength=3 * BETA)
