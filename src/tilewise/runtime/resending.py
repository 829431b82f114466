"""Sends an operand to all ranks once, where its several uses would together send more of it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from tilewise.compute.scope import Options
from tilewise.ir.program import Action, Place, Program, Step, Type, Update
from tilewise.passes.editing import next_register, type_at
from tilewise.passes.places import copy_statement
from tilewise.plan.distribute.transfer import Transfer
from tilewise.runtime.fit import allowance
from tilewise.runtime.spread_stretch import Share
from tilewise.runtime.steps import unset_like
from tilewise.structure.layout import packed_layout

_ROOM = 1 / 4  # the share of the memory limit that the whole copies may take
_CLEAR_GAIN = 0.8


def traffic_of(program: Program, shares: Mapping[int, Share]) -> Counter[tuple[int, int]]:
    """Collective. The bytes that all ranks send, by a statement's position and by its operand's;
    what is no operand is counted under -1."""
    sent, comms = Counter[tuple[int, int]](), {share.backend.comm for share in shares.values()}
    if len(comms) != 1:
        return sent
    spread = (step for step in program.steps if step.result in shares)
    for position, update in enumerate(spread):
        for step in shares[update.result].plan.steps:
            table: object = step.table
            if isinstance(table, Transfer):
                slot = step.inputs[0].slot - 1
                sent[position, slot if slot < len(update.operands) else -1] += table.sent
    return sum(comms.pop().gather(sent, "planning a program"), Counter())


def with_whole_copies(
    program: Program,
    types: Mapping[int, Any],
    shares: Mapping[int, Share],
    traffic: Counter[tuple[int, int]],
    options: Options,
) -> Program | None:
    """Collective. ``types`` are as planning settled them. None if no operand is worth it."""
    spread = [step for step in program.steps if step.result in shares]
    sent, senders = Counter[Place](), set[tuple[int, Place]]()
    for (position, slot), nbytes in sorted(traffic.items()):
        if slot >= 0:
            sent[place := spread[position].operands[slot]] += nbytes
            senders.add((spread[position].result, place))
    if not sent:
        return None
    backend = shares[spread[0].result].backend
    own_room = allowance(backend, options.memory_limit) // backend.comm.node.ranks
    room, chosen = _ROOM * min(backend.comm.gather(own_room, "planning a program")), set()
    for place, nbytes in sent.most_common():
        own = type_at(place, types)
        size = own.structure.elements * own.dtype.itemsize
        if size <= room and size * (backend.comm.size - 1) < _CLEAR_GAIN * nbytes:
            room -= size
            chosen.add(place)
    return _rewritten(program, types, {x for x in senders if x[1] in chosen}) if chosen else None


def _rewritten(program: Program, types: Mapping[int, Any], uses: set[tuple[int, Place]]) -> Program:
    new, registers = dict(program.types), count(next_register(program))
    copies: dict[Place, Place] = {}
    first: list[Step] = []  # the allocations, which would part the statements around them
    steps: list[Step] = []
    for step in program.steps:
        for place in step.operands:
            if (step.result, place) not in uses:
                continue
            # A statement with no spread operand left would be repeated on every rank.
            others = (x for x in step.operands if x != place and x.register in types)
            if not any(type_at(x, types).ranks for x in others):
                continue
            if place not in copies:
                own = type_at(place, types)
                whole = Type(packed_layout(own.structure), own.dtype, own.backend)
                empty, filled = next(registers), next(registers)
                new[empty] = new[filled] = whole
                first.append(Action(empty, (), "empty", partial(unset_like, whole), False))
                steps.append(Update(filled, (place,), copy_statement(whole), Place(empty), 0))
                copies[place] = Place(filled)
            operands = tuple(copies[place] if x == place else x for x in step.operands)
            step = step._replace(operands=operands)
        steps.append(step)
    return replace(program, steps=(*first, *steps), types=new)
