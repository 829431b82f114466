"""``chem.CCSD`` in the place of PySCF's, against that and against finite differences."""

from functools import cache

import numpy as np
import pytest

import tilewise as tw
from tilewise import chem

pytest.importorskip("pyscf")
from pyscf import cc, gto, scf
from pyscf.cc import eom_rccsd, eom_uccsd

pytestmark = pytest.mark.filterwarnings("ignore:Basis may be available")
TIGHT = {"conv_tol": 1e-11, "conv_tol_normt": 1e-8}
FIT = "def2-svp-ri"


def molecule(kind, basis="sto-3g", symmetry=False):
    centre, spin = ("O", 0) if kind == "RHF" else ("N", 1)
    atoms = f"{centre} 0 0 .12; H 0 .76 -.47; H 0 -.8 -.5"
    return gto.M(atom=atoms, basis=basis, spin=spin, symmetry=symmetry, verbose=0)


@cache
def both(kind):
    field = getattr(scf, kind)(molecule(kind, "6-31g", symmetry=True)).run(conv_tol=1e-12)
    frozen = [[0, 11, 12], [0, 9, 12]] if kind == "UHF" else [0, 8, 10, 11, 12]
    return [x.CCSD(field, frozen=frozen).run(**TIGHT) for x in (chem, cc)]


def assert_close(ours, theirs, tolerance=1e-7):
    if isinstance(theirs, tuple | list):
        for x, y in zip(ours, theirs, strict=True):
            assert_close(x, y, tolerance)
    else:
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["RHF", "ROHF", "UHF"])
def test_amplitudes_and_densities(kind):
    ours, theirs = both(kind)
    assert ours.converged
    assert_close((ours.e_tot, ours.e_corr), (theirs.e_tot, theirs.e_corr), 1e-9)
    assert_close((ours.t1, ours.t2), (theirs.t1, theirs.t2))
    assert_close(ours.solve_lambda(), theirs.solve_lambda())
    if kind != "ROHF":  # for which PySCF's depends on how the orbitals were made canonical
        assert_close(ours.ccsd_t(), theirs.ccsd_t(), 1e-9)
    for options in ({}, {"ao_repr": True}, {"with_frozen": False, "with_mf": False}):
        assert_close(ours.make_rdm1(**options), theirs.make_rdm1(**options))
    for options in ({}, {"ao_repr": True}, {"with_frozen": False, "with_dm1": False}):
        assert_close(ours.make_rdm2(**options), theirs.make_rdm2(**options), 3e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name", "eom"),
    [
        ("RHF", "ipccsd", eom_rccsd.EOMIP),
        ("RHF", "eaccsd", eom_rccsd.EOMEA),
        ("RHF", "eomee_ccsd_singlet", eom_rccsd.EOMEESinglet),
        ("RHF", "eomee_ccsd_triplet", eom_rccsd.EOMEETriplet),
        ("RHF", "eomsf_ccsd", eom_rccsd.EOMEESpinFlip),
        ("UHF", "ipccsd", eom_uccsd.EOMIP),
        ("ROHF", "eaccsd", eom_uccsd.EOMEA),
        ("ROHF", "eomee_ccsd", eom_uccsd.EOMEESpinKeep),
        ("UHF", "eomsf_ccsd", eom_uccsd.EOMEESpinFlip),
    ],
)
def test_roots_and_their_vectors(kind, name, eom):
    ours, theirs = both(kind)
    energies, vectors = getattr(ours, name)(nroots=2)
    solver = eom(theirs).set(conv_tol=1e-10, max_cycle=200)
    parts = solver.make_imds()
    for energy, vector in zip(energies, vectors, strict=True):
        assert_close(solver.matvec(vector, parts), energy * vector, 1e-6)
    assert_close(energies, solver.kernel(nroots=4, imds=parts)[0][:2], 1e-6)


@pytest.mark.parametrize("kind", ["RHF", "UHF"])
def test_gradients_against_pyscf(kind):
    ours, theirs = both(kind)
    assert_close(ours.nuc_grad_method().kernel(), theirs.nuc_grad_method().kernel(), 5e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: chem.CCSD(scf.ROHF(molecule("ROHF")).set(conv_tol=1e-13), frozen=1),
        lambda: chem.CCSD(scf.RHF(molecule("RHF")).x2c().set(conv_tol=1e-13)).density_fit(FIT),
        lambda: chem.CCSD(scf.UHF(molecule("UHF")).density_fit(FIT).set(conv_tol=1e-13), frozen=1),
    ],
)
def test_gradients_against_finite_differences(make):
    solver = make().set(**TIGHT)
    start, direction = solver.mol.copy(), np.random.default_rng(0).normal(size=(3, 3))
    scanner = solver.nuc_grad_method().as_scanner()
    energy, gradient = scanner(start)
    assert scanner.converged
    cold, places = scanner.base.cycles, start.atom_coords()
    up, down = (
        scanner.base(start.set_geom_(places + h * direction, "bohr", inplace=False))
        for h in (2e-4, -2e-4)
    )
    assert (up - down) / 4e-4 == pytest.approx(np.vdot(gradient, direction), abs=1e-6)
    assert min(up, down) < energy < max(up, down) and scanner.base.cycles < cold


@pytest.mark.slow
@pytest.mark.parametrize("auxbasis", [None, FIT])
def test_density_fit(auxbasis):
    field = scf.RHF(molecule("RHF")).run(conv_tol=1e-12)
    ours, theirs = (x.CCSD(field).density_fit(auxbasis).run(**TIGHT) for x in (chem, cc))
    assert_close((ours.e_tot, ours.ccsd_t()), (theirs.e_tot, theirs.ccsd_t()), 1e-9)


def test_given_amplitudes_and_integrals():
    _, theirs = both("UHF")
    ours, eris = chem.CCSD(theirs._scf, theirs.frozen), theirs.ao2mo()
    assert_close(ours.kernel(theirs.t1, theirs.t2, eris)[0], theirs.e_corr, 1e-9)
    assert ours.cycles <= 2
    with pytest.raises(tw.InvalidError, match="of shape"):
        ours.kernel(theirs.t1[::-1], theirs.t2)
    eris.ovov = 2 * np.array(eris.ovov)
    with pytest.raises(tw.InvalidError, match="not the mean field's"):
        ours.kernel(eris=eris)


def test_not_converging_warns_and_nothing_to_correlate_is_zero():
    field = scf.RHF(molecule("RHF")).run()
    with pytest.warns(UserWarning, match="max_cycle=2"):
        assert not chem.CCSD(field).run(max_cycle=2).converged
    frozen = chem.CCSD(field, frozen=[5, 6]).run()
    assert (frozen.e_corr, frozen.ccsd_t(), frozen.make_rdm1().trace()) == (0, 0, 10)
    with pytest.raises(tw.InvalidError, match="mean field"):
        chem.CCSD(field.mol)
