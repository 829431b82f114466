"""The stages of a calculation, with their progress, convergence and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, Equations, Method
from tilewise.chem.checkpoint import State
from tilewise.chem.events import Event, Iteration, TriplesSlices
from tilewise.chem.excitations import Root, lowest_roots
from tilewise.chem.integrals import Integrals
from tilewise.chem.iteration import Scheme, first_order, has_stalled, iterates, schemes
from tilewise.chem.linearised import Linearised
from tilewise.chem.manifolds import Manifold
from tilewise.chem.ranks import from_all_ranks
from tilewise.chem.sectors import BETA
from tilewise.chem.triples import Triples

# From a step this short, a slow iteration is at least on its way to the root at which it will end.
_NEAR = 1e-3


@dataclass
class Stages:
    tolerance: float
    max_iterations: int
    scheme: Scheme  # the one that last worked
    report: Callable[[Event], object] = lambda event: None
    save: Callable[[State], object] = lambda state: None
    step_tolerance: float | None = None  # by default, ten times the tolerance
    unconverged: list[str] = field(default_factory=list)

    @property
    def _short_step(self) -> float:
        return self.step_tolerance or 10 * self.tolerance

    def mp2(self, method: Method, g: Integrals) -> State:
        clock = _Clock()
        t = first_order(g)
        energy = method.mp2_energy(g, t)
        self.report(Iteration(stage="CCSD", number=0, energy=energy, seconds=clock.lap()))
        self.save(state := State(t, energy, energy))
        return state

    def ccsd(
        self, method: Method, g: Integrals, state: State, guess: Amplitudes | None = None
    ) -> State:
        residuals: Callable[[Amplitudes], Amplitudes] = partial(method.residuals, g)
        # The program saves a card no flops, and its orders of axes are untried there.
        # Every rank pays for all of the tracing, so it has to be worth that for a rank's share.
        if g.has_large_shares and tw.compute.get_backend(g.fov.device).on_host:
            residuals = tw.jit(residuals)
        equations = Equations("CCSD", partial(method.energy, g), residuals)
        return self.amplitudes(equations, g, state, guess)

    def amplitudes(
        self, equations: Equations, g: Integrals, state: State, guess: Amplitudes | None
    ) -> State:
        """Iterate, and start again with more care after a stall or at an excited state's root."""
        if state.accuracy < self.tolerance and state.e_ccsd <= self.tolerance:  # from a checkpoint
            return state
        clock, left = _Clock(), self.max_iterations
        start = state.t if state.iterations else guess
        for self.scheme in schemes(g, self.scheme):  # noqa: B020
            start = equations.completed(start or first_order(g, self.scheme.level_shift))
            lengths: list[float] = []
            steps, start = iterates(g, equations.residuals, start, self.scheme), None
            for t, step in islice(steps, left):
                energy = float(equations.energy(t))
                state = self._after_step(equations.name, state, t, energy, step, clock)
                lengths.append(step)
                if state.accuracy < self.tolerance or has_stalled(lengths, self.scheme):
                    break
            below = state.e_ccsd <= self.tolerance
            if lengths and state.accuracy < self.tolerance and below:
                return state
            if (left := left - max(len(lengths), 1)) <= 0:
                break
            start = state.t if below and lengths and lengths[-1] < _NEAR else None
        self.unconverged.append(equations.name)
        return state

    def _after_step(
        self, stage: str, state: State, t: Amplitudes, energy: float, step: float, clock: "_Clock"
    ) -> State:
        accuracy = max(10 * abs(energy - state.e_ccsd), step * self.tolerance / self._short_step)
        seconds, left = clock.lap(), clock.left(accuracy / self.tolerance)
        typical = max(from_all_ranks(clock.typical))  # the state is the same on all ranks
        self.save(state := State(t, state.e_mp2, energy, state.iterations + 1, typical, accuracy))
        self.report(
            Iteration(
                stage=stage,
                number=state.iterations,
                energy=energy,
                step=step,
                seconds=seconds,
                seconds_left=left,
                t1_diagnostic=t1_diagnostic(t),
            )
        )
        return state

    def linear(
        self,
        g: Integrals,
        stage: str,
        residuals: Callable[[Amplitudes], Amplitudes],
        x: Amplitudes,
        frequency: float,
    ) -> Amplitudes:
        """The root of the Λ or the response equations."""
        clock, goal = _Clock(), self._short_step
        scheme = replace(self.scheme, plain_steps=0)
        steps = islice(iterates(g, residuals, x, scheme, frequency), self.max_iterations)
        for number, (x, step) in enumerate(steps, 1):
            seconds, left = clock.lap(), clock.left(step / goal)
            self.report(
                Iteration(stage=stage, number=number, step=step, seconds=seconds, seconds_left=left)
            )
            if step < goal:
                return x
        self.unconverged.append(stage)
        return x

    def roots(self, cc: Linearised, manifold: Manifold, count: int, left: bool) -> list[Root]:
        clock, first = _Clock(), manifold.problem.group.first

        def report(label: int, number: int, lowest: float, residual: float) -> None:
            stage = f"EOM irrep {label % BETA + first}"
            self.report(
                Iteration(
                    stage=stage, number=number, energy=lowest, step=residual, seconds=clock.lap()
                )
            )

        limits = 100 * self.tolerance, self.max_iterations
        roots, converged = lowest_roots(cc, manifold, count, left, *limits, report)
        if not converged:
            self.unconverged.append("EOM")
        return roots

    def triples(self, triples: Triples, state: State) -> float:
        if state.edge != triples.edge or state.slices > len(triples.slices):
            state = state._replace(slices=0, edge=triples.edge, e_triples=0.0)
        total, first, clock = len(triples.slices), state.slices, _Clock()
        self.report(TriplesSlices(done=first, total=total))
        for done, energy in triples.parts(first):
            left = clock.lap() * (total - done) / (done - state.slices)
            state = state._replace(slices=done, e_triples=state.e_triples + energy)
            self.save(state)
            self.report(TriplesSlices(done=done, total=total, seconds_left=left))
        return state.e_triples


def t1_diagnostic(t: Amplitudes) -> float:
    """Lee and Taylor's. Over spin orbitals, this formula gives a closed shell the same value."""
    return float(t.t1["i,a"].norm()) / math.sqrt(2 * t.t1.shape[0] or 1)


class _Clock:
    def __init__(self) -> None:
        self._last = time.perf_counter()
        self._laps: list[float] = []
        self._errors: list[float] = []

    def lap(self) -> float:
        previous, self._last = self._last, time.perf_counter()
        self._laps.append(self._last - previous)
        return self._laps[-1]

    @property
    def typical(self) -> float:
        """The first lap is left out, since it also plans and compiles."""
        return float(np.mean(self._laps[1:] or self._laps))

    def left(self, error: float) -> float | None:
        """The seconds until ``error`` is under 1, if it goes on falling as it lately has."""
        self._errors.append(error)
        recent = self._errors[-5:]
        if error < 1:
            return 0.0
        if not error < recent[0]:
            return None
        rate = math.log(recent[0] / error) / (len(recent) - 1)
        return math.ceil(math.log(error) / rate) * self.typical
