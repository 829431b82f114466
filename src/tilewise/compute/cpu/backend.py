"""The back end itself. The compiler is imported only when a kernel is first asked for."""

import platform
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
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
        from tilewise.compute.cpu.contract.blas import prepare_blas
        from tilewise.compute.cpu.contract.dense import prepare_dense
        from tilewise.compute.cpu.contract.grouped import prepare_grouped
        from tilewise.compute.cpu.contract.permuted import prepare_permuted
        from tilewise.compute.cpu.contract.small import prepare_small, prepare_small_grouped
        from tilewise.compute.cpu.contract.sweep.lanes import prepare_sweep
        from tilewise.compute.cpu.contract.thin import prepare_thin
        from tilewise.compute.cpu.elementwise.map import prepare_map, prepare_small_map
        from tilewise.compute.cpu.elementwise.reduce import (
            prepare_reduction,
            prepare_small_reduction,
        )

        return (
            Kernel("small contract", Contraction, partial(prepare_small, self.machine)),
            Kernel("blas", Contraction, partial(prepare_blas, self.machine)),
            Kernel("sweeping contract", Contraction, partial(prepare_sweep, self.machine)),
            Kernel("thin contract", Contraction, partial(prepare_thin, self.machine)),
            Kernel("permuting contract", Contraction, partial(prepare_permuted, self.machine)),
            Kernel("packing contract", Contraction, partial(prepare_dense, self.machine)),
            Kernel(
                "small grouped contract",
                GroupedContraction,
                partial(prepare_small_grouped, self.machine),
            ),
            Kernel("grouped contract", GroupedContraction, partial(prepare_grouped, self.machine)),
            Kernel("small map", Map, partial(prepare_small_map, self.machine)),
            Kernel("fused map", Map, partial(prepare_map, self.machine)),
            Kernel("small reduce", Reduction, partial(prepare_small_reduction, self.machine)),
            Kernel("fused reduce", Reduction, partial(prepare_reduction, self.machine)),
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


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
