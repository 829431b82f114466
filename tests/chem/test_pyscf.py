"""Mean fields straight from PySCF, where it is installed."""

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import OPEN_SHELLS, assert_energies
from tilewise import chem

pytest.importorskip("pyscf")
from pyscf import ao2mo, cc, dft, gto, scf

WATER = "O 0 0 0.1173; H 0.3 0.7 -0.4692; H -0.3 -0.7 -0.4692"


def molecule(atoms=WATER, **options):
    return gto.M(atom=atoms, **{"basis": "6-31g", "verbose": 0} | options)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "field",
    [
        lambda: scf.RHF(molecule(symmetry=True)),
        lambda: scf.RHF(molecule("Li 0 0 0; H 0 0 1.6", symmetry=True)).density_fit("weigend"),
        lambda: scf.UHF(molecule(charge=1, spin=-1, symmetry=True)),
        lambda: scf.UHF(molecule(charge=1, spin=1)).density_fit(),
    ],
)
def test_against_pyscf(field):
    field = field().run(conv_tol=1e-12)
    hamiltonian = chem.from_pyscf(field)
    result = chem.ccsd(hamiltonian, triples=True, frozen=1)
    peer = cc.CCSD(field, frozen=1).run(conv_tol=1e-11, conv_tol_normt=1e-8)
    expected = {"e_hf": field.e_tot, "e_mp2": peer.emp2, "e_ccsd": peer.e_corr}
    assert_energies(result, expected | {"e_triples": peer.ccsd_t()})
    assert (hamiltonian.irreps is not None) == bool(field.mol.symmetry)


def test_rohf():
    methylene = molecule("C 0 0 0; H 0 0.99 0.42; H 0 -0.99 0.42", spin=2)
    hamiltonian = chem.from_pyscf(scf.ROHF(methylene).run(conv_tol=1e-13, conv_tol_grad=1e-9))
    assert_energies(chem.ccsd(hamiltonian, triples=True, frozen=1), OPEN_SHELLS["methylene_rohf"])


def test_a_model_with_integrals_of_its_own():
    field, sites = scf.RHF(gto.M(verbose=0)), np.arange(2)
    field.mol.nelectron, field.mol.incore_anyway = 2, True
    field.get_hcore, field.get_ovlp = lambda *_: np.eye(2) - 1, lambda *_: np.eye(2)
    repulsion = np.zeros((2,) * 4)
    repulsion[sites, sites, sites, sites] = 4
    field._eri = ao2mo.restore(8, repulsion, 2)
    assert chem.ccsd(chem.from_pyscf(field.run())).e_total == pytest.approx(2 - 8**0.5, abs=1e-8)


def test_doubtful_mean_fields_are_warned_of():
    small = molecule(basis="sto-3g")
    with pytest.warns(UserWarning, match="has not converged"):
        chem.from_pyscf(scf.RHF(small).run(max_cycle=1))
    field = scf.RHF(small).run()
    field.e_tot -= 0.01
    with pytest.warns(UserWarning, match="solvent"):
        chem.from_pyscf(field)
    field = dft.RKS(small)
    field.grids.level = 0
    with pytest.warns(UserWarning, match="not a Hartree-Fock solution"):
        chem.ccsd(chem.from_pyscf(field.run()))


def test_unusable_mean_fields():
    small = molecule("O 0 0 0; O 0 0 1.2", basis="sto-3g")
    for field, message in [
        (small, "expected a PySCF mean field"),
        (scf.RHF(small), "no orbitals yet"),
        (scf.GHF(small).run(max_cycle=1), "only real RHF"),
        (scf.addons.frac_occ(scf.RHF(small)).run(), "fractional"),
    ]:
        with pytest.raises(tw.InvalidError, match=message):
            chem.from_pyscf(field)
