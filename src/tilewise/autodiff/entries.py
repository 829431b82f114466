"""What a tape holds: steps that can hand the gradients of their results on to their operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol

import numpy as np

from tilewise.autodiff.adjoint import Adjoint, Delta, Extent, Guide, Operand, adjoint
from tilewise.autodiff.variables import Gradients, Part, Variable, fill, like
from tilewise.dtypes import arithmetic_type
from tilewise.errors import InvalidError
from tilewise.ir.request import Packing, Structure
from tilewise.ir.statement import Statement
from tilewise.notation.form import Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import Tensor, Value, tensor_of
from tilewise.storage.base import plain
from tilewise.storage.diagonal import Diagonal
from tilewise.tensors import convert
from tilewise.tensors.stores import overwrite

_operand = cache(Operand)


class Saved:
    """Values that the way back needs. The tape copies them only if they are to be overwritten."""

    def __init__(self, value: Value) -> None:
        self._hold(value)

    def detach(self) -> None:
        value: Any = self._value
        is_plain = isinstance(value, Tensor)
        self._hold(convert.converted(value) if is_plain else value.copied(convert.converted))

    def get(self) -> Value:
        if self._owner.checksums is not self._token and not self._owner.shared:
            raise InvalidError(
                "an array that the derivative needs has been overwritten, after the function "
                "returned or by something that is not a statement; write to a .copy() of it"
            )
        return self._value

    def _hold(self, value: Value) -> None:
        self._value, self._owner = value, tensor_of(value).base or tensor_of(value)
        # Every write drops these, so their dict shows whether there has been one.
        if self._owner.checksums is None:
            self._owner.checksums = {}
        self._token = self._owner.checksums


@dataclass
class Read:
    """An operand: where its gradient goes if it varies, and its values if they were saved."""

    structure: Structure
    part: Part | None
    saved: Saved | None = None

    def get(self) -> Value:
        if self.saved is not None:
            return self.saved.get()
        assert self.part is not None
        value: Value = self.part.of(self.part.variable.value)
        return value


class Entry(Protocol):
    @property
    def results(self) -> Sequence[Variable]: ...

    def pull(self, gradients: Gradients) -> None: ...

    def redo(self) -> None:
        """Give the results their values again."""


def adjoint_for(
    statement: Statement,
    operands: Sequence[Value | Read],
    parts: Sequence[Part | None],
    numbers: int,
    is_confined: bool = True,
) -> Adjoint:
    kinds, have_rules = [], all(x.structure.rule or len(x.structure.shape) < 2 for x in operands)
    for x, part in zip(operands, parts, strict=True):
        if part is None or not (is_sparse := x.structure.sparse):
            kinds.append(_operand(part is not None, x.structure.sparse))
        else:
            is_sampled, is_ruled = part.variable.entries is not None, have_rules and part.is_ruled
            kinds.append(_operand(True, is_sparse, is_confined, is_sampled, is_ruled))
    return adjoint(statement, tuple(kinds), numbers)


@dataclass
class Assignment:
    """A statement, which wrote all of a variable or a part."""

    statement: Statement
    plan: Adjoint  # for gradients that are confined
    operands: list[Read]
    numbers: Sequence[Any]
    written: Part
    rest: Read | None  # what the owner held before, if only a part was written
    screened: bool

    @property
    def results(self) -> Sequence[Variable]:
        return (self.written.variable,)

    def pull(self, gradients: Gradients) -> None:
        written, parts = self.written, [x.part for x in self.operands]
        gradient = gradients.take(written.variable)
        if not written.is_whole:
            whole = gradients.laid_out(written.variable, gradient)
            gradient = convert.converted(written.of(whole))
            if self.rest is not None and self.rest.part is not None:
                fill(written.of(whole), 0)
                gradients.add(self.rest.part, whole)
        plan, numbers, kept = self.plan, list(self.numbers), [gradient]
        if not gradients.is_confined:
            plan = adjoint_for(self.statement, self.operands, parts, len(numbers), False)
        for x in plan.numbers:
            numbers.append(
                self.operands[x.slot].structure.shape[x.axis] if type(x) is Extent else x
            )
        for statement, reads, slot in plan.steps:
            given = [self._read(x, kept) for x in reads]
            if slot is None:
                kept.append(evaluate(statement, (), given, numbers)[0])
            else:
                part: Any = parts[slot]
                target = part.target(gradients.is_confined)
                gradients.add(part, evaluate(statement, (), given, numbers, target)[0])

    def redo(self) -> None:
        variable, operands = self.written.variable, [x.get() for x in self.operands]
        is_plain = not isinstance(variable.structure, Packing)
        target = like(self.written.structure) if is_plain else None
        value = evaluate(self.statement, (), operands, self.numbers, target, None, self.screened)[0]
        if self.written.is_whole:
            variable.value = variable.laid_out(value, variable.dtype) if is_plain else value
            return
        assert self.rest is not None and isinstance(value, Tensor)
        variable.value = variable.unset(variable.dtype)
        overwrite(variable.value, plain(self.rest.get()))
        overwrite(self.written.of(variable.value), value)

    def _read(self, read: int | Guide | Delta, kept: list[Any]) -> Any:
        if isinstance(read, int):
            count = len(self.operands)
            return self.operands[read].get() if read < count else kept[read - count]
        part: Any = self.operands[read.slot].part
        if isinstance(read, Guide):
            return part.guide
        axis = part.structure.tiling[read.axis]
        ones = convert.uploaded(part.variable.backend, np.ones(axis.extent, read.dtype))
        return Diagonal(convert.converted(ones, tiling=(axis,)), 2)


@dataclass
class Primitive:
    """A call that has a rule of its own."""

    operands: list[Read]
    outputs: list[Read]
    run: Callable[[list[Value]], list[Value]]
    # From the gradients of the outputs, or None, and whether they are confined, the operands'.
    rule: Callable[["Primitive", list[Value | None], bool], Sequence[Value | None]]

    @property
    def results(self) -> Sequence[Variable]:
        return [x.part.variable for x in self.outputs if x.part]

    def pull(self, gradients: Gradients) -> None:
        given = [x.part and gradients.take(x.part.variable) for x in self.outputs]
        found = self.rule(self, given, gradients.is_confined)  # type: ignore[arg-type]
        for read, values in zip(self.operands, found, strict=True):
            if read.part is not None and values is not None:
                gradients.add(read.part, fitted(values, read.part, gradients.is_confined))

    def redo(self) -> None:
        values = self.run([x.get() for x in self.operands])
        for read, value in zip(self.outputs, values, strict=True):
            if read.part is not None:
                own = read.part.variable
                own.value = own.laid_out(value, own.dtype) if isinstance(value, Tensor) else value


@dataclass
class Segment:
    """The entries of a checkpoint, which have saved only what they read from outside it."""

    entries: list[Entry] = field(default_factory=list)

    @property
    def results(self) -> Sequence[Variable]:
        return [variable for entry in self.entries for variable in entry.results]

    def pull(self, gradients: Gradients) -> None:
        self.redo()
        for entry in reversed(self.entries):
            pull_back([entry], gradients)
            for variable in entry.results:
                variable.value = None

    def redo(self) -> None:
        for entry in self.entries:
            entry.redo()


def pull_back(entries: list[Entry], gradients: Gradients, consume: bool = False) -> None:
    """``consume`` lets go of each entry, and so of what it saved, once it has been used."""
    waiting = entries if consume else entries.copy()
    while waiting:
        if gradients.has_any((entry := waiting.pop()).results):
            entry.pull(gradients)


def fitted(values: Value, part: Part, is_confined: bool = True) -> Any:
    """A copy that can be a gradient of the part: of its type, and within its pattern."""
    form = operand = convert.identity(len(part.structure.shape))
    operands: list[Value] = [values]
    dtype = arithmetic_type(part.variable.dtype)
    if values.dtype.kind == "c" and dtype.kind != "c":
        form = Form("function", (form,), ("real",))
    is_ruled = part.is_ruled and values.structure.rule is not None
    if is_confined and part.structure.sparse and not is_ruled:
        form, operands = Form("mask", (form, operand)), [values, part.guide]
    form = Form("astype", (form,))
    return evaluate(form, operand.names, operands, (), part.target(is_confined), dtype)[0]
