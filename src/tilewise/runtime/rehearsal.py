"""Explains a statement by taking its own route, with each plan described instead of run."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewise.compute.backend import Backend, Buffer
from tilewise.compute.scope import Options, overridden
from tilewise.dtypes import DType
from tilewise.errors import within_limits
from tilewise.ir.printer import program_text, statement_text
from tilewise.ir.program import Program
from tilewise.ir.request import Request
from tilewise.ir.statement import Statement
from tilewise.plan.statement import analyse
from tilewise.runtime.explain import Explanation, describe
from tilewise.runtime.fit import fit
from tilewise.runtime.ranks import OnRanks, SpreadStatement
from tilewise.runtime.runner import Outcome
from tilewise.runtime.screening import screened
from tilewise.runtime.spaces import InSpace
from tilewise.runtime.tensor import Spread, Tensor, local_buffer
from tilewise.structure.layout import Layout

# Memory that is only pretended starts here, where no device has any.
_HOLLOW = 1 << 62


@dataclass
class Rehearsal:
    """It ``is_live`` if later plans depend on earlier values, so that the steps do run."""

    is_live: bool
    parts: list[Explanation] = field(default_factory=list)
    stages: dict[str, None] = field(default_factory=dict)
    _next_address: int = _HOLLOW

    def hollow(self, nbytes: int) -> Buffer:
        self._next_address += nbytes
        return Buffer(np.empty(0, np.uint8), self._next_address - nbytes, nbytes)

    def hollow_tensor(self, backend: Backend, layout: Layout, dtype: DType) -> Tensor:
        return Tensor(backend, self.hollow(layout.elements * dtype.itemsize), layout, dtype)

    def lowered(self, program: Program, operands: int) -> None:
        self.stages[f"storage lowered:\n{program_text(program, operands)}"] = None

    def planned(self, part: Explanation, statement: Statement) -> None:
        self.parts.append(part)
        self.stages[f"typed:\n{statement_text(statement)}"] = None

    def note(self, kernel: str, detail: str, flops: int, nbytes: int) -> None:
        part = Explanation(f"sparse step: {kernel} {detail}, {flops:,} flops")
        part.kernels, part.flops, part.bytes, part.scratch = (kernel,), flops, nbytes, 0
        self.parts.append(part)

    def explanation(self, formula: str) -> Explanation:
        parts, lines = self.parts, [formula]
        flops, moved = sum(part.flops for part in parts), sum(part.bytes for part in parts)
        for part, count in Counter(parts).items():
            lines += [f"{count:,} times:", part] if count > 1 else [part]
        if len(parts) > 1:
            lines.append(f"in all: {flops:,} flops, {moved:,} bytes moved")
        text = Explanation("\n".join(lines))
        text.kernels = tuple(kernel for part in parts for kernel in part.kernels)
        text.flops, text.bytes, text.traffic = flops, moved, sum(part.traffic for part in parts)
        text.scratch = max((part.scratch for part in parts), default=0)
        text.stages = "\n".join(self.stages)
        return text


class Rehearsed:
    """Stands in for the runner of a statement on plain tensors."""

    nbytes = 0

    def __init__(
        self, request: Request, backend: Backend, is_spread: bool, evaluate: Callable[..., Outcome]
    ) -> None:
        self.request, self.backend, self.is_spread = request, backend, is_spread
        self.evaluate = evaluate

    def run(
        self,
        target: Tensor | None,
        operands: Sequence[Tensor],
        numbers: Sequence[complex],
        options: Options,
    ) -> Outcome:
        request, rehearsal, home = self.request, options.rehearsal, None
        tensors = [*operands, target] if target else operands
        backend = InSpace(request, self.backend, self.evaluate).choose(tensors)[0]
        has_values = all(operand.buffer.address < _HOLLOW for operand in operands)
        left = screened(request, options.threshold, operands, numbers) if has_values else None
        with within_limits("planning this statement"):
            bound = left.statement if left else analyse(request)
            if self.is_spread:
                spread = SpreadStatement(OnRanks(request, backend), target, operands, numbers)
                plan, backend, home = spread.plan(left)
            else:
                plan = fit(bound, backend, options.settings, options.memory_limit)[0]
        rehearsal.planned(describe(plan, backend), statement := request.statement)
        rehearsal.stages[f"ordered:\n{statement_text(statement, bound.value)}"] = None
        if rehearsal.is_live:
            with overridden({"rehearsal": None}):
                into = target or request.target
                return self.evaluate(statement, (), operands, numbers, into, None, request.screened)
        if target is not None and plan.in_place:
            return target, 0.0
        if home is None:
            return rehearsal.hollow_tensor(self.backend, plan.layout, plan.dtype), 0.0
        buffer = local_buffer(self.backend, plan.layout, plan.dtype, home.comm.rank)
        spread_as = Spread(home, plan.layout.tiling)
        return Tensor(self.backend, buffer, plan.layout, plan.dtype, spread=spread_as), 0.0
