"""Writes down the statements that a function makes, as one program.

Arrays hold hollow values meanwhile. The structure of most results follows from their operands'.
Where it does not, the steps that lead to it are run once, as a probe, and each replay checks that
it still finds the same.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NoReturn
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from tilewise.arrays.array import Array
from tilewise.arrays.traced import NeedsValues, TracedNumber
from tilewise.comm import communicator_of
from tilewise.compute.scope import Options, current, overridden
from tilewise.dtypes import DType, python_numbers
from tilewise.errors import InvalidError, within_limits
from tilewise.ir.nodes import Mask, Node
from tilewise.ir.program import Action, Place, Program, Step, Type, Update
from tilewise.ir.request import APART, OVERLAPS, SAME, Request, Spec
from tilewise.notation.form import Form, Names
from tilewise.passes.editing import compacted
from tilewise.passes.factoring.gather import MOST_FACTORS
from tilewise.plan.statement import result_layout
from tilewise.programs.hollow import (
    Cell,
    Hollow,
    HollowStorage,
    cell_of,
    hollow_like,
    hollow_tensor,
)
from tilewise.programs.surroundings import checksum
from tilewise.runtime.evaluate import common_backend, evaluate, lowered, typed_request
from tilewise.runtime.networks import AlongPath, is_network
from tilewise.runtime.programs import ProgramRunner
from tilewise.runtime.runner import Runner
from tilewise.runtime.steps import Changed, Probe, type_of, unset_like
from tilewise.runtime.tensor import Packed, Tensor, Value
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import Layout, with_blocks
from tilewise.tensors.convert import identity
from tilewise.tensors.reductions import number_in, reduce


class Untraceable(BaseException):
    """The function does what no program can repeat, so it has to run as it is. Says what."""


def setting_of(options: Options) -> tuple[Any, ...]:
    """The options that a program depends on."""
    ranks = options.comm and communicator_of(options.comm)
    return options.planning, ranks, options.distribution, options.memory, options.streams


class Trace:
    is_live = False  # as a rehearsal that is not, it hands out hollow memory

    def __init__(self, options: Options) -> None:
        self.options, self.is_open = options, True
        self.steps: list[Step] = []
        self.types: dict[int, Any] = {}
        self.checked: set[int] = set()
        self.given: dict[int, Any] = {}  # the real value of each input and constant
        self.constants: dict[Any, int] = {}
        # By ``id``: the arrays that were made meanwhile, and the others that were used.
        self.own: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self.outside: dict[int, Any] = {}
        # False if the function may have taken a way that it would not take again.
        self.is_reusable = True
        self.call: Callable[..., Any]
        self._numbering, self._cells = count(), WeakSet[Cell]()
        self._probe = Probe(self.given)
        self._undoing: list[Callable[[], None]] | None = None
        self._host_arrays: list[tuple[Any, int]] = []
        self._shifted: dict[tuple[Layout, int], Layout] = {}

    def refuse(self) -> NoReturn:
        if current().trace is self:
            raise NeedsValues
        raise InvalidError(
            "this value was made while tw.jit traced a function, and has no meaning outside it; "
            "return it from that function"
        )

    def hollow(self, nbytes: int) -> Hollow:
        return Hollow(self._cell(None), nbytes)

    def take(self, value: Any) -> tuple[int, Any]:
        """A register for what the program is given, and the hollow value that stands for it."""
        register = next(self._numbering)
        self.given[register] = value
        return register, self._standing_for(register, value)

    def adopted(self, value: Any) -> Any:
        """A value as the trace holds it. One that has real memory is a constant."""
        if value is None:
            return None
        if (cell := cell_of(value)) is not None:
            if cell.trace is not self:
                cell.trace.refuse()
            if isinstance(value, Packed) and not isinstance(value, HollowStorage):
                raise NeedsValues
            return value
        key = (value.buffer.address, type_of(value))
        is_foreign = isinstance(value, Tensor) and value.shared
        if key not in self.constants:
            self.constants[key] = self.take(value)[0]
            if is_foreign and value.backend.on_host:
                self.rely_on(value.buffer.memory)
        return hollow_like(value, self._cell(self.constants[key], is_foreign))

    def constant(self, value: Any) -> Place:
        """Of a number, or of None."""
        if (key := (type(value), repr(value))) not in self.constants:
            self.constants[key] = self.take(value)[0]
        return Place(self.constants[key])

    def rely_on(self, values: Any) -> None:
        """The program will read this NumPy array where it lies."""
        self._host_arrays.append((values, checksum(values)))

    def check_host_arrays(self) -> None:
        if any(checksum(values) != expected for values, expected in self._host_arrays):
            raise Untraceable("it changes a NumPy array that it has used")

    def finished(self, outputs: Sequence[Place]) -> Program:
        checked = frozenset(x.result for x in self.steps if x.result in self.checked)
        last = Action(next(self._numbering), tuple(outputs), "return", tuple, False)
        return Program((*self.steps, last), last.result, None, self.types, checked)

    def release(self) -> None:
        """Let go of all values, since a hollow one that lives on keeps the trace alive."""
        self.given.clear()
        self.outside.clear()
        self._probe = Probe({})

    @contextmanager
    def holding(self, *registers: int) -> Iterator[None]:
        """A block in which probes keep these registers, though no array refers to them."""
        cells = list(map(self._cell, registers))
        yield
        del cells

    def place(self, value: Any) -> Place:
        if isinstance(value, TracedNumber):
            if value.trace is not self:
                value.trace.refuse()
            return Place(value.cell.register)
        buffer = (value := self.adopted(value)).buffer
        if buffer.cell.register is None:
            buffer.cell.register = self._allocated(value.base or value)
        register = buffer.cell.register
        if isinstance(value, Packed):
            return Place(register)
        if value.dtype != (own := self.types[register]).dtype:
            raise NeedsValues
        layout = self._from_start(value.layout, buffer.start // value.dtype.itemsize)
        return Place(register, None if layout is own.structure else layout)

    def act(
        self, label: str, function: Callable[..., Any], *operands: Place, has_effect: bool = False
    ) -> int:
        return self._add(Action(self._next(), operands, label, function, False, has_effect))

    def found(self, register: int, is_lent: bool = False) -> Any:
        """What stands for a step's result, whose structure only running it can tell."""
        return self._standing_for(register, self.probed(register), is_lent)

    def probed(self, register: int) -> Any:
        # Within an attempt, what is dead now may come back to life.
        live = None if self.is_attempting else {cell.register for cell in self._cells}
        try:
            return self._probe.value(register, self.steps, self.types, live)
        except Changed:
            raise Untraceable("the structure of its arrays differs from run to run") from None
        except Exception:
            self.is_reusable = False
            raise

    @property
    def is_attempting(self) -> bool:
        return self._undoing is not None

    def change(self, undo: Callable[[], None]) -> None:
        if self._undoing is not None:
            self._undoing.append(undo)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """A block that leaves no mark if it ends for lack of values."""
        outer, steps = self._undoing, len(self.steps)
        self._undoing = undoing = list[Callable[[], None]]()
        try:
            yield
        except NeedsValues:
            self._probe.forget(self.steps[steps:], steps)
            del self.steps[steps:]
            while undoing:
                undoing.pop()()
            raise
        finally:
            self._undoing = outer
            if outer is not None:
                outer += undoing

    def examples(self, scalars: Sequence[Any]) -> list[Any]:
        """Plain numbers of the same types."""
        return list(map(_example, scalars))

    def check_options(self) -> None:
        now = current()
        if now.threshold or setting_of(now) != setting_of(self.options):
            raise Untraceable("it changes tw.options; set those around the call instead")

    def evaluate(
        self,
        source: Any,
        left: Names,
        operands: Sequence[Value],
        scalars: Sequence[Any],
        target: Any,
        dtype: DType | None,
        screened: bool,
    ) -> Any:
        exists = isinstance(target, Tensor | Packed)
        values = [*operands, target] if exists else operands
        if not any(map(cell_of, values)) and TracedNumber not in map(type, scalars):
            self.check_options()
            with overridden({"trace": None}):
                return evaluate(source, left, operands, scalars, target, dtype, screened)[0]
        if exists and cell_of(target) is None:
            raise NeedsValues
        self.check_options()
        operands = [self.adopted(x) for x in operands]
        backend = common_backend(operands, target if exists else None, current())
        with within_limits("planning this statement"):
            specs = _specs(operands, target if exists else None)
            request = typed_request(source, left, specs, self.examples(scalars), target, dtype)
            if exists:
                self.check_writable(target)
            is_plain = all(isinstance(x, Tensor) and x.spread is None for x in values)
            if is_plain and isinstance(request.target, Layout | None):
                if request.statement.path and len(operands) <= MOST_FACTORS:
                    request = request._replace(statement=replace(request.statement, path=()))
                if (runner := _in_steps(request, backend)) is None:
                    return self._plain(request, operands, scalars, target, backend)
                try:
                    with self.attempt():
                        result = runner.run(
                            target if exists else None, operands, scalars, current()
                        )
                        return (
                            self.adopted(result[0]) if isinstance(result[0], Packed) else result[0]
                        )
                except NeedsValues:
                    pass
        return self._special(request, operands, scalars, target)

    def reduce(
        self, name: str, form: Form, operands: Sequence[Value], scalars: Sequence[Any]
    ) -> Any:
        total = evaluate(Form("reduce", (form,), (name,)), (), operands, scalars)[0]
        if name != "norm":
            kind = type(np.zeros((), total.dtype).item())
            return self._number(self.act("number", number_in, self.place(total)), kind)
        # Whether a norm has to be measured again on scaled values depends on them.
        places = [*map(self.place, operands), *map(self._number_place, scalars)]
        return self._number(self.act("norm", partial(_norm, form, len(operands)), *places), float)

    def arithmetic(self, function: Callable[..., Any], operands: Sequence[Any]) -> TracedNumber:
        places = list(map(self._number_place, operands))
        with np.errstate(all="ignore"):
            kind = type(function(*map(_example, operands)))
        label = getattr(function, "__name__", "part")
        return self._number(self.act(label, function, *places), kind)

    def method(self, storage: Any, name: str, arguments: Sequence[Any]) -> Any:
        """One of those by which special storage shows its values."""
        self.check_options()
        if name == "replaced":
            raise Untraceable(f"it writes to a view of a {storage.kind} array")
        return self.found(
            self.act(name, _Method(name, tuple(arguments)), self.place(storage)), True
        )

    def check_writable(self, value: Value) -> None:
        cell = cell_of(value)
        if cell is None or cell.is_lent:
            raise Untraceable("it writes to memory that another array shares")

    def _plain(
        self,
        request: Request,
        operands: Sequence[Value],
        scalars: Sequence[Any],
        target: Any,
        backend: Any,
    ) -> Tensor:
        layout, statement = result_layout(request), request.statement
        value = _without_dense_masks(statement.value, request.operands)
        update = compacted(
            Update(self._next(), tuple(operands), statement, request.target, 0),  # type: ignore[arg-type]
            value,
            scalars,
        )
        if not layout.sparse:
            update = update._replace(target=layout)
        register = self._add(self._placed(update))
        self.types[register] = Type(layout, statement.value.dtype, backend)
        result = hollow_tensor(self._cell(register), layout, statement.value.dtype, backend)
        if not request.target_exists or not layout.same_pattern(target.layout):
            return result
        buffer = target.buffer
        if layout is not target.layout or not self._is_whole(target):
            names = identity(len(layout.shape))
            copy = typed_request(names, names.names, _specs([result], None), (), target, None)
            into = self.place(target)
            register = self._add(Update(self._next(), (Place(register),), copy.statement, into, 0))
            self.types[register] = self.types[buffer.cell.register]
        self._write(buffer.cell, register)
        return target  # type: ignore[no-any-return]

    def _special(
        self, request: Request, operands: Sequence[Any], scalars: Sequence[Any], target: Any
    ) -> Any:
        """A statement on special storage or on ranks."""
        update = Update(
            self._next(),
            tuple(operands),
            request.statement,
            request.target,
            0,
            None,
            tuple(scalars),
        )
        structures = [request.target, *(spec.structure for spec in request.operands)]
        if isinstance(target, Packed) or any(getattr(x, "follows_values", 0) for x in structures):
            self.checked.add(update.result)
        if not request.target_exists:
            return self.found(self._add(self._placed(update)))
        into = self.place(target)
        if into.layout is not None and target.layout.sparse:
            raise Untraceable("it writes to a view of a sparse array that is spread or special")
        result = self.found(self._add(self._placed(update)._replace(target=into)))
        register = update.result
        if isinstance(target, Packed) or self.types[register] != self.types[into.register]:  # type: ignore[index]
            return result
        self._write(target.buffer.cell, register)
        return target

    def _placed(self, update: Update) -> Update:
        """With places for the values that it has in their stead."""
        numbers = [self.place(x) if isinstance(x, TracedNumber) else x for x in update.numbers]
        return update._replace(
            operands=tuple(map(self.place, update.operands)),
            numbers=tuple(python_numbers(numbers)),
        )

    def _is_whole(self, tensor: Any) -> bool:
        if tensor.buffer.cell.register is None:
            return not tensor.buffer.start and tensor.layout is (tensor.base or tensor).layout
        return self.place(tensor).layout is None

    def _write(self, cell: Cell, register: int) -> None:
        self.change(partial(setattr, cell, "register", cell.register))
        cell.register = register

    def _allocated(self, whole: Tensor) -> int:
        own = type_of(whole)
        register = self.act("empty", partial(unset_like, own))
        self.types[register] = own
        self.change(partial(setattr, cell_of(whole), "register", None))
        return register

    def _from_start(self, layout: Layout, start: int) -> Layout:
        if start and (layout, start) not in self._shifted:
            blocks = layout.blocks
            moved = Blocks(blocks.pattern, blocks.offsets + start, blocks.strides)
            self._shifted[layout, start] = with_blocks(layout, moved)
        return self._shifted[layout, start] if start else layout

    def _standing_for(self, register: int, value: Any, is_lent: bool = False) -> Any:
        if not isinstance(value, Tensor | Packed):
            return self._number(register, type(value))
        self.types[register] = type_of(value)
        return hollow_like(value, self._cell(register, is_lent))

    def _number(self, register: int, kind: type) -> TracedNumber:
        self.types[register] = kind
        return TracedNumber(self, self._cell(register), kind)

    def _number_place(self, number: Any) -> Place:
        return self.place(number) if isinstance(number, TracedNumber) else self.constant(number)

    def _cell(self, register: int | None, is_lent: bool = False) -> Cell:
        self._cells.add(cell := Cell(self, register, is_lent))
        return cell

    def _next(self) -> int:
        if not self.is_open:
            self.refuse()
        return next(self._numbering)

    def _add(self, step: Step) -> int:
        self.steps.append(step)
        return step.result


@dataclass(frozen=True)
class _Method:
    """A call of a storage's method. Equal ones give equal results, so they can be shared."""

    name: str
    arguments: tuple[Any, ...]

    def __call__(self, storage: Any) -> Any:
        return getattr(storage, self.name)(*self.arguments)


def _in_steps(request: Request, backend: Any) -> Runner | None:
    """If the statement runs as several, which the trace had better see one by one."""
    if is_network(request):
        along = AlongPath(request, backend, evaluate)
        return along if along.is_whole else None
    program = lowered(request)
    return None if program is None else ProgramRunner(program, backend, evaluate)


def _norm(form: Form, operands: int, *given: Any) -> float:
    return float(reduce("norm", form, given[:operands], given[operands:]))


def _example(number: Any) -> Any:
    if not isinstance(number, TracedNumber):
        return number
    if number.kind is np.ndarray:
        raise NeedsValues
    return number.kind(1)


def _specs(operands: Sequence[Any], target: Any) -> tuple[Spec, ...]:
    specs, memories = [], dict[Any, int]()
    written = target and (target.buffer.cell, target.buffer.start, target.structure)
    for x in operands:
        own = (x.buffer.cell, x.buffer.start, x.structure)
        alias = SAME if own == written else OVERLAPS if written and own[0] is written[0] else APART
        memory = memories.setdefault(own[:2], len(memories))
        specs.append(Spec(x.structure, x.dtype, alias, memory, x.spread is not None))
    return tuple(specs)


def _without_dense_masks(node: Node, operands: Sequence[Spec]) -> Node:
    """Those of numbers, by which constructors fill an array that nothing has written yet."""
    is_idle = isinstance(node, Mask) and not operands[node.guide.slot].structure.sparse
    return node.args[0] if is_idle and not node.args[0].args else node
