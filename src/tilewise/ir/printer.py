"""Graphs and programs as text, with every sum and conversion spelled out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilewise.errors import clipped
from tilewise.ir.nodes import (
    Apply,
    Call,
    Fold,
    Input,
    Known,
    Mask,
    Masked,
    Node,
    Operand,
    Scalar,
    Summing,
    Symmetrised,
    Total,
    is_op,
)
from tilewise.ir.program import Place, Program, Update
from tilewise.ir.statement import Statement
from tilewise.ir.unwinding import Recursion, unwound

_LONGEST = 4000


def statement_text(statement: Statement, value: Node | None = None) -> str:
    """``value`` is the statement's own at some later stage."""
    printer = _Printer(statement.names, lambda slot: f"x{slot + 1}")
    return printer.assignment("result", statement.free, value or statement.value)


def program_text(program: Program, operands: int) -> str:
    def name(place: Place) -> str:
        if (register := place.register) is None:
            return "pattern"
        own = f"x{register + 1}" if register < operands else f"r{register - operands}"
        own = "target" if register == operands else own
        return own if place.layout is None else f"view({own})"

    lines = []
    for step in program.steps:
        result, given = name(Place(step.result)), list(map(name, step.operands))
        if isinstance(step, Update):
            printer = _Printer(step.statement.names, given.__getitem__)
            into = f", in {name(step.target)}" if isinstance(step.target, Place) else ""
            lines.append(
                printer.assignment(result, step.statement.free, step.statement.value) + into
            )
        else:
            lines.append(f"{result} = {step.label}({', '.join(given)})")
    return "\n".join(lines)


def traced_text(program: Program, inputs: Sequence[int | None]) -> str:
    """``inputs`` are the registers of the arguments, and then of the arrays that it closes over."""
    names = {register: f"x{number}" for number, register in enumerate(inputs, 1)}
    names |= {step.result: f"r{number}" for number, step in enumerate(program.steps, 1)}

    def name(place: Any) -> str:
        if not isinstance(place, Place):
            return f"{place:g}"
        own = names.get(place.register, "constant")
        return own if place.layout is None else f"view({own})"

    lines = []
    for step in program.steps[:-1]:
        given = list(map(name, step.operands))
        if isinstance(step, Update):
            own = step.statement
            printer = _Printer(own.names, given.__getitem__, list(map(name, step.numbers)))
            into = f", in {name(step.target)}" if isinstance(step.target, Place) else ""
            lines.append(printer.assignment(names[step.result], own.free, own.value) + into)
        else:
            lines.append(f"{names[step.result]} = {step.label}({', '.join(given)})")
    return "\n".join([*lines, f"return {', '.join(map(name, program.steps[-1].operands))}"])


class _Printer:
    def __init__(
        self, names: Sequence[str], name_of_slot: Callable[[int], str], numbers: Sequence[str] = ()
    ) -> None:
        self.names, self.name_of_slot, self.numbers = names, name_of_slot, numbers

    def assignment(self, result: str, free: Iterable[int], value: Node) -> str:
        return f"{result}[{self.indices(free)}]: {value.dtype} = {unwound(self.text(value))}"

    def indices(self, indices: Iterable[int]) -> str:
        """One that a pass made has no name, and one that is broadcast has no number."""
        known = len(self.names)
        return ",".join("1" if i < 0 else self.names[i] if i < known else f"_{i}" for i in indices)

    def text(self, node: Node) -> Recursion[str]:
        if isinstance(node, Input | Operand):
            slot = node.slot - isinstance(node, Operand)  # whose numbers start with the target
            return f"{self.name_of_slot(slot)}[{self.indices(node.labels)}]"
        if isinstance(node, Known):
            return f"{node.value:g}"
        if isinstance(node, Scalar):
            slots = (factor.slot for factor in node.coefficient.factors)
            return "*".join(self.numbers[n] if self.numbers else f"c{n + 1}" for n in slots) or "1"
        args = yield [self.text(arg) for arg in node.args]
        if is_op(node, "add") or is_op(node, "mul"):
            return clipped(f"({(' + ' if is_op(node, 'add') else ' * ').join(args)})", _LONGEST)
        joint = " * " if isinstance(node, Summing) else ", "
        return clipped(f"{self.function(node)}({joint.join(args)})", _LONGEST)

    def function(self, node: Node) -> str:
        if isinstance(node, Summing):
            op = node.op if isinstance(node, Fold | Total) else "sum"
            return f"{op}[{self.indices(node.summed)}]"
        if isinstance(node, Symmetrised):
            hands = ([" ".join(map(self.indices, hand)) for hand in deal] for deal in node.deals)
            groups = "; ".join(map("/".join, hands))
            return f"{'anti' * (node.sign < 0)}symmetrize[{groups}]"
        if isinstance(node, Mask | Masked):
            return "mask"
        assert isinstance(node, Apply)
        return (
            node.name if isinstance(node, Call) else {"cast": str(node.dtype)}.get(node.op, node.op)
        )
