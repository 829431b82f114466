"""The programs in examples/, against exact solutions and PySCF."""

import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw

EXAMPLES = Path(__file__).parents[1] / "examples"
CCD, DMRG, PURIFICATION, TRG = (
    EXAMPLES / f"{name}.py" for name in ("ccd", "dmrg", "purification", "trg")
)


@pytest.fixture
def output(monkeypatch, capsys):
    """What a program prints. It runs in this process, whose kernels are loaded already."""

    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", [str(each) for each in (program, *arguments)])
        monkeypatch.syspath_prepend(EXAMPLES)
        device = tw.get_options()["device"]
        try:
            runpy.run_path(str(program), run_name="__main__")
        finally:
            tw.configure(device=device)
        return capsys.readouterr().out

    return run


def test_dmrg_matches_exact_diagonalisation_at_twelve_sites(output):
    *_, last, exact = output(DMRG, "--sites=12", "--exact").splitlines()
    assert float(last.split()[3]) == pytest.approx(float(exact.split()[2]), abs=1e-9)
    assert float(exact.split()[2]) == pytest.approx(-5.142090632841, abs=1e-11)


@pytest.mark.parametrize("sites", [2, 5])
def test_dmrg_on_short_chains(tuned_device, sites):
    example = runpy.run_path(str(DMRG))
    with tw.options(device=tuned_device):
        model = example["hamiltonian"](), example["neel_state"](sites)
        *_, (energy, _, state) = islice(example["dmrg"](*model, bond=4), 3)
    assert energy == pytest.approx(example["exact_energy"](sites), abs=1e-9)
    assert all(tensor.rule is not None for tensor in state)


@pytest.mark.parametrize(
    ("program", "sites", "step", "error"),
    [("tdvp", 2, 0.5, 1e-11), ("tdvp", 7, 0.025, 1e-6), ("tebd", 7, 0.01, 1e-5)],
)
def test_a_quench_follows_exact_evolution(tuned_device, output, program, sites, step, error):
    settings = f"--sites={sites}", f"--step={step}", "--time=0.25", "--device", tuned_device
    assert float(output(EXAMPLES / f"{program}.py", *settings, "--exact").split()[-1]) < error


def test_purification_gives_the_projector_of_dense_diagonalisation(tuned_device):
    example = runpy.run_path(str(PURIFICATION))
    matrix = example["hamiltonian"](400)
    density, _ = example["purify"](tw.asarray(matrix, tiles=20, device=tuned_device), 200)
    occupied = np.linalg.eigh(matrix.toarray())[1][:, :200]
    np.testing.assert_allclose(density.to_numpy(), occupied @ occupied.T, atol=1e-7)
    assert density.stored_tiles <= 7 * 20


def test_purification_runs_as_a_program():
    printed = subprocess.check_output([sys.executable, PURIFICATION, "200", "--exact"])
    assert abs(float(printed.split()[-1])) < 1e-10


def test_ccd_matches_pyscf(tuned_device, output):
    printed = output(CCD, EXAMPLES / "molecules/h2o_ccpvdz.fcidump.gz", "--device", tuned_device)
    assert float(printed.split()[-1]) == pytest.approx(-0.2125954175, abs=1e-9)  # pyscf.cc.ccd


def test_trg_matches_onsager(tuned_device, output):
    printed = output(TRG, "--beta=0.3", "--bond=8", "--device", tuned_device)
    assert abs(float(printed.split()[-1])) < 1e-5


@pytest.mark.slow
def test_peps_reaches_the_known_energy_of_bonds_of_two(tuned_device, output):
    printed = output(EXAMPLES / "peps.py", "--device", tuned_device)
    assert float(printed.split()[-1]) == pytest.approx(-0.6602, abs=5e-5)


def test_a_fermionic_network_gives_slaters_determinant(output):
    _, amplitude, _, exact = output(EXAMPLES / "free_fermions.py").replace(",", "").split()
    assert float(amplitude) == pytest.approx(float(exact), abs=1e-11)
    assert abs(float(exact)) > 0.01
