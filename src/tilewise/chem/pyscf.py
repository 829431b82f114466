"""A Hamiltonian from a mean field of PySCF's, which is imported only here, and only when called."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tilewise.chem.determinant import Filling, MeanField, numbered
from tilewise.chem.hamiltonian import Floats, Hamiltonian, pair_count
from tilewise.chem.host import require_host_memory
from tilewise.chem.transform import transform_bytes, transformed, transformed_fourfold
from tilewise.errors import InvalidError

_ORTHONORMAL = 1e-6
_FITTED_AT_ONCE = 16  # fitting functions, whose integrals are unpacked
_ROUNDING = 1e-10
# PySCF's names, without punctuation, of the bases that were made to fit the Coulomb term alone.
_COULOMB_ONLY = re.compile(r".*(jfit|cfit|universalj)|weigend(etb)?|ahlrichs|demon")


def from_pyscf(mean_field: Any, auxbasis: Any = None) -> Hamiltonian:
    """The integrals over the orbitals of a finished RHF, ROHF or UHF calculation.

    They come with its occupation, its irreps if the molecule has ``symmetry`` set, and the dipole
    matrices. They have its Fock matrix and its energy, so a solvent's field or an embedding
    potential stays as the SCF left it.

    Args:
        mean_field: A Hartree-Fock or Kohn-Sham object of PySCF's that has been run.
        auxbasis: A basis with which to fit the correlation alone, as PySCF takes it. By default the
            integrals are fitted if the mean field's are, as by ``.density_fit()``.

    Examples:
        >>> from pyscf import gto, scf
        >>> from tilewise import chem
        >>> field = scf.RHF(gto.M(atom="Li 0 0 0; H 0 0 1.6", basis="cc-pvdz", verbose=0)).run()
        >>> chem.from_pyscf(field, auxbasis="cc-pvdz-ri").fitted
        True
    """
    field = checked_field(mean_field)
    fitting = own_fitting(field) if auxbasis is None else fitting_with(field.mol, auxbasis)
    return hamiltonian_of(field, field.mo_coeff, field.mo_occ, fitting)


def checked_field(mean_field: Any) -> Any:
    """The mean field, without a Newton solver, whose own density fitting serves only its steps."""
    if hasattr(mean_field, "ncas"):
        raise InvalidError(
            f"a {type(mean_field).__name__} is a sum of determinants, and coupled cluster starts "
            "from one: pass the mean field that it was made from"
        )
    if not all(hasattr(mean_field, name) for name in ("mol", "mo_occ", "get_fock", "istype")):
        found = type(mean_field).__name__
        raise InvalidError(f"expected a PySCF mean field, as scf.RHF(mol).run() gives, not {found}")
    if hasattr(mean_field.mol, "lattice_vectors"):
        raise InvalidError("periodic mean fields are not supported")
    if mean_field.mo_coeff is None or mean_field.mo_occ is None:
        raise InvalidError("the mean field has no orbitals yet: call its run() first")
    if mean_field.istype("GHF") or mean_field.istype("DHF") or np.iscomplexobj(mean_field.mo_coeff):
        raise InvalidError("only real RHF, ROHF and UHF orbitals are supported")
    return mean_field.remove_soscf()


def hamiltonian_of(field: Any, mo_coeff: Any, mo_occ: Any, fitting: Any) -> Hamiltonian:
    """Over any orbitals of a mean field's basis; ``fitting`` is a ``DF`` of PySCF's, or None."""
    coefficients, filled = orbitals_of(field, mo_coeff, mo_occ)
    (sets, functions, n), molecule, overlap = coefficients.shape, field.mol, field.get_ovlp()
    if overlap.shape != (functions, functions) or (
        np.abs(coefficients.swapaxes(1, 2) @ overlap @ coefficients - np.eye(n)).max()
        > _ORTHONORMAL
    ):
        raise InvalidError(
            "the orbitals are not orthonormal in this molecule's basis; if its geometry or basis "
            "has changed since the SCF, run that again"
        )

    def in_orbitals(matrices: Floats) -> Floats:
        rotated = coefficients.swapaxes(1, 2) @ matrices @ coefficients
        return np.asarray((rotated + rotated.swapaxes(-1, -2)) / 2)

    two_electron, crossed = (
        (_factors(fitting, coefficients), None) if fitting else _repulsion(field, coefficients)
    )
    dipole = None
    if molecule.nbas and molecule.nao == functions:  # a model Hamiltonian has no basis
        dipole = in_orbitals(molecule.intor_symmetric("int1e_r")[:, None])
    weights, vectors = np.linalg.eigh(overlap)
    one_or_both = slice(None) if sets == 2 else 0
    repulsion_alone = Hamiltonian(
        electrons=int(filled.sum()),
        one_electron=np.zeros((sets, n, n))[one_or_both],
        two_electron=two_electron,
        spin=int(filled[0].sum() - filled[1].sum()),
        irreps=_irreps(field, coefficients),
        occupied=numbered(filled, by_spin=True),
        dipole=None if dipole is None else dipole[:, one_or_both],
        crossed=crossed,
        coefficients=vectors * np.sqrt(np.abs(weights)) @ vectors.T @ coefficients,
    )
    # The potential is all of the Fock matrix that these integrals do not account for.
    fock, energy = _fock_and_energy(field, coefficients, filled)
    bare = MeanField(repulsion_alone).determinant(filled)
    fock = np.broadcast_to(in_orbitals(fock), (2, n, n))
    h = fock - bare.fock
    if not field.converged:
        if not replace(bare, fock=fock).fills_from_below:
            raise InvalidError(
                "the mean field has not converged, and leaves orbitals empty below occupied ones; "
                "converge it first, as with its newton() or a level_shift"
            )
        warnings.warn("the mean field has not converged", stacklevel=3)
    split = (h[0] - h[1]) / 2
    return replace(
        repulsion_alone,
        one_electron=h if sets == 2 else h.mean(axis=0),
        spin_potential=split if sets == 1 and np.abs(split).max() > _ROUNDING else None,
        core_energy=energy - bare.energy - float(h.diagonal(axis1=1, axis2=2)[filled].sum()),
    )


def orbitals_of(field: Any, mo_coeff: Any, mo_occ: Any) -> tuple[Floats, Filling]:
    """One or two sets of coefficients, and the occupations by spin."""
    coefficients, counts = np.array(mo_coeff, float, ndmin=3), np.array(mo_occ, float)
    whole = counts.round()
    # RHF gives each spin half of an electron in an orbital that holds one.
    shared = len(coefficients) == 1 and not field.istype("ROHF") and (whole == 1).any()
    if np.abs(counts - whole).max() > 1e-8 or shared:
        raise InvalidError("the mean field has fractional occupations, so it is no determinant")
    if len(coefficients) == 2:
        return coefficients, whole > 0
    filled = np.array([whole > 0, whole > 1])
    return coefficients, filled[::-1] if field.istype("ROHF") and field.nelec[0] < field.nelec[
        1
    ] else filled


def own_fitting(field: Any) -> Any:
    """The fitting that correlation takes over from a mean field; None for exact integrals."""
    fitting = getattr(field, "with_df", None)
    if not hasattr(fitting, "loop") or getattr(field, "only_dfj", False):
        return None
    return fitting_with(field.mol, None) if _is_for_coulomb_alone(field) else fitting


def fitting_with(molecule: Any, auxbasis: Any) -> Any:
    """By default, with the basis that PySCF recommends for correlation."""
    from pyscf import df

    if not molecule.nbas:
        raise InvalidError("a model Hamiltonian has no basis functions, so it cannot be fitted")
    basis = df.make_auxbasis(molecule, mp2fit=True) if auxbasis is None else auxbasis
    try:
        df.make_auxmol(molecule, basis)
    except (RuntimeError, KeyError, TypeError, ValueError, IndexError) as error:
        raise InvalidError(f"PySCF cannot use auxbasis={auxbasis!r}: {error}") from None
    return df.DF(molecule, basis)


def _is_for_coulomb_alone(field: Any) -> bool:
    fitting: Any = getattr(field, "with_df", None)
    if not hasattr(fitting, "loop"):
        return False
    basis = fitting.auxbasis if fitting.auxmol is None else fitting.auxmol.basis
    names = list(_names(basis))
    if any(name and _COULOMB_ONLY.fullmatch(name) for name in names):
        return True
    # A functional without exact exchange asks no more of a basis that has no name.
    return (
        not all(names) and hasattr(field, "xc") and not field._numint.libxc.is_hybrid_xc(field.xc)
    )


def _names(basis: Any) -> Iterator[str | None]:
    for part in basis.values() if isinstance(basis, dict) else [basis]:
        yield re.sub("[^a-z0-9]", "", part.lower()) if isinstance(part, str) else None


def _fock_and_energy(field: Any, coefficients: Floats, filled: Any) -> tuple[Floats, float]:
    """Hartree-Fock's for these orbitals of α and β, with all else that acts on the electrons."""
    from pyscf.lib import tag_array

    # PySCF fits the exchange of a density that names its orbitals about ten times as quickly.
    both, occupations = np.broadcast_to(coefficients, (2, *coefficients.shape[1:])), filled * 1.0
    density = (both * filled[:, None]) @ both.swapaxes(1, 2)
    dm = density = tag_array(density, mo_coeff=both.copy(), mo_occ=occupations)
    if not (field.istype("UHF") or field.istype("ROHF")):
        dm = tag_array(
            np.sum(density, axis=0), mo_coeff=np.hstack([*both]), mo_occ=occupations.ravel()
        )
    potential = field.get_veff(field.mol, dm)
    fock = field.get_fock(vhf=potential, dm=dm)
    fock = np.array([fock.focka, fock.fockb] if hasattr(fock, "focka") else fock)
    if np.abs(fock - fock.swapaxes(-1, -2).real).max() > _ORTHONORMAL:
        raise InvalidError("the mean field's one-electron operator must be real and symmetric")
    if not hasattr(field, "xc"):
        return fock.real, float(np.real(field.energy_tot(dm, vhf=potential)))
    # Hartree-Fock's repulsion takes the place of the functional, and of its dispersion term.
    electronic, functional = field.energy_elec(dm, vhf=potential)
    exact = field.undo_df() if _is_for_coulomb_alone(field) else field
    coulomb, exchange = exact.get_jk(field.mol, density)
    repulsion = coulomb.sum(axis=0) - exchange
    energy = field.energy_nuc() + electronic - functional + np.vdot(repulsion, density) / 2
    return fock.real - np.asarray(potential) + repulsion, float(energy)


def _repulsion(field: Any, coefficients: Floats) -> tuple[Floats, Floats | None]:
    """The Hamiltonian's ``two_electron`` and ``crossed``."""
    from pyscf import ao2mo

    _, functions, n = coefficients.shape
    hint = "; density fitting, as by auxbasis=, needs far less"
    require_host_memory(transform_bytes(coefficients), f"the integrals of {n} orbitals", hint)
    if field._eri is None:
        return transformed(field.mol.intor("int2e", aosym="s8"), coefficients), None
    atomic, pairs = np.asarray(field._eri), pair_count(functions)
    if atomic.size not in (pair_count(pairs), pairs**2, functions**4) or np.iscomplexobj(atomic):
        raise InvalidError(
            f"the mean field's _eri must hold real integrals of {functions} orbitals"
        )
    if atomic.size > pair_count(pairs):
        whole = ao2mo.restore(1, np.asarray(atomic, float), functions)
        if not (_has_symmetry(whole, 2, 3, 0, 1) and _has_symmetry(whole, 1, 0, 3, 2)):
            raise InvalidError("the mean field's _eri must have (pq|rs) = (rs|pq) = (qp|sr)")
        if not _has_symmetry(whole, 0, 1, 3, 2):
            return transformed_fourfold(whole, coefficients)
    return transformed(ao2mo.restore(8, np.asarray(atomic, float), functions), coefficients), None


def _has_symmetry(whole: Floats, *order: int) -> bool:
    pairs = zip(whole, whole.transpose(order), strict=True)
    return all(np.abs(x - y).max() < 1e-8 for x, y in pairs)


def _factors(fitting: Any, coefficients: Floats) -> Floats:
    from pyscf.lib import pack_tril, unpack_tril

    n, count = coefficients.shape[-1], fitting.get_naoaux()
    require_host_memory(
        8 * count * len(coefficients) * pair_count(n), f"the fitted integrals of {n} orbitals"
    )
    factors, done = np.empty((count, len(coefficients), pair_count(n))), 0
    for atomic in fitting.loop(_FITTED_AT_ONCE):
        square = unpack_tril(atomic)
        for number, c in enumerate(coefficients):
            factors[done : done + len(atomic), number] = pack_tril(c.T @ square @ c)
        done += len(atomic)
    return factors.reshape(count, -1)


def _irreps(mean_field: Any, coefficients: Floats) -> Any:
    molecule = mean_field.mol
    if not molecule.symmetry or molecule.symm_orb is None:
        return None
    from pyscf import symm

    # Orbitals that break the symmetry get the nearest labels, and fail the check of the integrals.
    overlap, ids, basis = mean_field.get_ovlp(), molecule.irrep_id, molecule.symm_orb
    labels = [symm.label_orb_symm(molecule, ids, basis, c, overlap, False) for c in coefficients]
    return np.squeeze(labels, 0).tolist() if len(labels) == 1 else np.array(labels).tolist()
