"""The two programs for physicists, against dense diagonalisation."""

import runpy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import tilewise as tw

DMRG, PURIFICATION = (
    Path(__file__).parents[1] / "examples" / name for name in ("dmrg.py", "purification.py")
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
