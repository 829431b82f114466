"""A small statement on the CPU, as the list of calls that the compiled planner writes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from tilewise.compute.scope import Options
from tilewise.dtypes import DType
from tilewise.ir.statement import Statement
from tilewise.runtime.explain import Explanation, describe_recipe, kernel_name
from tilewise.runtime.runner import Native, Outcome
from tilewise.runtime.tensor import Tensor, Value
from tilewise.structure.layout import Layout
from tilewise.tables.recipe import Pair, Recipe

_ONLY_BYTES = frozenset([bytes])


class Template(Protocol):
    """What all layouts of the statement share."""

    recipe: Recipe
    backend: Any
    dtype: DType

    @property
    def statement(self) -> Statement: ...


class Quick:
    """Runs all of a statement in one native call, which nothing can stop half-way."""

    __slots__ = ("_constants", "calls", "in_place", "layout", "nbytes", "template")

    def __init__(self, template: Template, calls: Any, layout: Layout) -> None:
        self.template, self.calls, self.layout = template, calls, layout
        self.in_place = calls.table is None
        self.nbytes = calls.memory.nbytes + layout.nbytes
        is_constant = _ONLY_BYTES.issuperset(map(type, calls.scalars))
        self._constants = b"".join(calls.scalars) if is_constant else None

    def run(
        self,
        target: Any,
        operands: Sequence[Value],
        numbers: Sequence[complex],
        options: Options,
    ) -> Outcome:
        calls, backend, dtype = self.calls, self.template.backend, self.template.dtype
        if (rehearsal := options.rehearsal) is not None:
            rehearsal.planned(self._explanation(), self.template.statement)
            if not rehearsal.is_live:
                made = rehearsal.hollow_tensor(backend, self.layout, dtype)
                return target if self.in_place else made, 0.0
        if options.cancel is not None:
            options.cancel.check()
        if (scalars := self._constants) is None:
            scalars = self._scalars(numbers)
        if target is not None and self.in_place:
            target.forget_measures()
        else:
            buffer = backend.allocate(self.layout.elements * dtype.itemsize)
            target = Tensor(backend, buffer, self.layout, dtype)
        arena = backend.allocate(calls.scratch) if calls.scratch else target.buffer
        addresses = [arena.address, target.buffer.address]
        for operand in operands:
            addresses.append(operand.buffer.address)
        if options.recorder is None:
            calls.run(addresses, scalars)
            return target, 0.0
        for step, (own, flops, nbytes) in zip(
            self.template.recipe.steps, calls.steps(), strict=False
        ):
            work = _Work(flops, nbytes, step.dtype if isinstance(step, Pair) else None)
            options.recorder.timed(backend, kernel_name(step), "", work, own.run)(
                addresses, scalars
            )
        return target, 0.0

    def native(self, numbers: Sequence[complex]) -> Native:
        return Native(self.calls.listed(), self._scalars(numbers), self.calls.scratch)

    def _scalars(self, numbers: Sequence[complex]) -> bytes:
        return b"".join([x if type(x) is bytes else x.value(numbers) for x in self.calls.scalars])

    def _explanation(self) -> Explanation:
        costs = [(flops, nbytes) for _, flops, nbytes in self.calls.steps()]
        return describe_recipe(
            self.template.recipe, costs, self.layout, self.calls.scratch, self.template.backend
        )


class _Work(NamedTuple):
    flops: int
    traffic: int
    dtype: Any  # of a product
