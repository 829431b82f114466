"""Densities and polarisabilities against PySCF, finite differences and determinant algebra."""

from dataclasses import replace

import numpy as np
import pytest

from chem.molecules import fitted_water, load, model
from tilewise import chem


@pytest.mark.filterwarnings("ignore:.*not a Hartree-Fock")
@pytest.mark.parametrize(("counts", "unrestricted"), [((2, 2), False), ((2, 1), True)])
def test_against_the_space_of_determinants(counts, unrestricted):
    hamiltonian, oracle = model(counts, 4, seed=1, unrestricted=unrestricted)
    result = chem.ccsd(hamiltonian, frequencies=[0, 0.4])
    density = oracle.density() if unrestricted else oracle.density().sum(axis=0)
    expected = [oracle.polarizability(hamiltonian.dipole, omega) for omega in (0, 0.4)]
    assert result.converged
    np.testing.assert_allclose(result.density, density, atol=1e-7)
    np.testing.assert_allclose(result.polarizabilities, expected, atol=1e-5)


def test_the_density_with_irreps_and_a_frozen_core(tuned_device):
    water, expected = fitted_water()
    result = chem.ccsd(water, density=True, frozen=1, device=tuned_device)
    np.testing.assert_allclose(result.density, expected["density"], atol=1e-7)
    # Λ is T to first order.
    assert (result.l2["i,j,a,b"] - result.t2["i,j,a,b"]).norm() < 0.05 * result.t2["i,j,a,b"].norm()


@pytest.mark.filterwarnings("ignore:.*not a Hartree-Fock")
def test_the_static_polarizability_is_the_curvature_of_the_energy(tuned_device):
    water, _ = fitted_water()
    # With its axes turned, one of them has parts in two irreps.
    x, y, z = water.dipole
    water = replace(water, dipole=np.array([0 * x, 0.6 * y + 0.8 * z, 0 * x]))
    alpha = chem.ccsd(water, frequencies=0, device=tuned_device).polarizabilities[0]

    def energy(field):
        h = water.one_electron + field * water.dipole[1]
        changed = replace(water, one_electron=h, irreps=None, occupied=range(1, 6))
        return chem.ccsd(changed, tolerance=1e-11).e_total

    curvature = (energy(5e-4) + energy(-5e-4) - 2 * energy(0)) / 5e-4**2
    np.testing.assert_allclose(alpha, np.diag([0, -curvature, 0]), atol=1e-4)


def test_nothing_to_correlate():
    assert chem.ccsd(load("helium"), density=True).density.tolist() == [[2]]
