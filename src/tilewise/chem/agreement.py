"""One Hamiltonian for all ranks.

Ranks that each run their own SCF get orbitals that differ, by rounding or by a rotation among
degenerate ones. All then compute with the first rank's integrals, once each has checked that they
are its own in other orbitals.
"""

import numpy as np

import tilewise as tw
from tilewise.chem.determinant import MeanField, as_filling
from tilewise.chem.hamiltonian import Floats, Hamiltonian, digest, orbital_sets, pair_count
from tilewise.chem.ranks import from_each_rank, from_first_rank
from tilewise.errors import InvalidError

# A solvent's potential is only as converged as the SCF; the repulsion differs by rounding alone.
_SAME_POTENTIAL = 1e-6
_SAME_REPULSION = 1e-9


def common_hamiltonian(own: Hamiltonian) -> tuple[Hamiltonian, Floats | None]:
    """The first rank's Hamiltonian; and, if it is another, its orbitals over ``own``'s.

    Those are columns, with a matrix for each set of orbitals. Collective.
    """
    if tw.world().size == 1 or len(set(from_each_rank(lambda: _fingerprint(own)))) == 1:
        return own, None
    first, rank = from_first_rank(lambda: own), tw.world().rank
    rotations = from_each_rank(lambda: _checked_rotation(own, first, rank) if rank else None)
    return first, rotations[rank]


def _fingerprint(hamiltonian: Hamiltonian) -> bytes:
    parts = [
        value if isinstance(value, np.ndarray) else np.frombuffer(repr(value).encode(), np.uint8)
        for _, value in sorted(vars(hamiltonian).items())
    ]
    return digest(*parts).tobytes()


def _checked_rotation(own: Hamiltonian, first: Hamiltonian, rank: int) -> Floats:
    def require(same: object, what: str) -> None:
        if not same:
            raise InvalidError(
                f"ranks 0 and {rank} have different Hamiltonians: {what} differ. All ranks work on "
                "one calculation, so read one file or make one mean field on all; for a "
                "calculation on each rank, use tw.options(comm=None)"
            )

    require(_sizes(own) == _sizes(first), "the numbers of electrons, orbitals or integrals")
    n, sets = own.orbitals, orbital_sets(own)
    u = identity = np.broadcast_to(np.eye(n), (sets, n, n))
    if own.coefficients is not None and first.coefficients is not None:
        require(own.coefficients.shape == first.coefficients.shape, "the basis sets")
        u = own.coefficients.swapaxes(1, 2) @ first.coefficients
        require(np.abs(u.swapaxes(1, 2) @ u - identity).max() < _SAME_POTENTIAL, "the basis sets")
    back = u.swapaxes(1, 2)
    for what, mine, theirs in [
        ("the one-electron integrals", MeanField(own).h, MeanField(first).h),
        ("the dipoles", _dipole(own), _dipole(first)),
    ]:
        require(np.abs(back @ mine @ u - theirs).max() < _SAME_POTENTIAL, what)
    # Every integral has a part in the repulsion of a random density.
    density = np.random.default_rng(0).normal(size=(sets, n, n)) / n
    x, y = _repulsion_of(own, u @ density @ back), _repulsion_of(first, density)
    require(abs(x - y) < _SAME_REPULSION * max(1.0, abs(y)), "the repulsion integrals")
    require(abs(_energy(own) - _energy(first)) < _SAME_POTENTIAL, "the reference energies")
    return np.asarray(u)


def _sizes(hamiltonian: Hamiltonian) -> tuple[int, ...]:
    shapes = *hamiltonian.one_electron.shape, *hamiltonian.two_electron.shape
    return hamiltonian.electrons, hamiltonian.spin, hamiltonian.crossed is None, *shapes


def _dipole(hamiltonian: Hamiltonian) -> Floats:
    n = hamiltonian.orbitals
    dipole = np.zeros((3, n, n)) if hamiltonian.dipole is None else hamiltonian.dipole
    return dipole.reshape(3, -1, n, n)


def _energy(hamiltonian: Hamiltonian) -> float:
    if hamiltonian.occupied is None:
        return hamiltonian.core_energy
    return MeanField(hamiltonian).determinant(as_filling(hamiltonian.occupied, hamiltonian)).energy


def _repulsion_of(hamiltonian: Hamiltonian, density: Floats) -> float:
    """Σ D[p,q] (pq|rs) D[r,s]."""
    (p, q), turned = np.tril_indices(hamiltonian.orbitals), density.swapaxes(1, 2)
    even = ((density + turned)[:, p, q] * np.where(p == q, 0.5, 1)).ravel()
    odd = (density - turned)[:, p, q].ravel()
    packed, crossed = hamiltonian.two_electron, hamiltonian.crossed
    if hamiltonian.fitted:
        return float(np.square(packed @ even).sum())
    if crossed is None:
        return _quadratic_form(packed, even)
    return (_quadratic_form(packed + crossed, even) + _quadratic_form(packed - crossed, odd)) / 2


def _quadratic_form(triangle: Floats, x: Floats) -> float:
    rows = (triangle[pair_count(k) : pair_count(k + 1)] for k in range(len(x)))
    return float(sum(x[k] * (2 * row @ x[: k + 1] - row[k] * x[k]) for k, row in enumerate(rows)))
