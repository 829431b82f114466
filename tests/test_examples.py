"""The programs in examples/, against exact solutions and PySCF."""

import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw
from tilewise import chem

EXAMPLES = Path(__file__).parents[1] / "examples"
CCD, DMRG, PURIFICATION, TRG = (
    EXAMPLES / f"{name}.py" for name in ("ccd", "dmrg", "purification", "trg")
)


def output(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True)


def test_dmrg_matches_exact_diagonalisation_at_twelve_sites():
    *_, last, exact = output(DMRG, "--sites=12", "--exact").splitlines()
    assert float(last.split()[3]) == pytest.approx(float(exact.split()[2]), abs=1e-9)
    assert float(exact.split()[2]) == pytest.approx(-5.142090632841, abs=1e-11)
    assert len(DMRG.read_text(encoding="utf-8").splitlines()) < 200


@pytest.mark.parametrize("sites", [2, 5])
def test_dmrg_on_short_chains(tuned_device, sites):
    example = runpy.run_path(str(DMRG))
    with tw.options(device=tuned_device):
        *_, (energy, _, state) = islice(example["dmrg"](sites, bond=4), 3)
    assert energy == pytest.approx(example["exact_energy"](sites), abs=1e-9)
    assert all(tensor.rule is not None for tensor in state)


def test_purification_gives_the_projector_of_dense_diagonalisation(tuned_device):
    example = runpy.run_path(str(PURIFICATION))
    matrix = example["hamiltonian"](400)
    density, _ = example["purify"](tw.asarray(matrix, tiles=20, device=tuned_device), 200)
    occupied = np.linalg.eigh(matrix.toarray())[1][:, :200]
    np.testing.assert_allclose(density.to_numpy(), occupied @ occupied.T, atol=1e-7)
    assert density.stored_tiles <= 7 * 20


def test_purification_runs_as_a_program():
    assert abs(float(output(PURIFICATION, "200", "--exact").split()[-1])) < 1e-10


def test_ccd_matches_pyscf(tuned_device):
    water = chem.read_fcidump(EXAMPLES / "molecules" / "h2o_ccpvdz.fcidump.gz")
    with tw.options(device=tuned_device):
        *_, (energy, amplitudes) = runpy.run_path(str(CCD))["ccd"](water)
    assert energy == pytest.approx(-0.2125954175, abs=1e-9)  # pyscf.cc.ccd.CCD
    assert amplitudes.nbytes < 8 * amplitudes.size / 20  # the symmetries have survived


def test_trg_matches_onsager(tuned_device):
    example = runpy.run_path(str(TRG))
    with tw.options(device=tuned_device):
        found = example["log_partition"](0.3, bond=8, steps=10)
    assert found == pytest.approx(example["onsager"](0.3), abs=1e-5)
