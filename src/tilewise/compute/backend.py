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
    """Untyped memory on one device, aligned at least to the elements that it holds.

    Args:
        memory: The back end's own flat array of bytes, which keeps them alive. On the host it is a
            NumPy array.
        address: A number by which overlaps are found. It need not be a pointer, but the ranges of
            live allocations must be apart.
        nbytes: The number of bytes.

    Examples:
        >>> memory = np.arange(8, dtype=np.uint8)
        >>> tw.compute.Buffer(memory, memory.ctypes.data, 8).part(2, 3).memory.tolist()
        [2, 3, 4]
    """

    __slots__ = ("__weakref__", "address", "memory", "nbytes")

    def __init__(self, memory: Any, address: int, nbytes: int) -> None:
        self.memory = memory
        self.address = address
        self.nbytes = nbytes

    def part(self, start: int, nbytes: int) -> "Buffer":
        """Return a window on these bytes, made by slicing ``memory``.

        Args:
            start: The first byte of the window.
            nbytes: Its length.
        """
        return Buffer(self.memory[start : start + nbytes], self.address + start, nbytes)


def share_bytes(one: Buffer, other: Buffer) -> bool:
    return other.address - one.nbytes < one.address < other.address + other.nbytes


class Settings(NamedTuple):
    """The options that kernels depend on.

    Attributes:
        threads: How many CPU threads a kernel may use.
        deterministic: If true, the same table, settings and data must give the same bits.
        tf32: If true, float32 products may use TF32.
    """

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
    """A kernel that has been prepared for one table.

    Args:
        run: The function ``run(out, inputs, scalars, workspace)`` that does the work, on buffers
            and NumPy scalars. It is called many times, and from several threads at once.
        detail: The variant that was chosen, for ``explain``.
        workspace: The bytes of scratch that ``run`` needs. They come aligned, may hold anything,
            and count against ``memory_limit``.
        nbytes: The bytes that the launch keeps for as long as its plan is cached.

    Examples:
        >>> def copy(out, inputs, scalars, workspace):
        ...     out.memory[:] = inputs[0].memory
        >>> launch = tw.compute.Launch(copy, detail="whole buffers")
    """

    run: Run
    detail: str = ""
    workspace: int = 0
    nbytes: int = 0


@dataclass(frozen=True)
class Kernel:
    """One way to run one kind of table.

    Args:
        name: The name that ``explain`` shows and the ``kernels`` option takes.
        takes: The class of the tables that it is offered.
        prepare: The function ``prepare(table, settings)``, which sees no data. It returns a
            ``Launch``, or declines by returning its reason as a string.

    Examples:
        >>> def prepare(table, settings):
        ...     return "this kernel takes no table yet"
        >>> kernel = tw.compute.Kernel("my product", tw.compute.Contraction, prepare)
    """

    name: str
    takes: type[Table]
    prepare: Callable[[Any, Settings], Launch | str]


class Backend(Hashable, Protocol):
    """The protocol of a back end: memory on one device, and kernels that work on it.

    Queued work runs in order, and memory that is dropped is not reused ahead of it. Kernels on host
    memory end before they return. Several threads may call any member at once.

    Attributes:
        device: Its name, which is the kind alone for number 0, and else as in ``"torch:1"``.
        on_host: Whether its buffers hold NumPy arrays, which tilewise then reads and writes
            directly.

    Examples:
        >>> backend = tw.compute.get_backend("cpu")
        >>> backend.download(backend.upload(np.arange(3, dtype=np.uint8))).tolist()
        [0, 1, 2]
    """

    device: str
    on_host: bool

    @property
    def capacity(self) -> int:
        """The device's total memory in bytes, whatever is in use."""

    @property
    def kernels(self) -> Sequence[Kernel]:
        """Its kernels, in the order in which they are offered a table."""

    def allocate(self, nbytes: int) -> Buffer:
        """Return uninitialised memory that is aligned to 16 bytes, or raise ``TooLargeError``.

        Args:
            nbytes: The number of bytes, which may be 0.
        """

    def upload(self, data: HostBytes) -> Buffer:
        """Return a new buffer with a copy of bytes from the host.

        Args:
            data: A flat ``uint8`` array. It may be read-only or unaligned, and may change once the
                call returns.
        """

    def download(self, buffer: Buffer) -> HostBytes:
        """Return a new, writable ``uint8`` array on the host, after all queued work has ended.

        Args:
            buffer: The bytes to copy.
        """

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
