"""Energies against PySCF's, and against algebra in the space of determinants."""

import numpy as np
import pytest

import tilewise as tw
from chem import determinants
from chem.molecules import (
    ENERGIES,
    from_full,
    full_repulsion,
    load,
    mixing,
    tilted,
    transformed,
)
from tilewise import chem
from tilewise.chem import triples

PARTS = ("e_hf", "e_mp2", "e_ccsd", "e_triples")
LARGER = ["h2o_ccpvdz", "n2_ccpvdz"]


def assert_energies(result, expected):
    assert result.converged
    found = {part: getattr(result, part) for part in PARTS}
    assert found == pytest.approx({part: expected[part] for part in PARTS}, abs=1e-8, rel=0)
    total = expected["e_hf"] + expected["e_ccsd"] + expected["e_triples"]
    assert result.e_total == pytest.approx(total, abs=1e-8, rel=0)


def check(name, device, hamiltonian=None):
    frozen = ENERGIES[name]["frozen"]
    result = chem.ccsd(hamiltonian or load(name), triples=True, frozen=frozen, device=device)
    assert_energies(result, ENERGIES[name])
    return result


def test_water_on_every_device(device):
    result = check("h2o_sto3g", device)
    assert result.device == result.t1.device == result.t2.device == device


@pytest.mark.parametrize("name", LARGER)
def test_larger_molecules(name, tuned_device):
    assert check(name, tuned_device).iterations <= 20


@pytest.mark.parametrize("name", sorted(set(ENERGIES) - {"h2o_sto3g", *LARGER}))
def test_frozen_cores_stretched_bonds_and_empty_spaces(name):
    check(name, "cpu")


@pytest.mark.parametrize("name", ["h2o_sto3g", "water_stretched"])
def test_shuffled_noncanonical_orbitals(name, tuned_device):
    rng, original = np.random.default_rng(0), load(name)
    u = mixing(original, rng)[:, rng.permutation(original.orbitals)]
    hamiltonian = transformed(original, u)
    result = check(name, tuned_device, hamiltonian)

    # The amplitudes belong to ``result.orbitals``: together they give the energy again.
    t1, t2 = result.t1.to_numpy(), result.t2.to_numpy()
    o = len(t1)
    ovov = full_repulsion(transformed(hamiltonian, result.orbitals))[:o, o:, :o, o:]
    tau = t2 + np.einsum("ia,jb->ijab", t1, t1)
    energy = np.einsum("iajb,ijab->", 2 * ovov - ovov.swapaxes(1, 3), tau)
    assert energy == pytest.approx(result.e_ccsd, abs=1e-8)


def test_a_reference_that_is_not_hartree_fock():
    water, kept = load("h2o_sto3g"), [1, 2, 3, 5, 6]
    eri = full_repulsion(water)
    # Five of water's orbitals, in the field of the two that are left out.
    h = water.one_electron + sum(2 * eri[i, i] - eri[i, :, i] for i in (0, 4))
    small = from_full(6, h[np.ix_(kept, kept)], eri[np.ix_(kept, kept, kept, kept)])
    small = tilted(small, np.random.default_rng(4), angle=0.05)
    with pytest.warns(UserWarning, match="not a Hartree-Fock"):
        result = chem.ccsd(small, triples=True, occupied=[1, 2, 3])
    assert_energies(result, determinants.energies(small))


@pytest.mark.parametrize("edge", [1, 2, 5])
def test_triples_do_not_depend_on_the_slices(edge, monkeypatch, tuned_device):
    monkeypatch.setattr(triples, "_tile_edge", lambda *_, **__: edge)
    check("h2o_sto3g", tuned_device)


def test_electrons_that_do_not_interact():
    result = chem.ccsd(from_full(2, np.diag([-1.0, 1.0]), np.zeros((2,) * 4)), triples=True)
    assert result.converged
    assert (result.e_hf, result.e_ccsd, result.e_triples) == (-2, 0, 0)


def test_no_gap_is_refused():
    with pytest.raises(tw.InvalidError, match="same energy"):
        chem.ccsd(from_full(2, np.eye(2), np.zeros((2,) * 4)), occupied=[1])


def test_splitting_a_degenerate_shell_is_warned_of():
    with pytest.warns(UserWarning, match="splits a degenerate shell"):
        chem.ccsd(load("neon"), frozen=4)


def test_too_few_iterations_give_no_triples():
    result = chem.ccsd(load("h2o_sto3g"), triples=True, max_iterations=2)
    assert (result.converged, result.iterations, result.e_triples) == (False, 2, None)


def test_progress_and_repeatability():
    events = []
    result = chem.ccsd(load("h2o_sto3g"), triples=True, progress=events.append)
    assert events[0] == chem.Started(result.e_hf, (1, 2, 3, 4, 5), 0, 2, "cpu")
    iterations = [event for event in events if isinstance(event, chem.Iteration)]
    assert [event.number for event in iterations] == list(range(result.iterations + 1))
    assert (iterations[0].energy, iterations[-1].energy) == (result.e_mp2, result.e_ccsd)
    assert events[-1].done == events[-1].total

    again = chem.ccsd(load("h2o_sto3g"))
    assert (again.e_ccsd, again.e_triples) == (result.e_ccsd, None)


def test_the_device_follows_the_options():
    with tw.options(device="reference"):
        assert chem.ccsd(load("h2")).device == "reference"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frozen": 6}, "only 5 are occupied"),
        ({"frozen": -1}, "frozen must be"),
        ({"frozen": [1]}, "frozen must be"),
        ({"max_iterations": 0}, "max_iterations must be"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"device": "tpu"}, "unknown device"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tw.InvalidError, match=message):
        chem.ccsd(load("h2o_sto3g"), **arguments)


def test_a_path_is_not_a_hamiltonian():
    with pytest.raises(tw.InvalidError, match="read_fcidump"):
        chem.ccsd("FCIDUMP")
