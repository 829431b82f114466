"""Excitation energies against PySCF's, where possible from its whole matrix."""

from dataclasses import replace
from functools import partial

import pytest

import tilewise as tw
from chem.molecules import ENERGIES, SINGLETS, load, model
from tilewise import chem


def check(name, roots, device="cpu", **changes):
    hamiltonian, frozen = replace(load(name), **changes), ENERGIES[name]["frozen"]
    result = chem.ccsd(hamiltonian, roots=roots, frozen=frozen, device=device)
    assert result.converged
    assert result.excitations == pytest.approx(SINGLETS[name][:roots], abs=1e-6, rel=0)
    return result


def test_water(tuned_device):
    # B1, A2 and A1, as Molpro numbers them.
    assert check("h2o_ccpvdz", 3, tuned_device).excitation_irreps == (2, 4, 1)


def test_all_states_of_a_tiny_space():
    assert check("h2", 2).excitation_irreps == (5, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "roots"), [("neon", 9), ("n2_stretched", 4), ("n2_stretched", 12)]
)
def test_no_partner_or_double_excitation_hides_in_a_file_without_labels(name, roots):
    assert check(name, roots, irreps=None).excitation_irreps == ()


def test_roots_that_do_not_converge_are_reported(monkeypatch):
    monkeypatch.setattr(chem.excitations, "davidson", partial(davidson_within, 2))
    assert chem.ccsd(load("h2o_sto3g"), roots=1, strict=False).unconverged == ("EOM",)


def davidson_within(limit, *arguments, **options):
    return tw.solvers.davidson(*arguments, **options | {"max_iterations": limit})


@pytest.mark.filterwarnings("ignore:.*not a Hartree-Fock")
@pytest.mark.parametrize(
    ("counts", "states"), [((2, 2), "singlet"), ((2, 2), "ee"), ((2, 1), "ee")]
)
def test_roots_and_oscillator_strengths_against_the_space_of_determinants(counts, states):
    hamiltonian, oracle = model(counts, 4, seed=2, unrestricted=counts[0] > counts[1])
    omegas, strengths = oracle.spectrum(hamiltonian.dipole)
    kept = abs(strengths) > 1e-12 if states == "singlet" else slice(None)
    found = chem.ccsd(hamiltonian, roots=4, states=states, density=True).states
    assert [x.energy for x in found] == pytest.approx(omegas[kept][:4], abs=1e-6)
    assert [x.oscillator_strength for x in found] == pytest.approx(strengths[kept][:4], abs=2e-5)


def test_a_state_names_its_leading_amplitudes():
    (state,) = chem.ccsd(load("h2o_sto3g"), roots=1, states="ip").states
    assert (state.r1.shape, state.r2.shape) == ((5,), (5, 5, 2))
    assert state.leading[0][:2] == ((5,), ()) and state.leading[0][2] > 0.9


def test_an_open_shell_has_no_singlets():
    with pytest.raises(tw.InvalidError, match="closed shell"):
        chem.ccsd(load("methylene_rohf"), roots=1)
