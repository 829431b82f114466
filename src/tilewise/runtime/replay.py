"""Replays a traced program. Statements that follow each other become one plan with one arena."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilewise.compute.scope import Options
from tilewise.errors import within_limits
from tilewise.ir.program import Action, Program, Step, Type, Update, reads
from tilewise.passes.editing import is_plain, request_of
from tilewise.runtime.evaluate import lowered
from tilewise.runtime.networks import is_network
from tilewise.runtime.steps import run_step
from tilewise.runtime.stretch import Stretch


class Replay:
    def __init__(self, program: Program, options: Options) -> None:
        groups = list(_grouped(program, options))
        self.program = program = replace(program, steps=tuple(x for group in groups for x in group))
        self.parts: list[Stretch | Step] = []
        self._work: list[tuple[Callable[..., None], list[int]]] = []
        start = 0
        for group in groups:
            dead = [r for own in program.last_reads[start : start + len(group)] for r in own]
            start += len(group)
            if _is_native(group[0], program, options):
                with within_limits("planning this program"):
                    stretch = Stretch(group, program.types, set(dead), options)  # type: ignore[arg-type]
                self.parts.append(stretch)
                self._work.append((stretch.run, [r for r in dead if r in stretch.given]))
            else:
                self.parts.append(group[0])
                self._work.append((partial(_run_alone, group[0], program.types), dead))
        self._work.pop()
        self._results = [place.register for place in program.steps[-1].operands]

    def run(self, registers: dict[Any, Any], options: Options) -> list[Any]:
        """Given the inputs and constants, what the last step lists."""
        for run, dead in self._work:
            run(registers, options)
            for register in dead:
                del registers[register]
        return [registers[register] for register in self._results]


def _run_alone(step: Step, types: Any, registers: dict[Any, Any], options: Options) -> None:
    run_step(step, registers, types)


def _is_native(step: Step, program: Program, options: Options) -> bool:
    if options.execution_space is not None or options.streams > 1:
        return False
    if not isinstance(step, Update) or not is_plain(step, program.types):
        return False
    request = request_of(step, program.types, options.memory_limit)
    return not is_network(request) and lowered(request) is None


def _grouped(program: Program, options: Options) -> Iterator[Sequence[Step]]:
    """Work on numbers goes before or after the statements around it, so as not to part them."""
    types, stretch, after = program.types, list[Step](), list[Step]()
    made: set[int] = set()
    late: set[int] = set()
    for step in program.steps:
        if _is_on_numbers(step, types):
            if made.isdisjoint(reads(step)):
                yield [step]
            else:
                after.append(step)
                made.add(step.result)
                late.add(step.result)
            continue
        is_native = _is_native(step, program, options)
        if not (is_native and late.isdisjoint(reads(step)) and _joins(step, stretch, types)):
            yield from filter(None, [stretch, *([x] for x in after)])
            stretch, after, made, late = [], [], set(), set()
        if is_native:
            stretch.append(step)
            made.add(step.result)
        else:
            yield [step]


def _is_on_numbers(step: Step, types: Any) -> bool:
    """Or on the result of a reduction. Nothing is written in place that an action reads."""
    if (
        not isinstance(step, Action)
        or step.has_effect
        or not isinstance(types.get(step.result), type)
    ):
        return False
    return all(isinstance(types.get(r), Type | type) for r in reads(step))


def _joins(step: Step, stretch: Sequence[Step], types: Any) -> bool:
    return not stretch or types[stretch[0].result].backend is types[step.result].backend
