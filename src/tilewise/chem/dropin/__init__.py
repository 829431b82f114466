"""``chem.CCSD``, which stands in for PySCF's. Its classes derive from those, so they load late."""

from typing import Any

from tilewise.errors import InvalidError


def CCSD(mf: Any, frozen: Any = None, mo_coeff: Any = None, mo_occ: Any = None) -> Any:
    """Takes the place of ``pyscf.cc.CCSD``, with its names and conventions.

    The amplitudes, (T), Λ, densities, EOM roots and gradients are computed by tilewise, on the
    device and the ranks that ``tw.options`` names.

    Args:
        mf: An RHF, ROHF or UHF object of PySCF's, which may be density-fitted.
        frozen: How many of the first orbitals stay uncorrelated; or a list of any, numbered from 0;
            or such a list for each spin.
        mo_coeff: Orbitals to use in place of the mean field's.
        mo_occ: Their occupations.

    Examples:
        >>> from pyscf import gto, scf
        >>> from tilewise import chem
        >>> field = scf.RHF(gto.M(atom="Li 0 0 0; H 0 0 1.6", basis="6-31g", verbose=0)).run()
        >>> round(chem.CCSD(field).run().e_corr, 4)
        -0.019
    """
    if not hasattr(mf, "istype"):
        found = type(mf).__name__
        raise InvalidError(f"expected a PySCF mean field, as scf.RHF(mol).run() gives, not {found}")
    from tilewise.chem.dropin.solver import solver_for

    return solver_for(mf, frozen, mo_coeff, mo_occ)
