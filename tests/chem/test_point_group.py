"""Labels in either numbering are used, and labels that the integrals contradict are not."""

from dataclasses import replace

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import ENERGIES, assert_energies, fitted_water, load
from tilewise import chem
from tilewise.chem.hamiltonian import pair_index
from tilewise.chem.point_group import point_group

# PySCF's number for each of Molpro's irreps of D2h.
FROM_MOLPRO = np.array([-1, 0, 7, 6, 1, 5, 2, 3, 4])


@pytest.mark.filterwarnings("error")
def test_numberings():
    nitrogen = load("n2_ccpvdz")
    pyscf = FROM_MOLPRO[nitrogen.irreps]
    for labels, first in [(nitrogen.irreps, 1), (pyscf, 0), (pyscf + 10 * (pyscf == 1), 0)]:
        group = point_group(replace(nitrogen, irreps=labels))
        assert (group.order, group.first) == (8, first)


def test_swapped_labels_change_no_energy():
    water = load("water_stretched")
    labels = list(water.irreps)
    labels[1], labels[2] = labels[2], labels[1]
    with pytest.warns(UserWarning, match=r"ORBSYM.* forbid the integral h\(\d+,\d+\)"):
        result = chem.ccsd(replace(water, irreps=labels), triples=True, frozen=1)
    assert_energies(result, ENERGIES["water_stretched"])


def test_a_single_forbidden_integral_is_found_and_named():
    water = load("water_stretched")
    odd, integrals = np.flatnonzero(np.array(water.irreps) > 1)[-1], water.two_electron.copy()
    integrals[pair_index(pair_index(odd, 0), 0)] = -1e-5
    with pytest.warns(UserWarning, match=rf"\({odd + 1},1\|1,1\), which is as large as 1.0e-05"):
        assert point_group(replace(water, two_electron=integrals)).order == 1


def test_fitted_integrals_are_checked_too():
    water, _ = fitted_water()
    assert point_group(water).order == 4
    noise = 1e-4 * np.random.default_rng(0).normal(size=water.two_electron.shape)
    with pytest.warns(UserWarning, match="part of the fitted integrals"):
        assert point_group(replace(water, two_electron=water.two_electron + noise)).order == 1


def test_labels_of_no_known_group():
    with pytest.warns(UserWarning, match="not irreps of D2h"):
        assert point_group(replace(load("h2"), irreps=[1, 9])).order == 1
    with pytest.raises(tw.InvalidError, match="each of 2 orbitals"):
        replace(load("h2"), irreps=["Ag", "B1u"])
