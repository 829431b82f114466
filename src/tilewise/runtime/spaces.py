"""Execution spaces: a statement runs on another back end than the one that holds its tensors.

Each tensor gets a twin there for the length of the statement, and the result comes home at once.
So between statements every array is where it says it is, whatever other threads do.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy

from tilewise.compute import transfer
from tilewise.compute.backend import Backend, Buffer, HostBytes, Settings, choose_kernel
from tilewise.compute.queues import has_queues, whole_of
from tilewise.compute.samples import flat_copy
from tilewise.compute.scope import Options, current, overridden
from tilewise.compute.selection import get_backend
from tilewise.compute.streaming.backend import streaming_through
from tilewise.errors import UnsupportedError, within_limits
from tilewise.ir.request import Request
from tilewise.plan.lower import lower
from tilewise.plan.statement import analyse
from tilewise.runtime.fit import allowance
from tilewise.runtime.runner import Outcome
from tilewise.runtime.tensor import Tensor, is_torn, mark_torn
from tilewise.structure.lazy import cached_property

# The most of a device's memory that streaming takes, whatever the limit.
_LARGEST_SHARE = 0.75


class InSpace:
    """Runs a statement on plain tensors in the execution space of the options."""

    nbytes = 0

    def __init__(self, request: Request, home: Backend, evaluate: Callable[..., Outcome]) -> None:
        self.request, self.home, self.evaluate = request, home, evaluate

    def run(
        self,
        target: Tensor | None,
        operands: Sequence[Tensor],
        numbers: Sequence[complex],
        options: Options,
    ) -> Outcome:
        request = self.request

        def run_on(twins: Sequence[Tensor], into: Tensor | None) -> Outcome:
            statement, screened = request.statement, request.screened
            into_or_like = into or request.target
            return self.evaluate(statement, (), twins, numbers, into_or_like, None, screened, True)

        away, setting = self.choose([*operands, target] if target else operands)
        if away is self.home:
            return run_on(operands, target)
        with setting:
            return _visit(self.home, away, operands, target, run_on)

    def choose(self, tensors: Sequence[Tensor]) -> tuple[Backend, AbstractContextManager[None]]:
        """The back end that runs the statement, and the setting in which it does."""
        options, home = current(), self.home
        if options.execution_space == "host" and not home.on_host:
            return get_backend("cpu"), nullcontext() if tensors else overridden({"device": "cpu"})
        if options.execution_space in (None, "host") or not home.on_host:
            return home, nullcontext()
        if not tensors or self.request.statement.copies:  # filling and copying gain nothing
            return home, nullcontext()
        gpu = get_backend(str(options.execution_space))
        if not has_queues(gpu):
            raise UnsupportedError(
                f"{gpu.device} has no streams, so it cannot be an execution space"
            )
        limit = min(allowance(gpu, options.memory_limit), int(gpu.capacity * _LARGEST_SHARE))
        held = sum({id(tensor.buffer): tensor.buffer.nbytes for tensor in tensors}.values())
        alone = all(tensor.spread is None for tensor in tensors)  # ranks must all choose alike
        if alone and 2 * held <= limit and 2 * (held + self._new_bytes) <= limit:
            return gpu, overridden({"memory_limit": max(limit // 2, 1), "memory": "device"})
        streaming = streaming_through(gpu, limit)
        return streaming, streaming.reserved() if alone else nullcontext()

    @cached_property
    def _new_bytes(self) -> int:
        """Those of the result and the scratch, if the statement is not sliced."""
        with within_limits("planning this statement"):
            plan = lower(analyse(self.request), {})
        return plan.arena + (not plan.in_place) * plan.layout.elements * plan.dtype.itemsize


def _visit(
    home: Backend,
    away: Backend,
    operands: Sequence[Tensor],
    target: Tensor | None,
    evaluate: Callable[[list[Tensor], Tensor | None], Outcome],
) -> Outcome:
    """Run ``evaluate`` on twins of the tensors. At least one of the back ends is on the host."""
    tensors = list(operands) if target is None else [*operands, target]
    buffers = {id(tensor.buffer): tensor.buffer for tensor in tensors}
    comm = next((tensor.comm for tensor in tensors if tensor.comm is not None), None)
    with nullcontext() if comm is None else comm.together("entering an execution space"):
        there = {key: _carried(buffer, home, away) for key, buffer in buffers.items()}
        home.synchronize()
    twins = {id(tensor): _on(away, there[id(tensor.buffer)], tensor) for tensor in tensors}
    written = twins.get(id(target))
    is_shared = target is not None and away.on_host and _host_view(target.buffer, home) is not None
    try:
        result, error = evaluate([twins[id(x)] for x in operands], written)
    except BaseException as failure:
        if target and written and is_torn(failure, written):
            mark_torn(failure, target if is_shared else None)
        raise
    finally:
        for tensor in tensors:  # measured, or made stale by writing
            tensor.norms, tensor.checksums = twins[id(tensor)].norms, twins[id(tensor)].checksums
    if written is None or result is not written:
        return _on(home, _carried(result.buffer, away, home), result), error
    assert target is not None
    target.forget_measures()
    if not is_shared:
        _write_back(target, written, away)
    return target, error


def _write_back(target: Tensor, twin: Tensor, away: Backend) -> None:
    try:
        _overwrite(target.buffer, target.backend, twin.buffer, away)
    except BaseException as failure:
        mark_torn(failure, target)
        raise


def for_reading(tensor: Tensor) -> Tensor:
    """The tensor itself, or in a host scope its twin on the CPU."""
    if tensor.backend.on_host or current().execution_space != "host":
        return tensor
    buffer = _carried(tensor.buffer, tensor.backend, cpu := get_backend("cpu"))
    tensor.backend.synchronize()
    return _on(cpu, buffer, tensor)


def _on(backend: Backend, buffer: Buffer, tensor: Tensor) -> Tensor:
    twin = copy(tensor)
    twin.backend, twin.buffer = backend, buffer
    return twin


def _host_view(buffer: Buffer, backend: Backend) -> HostBytes | None:
    if backend.on_host:
        memory: HostBytes = buffer.memory
        return memory
    return backend.host_view(buffer) if has_queues(backend) else None


def _carried(buffer: Buffer, source: Backend, target: Backend) -> Buffer:
    """The same memory if both back ends address it, and else a copy."""
    if source.on_host and target.on_host:
        return buffer
    # A result that comes home to a host array must not stay in the device's memory.
    in_host_scope = current().execution_space == "host"
    if not (in_host_scope and has_queues(source)) or (view := source.host_view(buffer)) is None:
        return transfer.copied(buffer, source, target)
    source.prefetch(buffer, to_host=True)
    if (visitors := current().visitors) is not None:
        visitors[whole_of(buffer)] = source
    return Buffer(view, buffer.address, buffer.nbytes)


def _overwrite(buffer: Buffer, home: Backend, values: Buffer, away: Backend) -> None:
    if not buffer.nbytes:
        return
    if has_queues(away):
        transfer.to_host(away, away.queue, buffer.memory, values)
    elif has_queues(home):
        transfer.to_device(home, home.queue, buffer, values.memory)
    else:
        _copy_in(buffer, home, values.memory)


def _copy_in(buffer: Buffer, backend: Backend, data: HostBytes) -> None:
    """The least that a back end supplies can only upload to new memory, so a map finishes it."""
    launch = choose_kernel(backend, flat_copy(data.dtype, data.nbytes), Settings()).launch
    launch.run(buffer, [backend.upload(data)], (), backend.allocate(launch.workspace))
