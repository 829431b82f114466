"""The back end itself. The compiler is imported only when a kernel is first asked for."""

import platform
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewise.compute.backend import Buffer, Kernel, Launch
from tilewise.compute.cpu.memory import PooledMemory
from tilewise.tables import Contraction, GroupedContraction, Map, Reduction
from tilewise.tables.recipe import Recipe

if TYPE_CHECKING:
    from tilewise.compute.cpu.machine import Machine
    from tilewise.compute.cpu.native.calls import Calls, Place
    from tilewise.compute.cpu.quick.binding import Planner

# In the order in which they are offered a table. Each is imported when that first happens.
_KERNELS = (
    ("small contract", Contraction, "contract.small", "prepare_small"),
    ("blas", Contraction, "contract.blas", "prepare_blas"),
    ("sweeping contract", Contraction, "contract.sweep.lanes", "prepare_sweep"),
    ("thin contract", Contraction, "contract.thin", "prepare_thin"),
    ("permuting contract", Contraction, "contract.permuted", "prepare_permuted"),
    ("packing contract", Contraction, "contract.dense", "prepare_dense"),
    ("small grouped contract", GroupedContraction, "contract.small", "prepare_small_grouped"),
    ("grouped contract", GroupedContraction, "contract.grouped", "prepare_grouped"),
    ("small map", Map, "elementwise.map", "prepare_small_map"),
    ("fused map", Map, "elementwise.map", "prepare_map"),
    ("small reduce", Reduction, "elementwise.reduce", "prepare_small_reduction"),
    ("fused reduce", Reduction, "elementwise.reduce", "prepare_reduction"),
)


class CpuBackend(PooledMemory):
    """``machine`` overrides the vector unit and the cache sizes that kernels are shaped for."""

    device = "cpu"

    def __init__(self, machine: "Machine | None" = None) -> None:
        super().__init__()
        self._machine = machine

    @cached_property
    def machine(self) -> "Machine":
        from tilewise.compute.cpu.machine import host_machine

        return self._machine or host_machine()

    @cached_property
    def kernels(self) -> Sequence[Kernel]:
        return tuple(
            Kernel(name, kind, partial(_prepare, module, function, self.machine))
            for name, kind, module, function in _KERNELS
        )

    def chain(self, steps: "Iterable[tuple[Launch, int, Sequence[Place]]]") -> "Calls | None":
        """Launches joined so that ``run(addresses, scalars, cancel, made)`` runs them natively.

        A step is a launch, the byte at which its own scalars start in ``scalars``, and the places
        of its output, its workspace and each input. A place is a position in ``addresses`` and a
        byte offset from that address. The result is None if some launch runs Python code.
        However a run ends, ``progress(made)`` tells how many launches it started and finished.
        """
        from tilewise.compute.cpu.native.calls import SCALARS, Calls

        calls, bounds = [], [0]
        for launch, scalars, places in steps:
            if not isinstance(launch.run, Calls):
                return None
            calls += [call.moved(((SCALARS, scalars), *places)) for call in launch.run.calls]
            bounds.append(len(calls))
        return Calls(calls, bounds)

    def planner_for(self, recipe: Recipe) -> "Planner":
        """What plans a recipe natively for each set of layouts, if they are small."""
        from tilewise.compute.cpu.quick.binding import Planner

        return Planner(self.machine, recipe)

    def joined(self, runs: Iterable[tuple[Any, bytes, Sequence[Any]]]) -> "tuple[Calls, bytes]":
        """One list and its scalars, from lists of calls, each with its scalars and its places.

        A place whose position is None is an address.
        """
        from tilewise.compute.cpu.native.calls import ABSOLUTE, SCALARS, Calls

        calls, scalars = [], b""
        for listed, own, given in runs:
            places = [(ABSOLUTE if slot is None else slot, offset) for slot, offset in given]
            places.insert(0, (SCALARS, len(scalars)))
            # Calls that take no time are never parted, so an interruption cannot tear the target.
            calls += [call.moved(places)._replace(nanoseconds=0.0) for call in listed]
            scalars += own + bytes(-len(own) % 16)
        return Calls(calls), scalars

    @cached_property
    def combine(self) -> Callable[[Buffer, Sequence[float], Sequence[Buffer]], None]:
        """What writes a real linear combination of whole buffers of doubles."""
        from tilewise.compute.cpu.elementwise.combination import combine

        return combine

    def describe(self) -> dict[str, Any]:
        from tilewise.compute.cpu.contract.blas import describe_blas

        return {
            "device": self.device,
            "processor": _processor(),
            "memory_bytes": self.capacity,
            "vector_unit": self.machine.unit,
            "vector_bits": 8 * self.machine.vector_bytes,
            **describe_blas(),
        }


def _prepare(module: str, function: str, machine: "Machine", *arguments: Any) -> Any:
    return getattr(import_module(f"{__package__}.{module}"), function)(machine, *arguments)


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
