"""The occupied orbitals are found wherever they stand, or asked for."""

from dataclasses import replace

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import (
    ENERGIES,
    OPEN_SHELLS,
    fock_matrix,
    from_full,
    load,
    mixing,
    tilted,
    transformed,
)
from tilewise.chem.occupation import reference_determinant


def reordered(hamiltonian, order, rotation=None, energies=False):
    """The Hamiltonian with its orbitals in that order, and the numbers of the occupied ones."""
    u = np.eye(hamiltonian.orbitals) if rotation is None else rotation
    levels = fock_matrix(hamiltonian).diagonal()[order] if energies else None
    occupied = tuple(np.flatnonzero(np.array(order) < hamiltonian.electrons // 2) + 1)
    return transformed(hamiltonian, u[:, order], levels), occupied


@pytest.mark.parametrize("name", ENERGIES)
def test_orbitals_in_order_of_energy(name):
    found = reference_determinant(load(name), None)
    assert found.numbers == tuple(range(1, load(name).electrons // 2 + 1))
    assert found.energy == pytest.approx(ENERGIES[name]["e_hf"], abs=1e-9)


@pytest.mark.parametrize("kind", ["canonical", "with energies", "mixed"])
@pytest.mark.parametrize("name", sorted(set(ENERGIES) - {"o2_singlet"}))
def test_shuffled_orbitals(name, kind):
    rng, original = np.random.default_rng(1), load(name)
    for _ in range(3):
        rotation = mixing(original, rng) if kind == "mixed" else None
        order = rng.permutation(original.orbitals)
        shuffled, occupied = reordered(original, order, rotation, kind == "with energies")
        assert reference_determinant(shuffled, None).numbers == occupied


@pytest.mark.parametrize("name", OPEN_SHELLS)
def test_open_shells_grouped_by_irrep(name):
    hamiltonian = load(name)
    if not hamiltonian.unrestricted:
        order = np.argsort(hamiltonian.irreps, kind="stable")
        hamiltonian = replace(transformed(hamiltonian, np.eye(len(order))[:, order]), spin=2)
    found = reference_determinant(hamiltonian, None)
    assert found.energy == pytest.approx(OPEN_SHELLS[name]["e_hf"], abs=1e-9)
    assert found.numbers[0] != (1, 2, 3, 4, 5)
    assert reference_determinant(hamiltonian, found.numbers).energy == found.energy
    with pytest.raises(tw.InvalidError, match=r"5 occupied alpha and \d beta"):
        reference_determinant(hamiltonian, found.numbers[0])


def test_an_excited_state_listed_first_is_passed_over():
    # By symmetry σu² is as stationary as σg².
    assert reference_determinant(reordered(load("h2"), [1, 0])[0], None).numbers == (2,)


def test_a_determinant_that_only_symmetry_makes_stationary_is_not_taken():
    # Both even orbitals filled is stationary whatever they are, and far above the ground state.
    sites = np.arange(4)
    waves = np.sin(np.outer(sites + 1, sites + 1) * np.pi / 5) * 0.4**0.5
    repulsion = np.zeros((4,) * 4)
    repulsion[sites, sites, sites, sites] = 2
    h = np.diag([0.2, 0, 0, 0.2]) - np.eye(4, k=1) - np.eye(4, k=-1)
    chain = transformed(from_full(4, h, repulsion), waves)
    with pytest.warns(UserWarning, match="not a Hartree-Fock"):
        assert (
            reference_determinant(chain, [1, 3]).gradient
            < 1e-12
            < reference_determinant(chain, [1, 2]).gradient
        )
    with pytest.raises(tw.InvalidError, match=r"--occupied 1,2$"):
        reference_determinant(chain, None)


def test_a_loosely_converged_field_is_accepted():
    loose = tilted(load("h2o_sto3g"), np.random.default_rng(2), angle=1e-5)
    assert reference_determinant(loose, None).numbers == (1, 2, 3, 4, 5)


def test_a_half_filled_degenerate_shell_needs_orbital_energies_or_a_choice():
    order = list(range(10))[::-1]
    oxygen, occupied = reordered(load("o2_singlet"), order)
    with pytest.raises(tw.InvalidError, match=r"ambiguous.*--occupied 3,4,5,6,7,8,9,10"):
        reference_determinant(oxygen, None)
    assert reference_determinant(oxygen, occupied).numbers == occupied
    oxygen, _ = reordered(load("o2_singlet"), order, energies=True)
    assert reference_determinant(oxygen, None).numbers == occupied


def test_other_orbitals_than_hartree_focks_need_a_choice():
    water = tilted(load("h2o_sto3g"), np.random.default_rng(3))
    with pytest.raises(tw.InvalidError, match=r"cannot tell.*--occupied 1,2,3,4,5$"):
        reference_determinant(water, None)
    with pytest.warns(UserWarning, match="not a Hartree-Fock solution"):
        assert reference_determinant(water, np.array([5, 4, 3, 2, 1])).numbers == (1, 2, 3, 4, 5)


@pytest.mark.parametrize(
    ("occupied", "message"),
    [
        ([0, 1, 2, 3, 4], "numbered from 1 to 7"),
        ([1, 2, 3, 4, 8], "orbital 8 does not exist"),
        ([1, 2, 3, 4, 4], "listed twice"),
        ([1, 2, 3], "need 5 occupied"),
        ([1.0, 2, 3, 4, 5], "must list orbital numbers"),
        (5, "must list orbital numbers"),
    ],
)
def test_bad_choices(occupied, message):
    with pytest.raises(tw.InvalidError, match=message):
        reference_determinant(load("h2o_sto3g"), occupied)
