"""Runs a loop over slices. Its body is planned once, and each slice only moves its addresses."""

from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

from tilewise.compute.scope import Options, current
from tilewise.ir.nodes import Input, combine, zero
from tilewise.ir.program import Action, Place, Program, Step, Type
from tilewise.ir.statement import Statement
from tilewise.passes.editing import type_at
from tilewise.passes.places import placed
from tilewise.passes.slicing import Loop
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.replay import Replay
from tilewise.runtime.steps import duplicate, unset_like
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import default_tiling
from tilewise.structure.layout import Layout, dense_layout, trimmed


class LoopRunner:
    def __init__(self, options: Options, loop: Loop) -> None:
        self.loop, self._given = loop, loop.given
        made = {piece for piece, _, _ in loop.body} - loop.sinks.keys()
        self._windows = [piece for piece in range(len(loop.pieces)) if piece not in made]
        # The last slice along each variable may be narrower.
        choices = [
            {width: extent // width} | ({extent % width: 1} if extent % width else {})
            for extent, width in zip(loop.extents, loop.widths, strict=True)
        ]
        self._places: dict[tuple[int, ...], list[Any]] = {}
        self.bodies: dict[tuple[int, ...], tuple[Replay, int]] = {}  # each with how often it runs
        for widths in product(*choices):
            runs = prod(own[width] for own, width in zip(choices, widths, strict=True))
            self.bodies[widths] = Replay(self._body(widths), options), runs

    def __call__(self, *values: Any) -> list[Tensor]:
        loop, options = self.loop, current()
        whole = dict(zip(self._given, values, strict=True))
        for piece, adds in loop.sinks.items():
            place = loop.pieces[piece].place
            whole[place] = result = unset_like(type_at(place, loop.types))
            if adds:
                free = tuple(range(len(result.layout.shape)))
                evaluate(Statement(zero(result.dtype), free, ()), (), (), (), result)
        numbers = {
            self._number(x): value for x, value in whole.items() if not isinstance(value, Tensor)
        }
        spans = [
            [(start, min(width, extent - start)) for start in range(0, extent, width)]
            for extent, width in zip(loop.extents, loop.widths, strict=True)
        ]
        for choice in product(*spans):
            starts, widths = zip(*choice, strict=True)
            registers = numbers.copy()
            for piece, place, (layout, first, length), steps in self._places[widths]:
                start = first + sum([starts[variable] * stride for variable, stride in steps])
                registers[piece] = whole[place].viewed(layout, start, length)
            self.bodies[widths][0].run(registers, options)
        return [whole[loop.pieces[piece].place] for piece in loop.sinks]

    def _number(self, place: Place) -> int:
        """Its register in the body."""
        return -1 - self._given.index(place)

    def _body(self, widths: tuple[int, ...]) -> Program:
        loop, types, steps = self.loop, dict[int, Any](), list[Step]()
        self._places[widths] = []
        for piece, (place, window) in enumerate(loop.pieces):
            own, tiling = type_at(place, loop.types), default_tiling(loop.shape_of(piece, widths))
            layout: Layout = dense_layout(tiling)
            if piece in self._windows:
                blocks = own.structure.blocks
                strides = tuple(blocks.strides[0].tolist())
                cut = trimmed(dense_layout(tiling, int(blocks.offsets[0]), strides))
                moves = [(x, n) for x, n in zip(window, strides, strict=True) if x is not None]
                self._places[widths].append((piece, place, cut, moves))
                layout = cut.layout
            types[piece] = Type(layout, own.dtype, own.backend)
        for piece, update, pieces in loop.body:
            numbers = [
                Place(self._number(x)) if isinstance(x, Place) else x for x in update.numbers
            ]
            types |= {x.register: float for x in numbers if isinstance(x, Place)}  # type: ignore[misc]
            operands, statement = list(map(Place, pieces)), update.statement
            result, target = piece, types[piece].structure
            if piece in loop.sinks:
                result, target = len(loop.pieces) + piece, Place(piece)
                types[result] = types[piece]
            if loop.sinks.get(piece):
                earlier = Input(statement.value.dtype, (), len(operands), statement.free)
                statement = replace(statement, value=combine("add", [earlier, statement.value]))
                operands.append(Place(piece))
            fields = {"operands": tuple(operands), "numbers": tuple(numbers), "target": target}
            steps.append(update._replace(result=result, statement=statement, **fields))
        last = Action(2 * len(loop.pieces), (), "return", tuple, False)
        return placed(Program((*steps, last), last.result, None, types), duplicate, loop.sinks)
