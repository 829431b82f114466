"""Replays the small launches of a long plan as recorded graphs, on a back end that can record.

A graph holds addresses and scalars. Memory pools hand a loop the same blocks again and again, so
one is recorded when a run meets addresses and scalars for the second time. The kernels are the
same either way, and so are the bits.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from tilewise.compute.backend import Backend, Buffer, Settings
from tilewise.compute.cancel import CancelToken
from tilewise.compute.scope import Options
from tilewise.plan.steps import Plan
from tilewise.runtime.executor import Executable
from tilewise.runtime.tensor import Tensor

_MOST_RUNS = 64  # that are remembered
_FEW_LAUNCHES = 3
# Beyond these, a kernel takes long enough to hide its own launch.
_MOST_FLOPS, _MOST_BYTES = 1 << 30, 1 << 26


def uses_graphs(backend: Backend, options: Options) -> bool:
    return options.memory == "device" and hasattr(type(backend), "recorded")


class Graphed(Executable):
    def __init__(self, plan: Plan, backend: Any, settings: Settings) -> None:
        super().__init__(plan, backend, settings)
        self._recorder = backend
        is_small = [
            backend.can_record(call.kernel)
            and step.table.flops <= _MOST_FLOPS
            and step.table.traffic <= _MOST_BYTES
            and number not in self._pauses
            for number, (call, step) in enumerate(zip(self._calls, plan.steps, strict=True))
        ]
        runs = groupby(zip(is_small, self._calls, strict=True), lambda pair: pair[0])
        groups = [(small, [call for _, call in own]) for small, own in runs]
        self._groups = [(small and len(own) >= _FEW_LAUNCHES, own) for small, own in groups]
        self._has_graphs = any(small for small, _ in self._groups)
        self._has_others = not all(small for small, _ in self._groups)
        # None for a run that has been met once.
        self._graphs: dict[Hashable, list[Callable[[], None] | None] | None] = {}

    def _run_each(
        self,
        target: Tensor,
        operands: Sequence[Tensor],
        arena: Buffer,
        arguments: Sequence[Any],
        cancel: CancelToken | None,
    ) -> None:
        given = [operand.buffer for operand in operands]
        key = (arena.address, b"".join(arguments), *[buffer.address for buffer in given])
        # A profile times each launch, and lent memory is ordered launch by launch.
        may_record = (
            self._has_graphs and self._steps and not any(map(self._recorder.is_lent, given))
        )
        if not may_record or key not in self._graphs:
            if len(self._graphs) >= _MOST_RUNS:
                self._graphs.pop(next(iter(self._graphs.copy())), None)
            self._graphs.setdefault(key, None)
            return super()._run_each(target, operands, arena, arguments, cancel)
        graphs = self._graphs.pop(key, None)
        needs_buffers = graphs is None or self._has_others
        buffers = self._buffers(target, operands, arena) if needs_buffers else []
        self._graphs[key] = graphs = graphs or [
            self._recorder.recorded(partial(self._launch, own, target, buffers, arguments, None))
            if small
            else None
            for small, own in self._groups
        ]
        for graph, (_, calls) in zip(graphs, self._groups, strict=True):
            if graph is None:
                self._launch(calls, target, buffers, arguments, cancel)
                continue
            if cancel is not None:
                cancel.check()
            graph()
        return None
