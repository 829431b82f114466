"""Replays a traced program. Statements that follow each other become one plan with one arena."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tilewise.compute.scope import Options
from tilewise.errors import TooLargeError, within_limits
from tilewise.ir.program import ANY_RANKS, Action, Place, Program, Step, Type, Update, reads
from tilewise.passes.editing import request_of, type_at
from tilewise.runtime.evaluate import lowered
from tilewise.runtime.networks import is_network
from tilewise.runtime.resending import traffic_of, with_whole_copies
from tilewise.runtime.spread_stretch import Share, SpreadStretch, share_of
from tilewise.runtime.steps import Changed, run_step
from tilewise.runtime.stretch import Stretch
from tilewise.structure.layout import Layout


class Replay:
    def __init__(self, program: Program, options: Options) -> None:
        types, shares, sites = _planned(program, options)
        traffic = traffic_of(program, shares)
        if other := with_whole_copies(program, types, shares, traffic, options):
            with suppress(Changed, TooLargeError):  # its results would move, or it would not fit
                found = _planned(other, options)
                if traffic_of(other, found[1]).total() < traffic.total():
                    program, (types, shares, sites) = other, found
        groups: list[Any] = list(_grouped(program.steps, types, sites))
        steps = tuple(step for group in groups for step in group)
        self.program = program = replace(program, steps=steps, types=types)
        self.parts: list[Stretch | Step] = []
        self._work: list[tuple[Callable[..., None], list[int]]] = []
        start = 0
        for group in groups:
            dead = [r for own in program.last_reads[start : start + len(group)] for r in own]
            start += len(group)
            if sites[group[0].result] is None:
                self.parts.append(group[0])
                self._work.append((partial(_run_alone, group[0], types), dead))
                continue
            own = [shares[step.result] for step in group if step.result in shares]
            with within_limits("planning this program"):
                kind: Any = partial(SpreadStretch, shares=own) if own else Stretch
                self.parts.append(stretch := kind(group, types, set(dead), options))
            self._work.append((stretch.run, [r for r in dead if r in stretch.given]))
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


def _planned(
    program: Program, options: Options
) -> tuple[dict[int, Any], dict[int, Share], dict[int, Hashable]]:
    """The registers' types, the plans of the statements on ranks, and each step's site."""
    types, shares = dict(program.types), dict[int, Share]()
    return types, shares, {x.result: _site(x, types, options, shares) for x in program.steps}


def _site(
    step: Step, types: dict[Any, Any], options: Options, shares: dict[int, Share]
) -> Hashable:
    """The back end and the ranks of a statement whose plan can be joined to others; else None."""
    if not isinstance(step, Update) or options.execution_space is not None or options.streams > 1:
        return None
    result: Type = types[step.result]
    places = [*step.operands, *[step.target] * isinstance(step.target, Place)]
    found = [type_at(place, types) for place in places]  # type: ignore[arg-type]
    if not all(isinstance(x.structure, Layout) for x in (result, *found)):
        return None
    request = request_of(step, types, options.memory_limit)
    if not isinstance(request.target, Layout | None) or is_network(request) or lowered(request):
        return None
    if not (comms := {x.ranks[0] for x in found if x.ranks}):
        if result.ranks is ANY_RANKS:
            types[step.result] = result = result._replace(ranks=None)
        return None if result.ranks else (result.backend, None)
    if (share := share_of(step, types, options)) is None:
        return None
    shares[step.result] = share
    return result.backend, *comms


def _grouped(
    steps: Sequence[Step], types: Mapping[int, Any], sites: Mapping[int, Hashable]
) -> Iterator[Sequence[Step]]:
    """Work on numbers goes before or after the statements around it, so as not to part them."""
    stretch, after = list[Step](), list[Step]()
    made: set[int] = set()
    late: set[int] = set()
    for step in steps:
        if _is_on_numbers(step, types):
            if made.isdisjoint(reads(step)):
                yield [step]
            else:
                after.append(step)
                made.add(step.result)
                late.add(step.result)
            continue
        site = sites[step.result]
        joins = site is not None and (not stretch or site == sites[stretch[0].result])
        if not (joins and late.isdisjoint(reads(step))):
            yield from filter(None, [stretch, *([x] for x in after)])
            stretch, after, made, late = [], [], set(), set()
        if site is None:
            yield [step]
        else:
            stretch.append(step)
            made.add(step.result)


def _is_on_numbers(step: Step, types: Mapping[int, Any]) -> bool:
    """Or on the result of a reduction. Nothing is written in place that an action reads."""
    if not isinstance(step, Action) or step.has_effect:
        return False
    gives_number = isinstance(types.get(step.result), type)
    return gives_number and all(isinstance(types.get(r), Type | type) for r in reads(step))
