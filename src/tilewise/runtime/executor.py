"""Binds a plan to a back end's kernels, and runs it."""

from collections.abc import Callable, Sequence
from copy import copy
from ctypes import c_int64
from functools import partial
from itertools import zip_longest
from operator import itemgetter
from typing import Any, NamedTuple

from tilewise.compute.backend import Backend, Buffer, Run, Settings, fault
from tilewise.compute.cancel import CancelToken
from tilewise.compute.queues import has_queues
from tilewise.compute.scope import current
from tilewise.errors import Error
from tilewise.ir.coefficient import Coefficient
from tilewise.plan.steps import TARGET, Plan
from tilewise.runtime.launches import Placed, choose_kernels
from tilewise.runtime.recording import Recorder, open_recorders
from tilewise.runtime.runner import Native
from tilewise.runtime.tensor import Tensor, mark_torn
from tilewise.runtime.wording import caller
from tilewise.tables import Contraction, GroupedContraction, Table

# What a cached plan is taken to hold in Python objects, for each step.
_STEP_OVERHEAD = 4096
_FEW_STEPS = 4
# About a tenth of a second on a large card, against which the idle moment is nothing.
_FLOPS_BETWEEN_WAITS, _FLOPS_PER_BYTE = 1 << 42, 16


class _Call(NamedTuple):
    kernel: str
    run: Run
    out: int
    inputs: Callable[[list[Buffer]], Sequence[Buffer]]
    scalars: slice  # of the values of all the plan's coefficients


class Executable:
    """A plan whose kernels are all compiled, so that running it cannot be refused half-way.

    Each launch has its places in the target, the operands and one arena. Where the back end can
    chain launches, one native call makes them all.
    """

    def __init__(self, plan: Plan, backend: Backend, settings: Settings) -> None:
        self.backend, self.layout, self.dtype = backend, plan.layout, plan.dtype
        self.in_place = plan.in_place
        self.nbytes = plan.layout.nbytes + _STEP_OVERHEAD
        self._result_bytes = plan.layout.elements * plan.dtype.itemsize
        self._calls: list[_Call] = []
        self._steps: list[tuple[str, Table]] = []  # for a profile
        self._coefficients: list[Coefficient] = []
        self._alphas: list[Coefficient] = []
        self.workspaces: list[int] = []
        choices = choose_kernels(backend, [step.table for step in plan.steps], settings)
        for step, placed in zip(plan.steps, choices, strict=True):
            (table, out, inputs, scalars), (kernel, launch, _) = step, placed.choice
            self._steps.append((launch.detail, table))
            first = len(self._coefficients)
            self._coefficients += scalars
            slots = _picker([operand.slot for operand in inputs])
            self._calls.append(
                _Call(kernel, placed.run, out.slot, slots, slice(first, first + len(scalars)))
            )
            if isinstance(table, Contraction | GroupedContraction) and scalars[0].factors:
                self._alphas.append(scalars[0])
            self.workspaces.append(launch.workspace)
            self.nbytes += max(table.nbytes, launch.nbytes) + _STEP_OVERHEAD
        self._pauses: set[int] = set()  # the launches after which the host waits
        if not backend.on_host and len(self._calls) > _FEW_STEPS:
            self._pace()
        arena, workspace = plan.arena, max(self.workspaces, default=0)
        self._scratch = (*plan.scratch, (arena, workspace))
        self.scratch_bytes = arena + workspace
        self._chain = _chained(plan, choices, backend, arena)
        self._nothing = backend.allocate(0)
        self._constants = None
        if not any(coefficient.factors for coefficient in self._coefficients):
            self._constants = self.arguments(())

    @property
    def kernels(self) -> list[str]:
        return [call.kernel for call in self._calls]

    def _pace(self) -> None:
        """Wait now and then in a long plan, or all of it would be queued before Ctrl-C came."""
        backend, queued = self.backend, 0

        def then_wait(run: Run, *arguments: Any) -> None:
            run(*arguments)
            if has_queues(backend):
                backend.mark().wait()
            else:
                backend.synchronize()

        for number, (_, table) in enumerate(self._steps[:-1]):
            queued += table.flops + _FLOPS_PER_BYTE * table.traffic
            if queued > _FLOPS_BETWEEN_WAITS:
                call, queued = self._calls[number], 0
                self._pauses.add(number)
                self._calls[number] = call._replace(run=partial(then_wait, call.run))

    def arguments(self, scalars: Sequence[complex]) -> list[Any] | None:
        """The kernels' scalars; None if these cannot be folded into products as the plan does."""
        if self._constants is not None:
            return self._constants
        for alpha in self._alphas:
            if not alpha.is_ordinary(scalars):
                return None
        return [coefficient.value(scalars) for coefficient in self._coefficients]

    def native(self, scalars: Sequence[complex]) -> Native | None:
        """None if a run takes any Python code."""
        if not self._steps:
            return Native((), b"", 0)
        arguments = self.arguments(scalars)
        if self._chain is None or arguments is None or any(x.guard for x in self._chain.calls):
            return None
        return Native(self._chain.calls, b"".join(arguments), self.scratch_bytes)

    def run(
        self,
        target: Tensor | None,
        operands: Sequence[Tensor],
        arguments: Sequence[Any] = (),
        cancel: CancelToken | None = None,
        ready: Callable[[], None] | None = None,
    ) -> Tensor:
        """Return the result: ``target`` itself if the plan works in place.

        ``ready`` is called once all memory is allocated, before anything is written.
        """
        backend = self.backend
        if open_recorders and (recorder := current().recorder) and self._steps:
            with recorder.statement("measuring tiles", caller()):
                return self._timed(recorder).run(target, operands, arguments, cancel, ready)
        if target is None or not self.in_place:
            target = Tensor(backend, backend.allocate(self._result_bytes), self.layout, self.dtype)
        arena = backend.allocate(self.scratch_bytes) if self.scratch_bytes else self._nothing
        if ready is not None:
            ready()
        target.forget_measures()
        if (chain := self._chain) is None:
            self._run_each(target, operands, arena, arguments, cancel)
            return target
        addresses, made = [arena.address, target.buffer.address], c_int64()
        for operand in operands:
            addresses.append(operand.buffer.address)
        try:
            chain.run(addresses, b"".join(arguments), cancel, made)
        except BaseException as error:
            self._stopped(error, target, *chain.progress(made))
            raise
        return target

    def _run_each(
        self,
        target: Tensor,
        operands: Sequence[Tensor],
        arena: Buffer,
        arguments: Sequence[Any],
        cancel: CancelToken | None,
    ) -> None:
        self._launch(self._calls, target, self._buffers(target, operands, arena), arguments, cancel)

    def _buffers(self, target: Tensor, operands: Sequence[Tensor], arena: Buffer) -> list[Buffer]:
        buffers = [target.buffer]
        for operand in operands:
            buffers.append(operand.buffer)
        if len(self._scratch) == 1 or not self.scratch_bytes:
            buffers += [arena] * len(self._scratch)
        else:
            buffers += [arena.part(*place) for place in self._scratch]
        return buffers

    def _launch(
        self,
        calls: Sequence[_Call],
        target: Tensor,
        buffers: list[Buffer],
        arguments: Sequence[Any],
        cancel: CancelToken | None,
    ) -> None:
        started = finished = 0
        try:
            for kernel, run, out, inputs, own in calls:
                if cancel is not None:
                    cancel.check()
                started += 1
                try:
                    run(buffers[out], inputs(buffers), arguments[own], buffers[-1])
                except Error:
                    raise
                except Exception as error:
                    raise fault(self.backend, f'kernel "{kernel}"', error) from error
                finished = started
        except BaseException as error:
            self._stopped(error, target, started, finished)
            raise

    def _stopped(self, error: BaseException, target: Tensor, started: int, finished: int) -> None:
        writes = [number for number, call in enumerate(self._calls) if call.out == TARGET]
        if writes and writes[0] < started and finished <= writes[-1]:
            mark_torn(error, target)

    def _timed(self, recorder: Recorder) -> "Executable":
        timed = copy(self)
        timed._steps, timed._chain = [], None
        timed._calls = [
            call._replace(run=recorder.timed(self.backend, call.kernel, *step, call.run))
            for call, step in zip(self._calls, self._steps, strict=True)
        ]
        return timed


def _chained(plan: Plan, choices: Sequence[Placed], backend: Backend, workspace: int) -> Any:
    """The launches as one list, if the back end has such. The arena is its first address."""
    if not hasattr(type(backend), "chain"):
        return None
    links, scalars_start, first = [], 0, plan.first_scratch
    for step, (choice, starts) in zip(plan.steps, choices, strict=True):
        places = []
        for operand, start in zip_longest((step.out, *step.inputs), starts, fillvalue=0):
            slot = operand.slot  # type: ignore[union-attr]
            is_scratch = slot >= first and plan.scratch
            places.append(
                (0, plan.scratch[slot - first][0] + start) if is_scratch else (1 + slot, start)
            )
        places.insert(1, (0, workspace))
        links.append((choice.launch, scalars_start, places))
        scalars_start += sum([scalar.dtype.itemsize for scalar in step.scalars])
    return backend.chain(links) if links else None  # type: ignore[attr-defined]


def _picker(slots: Sequence[int]) -> Callable[[list[Buffer]], Sequence[Buffer]]:
    # Given a single position, itemgetter would return a bare item.
    if len(slots) < 2:
        return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))
    return itemgetter(*slots)
