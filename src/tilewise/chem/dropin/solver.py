"""PySCF's classes for CCSD, with tilewise behind the methods that compute.

The rest, such as the diagnostics and ``set_frozen``, is inherited, and works on our amplitudes.
"""

import warnings
from functools import partial, partialmethod
from typing import Any

import numpy as np
from pyscf import df, gto, lib
from pyscf.cc import ccsd, dfccsd, dfuccsd, eom_rccsd, eom_uccsd, uccsd

import tilewise as tw
from tilewise.chem import densities, memory
from tilewise.chem.amplitudes import Amplitudes
from tilewise.chem.checkpoint import State
from tilewise.chem.determinant import numbered
from tilewise.chem.dropin.frame import Frame
from tilewise.chem.dropin.gradient import Gradients
from tilewise.chem.events import Event, Iteration, Log
from tilewise.chem.hamiltonian import Floats, digest
from tilewise.chem.integrals import make_integrals
from tilewise.chem.linearised import Linearised
from tilewise.chem.manifolds import Manifold, manifold_of, method_of
from tilewise.chem.problem import settled
from tilewise.chem.properties import solve_multipliers
from tilewise.chem.pyscf import (
    checked_field,
    fitting_with,
    hamiltonian_of,
    orbitals_of,
    own_fitting,
)
from tilewise.chem.ranks import require_same
from tilewise.chem.request import Request, positive, scheme_of, whole_number
from tilewise.chem.stages import Stages
from tilewise.chem.states import excited_states
from tilewise.chem.transfer import Guess, carried_over, rotated_axes
from tilewise.chem.triples import Triples
from tilewise.errors import InvalidError

# Rounding keeps energies and steps from settling much below these.
_LEAST_TOLERANCE, _LEAST_STEP = 1e-11, 1e-9
_ROOT_TOLERANCE = 1e-9
# PySCF's class for each kind of state, which knows how to pack its vectors.
_EOM = {
    True: {
        "singlet": eom_rccsd.EOMEESinglet,
        "triplet": eom_rccsd.EOMEETriplet,
        "sf": eom_rccsd.EOMEESpinFlip,
        "ip": eom_rccsd.EOMIP,
        "ea": eom_rccsd.EOMEA,
    },
    False: {
        "ee": eom_uccsd.EOMEESpinKeep,
        "sf": eom_uccsd.EOMEESpinFlip,
        "ip": eom_uccsd.EOMIP,
        "ea": eom_uccsd.EOMEA,
    },
}


def solver_for(mean_field: Any, frozen: Any, mo_coeff: Any, mo_occ: Any) -> Any:
    if mean_field.mo_coeff is None and mo_coeff is None:
        mean_field.run()
    field = checked_field(mean_field)
    return _made(field, frozen, mo_coeff, mo_occ, own_fitting(field))


def _made(field: Any, frozen: Any, mo_coeff: Any, mo_occ: Any, fitting: Any) -> Any:
    if field.istype("UHF") or field.istype("ROHF"):
        solver = (DFUCCSD if fitting else UCCSD)(_unrestricted(field), frozen, mo_coeff, mo_occ)
    else:
        solver = (DFRCCSD if fitting else RCCSD)(field, frozen, mo_coeff, mo_occ)
    if fitting:
        solver.with_df = fitting
    solver._field = field
    return solver


def _unrestricted(field: Any) -> Any:
    return field.to_uhf() if field.istype("ROHF") else field


class _Solver(ccsd.CCSDBase):  # type: ignore[misc]
    max_cycle = 100  # which leaves room to start again after a stall
    diis_space = 8
    _field: Any  # the user's mean field; as in PySCF, ``_scf`` has an ROHF one turned into UHF
    _known: tuple[bytes, Frame] | None = None
    _guess: Guess | None = None

    def kernel(self, t1: Any = None, t2: Any = None, eris: Any = None, mbpt2: bool = False) -> Any:
        return self.ccsd(t1, t2, eris, mbpt2)

    def ccsd(self, t1: Any = None, t2: Any = None, eris: Any = None, mbpt2: bool = False) -> Any:
        if self.cc2 or mbpt2:
            raise InvalidError("this class solves CCSD; chem.cc gives CC2, and the energy of MP2")
        self.check_sanity()
        self.dump_flags()
        self._known = self.l1 = self.l2 = None  # the mean field may have changed
        frame = self._frame()
        problem, stages, (o, v) = (
            frame.problem,
            self._stages(Request()),
            map(len, frame.problem.spaces),
        )
        state = State(Amplitudes(tw.zeros((o, v)), tw.zeros((o, o, v, v))))
        if o and v:
            method, g = method_of(problem), make_integrals(problem)
            state, start = stages.mp2(method, g), None
            if t1 is not None or t2 is not None:
                given = frame.for_pyscf(state.t)
                start = frame.from_pyscf(
                    given[0] if t1 is None else t1, given[1] if t2 is None else t2
                )
            elif self._guess is not None:
                start = carried_over(self._guess, problem)
            state = stages.ccsd(method, g, state, start)
        self.e_hf, self.emp2, self.e_corr = problem.reference.energy, state.e_mp2, state.e_ccsd
        self.t1, self.t2 = frame.for_pyscf(state.t)
        self.cycles, self.converged = state.iterations, self._has_converged(stages)
        self._check_integrals(eris)
        self._finalize()
        return self.e_corr, self.t1, self.t2

    def ccsd_t(self, t1: Any = None, t2: Any = None, eris: Any = None) -> float:
        t, problem = self._amplitudes(t1, t2, eris), self._frame().problem
        if not all(problem.spaces):
            return 0.0
        stages = self._stages(Request(triples=True))
        energy = stages.triples(
            Triples(problem, make_integrals(problem, ladder=False), t), State(t)
        )
        lib.logger.note(self, "CCSD(T) correction = %.15g", energy)
        return energy

    def solve_lambda(
        self, t1: Any = None, t2: Any = None, l1: Any = None, l2: Any = None, eris: Any = None
    ) -> Any:
        left = t = self._amplitudes(t1, t2, eris)
        problem, stages = self._frame().problem, self._stages(Request(density=True))
        if all(problem.spaces):
            cc = Linearised(method_of(problem), make_integrals(problem), t)
            left = cc.method.lambdas(solve_multipliers(cc, t, partial(stages.linear, cc.g)))
        self.converged_lambda = self._has_converged(stages)
        self.l1, self.l2 = self._frame().for_pyscf(left)
        return self.l1, self.l2

    def make_rdm1(
        self,
        t1: Any = None,
        t2: Any = None,
        l1: Any = None,
        l2: Any = None,
        ao_repr: bool = False,
        with_frozen: bool = True,
        with_mf: bool = True,
    ) -> Any:
        found, frame = self._one_particle(self._states(t1, t2, l1, l2)), self._frame()
        found = [x + with_mf * np.diag(n) for x, n in zip(found, frame.filled, strict=True)]
        alpha, beta = (
            c @ x @ c.T for c, x in zip(self._bases(ao_repr, with_frozen), found, strict=True)
        )
        return alpha + beta if frame.problem.closed else (alpha, beta)

    def make_rdm2(
        self,
        t1: Any = None,
        t2: Any = None,
        l1: Any = None,
        l2: Any = None,
        ao_repr: bool = False,
        with_frozen: bool = True,
        with_dm1: bool = True,
    ) -> Any:
        states, frame = self._states(t1, t2, l1, l2), self._frame()
        bases, closed = self._bases(ao_repr, with_frozen), frame.problem.closed
        rows = [(c @ x).T for c, x in zip(bases, densities.columns(frame.problem), strict=True)]
        own = [c @ x @ c.T for c, x in zip(bases, self._one_particle(states), strict=True)]
        filled = [c * n @ c.T for c, n in zip(bases, frame.filled, strict=True)]
        found = densities.two_particle(frame.problem, *states)
        for k, (s, t) in enumerate([(0, 0), (0, 1), (1, 1)][: len(found)]):
            found[k] = rotated_axes(found[k], rows[s], rows[s], rows[t], rows[t])
            if with_dm1:
                pairs = np.multiply.outer(own[s] + filled[s], filled[t])
                pairs += np.multiply.outer(filled[s], own[t])
                found[k] += (4 if closed else 1) * pairs
                found[k] -= (2 if closed else s == t) * pairs.swapaxes(1, 3)
        return found[0] if closed else tuple(found)

    def _roots(self, name: str, kinds: str, nroots: int = 1, *more: Any, **options: Any) -> Any:
        """The lowest of these kinds, with their vectors as PySCF packs them."""
        eris = options.pop("eris", None)
        if any(x is not None and x is not False for x in (*more, *options.values())):
            # Left vectors, guesses and partitions choose states in ways that are PySCF's own.
            return getattr(super(), name)(nroots, *more, eris=eris, **options)
        t, frame, found = self._amplitudes(None, None, eris), self._frame(), []
        count, classes = whole_number("nroots", nroots, 1), _EOM[frame.problem.closed]
        for kind in kinds.split():
            manifold = manifold_of(frame.problem, kind, 0)
            if wanted := min(count, sum(manifold.sizes.values())):
                stages = self._stages(Request(roots=wanted, kind=kind), manifold)
                stages.tolerance = _ROOT_TOLERANCE
                pack = classes[kind](self).amplitudes_to_vector
                for state in excited_states(manifold, wanted, stages, t):
                    vector = pack(*frame.state_for_pyscf(state, kind))
                    found.append((state.energy, vector / np.linalg.norm(vector)))
                self._has_converged(stages)
        if not found:
            raise InvalidError(f"{name} has no state to find among these orbitals")
        energies, vectors = zip(*sorted(found, key=lambda root: root[0])[:count], strict=True)
        return (energies[0], vectors[0]) if count == 1 else (np.array(energies), list(vectors))

    ipccsd = partialmethod(_roots, "ipccsd", "ip")
    eaccsd = partialmethod(_roots, "eaccsd", "ea")
    eomsf_ccsd = partialmethod(_roots, "eomsf_ccsd", "sf")

    def density_fit(self, auxbasis: Any = None, with_df: Any = None) -> Any:
        if auxbasis is not None:
            with_df = fitting_with(self.mol, auxbasis)
        with_df = with_df or own_fitting(self._field) or df.DF(self.mol)
        fitted = _made(self._field, self.frozen, self.mo_coeff, self.mo_occ, with_df)
        settings = (
            "conv_tol conv_tol_normt max_cycle diis_space level_shift iterative_damping verbose"
        )
        return fitted.set(**{name: getattr(self, name) for name in settings.split()})

    def nuc_grad_method(self) -> Any:
        return Gradients(self)

    Gradients = nuc_grad_method

    def as_scanner(self) -> Any:
        if isinstance(self, _Scanner):
            return self
        return lib.set_class(
            _Scanner(self), (_Scanner, type(self)), f"{type(self).__name__}Scanner"
        )

    def _frame(self) -> Frame:
        closed, field = isinstance(self, ccsd.CCSD), self._scf
        orbitals, counts = np.array(self.mo_coeff), np.array(self.mo_occ)
        active = np.broadcast_to(self.get_frozen_mask(), (2, orbitals.shape[-1]))
        key = digest(orbitals, counts, active, self.mol.atom_coords(), id(self._fitting)).tobytes()
        if self._known is None or self._known[0] != key:
            if not closed and self._field.istype("ROHF") and np.array_equal(*orbitals):
                filled = orbitals_of(self._field, orbitals[0], counts.sum(axis=0))[1]
                if np.array_equal(filled, counts) and not np.array_equal(*counts):
                    field, orbitals, counts = self._field, orbitals[0], counts.sum(axis=0)
            hamiltonian = hamiltonian_of(field, orbitals, counts, self._fitting)
            require_same({"frozen": (frozen := numbered(~active, by_spin=True))})
            filled = orbitals_of(field, orbitals, counts)[1]
            self._known = key, Frame(settled(hamiltonian, None, frozen), filled, active)
        return self._known[1]

    @property
    def _fitting(self) -> Any:
        return getattr(self, "with_df", None)

    def _stages(self, request: Request, manifold: Manifold | None = None) -> Stages:
        tolerance = max(positive("conv_tol", self.conv_tol) / 10, _LEAST_TOLERANCE)
        step = max(
            min(positive("conv_tol_normt", self.conv_tol_normt), 10 * tolerance), _LEAST_STEP
        )
        size = self.diis_space if self.diis else 1
        scheme = scheme_of(self.level_shift, 1 - self.iterative_damping, size)
        limit = whole_number("max_cycle", self.max_cycle, 1)
        require_same(
            {"conv_tol": tolerance, "conv_tol_normt": step, "max_cycle": limit} | vars(scheme)
        )
        scheme = memory.require(
            self._frame().problem, request, manifold, tw.zeros(()).device, scheme
        )[1]
        log = Log(lambda line: lib.logger.info(self, "%s", line))

        def report(event: Event) -> None:
            log(event)
            if (
                self.callback
                and isinstance(event, Iteration)
                and event.stage == "CCSD"
                and event.number
            ):
                self.callback(
                    {
                        "mycc": self,
                        "istep": event.number - 1,
                        "eccsd": event.energy,
                        "normt": event.step,
                    }
                )

        return Stages(tolerance, limit, scheme, report, step_tolerance=step)

    def _has_converged(self, stages: Stages) -> bool:
        for stage in stages.unconverged:
            warnings.warn(
                f"{stage} did not converge within max_cycle={self.max_cycle}", stacklevel=3
            )
        return not stages.unconverged

    def _check_integrals(self, eris: Any) -> None:
        """Scripts pass them to save time. If they were changed, they cannot be left unread."""
        if eris is not None and abs(self.energy(self.t1, self.t2, eris) - self.e_corr) > 1e-7:
            raise InvalidError(
                "eris are not the mean field's integrals, which are the ones that tilewise uses; "
                "set the mean field's get_hcore and _eri instead"
            )

    def _amplitudes(self, t1: Any, t2: Any, eris: Any = None) -> Amplitudes:
        if t1 is None and self.t1 is None:
            self.kernel()
        if t1 is None and self.e_corr is not None:
            self._check_integrals(eris)
        return self._frame().from_pyscf(
            self.t1 if t1 is None else t1, self.t2 if t2 is None else t2
        )

    def _states(self, t1: Any, t2: Any, l1: Any, l2: Any) -> tuple[Amplitudes, Amplitudes]:
        """T and Λ."""
        t = self._amplitudes(t1, t2)
        if l1 is None and self.l1 is None:
            self.solve_lambda(t1, t2)
        return t, self._frame().from_pyscf(
            self.l1 if l1 is None else l1, self.l2 if l2 is None else l2
        )

    def _one_particle(self, states: tuple[Amplitudes, Amplitudes]) -> list[Floats]:
        """Beyond the reference's, for each spin, over all of the user's orbitals."""
        problem = self._frame().problem
        pairs = zip(
            densities.columns(problem), densities.one_particle(problem, *states), strict=True
        )
        return [c @ x @ c.T for c, x in pairs]

    def _bases(self, atomic: bool, with_frozen: bool) -> list[Floats]:
        """For each spin, the user's orbitals in the basis that a density is wanted in."""
        active = self._frame().active | with_frozen
        if not atomic:
            return [np.eye(len(kept))[kept] for kept in active]
        return list(np.array(self.mo_coeff, ndmin=3) * active[:, None])


class _Restricted(_Solver):
    eomee_ccsd_singlet = partialmethod(_Solver._roots, "eomee_ccsd_singlet", "singlet")
    eomee_ccsd_triplet = partialmethod(_Solver._roots, "eomee_ccsd_triplet", "triplet")
    eeccsd = partialmethod(_Solver._roots, "eeccsd", "singlet triplet sf")


class _Unrestricted(_Solver):
    eomee_ccsd = partialmethod(_Solver._roots, "eomee_ccsd", "ee")
    eeccsd = partialmethod(_Solver._roots, "eeccsd", "ee sf")
    uccsd_t = _Solver.ccsd_t


class RCCSD(_Restricted, ccsd.CCSD):  # type: ignore[misc]
    pass


class DFRCCSD(_Restricted, dfccsd.RCCSD):  # type: ignore[misc]
    pass


class UCCSD(_Unrestricted, uccsd.UCCSD):  # type: ignore[misc]
    pass


class DFUCCSD(_Unrestricted, dfuccsd.UCCSD):  # type: ignore[misc]
    pass


class _Scanner(lib.SinglePointScanner):  # type: ignore[misc]
    """Each geometry starts from the amplitudes of the last, carried over to its orbitals."""

    mol: Any
    _guess: Guess | None

    def __init__(self, solver: _Solver) -> None:
        self.__dict__.update(vars(solver))
        self._field = solver._field.as_scanner()

    def __call__(self, molecule: Any, **options: Any) -> Any:
        if not isinstance(molecule, gto.MoleBase):
            molecule = self.mol.set_geom_(molecule, inplace=False)
        alike = (molecule.nao, molecule.nelec) == (self.mol.nao, self.mol.nelec)
        if alike and self.converged and self._known is not None:
            frame = self._known[1]
            self._guess = Guess.of(frame.from_pyscf(self.t1, self.t2), frame.problem)
        try:
            self._field(molecule)
            self.mol, self._scf = molecule, _unrestricted(self._field)
            if self._fitting and self._fitting is not getattr(self._field, "with_df", None):
                self.with_df = self._fitting.copy().reset(molecule)
            self.mo_coeff, self.mo_occ = self._scf.mo_coeff, self._scf.mo_occ
            self.kernel(**options)
        finally:
            self._guess = None
        return self.e_tot
