"""Turns an elementwise tree over stored operands into map and reduce tables.

Boxes are grouped by which operands store them, and each group gets a program without the absent
ones. So an absent tile costs nothing, and times anything it is zero.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tilewise.dtypes import DType
from tilewise.ir.coefficient import Coefficient
from tilewise.ir.functions import FUNCTIONS
from tilewise.ir.nodes import (
    Apply,
    Call,
    Known,
    Masked,
    Node,
    Operand,
    Scalar,
    Total,
    is_op,
    one,
    zero,
)
from tilewise.plan.steps import Step
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import check_size
from tilewise.structure.pattern import Pattern, common_cuts
from tilewise.structure.rows import distinct, offsets_of, row_keys
from tilewise.tables import Instruction, Placement, Program
from tilewise.tables.build import make_map, make_reduction
from tilewise.tables.program import Op
from tilewise.tables.trace import Traced


def load_of(node: Node) -> float:
    """The share of one kernel that a tree takes: 16 operands, 32 scalars, or 6 with absent tiles,
    since each of those doubles the number of programs."""
    if isinstance(node, Scalar):
        return 1 / 32
    if isinstance(node, Operand):
        return 1 / 16 if node.pattern.is_full else 1 / 6
    return sum(map(load_of, node.args)) + (1 / 6 if isinstance(node, Masked) else 0)


def map_steps(node: Node | None, out: Operand, region: Pattern) -> Iterator[Step]:
    """Write ``node``, or zero if it is None, to all of ``region``."""
    boxes = _Boxes(node, out, region.arranged(out.shape))
    for rows, formula in boxes.groups():
        places = boxes.places(formula.inputs, rows)
        target = boxes.places([out], rows)[0]
        table = make_map(formula.program, boxes.extents[rows], target, places)
        yield Step(table, out, tuple(formula.inputs), tuple(formula.scalars))


def reduce_step(total: Total, out: Operand) -> Step | None:
    """Write ``total`` to its own pattern; None if it would need more than one program."""
    node = total.args[0]
    check_size(node.pattern)
    boxes = _Boxes(node, out, node.pattern.arranged(out.shape | node.shape))
    (rows, formula), *others = boxes.groups()
    if others:
        return None
    places, target = boxes.places(formula.inputs, rows), boxes.places([out], rows)[0]
    extents, kept = boxes.extents[rows], len(out.shape)
    table = make_reduction(total.op, formula.program, extents, target, places, kept)
    return Step(table, out, tuple(formula.inputs), tuple(formula.scalars))


def _conditions(node: Node) -> Iterator[Operand | Masked]:
    if isinstance(node, Operand | Masked):
        yield node
    for arg in node.args:
        yield from _conditions(arg)


class _Boxes:
    """A region, cut so that each box lies in one block, or none, of every operand."""

    def __init__(self, node: Node | None, out: Operand, region: Pattern) -> None:
        self.node, self.dtype = node, out.dtype
        leaves = [out, *(_conditions(node) if node else ())]
        patterns = [leaf.region if isinstance(leaf, Masked) else leaf.pattern for leaf in leaves]
        region = region.regrid(common_cuts([region, *patterns]))[0]
        self.extents = region.extents
        self.located: dict[Node, Blocks] = {
            leaf: leaf.blocks.locate(region) for leaf in leaves if isinstance(leaf, Operand)
        }
        self.stored: dict[Node, NDArray[np.bool_]] = {
            leaf: (self.located[leaf].offsets if leaf in self.located else pattern.find(region))
            >= 0
            for leaf, pattern in zip(leaves, patterns, strict=True)
        }

    def groups(self) -> Iterator[tuple[NDArray[np.int64], "PresentFormula"]]:
        flags = np.stack(list(self.stored.values()), axis=1).astype(np.int64)
        first, group = distinct(row_keys(flags, [2] * flags.shape[1]))
        members, bounds = np.argsort(group, kind="stable"), offsets_of(np.bincount(group))
        alike: dict[object, tuple[list[NDArray[np.int64]], PresentFormula]] = {}
        for number, example in enumerate(first):
            formula = PresentFormula({leaf for leaf, flag in self.stored.items() if flag[example]})
            formula.finish(self.node, self.dtype)
            key = (formula.program, tuple(formula.inputs), tuple(formula.scalars))
            rows = members[bounds[number] : bounds[number + 1]]
            alike.setdefault(key, ([], formula))[0].append(rows)
        return ((np.concatenate(rows), formula) for rows, formula in alike.values())

    def places(self, operands: Sequence[Operand], rows: NDArray[np.int64]) -> list[Placement]:
        blocks = (self.located[operand] for operand in operands)
        return [Placement(b.offsets[rows], b.strides[rows]) for b in blocks]


@dataclass
class PresentFormula:
    """The program of a tree in which only some operands and masks are present."""

    present: set[Node]
    program: Program = ()
    inputs: list[Operand] = field(default_factory=list)
    scalars: list[Coefficient] = field(default_factory=list)
    _steps: list[Instruction] = field(default_factory=list)
    _absent: dict[Node, bool] = field(default_factory=dict)

    def finish(self, node: Node | None, dtype: DType) -> None:
        self.program = self._value(node or zero(dtype)).program()

    def is_absent(self, node: Node) -> bool:
        if node not in self._absent:
            self._absent[node] = self._vanishes(node)
        return self._absent[node]

    def _vanishes(self, node: Node) -> bool:
        if isinstance(node, Operand | Masked) and node not in self.present:
            return True
        if isinstance(node, Known):
            return node.value == 0
        if isinstance(node, Call):
            return any(all(self.is_absent(node.args[n]) for n in group) for group in node.zeros)
        if is_op(node, "add"):
            return all(map(self.is_absent, node.args))
        return not is_op(node, "recip") and any(map(self.is_absent, node.args))

    def _value(self, node: Node) -> Traced:
        if self.is_absent(node):
            return Traced.emit(self._steps, "zero", node.dtype)
        if isinstance(node, Operand):
            self.inputs.append(node)
            return Traced.emit(self._steps, "input", node.dtype, len(self.inputs) - 1)
        if isinstance(node, Scalar):
            self.scalars.append(node.coefficient)
            scalar = Traced.emit(self._steps, "scalar", node.dtype, len(self.scalars) - 1)
            return replace(scalar, known=node.value) if isinstance(node, Known) else scalar
        if not isinstance(node, Apply):
            return self._value(node.args[0])
        if isinstance(node, Call):
            return FUNCTIONS[node.name].trace(*map(self._value, node.args))
        if node.op == "add":
            return self._chain([a for a in node.args if not self.is_absent(a)], "add", "neg", "sub")
        if node.op == "mul":
            return self._chain(node.args, "mul", "recip", "div")
        if node.op == "recip":
            return self._chain([one(node.dtype), node], "mul", "recip", "div")
        argument = self._value(node.args[0])
        return argument.astype(node.dtype) if node.op == "cast" else argument.apply(node.op)

    def _chain(self, args: Sequence[Node], op: Op, inverse: str, inverse_op: Op) -> Traced:
        """``x op y op …``, where an inverted ``y`` turns into a true subtraction or division."""
        value = self._value(args[0])
        for arg in args[1:]:
            if is_op(arg, inverse):
                value = value.apply(inverse_op, self._value(arg.args[0]))
            else:
                value = value.apply(op, self._value(arg))
        return value
