"""Runs the program that a statement on special storage was lowered to."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from tilewise.compute.backend import Backend
from tilewise.compute.scope import Options, current, overridden
from tilewise.errors import within_limits
from tilewise.ir.program import Action, Lowered, Place, Program
from tilewise.runtime.chained import Chained, Transcript
from tilewise.runtime.runner import Outcome
from tilewise.runtime.tensor import Tensor, mask_of, tensor_of

_UNKNOWN_BYTES = 64 << 10  # taken for programs that wait for their numbers
_RUNS_BEFORE_CHAINING, _MOST_CHAINS = 2, 8


@dataclass
class Running:
    """What an action that ``takes_run`` may read of the program's run, and add to it."""

    numbers: Sequence[complex]
    options: Options
    error: float = 0.0

    def note(self, kernel: str, detail: str, flops: int, nbytes: int) -> None:
        """Work of the action's own, for ``explain``."""
        if self.options.rehearsal is not None:
            self.options.rehearsal.note(kernel, detail, flops, nbytes)


class ProgramRunner:
    def __init__(
        self, lowered: Lowered, backend: Backend, evaluate: Callable[..., Outcome]
    ) -> None:
        self.lowered, self.backend, self.evaluate = lowered, backend, evaluate
        self.nbytes = lowered.nbytes if isinstance(lowered, Program) else _UNKNOWN_BYTES
        # For each set of numbers: the runs so far, and then their chain, or None if there is none.
        self._chains: dict[object, int | Chained | None] = {}
        self._may_chain = backend.on_host and (
            not isinstance(lowered, Program) or lowered.is_structural
        )

    def run(
        self, target: Any, operands: Sequence[Any], numbers: Sequence[complex], options: Options
    ) -> Outcome:
        watchers = options.rehearsal, options.recorder, options.transcript, options.cancel
        if not self._may_chain or watchers != (None,) * 4 or options.memory_limit is not None:
            return self._run_steps(target, operands, numbers, options)
        # As bytes, 0.0 differs from -0.0, and a NaN equals itself.
        key = pickle.dumps(numbers), target is not None and tensor_of(target).shared
        if type(known := self._chains.get(key, 0)) is Chained:
            return known.run(self.backend, target, operands), 0.0
        if known == _RUNS_BEFORE_CHAINING and self._program(numbers).is_structural:
            with overridden({"transcript": (transcript := Transcript(target, operands))}):
                outcome = self._run_steps(target, operands, numbers, current())
            self._chains[key] = transcript.chained(outcome[0])
            return outcome
        if not known and len(self._chains) > _MOST_CHAINS:
            self._chains = {}
        if type(known) is int:
            self._chains[key] = known + 1
        return self._run_steps(target, operands, numbers, options)

    def _program(self, numbers: Sequence[complex]) -> Program:
        return self.lowered if isinstance(self.lowered, Program) else self.lowered(numbers)

    def _run_steps(
        self, target: Any, operands: Sequence[Any], numbers: Sequence[complex], options: Options
    ) -> Outcome:
        try:
            program = self._program(numbers)
            if options.transcript is not None:
                options.transcript.is_whole &= program.is_structural
            if options.rehearsal is not None:
                options.rehearsal.lowered(program, len(operands))
            if program.setting is None:
                return self._run(program, [*operands, target], Running(numbers, options))
            with program.setting(operands):
                return self._run(program, [*operands, target], Running(numbers, options))
        except (MemoryError, RecursionError):
            with within_limits("this statement"):
                raise

    def _run(self, program: Program, registers: list[Any], run: Running) -> Outcome:
        rehearsal = run.options.rehearsal
        for step, dropped in zip(program.steps, program.last_reads, strict=True):
            given = [self._read(place, registers) for place in step.operands]
            if isinstance(step, Action):
                given = [run, *given] if step.takes_run else given
                if rehearsal is not None and rehearsal.is_live:
                    with overridden({"rehearsal": None}):
                        registers.append(step.function(*given))
                else:
                    registers.append(step.function(*given))
            else:
                into, limit = step.target, step.memory_limit
                into = self._read(into, registers) if isinstance(into, Place) else into
                with nullcontext() if limit is None else overridden({"memory_limit": limit}):
                    value, error = self.evaluate(
                        step.statement, (), given, run.numbers, into, None, step.gain > 0
                    )
                registers.append(value)
                run.error += error and step.gain * error
                del value, into
            del given
            for register in dropped:
                registers[register] = None
        return registers[program.result], run.error

    def _read(self, place: Place, registers: list[Any]) -> Any:
        register, layout = place
        if register is None:
            assert layout is not None
            return mask_of(self.backend, layout)
        value = registers[register]
        if layout is None:
            return value
        tensor = value if isinstance(value, Tensor) else value.tensor
        return tensor if layout is tensor.layout else tensor.viewed(layout)
