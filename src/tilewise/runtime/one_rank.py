"""Runs a statement on plain tensors that this process holds whole."""

from collections.abc import Sequence
from math import prod

from tilewise.compute.backend import Backend
from tilewise.compute.scope import Options
from tilewise.errors import within_limits
from tilewise.ir.request import Request
from tilewise.plan.plain import plain_plan
from tilewise.plan.statement import Bound, analyse
from tilewise.runtime.executor import Executable
from tilewise.runtime.fit import allowance, fit
from tilewise.runtime.lanes import run_in_lane
from tilewise.runtime.runner import Native, Outcome
from tilewise.runtime.screening import screened
from tilewise.runtime.tensor import Tensor, check_room
from tilewise.structure.cache import Cache

# Plans that the values call for: with work screened out, or with scalars applied where they stand.
_variants: Cache[Executable] = Cache(least_bytes=32 << 20, most_bytes=1 << 30, spared=64)


class OnOneRank:
    def __init__(self, request: Request, backend: Backend, options: Options) -> None:
        self.request, self.backend = request, backend
        self._usual = None if request.screened else _prepared(request, backend, options, None)
        self.nbytes = 0 if self._usual is None else self._usual.nbytes

    def run(
        self,
        target: Tensor | None,
        operands: Sequence[Tensor],
        numbers: Sequence[complex],
        options: Options,
    ) -> Outcome:
        executable, error = self._usual, 0.0
        if executable is None:
            executable, error = self._variant(self.request, operands, numbers, options)
        if (values := executable.arguments(numbers)) is None:
            literal = self.request._replace(literal=True)
            executable, error = self._variant(literal, operands, numbers, options)
            values = executable.arguments(numbers)
            assert values is not None, "a literal plan folds no scalars, so it takes any"
        return run_in_lane(executable, target, operands, values, options), error

    def native(self, numbers: Sequence[complex]) -> Native | None:
        return None if self._usual is None else self._usual.native(numbers)

    def _variant(
        self,
        request: Request,
        operands: Sequence[Tensor],
        numbers: Sequence[complex],
        options: Options,
    ) -> tuple[Executable, float]:
        left = screened(request, options.threshold, operands, numbers)
        bound, survivors, error = left or (None, None, 0.0)
        key = (request, self.backend, options.planning, survivors)
        if (executable := _variants.get(key)) is None:
            with within_limits("planning this statement"):
                executable = _prepared(request, self.backend, options, bound)
            _variants.put(key, executable, executable.nbytes + request.nbytes)
        return executable, error


def _prepared(
    request: Request, backend: Backend, options: Options, bound: Bound | None
) -> Executable:
    settings, limit = options.settings, options.memory_limit
    if bound is None and (plain := plain_plan(request)):
        executable = Executable(plain, backend, settings)
        if executable.scratch_bytes <= allowance(backend, limit):
            return executable
    bound = bound or analyse(request)
    if not (bound.sparse or request.target_exists):
        check_room(prod(bound.shape.values()), bound.value.dtype, backend)
    return fit(bound, backend, settings, limit)[1]
