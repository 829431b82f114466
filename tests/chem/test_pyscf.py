"""Mean fields straight from PySCF, where it is installed."""

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import OPEN_SHELLS, assert_energies, model
from support.ranks import launch
from tilewise import chem

pytest.importorskip("pyscf")
from pyscf import ao2mo, cc, dft, fci, gto, mcscf, qmmm, scf
from pyscf.tools import fcidump

WATER = "O 0 0 0.1173; H 0.3 0.7 -0.4692; H -0.3 -0.7 -0.4692"


def molecule(atoms=WATER, **options):
    return gto.M(atom=atoms, **{"basis": "6-31g", "verbose": 0} | options)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "field",
    [
        lambda: scf.RHF(molecule(symmetry=True)),
        lambda: scf.RHF(molecule("Li 0 0 0; H 0 0 1.6", symmetry=True)).density_fit("cc-pvdz-ri"),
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


def embedded(field):
    """With a potential that only its Fock matrix knows of, different for each spin."""
    plain, z = field.get_fock, field.mol.intor("int1e_r")[2]
    h = field.get_hcore() + np.multiply.outer([0.01, 0.02], z)
    field.get_fock = lambda h1e=None, *x, **y: plain(h, *x, **y)
    return field


def with_spins(field, *electrons):
    field.nelec = electrons
    return field


def small(**options):
    return molecule(basis="sto-3g", **options)


FIELDS = {
    "PCM": lambda: scf.RHF(small()).PCM(),
    "ddCOSMO, ROHF": lambda: scf.ROHF(small(charge=1, spin=1)).ddCOSMO(),
    "PCM, fitted UHF": lambda: scf.UHF(small(charge=1, spin=1)).density_fit().PCM(),
    "point charges": lambda: qmmm.mm_charge(scf.RHF(small()), [(0, 1, 3)], [0.5]),
    "X2C": lambda: scf.RHF(small()).x2c(),
    "embedding": lambda: embedded(scf.UHF(small())),
    "a fitted Hessian": lambda: scf.RHF(small()).newton().density_fit(),
    "Newton on a fitted field": lambda: scf.RHF(small()).density_fit().newton(),
    "spins set by nelec": lambda: with_spins(scf.ROHF(small()), 6, 4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FIELDS)
def test_all_that_acts_on_the_electrons_is_kept(name):
    field = FIELDS[name]().run(conv_tol=1e-11)
    peer = cc.CCSD(field).run(conv_tol=1e-10, conv_tol_normt=1e-8)
    assert chem.ccsd(chem.from_pyscf(field)).e_total == pytest.approx(peer.e_tot, abs=1e-8, rel=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [scf.RHF, scf.ROHF, scf.UHF])
def test_fitting_the_correlation_alone(kind):
    field = kind(small() if kind is scf.RHF else small(charge=1, spin=1)).run(conv_tol=1e-11)
    peer = cc.CCSD(field, frozen=1).density_fit("cc-pvdz-ri").run(conv_tol=1e-10)
    result = chem.ccsd(chem.from_pyscf(field, auxbasis="cc-pvdz-ri"), frozen=1)
    assert (result.e_hf, result.e_ccsd) == pytest.approx(
        (field.e_tot, peer.e_corr), abs=2e-8, rel=0
    )
    with pytest.raises(tw.InvalidError, match="auxbasis='none'"):
        chem.from_pyscf(field, auxbasis="none")


@pytest.mark.filterwarnings("ignore:.*not a Hartree-Fock")
def test_a_basis_for_the_coulomb_term_does_not_fit_correlation():
    field = dft.RKS(small(), xc="pbe").density_fit("def2-universal-jfit").PCM()
    field.grids.level = 0
    found, exact = (chem.ccsd(chem.from_pyscf(x)) for x in (field.run(), field.undo_df()))
    peer = scf.RHF(field.mol).PCM()
    assert found.e_hf == pytest.approx(peer.energy_tot(field.make_rdm1()), abs=1e-9, rel=0)
    assert found.e_total == pytest.approx(exact.e_total, abs=3e-5, rel=0)
    field = scf.RHF(small()).density_fit("weigend").run()
    assert len(chem.from_pyscf(field).two_electron) != field.with_df.get_naoaux()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_advice_for_a_lattice_in_its_sites_gives_the_energy(tmp_path):
    (path := tmp_path / "dimer").write_text(
        "&FCI NORB=2,NELEC=2,MS2=0,\n&END\n4 1 1 1 1\n4 2 2 2 2\n-1 2 1 0 0\n"
    )
    with pytest.raises(tw.InvalidError, match=r"Run an SCF.*to_scf"):
        chem.ccsd(chem.read_fcidump(path))
    field = fcidump.to_scf(str(path)).run(verbose=0)
    assert chem.ccsd(chem.from_pyscf(field)).e_total == pytest.approx(2 - 8**0.5, abs=1e-8)


def test_own_integrals_with_fourfold_symmetry():
    hamiltonian, oracle = model((2, 2), 4, seed=0, fourfold=True)
    field = scf.RHF(gto.M(verbose=0))
    field.mol.nelectron, field.mol.incore_anyway = 4, True
    field.get_hcore, field.get_ovlp = lambda *_: hamiltonian.one_electron, lambda *_: np.eye(4)
    field._eri = hamiltonian.repulsion(*np.indices((4,) * 4))
    field.set(mo_coeff=np.eye(4), mo_occ=np.array([2, 2, 0, 0]), converged=True)
    with pytest.warns(UserWarning, match="not a Hartree-Fock"):
        assert_energies(chem.ccsd(chem.from_pyscf(field), triples=True), oracle.energies())


@pytest.mark.parametrize("length", [4, 8, 20])
def test_a_broken_bond_ends_in_the_ground_state(length):
    field = scf.RHF(molecule(f"H 0 0 0; H 0 0 {length}", symmetry=True)).run()
    exact = fci.FCI(field).kernel()[0]
    assert chem.ccsd(chem.from_pyscf(field)).e_total == pytest.approx(exact, abs=1e-7, rel=0)


def test_stalled_iterations_recover():
    field = scf.RHF(molecule("Li 0 0 0; F 0 0 6", symmetry=True)).run(conv_tol=1e-11)
    # PySCF's, with level_shift=0.5 and diis_space=12.
    assert chem.ccsd(chem.from_pyscf(field)).e_ccsd == pytest.approx(-0.122558, abs=2e-6)


def test_amplitudes_from_a_neighbouring_geometry():
    near, here = (
        scf.RHF(molecule(f"N 0 0 0; N 0 0 {x}", basis="sto-3g")).run() for x in (1.5, 1.501)
    )
    near.mo_coeff[:, ::2] *= -1
    earlier, events = chem.ccsd(chem.from_pyscf(near)), []
    plain = chem.ccsd(chem.from_pyscf(here))
    result = chem.ccsd(chem.from_pyscf(here), guess=earlier, progress=events.append)
    assert events[2].step < 2e-3 and result.iterations < plain.iterations
    assert result.e_total == pytest.approx(plain.e_total, abs=1e-8, rel=0)
    with pytest.raises(tw.InvalidError, match="same basis set"):
        chem.ccsd(chem.from_pyscf(scf.RHF(small()).run()), guess=earlier)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [scf.RHF, scf.UHF])
def test_frozen_lists_and_natural_orbitals(kind):
    field = kind(molecule(symmetry=True)).run(conv_tol=1e-12)
    hamiltonian, tight = chem.from_pyscf(field), {"conv_tol": 1e-10, "conv_tol_normt": 1e-8}
    peer = cc.CCSD(field, frozen=[0, 2, 7, 12]).run(**tight)
    result = chem.ccsd(hamiltonian, frozen=[1, 3, 8, 13])
    assert result.e_ccsd == pytest.approx(peer.e_corr, abs=1e-8, rel=0)
    peer = cc.FNOCCSD(scf.RHF(field.mol).run(conv_tol=1e-12), thresh=1e-3, frozen=1).run(**tight)
    result = chem.ccsd(hamiltonian, frozen=1, natural_cutoff=1e-3, triples=True)
    assert (
        result.t1.shape[1]
        == peer.t1.shape[1] * (1 + (kind is scf.UHF))
        < 8 * (1 + (kind is scf.UHF))
    )
    expected = peer.e_corr, peer.delta_emp2, peer.ccsd_t()
    assert (result.e_ccsd, result.e_fno, result.e_triples) == pytest.approx(expected, abs=1e-7)


ON_RANKS = """
import os, numpy as np, pytest, tilewise as tw
from mpi4py import MPI
from pyscf import gto, scf
from tilewise import chem
rank = MPI.COMM_WORLD.rank

def field_at(length):
    molecule = gto.M(atom=f"Li 0 0 0; H 0 0 {length}", verbose=0)
    return scf.RHF(molecule).density_fit().run(conv_tol=1e-12)

field = field_at(1.6)
turn = np.array([[np.cos(rank), np.sin(rank)], [-np.sin(rank), np.cos(rank)]])
field.mo_coeff[:, 2:4] = field.mo_coeff[:, 2:4] @ turn
own = chem.from_pyscf(field)
alone = chem.ccsd(own, density=True, roots=1)
tw.configure(comm=MPI.COMM_WORLD)
spread = chem.ccsd(own, density=True, roots=1)
assert abs(spread.e_total - alone.e_total) < 1e-8
assert abs(spread.excitations[0] - alone.excitations[0]) < 1e-6
assert np.allclose(spread.density, alone.density, atol=1e-7)
with pytest.raises(tw.InvalidError, match="different Hamiltonians"):
    chem.ccsd(chem.from_pyscf(field_at(1.6 + 1e-4 * rank)))
with pytest.raises(tw.InvalidError, match="frozen is 0 on rank 0, but 1 on rank 1"):
    chem.ccsd(own, frozen=rank)
"""


@pytest.mark.slow
def test_ranks_that_each_ran_an_scf():
    done = launch(2, "-c", ON_RANKS)
    assert done.returncode == 0, done.stderr


def test_doubtful_mean_fields_are_warned_of():
    with pytest.warns(UserWarning, match="has not converged"):
        chem.from_pyscf(scf.RHF(small()).run(max_cycle=1))
    field = dft.RKS(small())
    field.grids.level = 0
    with pytest.warns(UserWarning, match="not a Hartree-Fock solution"):
        chem.ccsd(chem.from_pyscf(field.run()))


def test_unusable_mean_fields():
    small = molecule("O 0 0 0; O 0 0 1.2", basis="sto-3g")
    for field, message in [
        (small, "expected a PySCF mean field"),
        (scf.RHF(small), "no orbitals yet"),
        (mcscf.CASCI(scf.RHF(small).run(), 2, 2).run(), "sum of determinants"),
        (scf.RHF(small).run().reset(molecule("O 0 0 0; O 0 0 1.3", basis="sto-3g")), "geometry"),
        (
            scf.RHF(molecule(basis="sto-3g"))
            .run()
            .set(converged=False, mo_occ=[2, 2, 2, 2, 0, 2, 0]),
            "empty below",
        ),
        (scf.GHF(small).run(max_cycle=1), "only real RHF"),
        (scf.addons.frac_occ(scf.RHF(small)).run(), "fractional"),
    ]:
        with pytest.raises(tw.InvalidError, match=message):
            chem.from_pyscf(field)
