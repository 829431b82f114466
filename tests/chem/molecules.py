"""The test molecules, and ways to write them again that share no code with the reader."""

import gzip
import json
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from chem.determinants import Space
from tilewise.chem import Hamiltonian, read_fcidump

DATA = Path(__file__).parent / "data"
EXAMPLES = Path(__file__).parents[2] / "examples" / "molecules"
WATER = EXAMPLES / "h2o_sto3g.fcidump.gz"

# PySCF's energies for each molecule, by the names of the result's attributes.
_FIGURES = json.loads((DATA / "energies.json").read_text())
_EXAMPLES = json.loads((EXAMPLES / "reference.json").read_text())["cases"]
OPEN_SHELLS = _FIGURES["open_shells"]
SINGLETS = _FIGURES["singlets"] | {name: x["eom_ee_singlets"] for name, x in _EXAMPLES.items()}
PARTS = ("e_hf", "e_mp2", "e_ccsd", "e_triples")
ENERGIES = _FIGURES["cases"] | {
    name: {
        "frozen": 0,
        "e_hf": case["e_hf"],
        "e_mp2": case["e_mp2_corr"],
        "e_ccsd": case["e_ccsd_corr"],
        "e_triples": case["e_t"],
    }
    for name, case in _EXAMPLES.items()
}


def path_of(name):
    own = DATA / f"{name}.fcidump.gz"
    return own if own.exists() else EXAMPLES / own.name


@cache
def load(name):
    return read_fcidump(path_of(name))


def fitted_water():
    """A density-fitted Hamiltonian, and PySCF's figures for it with one frozen orbital."""
    data = dict(np.load(DATA / "water_fitted.npz"))
    integrals = data["one_electron"], data["two_electron"], float(data["core_energy"])
    return Hamiltonian(10, *integrals, irreps=data["irreps"], dipole=data["dipole"]), data


def assert_energies(result, expected):
    assert result.converged
    found = {part: getattr(result, part) for part in PARTS}
    assert found == pytest.approx({part: float(expected[part]) for part in PARTS}, abs=1e-8, rel=0)
    total = float(expected["e_hf"] + expected["e_ccsd"] + expected["e_triples"])
    assert result.e_total == pytest.approx(total, abs=1e-8, rel=0)


def text_of(path):
    return gzip.decompress(path.read_bytes()).decode()


def full_repulsion(hamiltonian):
    """(pq|rs) with all four indices."""

    def unpack(packed, n):
        square = np.empty((n, n, *packed.shape[1:]))
        p, q = np.tril_indices(n)
        square[p, q] = square[q, p] = packed
        return square

    n = hamiltonian.orbitals
    pairs = unpack(hamiltonian.two_electron, n * (n + 1) // 2)
    return unpack(unpack(pairs, n).transpose(2, 0, 1), n)


def from_full(electrons, h, eri, core_energy=0.0, orbital_energies=None):
    p, q = np.tril_indices(len(h))
    packed = eri[p, q][:, p, q][np.tril_indices(len(p))]
    return Hamiltonian(electrons, h, packed, core_energy, orbital_energies=orbital_energies)


def model(counts, n, seed, unrestricted=False, fitted=False, fourfold=False):
    """Random integrals with a gap, as a Hamiltonian and as the oracle's ``Space``.

    The reference fills the first orbitals, which are neither Hartree-Fock's nor canonical.
    """
    rng, sets = np.random.default_rng(seed), 1 + unrestricted

    def symmetric(*shape):
        x = rng.normal(size=(*shape, n, n))
        return x + x.swapaxes(-1, -2)

    h, factors = np.diag(1.5 * np.arange(n)) + 0.03 * symmetric(sets), 0.05 * symmetric(9, sets)
    p, q = np.tril_indices(n)
    packed = factors[..., p, q].reshape(9, -1)
    dipole = symmetric(3, sets)
    eri, lower = np.einsum("lspq,ltrw->stpqrw", factors, factors), np.tril_indices(packed.shape[1])
    direct, crossed = (packed.T @ packed)[lower], None
    if fourfold:
        odd = 0.05 * rng.normal(size=(9, sets, n, n))
        odd -= odd.swapaxes(-1, -2)
        eri -= np.einsum("lspq,ltrw->stpqrw", odd, odd)
        odd = odd[..., p, q].reshape(9, -1)
        direct, crossed = (direct + sign * (odd.T @ odd)[lower] for sign in (-1, 1))
    hamiltonian = Hamiltonian(
        sum(counts),
        h if unrestricted else h[0],
        packed if fitted else direct,
        spin=counts[0] - counts[1],
        occupied=[range(1, count + 1) for count in counts],
        dipole=dipole if unrestricted else dipole[:, 0],
        crossed=crossed,
    )
    return hamiltonian, Space(counts, h, eri)


def transformed(hamiltonian, u, orbital_energies=None):
    """The same Hamiltonian over the orbitals in the columns of ``u``."""
    eri = full_repulsion(hamiltonian)
    for _ in range(4):
        eri = np.tensordot(eri, u, (0, 0))
    h = u.T @ hamiltonian.one_electron @ u
    return from_full(
        hamiltonian.electrons, h, eri, hamiltonian.core_energy, orbital_energies=orbital_energies
    )


def fock_matrix(hamiltonian):
    """With the first orbitals occupied."""
    o, eri = slice(hamiltonian.electrons // 2), full_repulsion(hamiltonian)
    coulomb, exchange = np.einsum("iipq->pq", eri[o, o]), np.einsum("ipiq->pq", eri[o, :, o])
    return hamiltonian.one_electron + 2 * coulomb - exchange


def mixing(hamiltonian, rng):
    """A random rotation among the occupied orbitals, and another among the virtual ones."""
    n, o = hamiltonian.orbitals, hamiltonian.electrons // 2
    u = np.zeros((n, n))
    for space, size in ((slice(o), o), (slice(o, n), n - o)):
        u[space, space] = np.linalg.qr(rng.normal(size=(size, size)))[0]
    return u


def tilted(hamiltonian, rng, angle=0.03):
    """Orbitals that are not Hartree-Fock's: the occupied ones take in some virtual character."""
    n = hamiltonian.orbitals
    return transformed(hamiltonian, np.linalg.qr(np.eye(n) + angle * rng.normal(size=(n, n)))[0])
