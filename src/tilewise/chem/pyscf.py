"""A Hamiltonian from a mean field of PySCF's, which is imported only here, and only when called."""

import warnings
from typing import Any

import numpy as np

from tilewise.chem.determinant import MeanField, as_filling
from tilewise.chem.hamiltonian import Floats, Hamiltonian
from tilewise.chem.host import require_host_memory
from tilewise.chem.transform import transform_bytes, transformed
from tilewise.errors import InvalidError

_SAME_ENERGY = 1e-6


def from_pyscf(mean_field: Any) -> Hamiltonian:
    """The integrals over the orbitals of a finished RHF, ROHF or UHF calculation.

    They come with its occupation, its irreps if the molecule has ``symmetry`` set, and the dipole
    matrices. If it is density-fitted, as by ``.density_fit()``, so are they.
    """
    coefficients, filled = _orbitals(mean_field)
    if not mean_field.converged:
        warnings.warn("the mean field has not converged", stacklevel=2)

    def in_orbitals(matrices: Floats) -> Floats:
        sets = np.stack([c.T @ matrices @ c for c in coefficients], axis=-3)
        sets = (sets + sets.swapaxes(-1, -2)) / 2
        return np.asarray(sets if len(coefficients) == 2 else sets[..., 0, :, :])

    molecule, fitting = mean_field.mol, getattr(mean_field, "with_df", None)
    has_basis = molecule.nao == coefficients.shape[1]  # a model Hamiltonian has none
    if fitting and not getattr(mean_field, "only_dfj", False) and hasattr(fitting, "loop"):
        two_electron = _factors(fitting, coefficients)
    else:
        two_electron = _repulsion(mean_field, coefficients)
    alpha, beta = (tuple((np.flatnonzero(row) + 1).tolist()) for row in filled)
    hamiltonian = Hamiltonian(
        electrons=len(alpha) + len(beta),
        one_electron=in_orbitals(np.asarray(mean_field.get_hcore(), float)),
        two_electron=two_electron,
        core_energy=float(mean_field.energy_nuc()),
        spin=len(alpha) - len(beta),
        irreps=_irreps(mean_field, coefficients),
        occupied=(alpha, beta),
        dipole=in_orbitals(molecule.intor_symmetric("int1e_r")) if has_basis else None,
    )
    if mean_field.converged and not hasattr(mean_field, "xc"):
        energy = MeanField(hamiltonian).determinant(as_filling((alpha, beta), hamiltonian)).energy
        if abs(energy - mean_field.e_tot) > _SAME_ENERGY:
            warnings.warn(
                f"the mean field's energy is {mean_field.e_tot:.8f} hartree, but its integrals "
                f"give {energy:.8f}: a solvent, dispersion or other term of it is left out",
                stacklevel=2,
            )
    return hamiltonian


def _orbitals(mean_field: Any) -> tuple[Floats, Floats]:
    """One or two sets of coefficients, and the occupations by spin."""
    if not all(hasattr(mean_field, name) for name in ("mol", "mo_coeff", "mo_occ", "get_hcore")):
        found = type(mean_field).__name__
        raise InvalidError(f"expected a PySCF mean field, as scf.RHF(mol).run() gives, not {found}")
    if hasattr(mean_field.mol, "lattice_vectors"):
        raise InvalidError("periodic mean fields are not supported")
    if mean_field.mo_coeff is None or mean_field.mo_occ is None:
        raise InvalidError("the mean field has no orbitals yet: call its run() first")
    if mean_field.istype("GHF") or mean_field.istype("DHF") or np.iscomplexobj(mean_field.mo_coeff):
        raise InvalidError("only real RHF, ROHF and UHF orbitals are supported")
    coefficients, counts = (
        np.array(mean_field.mo_coeff, float, ndmin=3),
        np.array(mean_field.mo_occ),
    )
    unpaired = np.count_nonzero(counts.round() == 1) if len(coefficients) == 1 else 0
    if np.abs(counts - counts.round()).max() > 1e-8 or unpaired > abs(mean_field.mol.spin):
        raise InvalidError("the mean field has fractional occupations, so it is no determinant")
    counts = counts.round()
    if len(coefficients) == 2:
        return coefficients, counts
    filled = np.array([counts > 0, counts > 1], float)
    return coefficients, filled[::-1] if mean_field.mol.spin < 0 else filled


def _repulsion(mean_field: Any, coefficients: Floats) -> Floats:
    from pyscf import ao2mo

    _, functions, n = coefficients.shape
    hint = "; a density-fitted mean field needs far less"
    require_host_memory(transform_bytes(coefficients), f"the integrals of {n} orbitals", hint)
    atomic = mean_field._eri
    if atomic is None:
        atomic = mean_field.mol.intor("int2e", aosym="s8")
    return transformed(ao2mo.restore(8, atomic, functions), coefficients)


def _factors(fitting: Any, coefficients: Floats) -> Floats:
    from pyscf.lib import unpack_tril

    p, q = np.tril_indices(coefficients.shape[-1])
    needed = 16 * fitting.get_naoaux() * len(coefficients) * len(p)
    require_host_memory(needed, f"the fitted integrals of {coefficients.shape[-1]} orbitals")
    return np.vstack(
        [
            np.hstack([(c.T @ atomic @ c)[:, p, q] for c in coefficients])
            for atomic in map(unpack_tril, fitting.loop())
        ]
    )


def _irreps(mean_field: Any, coefficients: Floats) -> Any:
    molecule = mean_field.mol
    if not molecule.symmetry or molecule.symm_orb is None:
        return None
    from pyscf import symm

    # Orbitals that break the symmetry get the nearest labels, and fail the check of the integrals.
    overlap, ids, basis = mean_field.get_ovlp(), molecule.irrep_id, molecule.symm_orb
    labels = [symm.label_orb_symm(molecule, ids, basis, c, overlap, False) for c in coefficients]
    return np.squeeze(labels, 0).tolist() if len(labels) == 1 else np.array(labels).tolist()
