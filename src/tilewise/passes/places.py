"""Gives a traced program's values their memory: what is written in place, and what is copied.

After this pass, a statement whose target is a place does overwrite it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from tilewise.ir.nodes import Input, copy_as, is_op
from tilewise.ir.program import Action, Place, Program, Step, Type, Update, reads
from tilewise.ir.statement import Statement
from tilewise.passes.editing import is_plain, next_register
from tilewise.structure.layout import Layout


def placed(
    program: Program, duplicate: Callable[[Any], Any], writable: Iterable[int] = ()
) -> Program:
    """``duplicate`` copies a value that no statement can, with its very structure. Of the
    inputs, only the ``writable`` ones are overwritten."""
    types, registers = dict(program.types), count(next_register(program))
    left = Counter(register for step in program.steps for register in reads(step))
    # An action's result may be a view of its operands, or read-only.
    owned = {step.result for step in program.steps if isinstance(step, Update)}.union(writable)
    owned -= {r for step in program.steps[:-1] if isinstance(step, Action) for r in reads(step)}
    steps: list[Step] = []

    def copied(register: Any) -> int:
        own, result = types[register], next(registers)
        types[result] = own
        if isinstance(own.structure, Layout) and own.ranks is None and own.structure.is_canonical:
            steps.append(Update(result, (Place(register),), copy_statement(own), own.structure, 0))
        else:
            steps.append(Action(result, (Place(register),), "copy", duplicate, False))
        return result

    *body, last = program.steps
    for step in body:
        left.subtract(reads(step))
        if isinstance(step, Update) and isinstance(into := step.target, Place):
            if into.register not in owned or left[into.register]:
                step = step._replace(target=Place(copied(into.register), into.layout))
        elif isinstance(step, Update) and is_plain(step, types):
            for place in _overwritable(step):
                is_dead = place.register in owned and not left[place.register]
                if is_dead and types[place.register] == types[step.result]:  # type: ignore[index]
                    step = step._replace(target=place)
                    break
        steps.append(step)
    # Each array that is returned has memory of its own.
    unclaimed, results = {step.result for step in body}, []
    for place in last.operands:
        if isinstance(types[place.register], Type) and place.register not in unclaimed:  # type: ignore[index]
            place = Place(copied(place.register))
        unclaimed.discard(place.register)
        results.append(place)
    return replace(program, steps=(*steps, last._replace(operands=tuple(results))), types=types)


def _overwritable(update: Update) -> Iterator[Place]:
    """Operands that stand once, as a term of the sum, each element where the result has it."""
    value, uses = update.statement.value, Counter(reads(update))
    slots = Counter(leaf.slot for leaf in value.inputs())
    for term in value.args if is_op(value, "add") else ():
        if isinstance(term, Input) and term.labels == update.statement.free:
            place = update.operands[term.slot]
            if place.layout is None and uses[place.register] == slots[term.slot] == 1:  # type: ignore[index]
                yield place


def copy_statement(own: Type) -> Statement:
    free = tuple(range(len(own.structure.shape)))
    value = copy_as(Input(own.dtype, (), 0, free), own.dtype)
    return Statement(value, free, tuple(f"i{index}" for index in free), copies=True)
