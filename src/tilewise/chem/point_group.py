"""The orbitals' irreps, once the integrals have confirmed them.

D2h and its subgroups are products of Z2, so an irrep is up to three bits, and a product is an XOR.
PySCF's numbers are such bits, and so are Molpro's, less one.
"""

import warnings
from itertools import product
from typing import NamedTuple

import numpy as np

from tilewise.chem.hamiltonian import Floats, Hamiltonian, Indices, orbital_sets, pair_count
from tilewise.chem.host import in_threads

# Dropping integrals this small moves the ground state at second order, and a root by about as much.
FORBIDDEN = 1e-7
# Directions of the fitting basis that add less than this to any integral are dropped.
_EMPTY = 1e-13


class PointGroup(NamedTuple):
    irreps: Indices  # of each spin orbital, as bits
    first: int = 1  # the source's number for the totally symmetric irrep

    @property
    def order(self) -> int:
        """The number of irreps that products of two orbitals reach."""
        present = np.unique(self.irreps)
        return len(np.unique(present[:, None] ^ present))


def point_group(hamiltonian: Hamiltonian) -> PointGroup:
    """The trivial group, unless the Hamiltonian has labels and its integrals obey them."""
    n = hamiltonian.orbitals
    labels = np.broadcast_to(0 if hamiltonian.irreps is None else hamiltonian.irreps, (2, n))
    if (labels == labels.flat[0]).all():
        return PointGroup(np.zeros(2 * n, np.int64))
    faults = []
    # PySCF adds tens to the irreps of atoms and linear molecules.
    for irreps, first in ((labels - 1, 1), (labels % 10, 0)):
        if irreps.min() >= 0 and irreps.max() < 8:
            faults.append(_largest_forbidden(hamiltonian, irreps[: orbital_sets(hamiltonian)]))
            if faults[-1][0] <= FORBIDDEN:
                return PointGroup(irreps.ravel(), first)
    cause = "are not irreps of D2h or a subgroup"
    if faults:
        cause = "forbid {1}, which is as large as {0:.1e}".format(*min(faults))
    message = f"the symmetry labels (ORBSYM) {cause}; the point group is not used"
    warnings.warn(message, stacklevel=3)
    return PointGroup(np.zeros(2 * n, np.int64))


def fitting_basis(hamiltonian: Hamiltonian, irreps: Indices) -> tuple[Floats, Indices]:
    """Orthonormal combinations of the fitting functions, in rows, and the irrep of each."""
    sectors = _fitting_sectors(hamiltonian, irreps.reshape(2, -1)[: orbital_sets(hamiltonian)])
    rows = np.vstack([vectors.T for _, vectors in sectors.values()])
    return rows, np.repeat(list(sectors), [len(weights) for weights, _ in sectors.values()])


def _pair_irreps(irreps: Indices) -> Indices:
    p, q = np.tril_indices(irreps.shape[1])
    return (irreps[:, p] ^ irreps[:, q]).ravel()


def _largest_forbidden(hamiltonian: Hamiltonian, irreps: Indices) -> tuple[float, str]:
    """The size and the name of the integral that contradicts the labels most."""
    n, pairs = hamiltonian.orbitals, _pair_irreps(irreps)
    p, q = np.tril_indices(n)

    def named(pair: int) -> str:
        return f"{p[pair % len(p)] + 1},{q[pair % len(p)] + 1}"

    one_electron = np.abs(hamiltonian.one_electron)
    if hamiltonian.spin_potential is not None:
        one_electron = one_electron + np.abs(hamiltonian.spin_potential)
    h = one_electron[..., p, q].ravel() * (pairs != 0)
    if h.max() > FORBIDDEN:
        return float(h.max()), f"the integral h({named(int(h.argmax()))})"
    if hamiltonian.fitted:
        roots = [v * np.sqrt(w) for w, v in _fitting_sectors(hamiltonian, irreps).values()]
        overlaps = [
            np.abs(x.T @ y).max(initial=0.0) for k, x in enumerate(roots) for y in roots[:k]
        ]
        return float(max(overlaps, default=0.0)), "a part of the fitted integrals"

    differs = (pairs != np.arange(8)[:, None]).astype(float)
    triangles = [x for x in (hamiltonian.two_electron, hamiltonian.crossed) if x is not None]

    def worst(rows: range) -> tuple[float, int, int]:
        found = (0.0, 0, 0)
        for triangle, pq in product(triangles, rows):
            row = triangle[pair_count(pq) : pair_count(pq + 1)] * differs[pairs[pq], : pq + 1]
            if max(row.max(), -row.min()) > FORBIDDEN:
                rs = int(np.abs(row).argmax())
                found = max(found, (abs(float(row[rs])), pq, rs))
        return found

    size, pq, rs = max(in_threads(worst, len(pairs), len(pairs) // 2))
    return size, f"the integral ({named(pq)}|{named(rs)})"


def _fitting_sectors(hamiltonian: Hamiltonian, irreps: Indices) -> dict[int, tuple[Floats, Floats]]:
    """For each irrep, the eigenvalues and vectors of B Bᵀ over the pairs of that irrep.

    No program adapts its fitting functions to the point group, but if the integrals obey it, the
    vectors of different irreps are orthogonal.
    """
    pairs, sectors = _pair_irreps(irreps), {}
    for irrep in np.unique(pairs).tolist():
        factors = hamiltonian.two_electron[:, pairs == irrep]
        weights, vectors = np.linalg.eigh(factors @ factors.T)
        kept = weights > _EMPTY * max(1.0, weights.max(initial=0.0))
        sectors[irrep] = weights[kept], vectors[:, kept]
    return sectors
