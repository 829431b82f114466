"""Computes large intermediates a slice at a time, across statements, so that they are never stored.

A loop runs over slices of one such value. The statements that read it, its *sinks*, add each
slice's share to their results. Whatever large values the slice needs are computed for just the
windows that it reads, each window once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import combinations, count
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

from tilewise.ir.nodes import SHORT_TREE, Contract, Input, Mask, Node, Summing
from tilewise.ir.program import Action, Place, Program, Step, Type, Update, reads
from tilewise.ir.statement import Statement
from tilewise.passes.editing import compacted, is_plain, next_register, type_at
from tilewise.passes.sharing import without_dead_steps
from tilewise.structure.axis import default_tiling
from tilewise.structure.layout import dense_layout

# For each axis, the loop's variable that cuts it, if any does.
Window: TypeAlias = tuple[int | None, ...]

# A value is large from this share of the room on, since several are alive at once.
_LARGE = 1 / 8
_MOST_VARIABLES, _MOST_WINDOWS, _MOST_SLICES = 4, 512, 1 << 22
# In flops: moving an element, and starting a statement or a slice.
_ELEMENT, _STATEMENT, _SLICE = 16, 1e4, 1e6


class Piece(NamedTuple):
    place: Place
    window: Window


@dataclass
class Loop:
    """Its body's statements read and write pieces, by their positions in ``pieces``."""

    extents: tuple[int, ...]  # of each variable
    widths: tuple[int, ...]
    pieces: list[Piece]
    body: list[tuple[int, Update, tuple[int, ...]]]  # the piece written, and those read
    sinks: dict[int, bool]  # by piece: whether the slices' shares add up
    types: Mapping[Any, Any]

    def shape_of(self, piece: int, widths: Sequence[int]) -> tuple[int, ...]:
        place, window = self.pieces[piece]
        whole = type_at(place, self.types).structure.shape
        return tuple(n if x is None else widths[x] for n, x in zip(whole, window, strict=True))

    @property
    def given(self) -> list[Place]:
        """What it reads from outside: arrays, and then numbers."""
        made = {piece for piece, _, _ in self.body}
        arrays = [x.place for number, x in enumerate(self.pieces) if number not in made]
        numbers = [x for _, update, _ in self.body for x in update.numbers if isinstance(x, Place)]
        return list(dict.fromkeys(arrays + numbers))


def sliced(program: Program, room: int, runner: Callable[[Loop], Callable[..., Any]]) -> Program:
    """``runner`` gives the function that takes a loop's ``given`` to the list of its sinks."""
    if _peak(program) <= room:
        return program
    program, kept = _with_sums_apart(program, room), set[int]()
    while large := _large(program, room) - kept:
        steps = {step.result: step for step in program.steps}
        first = next(x for x in program.steps if x.result not in large and large & set(reads(x)))
        value = max((r for r in reads(first) if r in large), key=lambda r: _bytes(program.types[r]))
        sinks = _independent_readers(program, value, first, large)
        loop = _best_loop(program, steps, large, value, sinks, room)
        if loop is None:
            kept.add(value)
        else:
            program = without_dead_steps(_with_loop(program, sinks, loop, runner(loop)))
    return program


def _bytes(own: Any) -> int:
    is_plain_array = isinstance(own, Type) and hasattr(own.structure, "elements")
    return int(own.structure.elements * own.dtype.itemsize) if is_plain_array else 0


def _peak(program: Program) -> int:
    """Of the intermediates that are alive at once."""
    returned, held, peak = set(reads(program.steps[-1])), dict[int, int](), 0
    for step, dead in zip(program.steps, program.last_reads, strict=True):
        held[step.result] = 0 if step.result in returned else _bytes(program.types.get(step.result))
        peak = max(peak, sum(held.values()))
        for register in dead:
            held.pop(register, None)
    return peak


def _can_be_cut(step: Step, program: Program) -> bool:
    if not is_plain(step, program.types) or step.result in program.checked:
        return False
    assert isinstance(step, Update)
    value = step.statement.value
    if (
        isinstance(step.target, Place)
        or value.height > SHORT_TREE
        or Mask in map(type, value.walk())
    ):
        return False
    layouts = [type_at(x, program.types).structure for x in (*step.operands, Place(step.result))]
    return all(not x.sparse and len(x.blocks.offsets) == 1 for x in layouts)


def _large(program: Program, room: int) -> set[int]:
    """Those that need not be stored."""
    large, needed = set[int](), set[Any]()
    for step in program.steps:
        if not _can_be_cut(step, program):
            needed.update(reads(step))
            continue
        needed.update(place.register for place in step.operands if place.layout is not None)
        if _bytes(program.types[step.result]) > _LARGE * room:
            large.add(step.result)
    return large - needed


def _with_sums_apart(program: Program, room: int) -> Program:
    """Each small sum over a large value is a statement of its own, which slices can add to."""
    large, types, steps = _large(program, room), dict(program.types), list[Step]()
    registers = count(next_register(program))

    def apart(node: Node, update: Update, operands: list[Place], extents: dict[int, int]) -> Node:
        node = node.with_args([apart(arg, update, operands, extents) for arg in node.args])
        if not isinstance(node, Contract) or node is update.statement.value:
            return node
        layout = dense_layout(default_tiling(tuple(extents[label] for label in node.free)))
        own = types[update.result]._replace(structure=layout, dtype=node.dtype)
        is_over_large = any(operands[leaf.slot].register in large for leaf in node.inputs())
        if not is_over_large or _bytes(own) > _LARGE * room:
            return node
        types[result := next(registers)] = own
        part = Update(
            result, tuple(operands), Statement(node, node.free, update.statement.names), layout, 0
        )
        steps.append(compacted(part, node, update.numbers))
        operands.append(Place(result))
        return Input(node.dtype, (), len(operands) - 1, node.free)

    for step in program.steps:
        if isinstance(step, Update) and large & set(reads(step)):
            operands = list(step.operands)
            value = apart(step.statement.value, step, operands, _extents(step, types))
            step = compacted(step._replace(operands=tuple(operands)), value, step.numbers)
        steps.append(step)
    return replace(program, steps=tuple(steps), types=types)


def _extents(update: Update, types: Mapping[Any, Any]) -> dict[int, int]:
    own = update.statement
    extents = dict(zip(own.free, types[update.result].structure.shape, strict=True))
    for leaf in own.value.inputs():
        shape = type_at(update.operands[leaf.slot], types).structure.shape
        extents |= zip(leaf.labels, shape, strict=True)
    return extents


def _independent_readers(
    program: Program, value: int, first: Step, large: set[int]
) -> list[Update]:
    """Sinks that can share one loop: none needs another, and no effect comes between them."""
    sinks, later = list[Any](), set[int]()
    for step in program.steps[program.steps.index(first) :]:
        if isinstance(step, Action) and step.has_effect:
            break
        if later.intersection(reads(step)):
            later.add(step.result)
        elif step.result not in large and value in reads(step):
            sinks.append(step)
            later.add(step.result)
    return sinks


class _TooManyError(Exception):
    pass


def _best_loop(
    program: Program,
    steps: Mapping[int, Any],
    large: set[int],
    value: int,
    sinks: Sequence[Update],
    room: int,
) -> Loop | None:
    shape, found = program.types[value].structure.shape, []
    long = [axis for axis, extent in enumerate(shape) if extent > 1]
    for axes in (x for n in range(1, _MOST_VARIABLES + 1) for x in combinations(long, n)):
        extents = tuple(shape[axis] for axis in axes)
        loop = Loop(extents, extents, [], [], {}, program.types)
        try:
            numbers: dict[Piece, int] = {}
            for sink in sinks:
                cuts = _cuts_of(sink, value, axes)
                piece = _add(loop, numbers, sink, cuts, steps, large)
                loop.sinks[piece] = not set(cuts) <= set(sink.statement.free)
        except _TooManyError:
            continue
        if _narrowed(loop, room):
            found.append((_cost(loop), loop))
    return min(found, key=itemgetter(0))[1] if found else None


def _cuts_of(sink: Update, value: int, axes: Sequence[int]) -> dict[int, int]:
    """The variable of each index that is cut."""
    root = sink.statement.value
    labels = next(x.labels for x in root.inputs() if sink.operands[x.slot].register == value)
    cuts = {labels[axis]: variable for variable, axis in enumerate(axes)}
    allowed = (*sink.statement.free, *(root.summed if isinstance(root, Contract) else ()))
    if len(cuts) < len(axes) or not set(cuts) <= set(allowed):
        raise _TooManyError
    return cuts


def _add(
    loop: Loop,
    numbers: dict[Piece, int],
    update: Update,
    cuts: Mapping[int, int | None],
    steps: Mapping[int, Any],
    large: set[int],
) -> int:
    """Add a statement for one window to the body, after those that it needs."""
    pieces: list[int] = []

    def number_of(piece: Piece) -> int:
        if piece not in numbers:
            numbers[piece] = len(loop.pieces)
            loop.pieces.append(piece)
        if len(numbers) > _MOST_WINDOWS:
            raise _TooManyError
        return numbers[piece]

    def windowed(leaf: Input) -> Input:
        piece = Piece(update.operands[leaf.slot], tuple(map(cuts.get, leaf.labels)))
        if piece not in numbers and piece.place.register in large:
            source = steps[piece.place.register]
            own = dict(zip(source.statement.free, piece.window, strict=True))
            _add(loop, numbers, source, own, steps, large)
        pieces.append(number_of(piece))
        return replace(leaf, slot=len(pieces) - 1)

    statement = replace(update.statement, value=update.statement.value.with_inputs(windowed))
    written = number_of(Piece(Place(update.result), tuple(map(cuts.get, statement.free))))
    loop.body.append((written, update._replace(statement=statement), tuple(pieces)))
    return written


def _narrowed(loop: Loop, room: int) -> bool:
    """Halve its widest slices until the body fits in half the room; false if it never does."""
    while _peak_of_body(loop) > room / 2:
        widest = max(range(len(loop.widths)), key=loop.widths.__getitem__)
        if loop.widths[widest] == 1:
            return _peak_of_body(loop) <= room
        loop.widths = tuple(-(-x // 2) if n == widest else x for n, x in enumerate(loop.widths))
    return _slices(loop) <= _MOST_SLICES


def _slices(loop: Loop) -> int:
    return prod(
        -(-extent // width) for extent, width in zip(loop.extents, loop.widths, strict=True)
    )


def _peak_of_body(loop: Loop) -> int:
    last = {piece: time for time, (_, _, pieces) in enumerate(loop.body) for piece in pieces}
    held, peak = dict[int, int](), 0
    for time, (written, update, _) in enumerate(loop.body):
        if written not in loop.sinks:
            itemsize = update.statement.value.dtype.itemsize
            held[written] = prod(loop.shape_of(written, loop.widths)) * itemsize
        peak = max(peak, sum(held.values()))
        held = {piece: nbytes for piece, nbytes in held.items() if last[piece] > time}
    return peak


def _cost(loop: Loop) -> float:
    work = _SLICE
    for written, update, pieces in loop.body:
        value, extents = update.statement.value, dict[int, int]()
        for leaf in value.inputs():
            extents |= zip(leaf.labels, loop.shape_of(pieces[leaf.slot], loop.widths), strict=True)
        sums = (node for node in value.walk() if isinstance(node, Summing))
        work += _STATEMENT + 2 * sum(prod(extents[x] for x in node.carried) for node in sums)
        work += _ELEMENT * sum(prod(loop.shape_of(x, loop.widths)) for x in (written, *pieces))
    return work * _slices(loop)


def _with_loop(
    program: Program, sinks: Sequence[Update], loop: Loop, function: Callable[..., Any]
) -> Program:
    label = f"in {_slices(loop):,} slices of {len(loop.body):,} statements"
    action = Action(next_register(program), tuple(loop.given), label, function, False)
    parts = {
        sink.result: Action(sink.result, (Place(action.result),), "part", itemgetter(n), False)
        for n, sink in enumerate(sinks)
    }
    steps: list[Step] = []
    for step in program.steps:
        steps += [action] * (step.result == sinks[-1].result) + [parts.get(step.result, step)]
    return replace(program, steps=tuple(_in_order(steps)))


def _in_order(steps: Sequence[Step]) -> Iterator[Step]:
    """As they stand, except that each waits for what it reads."""
    positions = {step.result: position for position, step in enumerate(steps)}
    needs = {n: [positions[r] for r in reads(x) if r in positions] for n, x in enumerate(steps)}
    needs[len(steps) - 1] = list(range(len(steps) - 1))
    sorter, ready = TopologicalSorter(needs), list[int]()
    sorter.prepare()
    while sorter.is_active():
        for position in sorter.get_ready():
            heappush(ready, position)
        yield steps[position := heappop(ready)]
        sorter.done(position)
