"""Excitation energies against PySCF's, where possible from its whole matrix."""

from dataclasses import replace

import pytest

import tilewise as tw
from chem.molecules import ENERGIES, SINGLETS, load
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


@pytest.mark.parametrize(
    ("name", "roots"), [("neon", 9), ("n2_stretched", 4), ("n2_stretched", 12)]
)
def test_no_partner_or_double_excitation_hides_in_a_file_without_labels(name, roots):
    assert check(name, roots, irreps=None).excitation_irreps == ()


def test_roots_that_do_not_converge_are_reported(monkeypatch):
    monkeypatch.setattr(chem.excitations, "_ROUGH_RESIDUAL", 1e-30)
    assert chem.ccsd(load("h2o_sto3g"), roots=1, max_iterations=15, strict=False).unconverged == (
        "EOM",
    )


def test_an_open_shell_has_no_singlets():
    with pytest.raises(tw.InvalidError, match="closed shell"):
        chem.ccsd(load("methylene_rohf"), roots=1)
