"""Every kind of calculation gives on ranks what it gives in one process."""

import json

import pytest

from support.ranks import launch

SCRIPT = """
import json
import numpy as np
from mpi4py import MPI
from pyscf import gto, scf
import tilewise as tw
from tilewise import chem
from tilewise.chem import fitting
from tilewise.chem.triples import slices

fitting._slices = lambda device: (10, 40)
slices.tile_edge = slices._room = lambda *_: 1
atoms = "H 0 0 0; H 0 0 1; H 0 1.4 0; H 0 1.4 1.1"
field = scf.RHF(gto.M(atom=atoms, basis="6-31g", symmetry=True, verbose=0)).run(conv_tol=1e-12)
field.mo_coeff[:, MPI.COMM_WORLD.rank] *= -1  # as an SCF on each rank may leave it


def figures():
    solver = chem.CCSD(field).density_fit("def2-svp-ri").run(conv_tol=1e-5)
    found = [solver.e_tot, solver.ccsd_t(), solver.ipccsd()[0], *solver.t1.flat]
    found += [*solver.nuc_grad_method().kernel().flat]
    return [*found, chem.cc(chem.from_pyscf(field), "ccsdt", tolerance=1e-4).e_total]


alone = figures()
tw.configure(comm=MPI.COMM_WORLD)
errors = MPI.COMM_WORLD.gather(np.abs(np.subtract(figures(), alone)).max())
errors and print(json.dumps(errors))
"""


@pytest.mark.slow
def test_fitting_triples_roots_gradients_and_generated_equations():
    pytest.importorskip("pyscf")
    done = launch(2, "-c", SCRIPT)
    assert done.returncode == 0, done.stderr
    assert max(json.loads(done.stdout)) < 1e-7
