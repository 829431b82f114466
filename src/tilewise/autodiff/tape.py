"""Writes down each statement that depends on what is differentiated, as it runs.

Tapes nest. Each does its own work under the one around it, which so sees the way back as ordinary
statements: that gives the higher orders.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from itertools import count
from operator import attrgetter
from typing import Any

from tilewise.api.numpy_like.sharing import root_of
from tilewise.arrays.array import Array, holding, nested_of, scalar_if_rank_0
from tilewise.arrays.expression import Expression
from tilewise.arrays.functions import applied
from tilewise.arrays.traced import TracedNumber, open_tapes
from tilewise.autodiff.adjoint import is_inexact
from tilewise.autodiff.entries import (
    Assignment,
    Entry,
    Primitive,
    Read,
    Saved,
    Segment,
    adjoint_for,
)
from tilewise.autodiff.guard import no_derivative, refuse
from tilewise.autodiff.pairs import in_pairs
from tilewise.autodiff.rules import RULES, Arguments, Rule, rule_of
from tilewise.autodiff.variables import Part, Variable, copied, followed, like
from tilewise.compute.scope import current, overridden
from tilewise.dtypes import FLOAT32, DType, promote, python_numbers, real_type
from tilewise.ir.request import Spec
from tilewise.ir.statement import Statement
from tilewise.notation.form import Form, Names
from tilewise.runtime.evaluate import common_backend, evaluate, lowered, typed_request
from tilewise.runtime.measure import LEAST_SAFE_SQUARE
from tilewise.runtime.programs import ProgramRunner
from tilewise.runtime.runner import Outcome
from tilewise.runtime.tensor import Packed, Tensor, Value, tensor_of
from tilewise.storage.base import Storage
from tilewise.storage.nested.storage import Elements
from tilewise.structure.cache import Cache
from tilewise.structure.views import Transposed
from tilewise.tensors import convert

_serials = count()
_statements: Cache[list[tuple[Statement, list[int]]]] = Cache(
    least_bytes=8 << 20, most_bytes=64 << 20, spared=128
)
_type = attrgetter("structure", "dtype")
_signature = lru_cache(maxsize=None)(inspect.signature)


class Tape:
    def __init__(self) -> None:
        self.serial, self.outer = next(_serials), current().tape
        self.thread = threading.get_ident()
        self.entries: list[Entry] = []
        self._saved: dict[int, dict[Any, Saved]] = {}  # by the ``id`` of the memory's owner
        self._segment: Segment | None = None

    def outside(self) -> AbstractContextManager[None]:
        return overridden({"tape": self.outer})

    @staticmethod
    def unseen(function: Callable[..., Any], *args: Any) -> Any:
        """Call a user's function within one step, where nothing that it reads may vary."""
        with overridden({"tape": (barrier := Barrier())}):
            if not isinstance(result := function(*args), Array):
                return result
            barrier.part(value := result._held())
            return holding(value)

    def watches(self, value: Value) -> bool:
        """Whether this tape or one around it follows the value, or a storage that holds it."""
        variables = (value.base or value).variables
        if not variables:
            return False
        return self.serial in variables or (self.outer is not None and self.outer.watches(value))

    def follow(self, value: Value) -> Part:
        """A new variable for all the memory that a value shows."""
        owner = value.base or value
        variable = Variable(owner)
        variable.segment = self._segment
        self._mark(owner, variable)
        return Part(variable, value)

    def part(self, value: Value) -> Part | None:
        variables = (value.base or value).variables
        if not variables or self.serial not in variables:
            return None
        if (variable := variables[self.serial]) is None:
            refuse()  # the elements that special storage holds are not followed
            return None
        return Part(variable, value)

    def release(self, value: Value) -> None:
        """The memory is about to be written, or to leave the tape's sight."""
        for saved in self._saved.pop(id(tensor_of(value).base or tensor_of(value)), {}).values():
            saved.detach()

    def release_all(self, value: Value) -> None:
        """For a write that is no statement, which the tapes around this one do not see either."""
        with self.outside():
            self.release(value)
        if self.outer is not None:
            self.outer.release_all(value)

    @contextmanager
    def checkpoint(self) -> Iterator[None]:
        if self._segment is not None:
            yield
            return
        self._segment = Segment()
        self.entries.append(self._segment)
        try:
            yield
        finally:
            self._segment = None

    def evaluate(
        self,
        source: Any,
        left: Names,
        operands: Sequence[Value],
        scalars: Sequence[Any],
        target: Any,
        dtype: DType | None,
        screened: bool,
    ) -> Outcome:
        exists = isinstance(target, Tensor | Packed)
        values = [*operands, target] if exists else list(operands)
        is_constant = not any(map(self.part, values))
        if not is_constant and Elements in [type(target), *[type(x.structure) for x in values]]:
            return _on_tensors(source, left, operands, scalars, target, dtype)
        with self.outside():
            if is_constant:
                if exists:
                    self.release(target)
                return evaluate(source, left, operands, scalars, target, dtype, screened)
            *first, last = _typed(source, left, operands, scalars, target, dtype, screened)
            numbers = python_numbers(scalars)
            values = list(operands)
            for statement, slots in first:
                values.append(self._run(statement, [values[n] for n in slots], numbers)[0])
            return self._run(last[0], [values[n] for n in last[1]], numbers, target, screened)

    def reduce(self, name: str, form: Form, operands: Sequence[Value], scalars: Any) -> Any:
        """An array of rank 0, since a number could not be followed."""
        total = holding(evaluate(Form("reduce", (form,), (name,)), (), operands, scalars)[0])
        if not is_inexact(total.dtype):
            return total.item()
        if not name.endswith("norm"):
            return scalar_if_rank_0(total)
        value = total[""] if name == "squared_norm" else _root(total, form, operands, scalars)
        # Python's float would not widen the arrays that it meets either.
        narrow = promote([real_type(promote([x.dtype for x in operands])), FLOAT32])
        if name == "squared_norm" and narrow == total.dtype:
            return scalar_if_rank_0(total)
        with overridden({"threshold": 0.0}):
            return value.astype(narrow).evaluate("")

    def shown(self, storage: Storage, name: str, *arguments: Any) -> Any:
        """A method by which special storage shows its values."""
        if name == "expanded":
            return copied(storage, like(storage.structure))
        if name == "copied":
            return self._copied(storage, *arguments)
        if name == "viewed" and isinstance(view := arguments[0], Transposed):
            operand = convert.identity(len(view.order))
            with overridden({"graded": False}):
                return evaluate(operand, tuple(operand.names[n] for n in view.order), [storage])[0]
        return getattr(Storage, name)(storage, *arguments)

    def takes(self, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> bool:
        """Whether a call of a public function is one step."""
        if (rule := rule_of(function)) is None:
            return False
        arrays = (x for x in (*args, *keywords.values()) if isinstance(x, Array))
        is_watched = any(not x._is_empty and self.watches(root_of(x)._held()) for x in arrays)
        return is_watched and rule.applies(_bound(function, args, keywords))

    def call(self, function: Callable[..., Any], public: Any, args: Any, keywords: Any) -> Any:
        return self.apply(RULES[function.__name__], public, _bound(function, args, keywords))

    def apply(self, rule: Rule, public: Any, given: Arguments) -> Any:
        """``public(**given)`` as one step."""
        names = [name for name, x in given.items() if isinstance(x, Array)]
        if any(nested_of(given[name]) for name in names):
            raise no_derivative(f"{public.__name__} of a nested array")
        values = [
            given[name]._held() if rule.keeps_storage else given[name]._contents() for name in names
        ]
        others, graded = given | dict.fromkeys(names), {"graded": current().graded}

        def run(values: Sequence[Any]) -> Any:
            with overridden({"keeps_zero_tiles": True, **graded}):
                return public(**others | dict(zip(names, map(holding, values), strict=True)))

        with self.outside():
            result = run(values)
            outputs = _arrays(result)
            for array, value in zip(outputs, _owned(outputs, values), strict=True):
                array._value = None
                array._store(value, array.screening_error)
            if any(map(self.part, values)):
                self._primitive(
                    values,
                    [x._held() for x in outputs],
                    lambda values: _owned(_arrays(run(values)), values),
                    partial(_by_rule, rule, others | graded, names),
                    rule.reads_values,
                )
        return result

    def _copied(self, storage: Storage, copy: Callable[[Tensor], Tensor]) -> Value:
        def run(values: Sequence[Any]) -> list[Value]:
            return [values[0].copied(copy)]

        with self.outside():
            results = run([storage])
            if self.part(storage):
                rule = partial(_by_rule, RULES["to_device"], {}, ["x"])
                self._primitive([storage], results, run, rule, False)
        return results[0]

    def _primitive(
        self, values: list[Any], results: list[Any], run: Any, rule: Any, reads_values: bool
    ) -> None:
        operands = [self._read(x, self.part(x), reads_values) for x in values]
        parts = [self.follow(x) if is_inexact(x.dtype) else None for x in results]
        outputs = [self._read(*x, reads_values) for x in zip(results, parts, strict=True)]
        self._add(Primitive(operands, outputs, run, rule))

    def _run(
        self,
        statement: Statement,
        operands: list[Value],
        numbers: Sequence[Any],
        target: Any = None,
        screened: bool = False,
    ) -> Outcome:
        parts, exists = list(map(self.part, operands)), isinstance(target, Tensor | Packed)
        plan = adjoint_for(statement, operands, parts, len(numbers))
        owner: Any = exists and (target.base or target)
        is_view = exists and owner is not target
        is_partial = is_view and (target.structure is not owner.structure or target.start > 0)
        varies = bool(plan.steps or (is_partial and self.part(target)))
        reads = [
            self._read(x, part, n in plan.needs)
            for n, (x, part) in enumerate(zip(operands, parts, strict=True))
            if varies
        ]
        rest = self._read(owner, self.part(owner), False) if varies and is_partial else None
        if exists:
            self.release(target)
        result, error = evaluate(statement, (), operands, numbers, target, None, screened)
        if result is not target and (result.base or any(result is x for x in operands)):
            result = _own(result)
        if varies:
            self._add(
                Assignment(statement, plan, reads, numbers, self.follow(result), rest, screened)
            )
        elif result is target:
            self._forget(owner)
        return result, error

    def _read(self, value: Value, part: Part | None, is_needed: bool) -> Read:
        segment = self._segment
        if segment is not None:
            is_needed = part is None or part.variable.segment is not segment
        if not is_needed:
            return Read(value.structure, part)
        owner = tensor_of(value).base or tensor_of(value)
        # Others can write to shared memory unseen. A mask has no memory to copy.
        if owner.shared and isinstance(value, Tensor) and value.buffer.nbytes:
            return Read(value.structure, part, Saved(convert.converted(value)))
        known = self._saved.setdefault(id(owner), {})
        if (key := (value.structure, value.start)) not in known:
            known[key] = Saved(value)
        return Read(value.structure, part, known[key])

    def _add(self, entry: Entry) -> None:
        (self._segment or self).entries.append(entry)

    def _mark(self, owner: Any, variable: Variable | None) -> None:
        owner.variables = (owner.variables or {}) | {self.serial: variable}
        if isinstance(owner, Packed):
            self._mark(owner.tensor.base or owner.tensor, None)

    def _forget(self, owner: Any) -> None:
        (owner.variables or {}).pop(self.serial, None)
        if isinstance(owner, Packed):
            self._forget(owner.tensor.base or owner.tensor)


class Barrier(Tape):
    """Stands for all tapes within a function that they cannot see into, and lets nothing vary."""

    def __init__(self) -> None:
        super().__init__()
        self.outer = None

    def watches(self, value: Value) -> bool:
        return any(tape.serial in ((value.base or value).variables or ()) for tape in open_tapes)

    def part(self, value: Value) -> None:
        if self.watches(value):
            raise no_derivative("what the function of tw.linear or tw.generated closes over")


def _root(square: Array, form: Form, operands: Sequence[Value], scalars: Any) -> Expression:
    """The norm, from scaled values unless its square is known to lie in the range of floats."""
    with overridden({"tape": None}):
        if current().trace is None and LEAST_SAFE_SQUARE <= float(square) < math.inf:
            return applied("sqrt", square[""])
        top = holding(evaluate(Form("reduce", (form,), ("largest",)), (), operands, scalars)[0])[""]
        # Half way to 1, so that no product on the way back leaves the range either.
        half = applied("where", (top > 0) & (top < math.inf), applied("sqrt", top), 1.0)
        scale = half.evaluate("")._held()
    scaled = Form("product", (form, Form("inverse", (convert.identity(0),))))
    total = Form("reduce", (scaled,), ("squared_norm",))
    rest = holding(evaluate(total, (), [*operands, scale], scalars)[0])[""]
    # A norm has the gradient 0 at 0, as in PyTorch.
    root = applied("sqrt", applied("where", rest == 0, 1.0, rest))
    return applied("where", rest == 0, 0.0, root * holding(scale)[""])


def _on_tensors(
    source: Any,
    left: Names,
    operands: Sequence[Value],
    scalars: Sequence[Any],
    target: Any,
    dtype: DType | None,
) -> Outcome:
    """A statement on nested arrays, as the statements that it is lowered to."""
    existing = target if isinstance(target, Tensor | Packed) else None
    backend = common_backend([followed(x) for x in operands], followed(existing), current())
    specs = tuple(Spec(x.structure, x.dtype) for x in operands)
    program: Any = lowered(typed_request(source, left, specs, scalars, target, dtype))
    numbers = python_numbers(scalars)
    return ProgramRunner(program, backend, evaluate).run(existing, operands, numbers, current())


def _typed(
    source: Any,
    left: Names,
    operands: Sequence[Value],
    scalars: Sequence[Any],
    target: Any,
    dtype: DType | None,
    screened: bool,
) -> list[tuple[Statement, list[int]]]:
    options = current()
    examples = [x.kind(1) if isinstance(x, TracedNumber) else x for x in scalars]
    own = (target.structure, target.dtype) if isinstance(target, Tensor | Packed) else target
    # A bound on what screening leaves out holds for a whole statement only.
    is_whole = (screened and options.threshold > 0) or options.memory_limit is not None
    key = (source, left, own, dtype, is_whole, *map(_type, operands), *map(type, examples))
    if (found := _statements.get(key)) is None:
        specs = tuple([Spec(x.structure, x.dtype) for x in operands])
        statement = typed_request(source, left, specs, examples, target, dtype).statement
        found = [(statement, list(range(len(specs))))] if is_whole else in_pairs(statement, specs)
        _statements.put(key, found, 2048 + sum(x.structure.nbytes for x in specs))
    return found


def _bound(function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Arguments:
    bound = _signature(function).bind(*args, **keywords)
    bound.apply_defaults()
    return dict(bound.arguments)


def _arrays(result: Any) -> list[Array]:
    return [x for x in (result if isinstance(result, tuple) else [result]) if isinstance(x, Array)]


def _own(value: Any) -> Any:
    return (
        convert.converted(value) if isinstance(value, Tensor) else value.copied(convert.converted)
    )


def _owned(arrays: list[Array], operands: Sequence[Value]) -> list[Any]:
    """Each in memory of its own."""
    values = [x._held() for x in arrays]
    return [_own(x) if x.base or any(x is y for y in operands) else x for x in values]


def _by_rule(
    rule: Rule,
    others: Arguments,
    names: list[str],
    entry: Primitive,
    found: list[Value | None],
    is_confined: bool,
) -> list[Value | None]:
    def arrays(reads: list[Read]) -> list[Any]:
        return [holding(x.get()) if rule.reads_values else x.part for x in reads]  # type: ignore[arg-type]

    given = others | dict(zip(names, arrays(entry.operands), strict=True))

    def gradient(values: Any, part: Any) -> Array:
        # Products check the legs of their factors, so a gradient needs its array's rule.
        needs_layout = rule.reads_values or (is_confined and part.is_ruled)
        return holding(part.variable.laid_out(values) if needs_layout else values)

    gradients = [x and gradient(x, read.part) for x, read in zip(found, entry.outputs, strict=True)]
    result = rule.pull(given, arrays(entry.outputs), gradients)
    return [result[name]._held() if name in result else None for name in names]
