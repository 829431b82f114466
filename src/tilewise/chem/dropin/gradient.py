"""The gradient of the CCSD energy by the positions of the nuclei.

With the densities γ and Γ beyond the reference's, the energy is

    E = E_HF + Σ_spin tr(γ F) + ½ Σ Γ[p,q,r,s] (pq|rs).

The first two terms have the mean field's integrals and the last has those of the correlation, so
either may be fitted. The orbitals obey conditions Σ_spin w F[p,q] = 0. Multipliers z for those make
E stationary (Handy and Schaefer, 1984), and simply add w z to γ. Below, X[p,q] is the derivative of
E as orbital q takes in orbital p. PySCF supplies the derivative integrals.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from pyscf import df, gto, lib
from pyscf.grad import rhf
from scipy.sparse.linalg import LinearOperator, gmres

from tilewise.chem import densities
from tilewise.chem.dropin.frame import Frame
from tilewise.chem.hamiltonian import Floats
from tilewise.chem.ranks import from_first_rank
from tilewise.chem.transfer import rotated_axes
from tilewise.errors import InvalidError
from tilewise.solvers import ConvergenceError

# The largest element of the conditions with which orbitals still count as the mean field's.
_STATIONARY = 1e-3
_LEAST_GAP = 1e-3


class Gradients(rhf.GradientsBase):  # type: ignore[misc]
    _keys = frozenset({"rdm1_relaxed"})
    atmlst: Any

    def kernel(
        self,
        t1: Any = None,
        t2: Any = None,
        l1: Any = None,
        l2: Any = None,
        eris: Any = None,
        atmlst: Any = None,
        verbose: Any = None,
    ) -> Any:
        solver = self.base
        if hasattr(solver._field, "with_solvent"):
            raise InvalidError("gradients with a solvent are not supported")
        solver._amplitudes(t1, t2, eris)
        states, frame = solver._states(t1, t2, l1, l2), solver._frame()
        one = np.array(solver._one_particle(states))
        two = densities.two_particle(frame.problem, *states)
        whole, relaxed = from_first_rank(lambda: _gradient(solver, frame, one, two))
        self.rdm1_relaxed = relaxed.sum(axis=0) if frame.problem.closed else relaxed
        self.atmlst = self.atmlst if atmlst is None else atmlst
        self.de = whole if self.atmlst is None else whole[list(self.atmlst)]
        if self.mol.symmetry and self.atmlst is None:
            self.de = self.symmetrize(self.de)
        self._finalize()
        return self.de

    def dip_moment(self, mol: Any = None, unit: str = "Debye", **options: Any) -> Any:
        """From the density with the orbitals' response."""
        if self.de is None:
            self.kernel()
        return self.base._scf.dip_moment(mol or self.mol, self.rdm1_relaxed, unit, **options)

    def as_scanner(self) -> Any:
        if isinstance(self, _Scanner):
            return self
        return lib.set_class(_Scanner(self), (_Scanner, type(self)), "GradientsScanner")


class _Scanner(lib.GradScanner):  # type: ignore[misc]
    def __call__(self, molecule: Any, **options: Any) -> Any:
        energy = self.base(molecule)
        self.mol: gto.Mole = self.base.mol
        return energy, self.kernel(**options)

    @property
    def converged(self) -> bool:
        return bool(
            self.base._field.converged and self.base.converged and self.base.converged_lambda
        )


def _gradient(solver: Any, frame: Frame, one: Floats, two: list[Floats]) -> tuple[Floats, Floats]:
    """The gradient, and the relaxed density of each spin over the atomic orbitals."""
    field, molecule, n = solver._field, solver.mol, frame.filled.shape[1]
    c = np.broadcast_to(np.array(solver.mo_coeff), (2, molecule.nao, n))
    back, filled = c.swapaxes(1, 2), frame.filled[:, None] * np.eye(n)

    def repulsion(density: Floats) -> Floats:
        coulomb, exchange = field.get_jk(molecule, c @ density @ back)
        return np.asarray(back @ (coulomb.sum(axis=0) - exchange) @ c)

    fock = back @ field.get_hcore() @ c + repulsion(filled)

    def slope(density: Floats) -> Floats:
        """X of Σ tr(density F)."""
        return np.asarray(2 * (fock @ density + repulsion(density) @ filled))

    gradient, pulls = _two_particle_part(solver, frame, c, two)
    x = 2 * fock @ filled + 2 * back @ pulls @ field.get_ovlp() @ c + slope(one)
    response = _multipliers(frame, not field.istype("UHF"), fock, slope, x)
    x += slope(response)

    # Orbitals stay orthonormal by taking in -½ of the change of their overlap.
    unrestricted = (field if field.istype("UHF") else field.to_uhf()).nuc_grad_method()
    weighted = (c @ (x + x.swapaxes(1, 2)) @ back).sum(axis=0) / 2
    gradient -= _by_atom(molecule, np.einsum("xmn,mn->mx", unrestricted.get_ovlp(), weighted))
    gradient += unrestricted.grad_nuc() + _mean_field_part(unrestricted, c, filled, one + response)
    return gradient, c @ (filled + one + response) @ back


def _multipliers(
    frame: Frame, restricted: bool, fock: Floats, slope: Callable[[Floats], Floats], x: Floats
) -> Floats:
    """The w z for which no rotation of the orbitals changes the energy."""

    def differs(marks: Any) -> Any:
        return marks[:, :, None] != marks[:, None]

    # Orbitals of unlike occupation are set by the spins that differ; frozen ones, by all alike.
    moved, parted = differs(frame.filled), differs(frame.active)
    if restricted:
        weights = np.where(moved.any(axis=0), moved, parted.any(axis=0))
    else:
        weights = moved | parted
    pairs = np.tril(weights.any(axis=0, keepdims=True) if restricted else weights, -1)

    def packed(matrices: Floats) -> Floats:
        return np.asarray((matrices.sum(axis=0, keepdims=True) if restricted else matrices)[pairs])

    def unpacked(z: Floats) -> Floats:
        lower = np.zeros(pairs.shape)
        lower[pairs] = z
        return np.asarray(weights * (lower + lower.swapaxes(1, 2)))

    def odd(matrices: Floats) -> Floats:
        return packed(matrices - matrices.swapaxes(1, 2))

    if np.abs(packed(weights * fock)).max(initial=0) > _STATIONARY:
        raise InvalidError(
            "a gradient needs converged Hartree-Fock orbitals, and canonical frozen ones"
        )
    if not pairs.any():
        return 0 * fock
    levels = fock.diagonal(axis1=1, axis2=2)
    gaps = packed(2 * weights * (levels[:, :, None] - levels[:, None]))
    gaps = np.where(np.abs(gaps) < _LEAST_GAP, _LEAST_GAP, gaps)
    hessian = LinearOperator(
        (len(gaps),) * 2, lambda y: odd(slope(unpacked(y / gaps))), dtype=float
    )
    y, failed = gmres(hessian, -odd(x), rtol=1e-9, atol=1e-8, restart=100, maxiter=3)
    if failed:
        raise ConvergenceError("the response of the orbitals did not converge", None)
    return unpacked(y / gaps)


def _mean_field_part(unrestricted: Any, c: Floats, filled: Floats, density: Floats) -> Floats:
    """The derivative integrals' part of E_HF + tr(density F), from the mean field's own gradient.

    That knows its fitting, core potentials and embedding, but takes only densities that are not
    negative. It is quadratic in them, so two steps along each sign's part give the slope exactly.
    """

    def skeleton(total: Floats) -> Floats:
        counts, vectors = np.linalg.eigh(total)
        return np.asarray(unrestricted.grad_elec(0 * counts, c @ vectors, counts.clip(0)))

    values, vectors = np.linalg.eigh(density)
    gradient = skeleton(filled)
    for sign in (1, -1):
        part = vectors * (sign * values).clip(0)[:, None] @ vectors.swapaxes(1, 2)
        gradient += sign * (2 * skeleton(filled + part) - skeleton(filled + 2 * part) / 2)
    return gradient


def _two_particle_part(
    solver: Any, frame: Frame, c: Floats, two: list[Floats]
) -> tuple[Floats, Floats]:
    """The derivative integrals' part of ½ Γ (pq|rs); and Σ (μλ|ρσ) Γ[ν,λ,ρ,σ], by ν's spin."""
    a, b = ((x @ y).T for x, y in zip(c, densities.columns(frame.problem), strict=True))

    def atomic(density: Floats, first: Floats, second: Floats) -> Floats:
        even = (density + density.swapaxes(0, 1)) / 2
        return rotated_axes(even, first, first, second, second)

    if frame.problem.closed:
        by_spin = [atomic(two.pop(), a, a)]
    else:
        by_spin = [atomic(two[0], a, a) + atomic(two[1], a, b)]
        by_spin.append(atomic(two[2], b, b) + atomic(two[1].transpose(2, 3, 0, 1), b, a))
    if solver._fitting:
        gradient, pulls = _with_fitted_integrals(solver.mol, solver._fitting.auxbasis, by_spin)
    else:
        gradient, pulls = _with_exact_integrals(solver.mol, by_spin)
    return gradient, pulls * len(by_spin) / 2


def _with_exact_integrals(molecule: Any, by_spin: list[Floats]) -> tuple[Floats, Floats]:
    n, starts = molecule.nao, molecule.ao_loc
    slopes, pulls = np.zeros((n, 3)), np.zeros((len(by_spin), n, n))
    p, q = np.tril_indices(n)
    packed = [x[..., p, q] * np.where(p == q, 1, 2) for x in by_spin]
    for shell in range(molecule.nbas):
        rows = slice(starts[shell], starts[shell + 1])
        options = {"aosym": "s2kl", "shls_slice": (shell, shell + 1, *(0, molecule.nbas) * 3)}
        values, changes = (molecule.intor(x, **options) for x in ("int2e", "int2e_ip1"))
        for pull, density in zip(pulls, packed, strict=True):
            pull[rows] = np.tensordot(values, density, ([1, 2], [1, 2]))
            slopes[rows] -= 2 * np.einsum("xmnk,mnk->mx", changes, density[rows])
    return _by_atom(molecule, slopes), pulls


def _with_fitted_integrals(
    molecule: Any, basis: Any, by_spin: list[Floats]
) -> tuple[Floats, Floats]:
    """(μν|ρσ) = Σ (μν|P) V⁻¹[P,Q] (Q|ρσ)."""
    fitting = df.make_auxmol(molecule, basis)

    def integrals(name: str) -> Floats:
        return np.asarray(df.incore.aux_e2(molecule, fitting, name))

    values, n = integrals("int3c2e"), molecule.nao
    fit = np.linalg.solve(fitting.intor("int2c2e"), values.reshape(n * n, -1).T).T.reshape(
        values.shape
    )
    halves = np.array([np.tensordot(x, fit, 2) for x in by_spin])
    pulls, half = np.tensordot(halves, values, ([2, 3], [1, 2])).swapaxes(1, 2), halves.sum(axis=0)
    metric = np.tensordot(half, fit, ([0, 1], [0, 1]))
    own = -2 * np.einsum("xmnp,mnp->mx", integrals("int3c2e_ip1"), half)
    fitted = np.einsum("xpq,pq->px", fitting.intor("int2c2e_ip1"), metric)
    fitted -= np.einsum("xmnp,mnp->px", integrals("int3c2e_ip2"), half)
    return _by_atom(molecule, own) + _by_atom(fitting, fitted), pulls


def _by_atom(molecule: Any, by_function: Floats) -> Floats:
    return np.array([by_function[a:b].sum(axis=0) for *_, a, b in molecule.aoslice_by_atom()])
