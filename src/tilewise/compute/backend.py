"""What a back end supplies, and how one of its kernels is chosen for a table."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import BackendFaultError, DeviceError, Error, InvalidError, TooLargeError
from tilewise.tables import Table

HostBytes: TypeAlias = NDArray[np.uint8]


def host_bytes(nbytes: int) -> HostBytes:
    """Uninitialised room for a download."""
    try:
        return np.empty(nbytes, np.uint8)
    except MemoryError as error:
        raise TooLargeError(f"the host has no room for {nbytes:,} bytes") from error


class Buffer:
    """Untyped memory on one device, aligned at least to the elements that it holds."""

    __slots__ = ("__weakref__", "address", "memory", "nbytes")

    def __init__(self, memory: Any, address: int, nbytes: int) -> None:
        self.memory = memory  # a flat array of bytes, NumPy's on the host; it keeps them alive
        self.address = address
        self.nbytes = nbytes

    def part(self, start: int, nbytes: int) -> "Buffer":
        """A window on these bytes."""
        return Buffer(self.memory[start : start + nbytes], self.address + start, nbytes)


class Settings(NamedTuple):
    """The options that kernels depend on."""

    threads: int = 1
    deterministic: bool = True
    tf32: bool = False
    # For each kind of device, the names of the kernels that are offered a table first.
    kernels: tuple[tuple[str, tuple[str, ...]], ...] = ()


# run(out, inputs, scalars, workspace). Scalars are NumPy scalars of the types that the table asks
# for. It may be called many times, from several threads at once, and with other buffers each time.
Run: TypeAlias = Callable[[Buffer, Sequence[Buffer], Sequence[Any], Buffer], None]


@dataclass(frozen=True)
class Launch:
    """A kernel made ready for one table."""

    run: Run
    detail: str = ""  # the variant that was chosen, for ``explain``
    workspace: int = 0  # bytes of scratch that ``run`` needs; they come aligned, holding anything
    nbytes: int = 0  # bytes that the launch keeps for as long as its plan is cached


@dataclass(frozen=True)
class Kernel:
    """One way to run one kind of table. ``prepare`` declines by returning its reason."""

    name: str
    takes: type[Table]
    prepare: Callable[[Any, Settings], Launch | str]


class Backend(Hashable, Protocol):
    """Memory on one device, and an ordered list of kernels that work on it.

    Queued work runs in order, and memory that is dropped is not reused ahead of it. Kernels on host
    memory end before they return. Several threads may call any member at once.
    """

    device: str
    on_host: bool  # whether its buffers hold NumPy arrays

    @property
    def capacity(self) -> int:
        """The device's total memory in bytes, whatever is in use."""

    @property
    def kernels(self) -> Sequence[Kernel]:
        """In the order in which they are offered a table."""

    def allocate(self, nbytes: int) -> Buffer:
        """Uninitialised memory, possibly none, aligned to 16 bytes; raises ``TooLargeError``."""

    def upload(self, data: HostBytes) -> Buffer:
        """A copy of contiguous host bytes."""

    def download(self, buffer: Buffer) -> HostBytes:
        """A copy on the host, made after all queued work has ended."""

    def synchronize(self) -> None:
        """Wait for queued work, and raise its errors."""

    def describe(self) -> dict[str, Any]:
        """Facts about the device, fit for JSON."""


class Choice(NamedTuple):
    """The kernel that accepted a table, and the names and reasons of those that declined it."""

    kernel: str
    launch: Launch
    declined: tuple[tuple[str, str], ...]


def choose_kernel(backend: Backend, table: Table, settings: Settings) -> Choice:
    """Prepare the first of the back end's kernels that accepts ``table``."""
    declined: list[tuple[str, str]] = []
    for kernel in _in_order(backend, settings):
        if isinstance(table, kernel.takes):
            try:
                launch = kernel.prepare(table, settings)
            except Error:
                raise
            except Exception as error:
                raise fault(backend, f'kernel "{kernel.name}"', error) from error
            if isinstance(launch, Launch):
                return Choice(kernel.name, launch, tuple(declined))
            if not isinstance(launch, str):
                raise BackendFaultError(
                    f'kernel "{kernel.name}" on {backend.device} must prepare a Launch or decline '
                    f"with a reason, but it gave {launch!r}"
                )
            declined.append((kernel.name, launch))
    reasons = "; ".join(f"{name}: {reason}" for name, reason in declined)
    raise DeviceError(f"no kernel on {backend.device} takes this {type(table).__name__}: {reasons}")


def fault(backend: Backend, what: str, error: Exception) -> Error:
    """What to raise for another library's exception from inside a back end."""
    kind = TooLargeError if isinstance(error, MemoryError) else BackendFaultError
    return kind(f"{what} on {backend.device} raised {type(error).__name__}: {error}")


def _in_order(backend: Backend, settings: Settings) -> list[Kernel]:
    preferred = dict(settings.kernels).get(backend.device.partition(":")[0], ())
    names = [kernel.name for kernel in backend.kernels]
    for name in preferred:
        if name not in names:
            raise InvalidError(
                f'{backend.device} has no kernel "{name}"; it has {", ".join(names)}'
            )
    order = [*preferred, *names]
    return sorted(backend.kernels, key=lambda kernel: order.index(kernel.name))
