"""Energies against PySCF's, and against algebra in the space of determinants."""

from dataclasses import replace

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import (
    ENERGIES,
    OPEN_SHELLS,
    assert_energies,
    fitted_water,
    from_full,
    full_repulsion,
    load,
    mixing,
    model,
    transformed,
)
from support.cuda_offline import require_nvrtc
from tilewise import chem
from tilewise.chem import fitting, host, memory
from tilewise.chem.triples import energy, slices

LARGER = ["h2o_ccpvdz", "n2_ccpvdz"]


def check(name, device, hamiltonian=None):
    expected = (ENERGIES | OPEN_SHELLS)[name]
    frozen = expected["frozen"]
    result = chem.ccsd(hamiltonian or load(name), triples=True, frozen=frozen, device=device)
    assert_energies(result, expected)
    return result


@pytest.mark.slow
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


@pytest.mark.parametrize("name", OPEN_SHELLS)
def test_open_shells(name, tuned_device):
    alpha, beta = check(name, tuned_device).occupied
    assert len(alpha) - len(beta) == load(name).spin


@pytest.mark.filterwarnings("ignore:.*not a Hartree-Fock")
@pytest.mark.parametrize(
    ("counts", "options"),
    [
        ((3, 3), {}),
        ((3, 2), {}),
        ((2, 3), {"unrestricted": True}),
        ((2, 2), {"unrestricted": True, "fitted": True}),
        ((3, 0), {}),
        ((1, 0), {}),
        ((5, 3), {"fitted": True}),
        ((3, 3), {"fourfold": True}),
        ((3, 2), {"fourfold": True, "unrestricted": True}),
    ],
)
def test_any_reference_against_the_space_of_determinants(counts, options):
    hamiltonian, oracle = model(counts, 5, seed=sum(counts), **options)
    assert_energies(chem.ccsd(hamiltonian, triples=True), oracle.energies())


@pytest.mark.parametrize("labelled", [True, False])
def test_density_fitting(labelled, tuned_device, monkeypatch):
    """In small slices, and with room for one tile of the three-virtual integrals in (T)."""
    monkeypatch.setattr(fitting, "_slices", lambda device: (10, 40))
    monkeypatch.setattr(slices, "tile_edge", lambda *_: 1)
    monkeypatch.setattr(slices, "_room", lambda *_: 1)
    water, expected = fitted_water()
    water = water if labelled else replace(water, irreps=None)
    assert_energies(chem.ccsd(water, triples=True, frozen=1, device=tuned_device), expected)


@pytest.mark.filterwarnings("ignore:.*not a Hartree-Fock")
@pytest.mark.parametrize(("counts", "states"), [((2, 1), "ee"), ((2, 2), "ea")])
def test_fitting_in_slices_keeps_the_rule_of_spin(counts, states, monkeypatch):
    monkeypatch.setattr(fitting, "_slices", lambda device: (10, 40))
    fitted, exact = (
        chem.ccsd(model(counts, 5, seed=1, fitted=x)[0], roots=1, states=states)
        for x in (True, False)
    )
    assert fitted.e_ccsd == pytest.approx(exact.e_ccsd, abs=1e-9)
    assert fitted.excitations == pytest.approx(exact.excitations, abs=1e-6)
    assert (fitted.states[0].r2.rule is None) == (exact.states[0].r2.rule is None)


@pytest.mark.parametrize("name", ["water_stretched", "hydroxyl_uhf"])
@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("edge", [1, 2, 3])
def test_triples_do_not_depend_on_the_slices(name, edge, labelled, monkeypatch, tuned_device):
    monkeypatch.setattr(slices, "tile_edge", lambda *_: edge)
    check(name, tuned_device, None if labelled else replace(load(name), irreps=None))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90a"])
def test_the_kernel_of_the_triples_compiles(architecture):
    require_nvrtc()
    assert tw.compute.cuda.compile_source(energy.cuda_source(), architecture=architecture)


def test_diis_moves_to_the_host_if_the_device_has_no_room(device, monkeypatch):
    if device == "cpu":
        pytest.skip("its history is on the host already")
    water, events = load("h2o_sto3g"), []
    chem.ccsd(water, device=device, progress=events.append)
    monkeypatch.setattr(memory, "memory_of", lambda device: events[0].memory - 1)
    result = chem.ccsd(water, device=device, progress=(later := []).append)
    assert later[0].memory < events[0].memory and result.t2.device == device
    assert result.e_ccsd == pytest.approx(ENERGIES["h2o_sto3g"]["e_ccsd"], abs=1e-8)


def test_the_point_group_saves_storage():
    plain = check("water_stretched", "cpu", replace(load("water_stretched"), irreps=None))
    labelled = check("water_stretched", "cpu")
    assert labelled.t2.nbytes < plain.t2.nbytes / 2
    assert labelled.t1_diagnostic == pytest.approx(plain.t1_diagnostic)
    assert plain.t1_diagnostic == pytest.approx(np.linalg.norm(plain.t1.to_numpy()) / 8**0.5)


def test_what_cannot_fit_is_refused_before_any_work(monkeypatch):
    water, events = load("h2o_ccpvdz"), []
    monkeypatch.setattr(host, "memory_of", lambda device: 1 << 20)
    with pytest.raises(tw.TooLargeError, match=r"need \d+ MiB, and this machine has 1 MiB"):
        chem.ccsd(water, progress=events.append)
    assert not events


def test_a_long_run_shows_its_progress_unasked(monkeypatch, capsys):
    chem.ccsd(load("h2o_sto3g"))
    assert not capsys.readouterr().err
    monkeypatch.setattr(chem.driver, "_LONG", 0)
    chem.ccsd(load("h2o_sto3g"))
    out, err = capsys.readouterr()
    assert not out and all(word in err for word in ("Memory needed", "T1", "left", "0:00:0"))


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
    with pytest.raises(tw.solvers.ConvergenceError, match="CCSD did not converge") as caught:
        chem.ccsd(load("h2o_sto3g"), triples=True, max_iterations=2)
    returned = chem.ccsd(load("h2o_sto3g"), triples=True, max_iterations=2, strict=False)
    for result in (caught.value.result, returned):
        assert (result.converged, result.iterations, result.e_triples) == (False, 2, None)


def test_progress_and_repeatability():
    events = []
    result = chem.ccsd(load("h2o_sto3g"), triples=True, progress=events.append)
    start = events[0]
    assert (start.e_hf, start.occupied, start.correlated) == (result.e_hf, (1, 2, 3, 4, 5), (5, 2))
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
        ({"frozen": [0]}, "frozen orbital 0 does not exist"),
        ({"frozen": [[1], [2]]}, "same orbitals for both spins"),
        ({"frozen": "1"}, "frozen must list"),
        ({"natural_cutoff": 0}, "natural_cutoff must be"),
        ({"level_shift": -1}, "level_shift must be"),
        ({"damping": 1}, "damping must be"),
        ({"diis_size": 0}, "diis_size must be"),
        ({"guess": 0.1}, "guess must be"),
        ({"max_iterations": 0}, "max_iterations must be"),
        ({"tolerance": float("nan")}, "tolerance must be"),
        ({"roots": 66}, "give 65 singlets"),
        ({"roots": 1.5}, "roots must be"),
        ({"frequencies": [0]}, "dipole"),
        ({"frequencies": [1j]}, "frequencies must be"),
        ({"checkpoint": 3}, "checkpoint must be"),
        ({"triples": "no"}, "triples is True or False"),
        ({"progress": "yes"}, "progress must be"),
        ({"device": "tpu"}, "unknown device"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(tw.InvalidError, match=message):
        chem.ccsd(load("h2o_sto3g"), **arguments)


def test_a_path_is_not_a_hamiltonian():
    with pytest.raises(tw.InvalidError, match="read_fcidump"):
        chem.ccsd("FCIDUMP")
