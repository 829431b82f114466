"""Execution spaces: a statement runs on another back end than the one that holds its tensors.

Each tensor gets a twin there for the length of the statement, and the result comes home at once.
So between statements every array is where it says it is, whatever other threads do.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from typing import TypeAlias

from tilewise.compute import transfer
from tilewise.compute.backend import Backend, Buffer, HostBytes, Settings, choose_kernel
from tilewise.compute.queues import has_queues, whole_of
from tilewise.compute.samples import flat_copy
from tilewise.compute.scope import current, overridden
from tilewise.compute.selection import get_backend
from tilewise.errors import UnsupportedError, within_limits
from tilewise.plan.lower import lower
from tilewise.plan.request import Request
from tilewise.plan.statement import analyse
from tilewise.runtime.cache import plans
from tilewise.runtime.fit import allowance
from tilewise.runtime.tensor import Tensor
from tilewise.structure.layout import Layout

Outcome: TypeAlias = tuple[Tensor, float, bool]
Target: TypeAlias = Tensor | Layout | None


# The most of a device's memory that streaming takes, whatever the limit.
_LARGEST_SHARE = 0.75


def choose(
    home: Backend, request: Request, operands: Sequence[Tensor], target: Target
) -> tuple[Backend, AbstractContextManager[None]]:
    """The back end that runs a statement, and the setting in which it does."""
    options = current()
    tensors = [*operands, target] if isinstance(target, Tensor) else operands
    if options.execution_space == "host" and not home.on_host:
        return get_backend("cpu"), nullcontext() if tensors else overridden({"device": "cpu"})
    if options.execution_space in (None, "host") or not home.on_host:
        return home, nullcontext()
    if not tensors or request.form.kind == "astype":  # filling and copying gain nothing
        return home, nullcontext()
    gpu = get_backend(str(options.execution_space))
    if not has_queues(gpu):
        raise UnsupportedError(f"{gpu.device} has no streams, so it cannot be an execution space")
    limit = min(allowance(gpu, options.memory_limit), int(gpu.capacity * _LARGEST_SHARE))
    held = sum({id(tensor.buffer): tensor.buffer.nbytes for tensor in tensors}.values())
    alone = all(tensor.spread is None for tensor in tensors)  # ranks must all choose alike
    if alone and 2 * held <= limit and 2 * (held + _new_bytes(request)) <= limit:
        return gpu, overridden({"memory_limit": max(limit // 2, 1), "memory": "device"})
    from tilewise.compute.streaming.backend import streaming_through

    streaming = streaming_through(gpu, limit)
    return streaming, streaming.reserved() if alone else nullcontext()


def _new_bytes(request: Request) -> int:
    """Those of a statement's result and scratch, if it is not sliced."""
    nbytes: int | None = plans.get(key := ("new bytes", request))
    if nbytes is None:
        with within_limits("planning this statement"):
            plan = lower(analyse(request), {})
        nbytes = plan.arena + (not plan.in_place) * plan.layout.elements * plan.dtype.itemsize
        plans.put(key, nbytes, sum(layout.nbytes for layout, _, _ in request.operands))
    return nbytes


def visit(
    home: Backend,
    away: Backend,
    operands: Sequence[Tensor],
    target: Target,
    evaluate: Callable[[list[Tensor], Target], Outcome],
) -> Outcome:
    """Run ``evaluate`` on twins of the tensors. At least one of the back ends is on the host."""
    tensors = [*operands, target] if isinstance(target, Tensor) else list(operands)
    buffers = {id(tensor.buffer): tensor.buffer for tensor in tensors}
    comm = next((tensor.comm for tensor in tensors if tensor.comm is not None), None)
    with nullcontext() if comm is None else comm.together("entering an execution space"):
        there = {key: _carried(buffer, home, away) for key, buffer in buffers.items()}
        home.synchronize()
    twins = {id(tensor): _on(away, there[id(tensor.buffer)], tensor) for tensor in tensors}
    written = twins.get(id(target))
    try:
        result, error, skipped = evaluate([twins[id(x)] for x in operands], written or target)
    finally:
        for tensor in tensors:  # measured, or made stale by writing
            tensor.norms, tensor.checksums = twins[id(tensor)].norms, twins[id(tensor)].checksums
    if not isinstance(target, Tensor) or result is not written:
        return _on(home, _carried(result.buffer, away, home), result), error, skipped
    if _host_view(target.buffer, home) is None or not away.on_host:
        _overwrite(target.buffer, home, result.buffer, away)
    return target, error, skipped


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
