"""The portable kernels: the general ones, built without PTX, cuBLAS or a fixed width of a warp."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from tilewise.compute.backend import Buffer, HostBytes, Kernel
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code, c_type
from tilewise.compute.cuda.contract.dense import prepare_fastest
from tilewise.compute.cuda.contract.grouped import prepare_grouped
from tilewise.compute.cuda.contract.route import PORTABLE
from tilewise.compute.cuda.gpu import Grid, Launcher
from tilewise.compute.cuda.mapping import prepare_map
from tilewise.compute.cuda.reduction import prepare_reduction
from tilewise.dtypes import DType
from tilewise.tables import Contraction, GroupedContraction, Map, Reduction

_KERNELS: dict[str, tuple[Any, Any]] = {
    "portable contract": (Contraction, prepare_fastest),
    "portable grouped contract": (GroupedContraction, prepare_grouped),
    "portable map": (Map, prepare_map),
    "portable reduce": (Reduction, prepare_reduction),
}
NAMES = tuple(_KERNELS)


class AnyGpu(Protocol):
    """The members of ``Gpu`` that the portable kernels need."""

    card: Card

    def upload(self, data: HostBytes) -> Buffer: ...

    def launcher(self, code: Code, grid: Grid, signature: Sequence[str]) -> Launcher: ...


class AllocatingGpu(AnyGpu, Hashable, Protocol):
    def allocate(self, nbytes: int) -> Buffer: ...


def moved_type(dtype: DType) -> str:
    """A type for kernels that only move elements, so that all types of one size share them."""
    return c_type(dtype) if dtype.kind == "c" else f"uint{8 * dtype.itemsize}"


class Plain:
    """A card as the planners may use it: its sizes, and none of its maker's instructions."""

    def __init__(self, gpu: AnyGpu) -> None:
        self._gpu = gpu
        self.card, self.upload = replace(gpu.card, capability=PORTABLE), gpu.upload

    def launcher(self, code: Code, grid: Grid, signature: Sequence[str]) -> Launcher:
        portable = code._replace(macros=(*code.macros, ("PORTABLE", "1")))
        return self._gpu.launcher(portable, grid, signature)


def kernels(gpu: AnyGpu) -> tuple[Kernel, ...]:
    """One kernel for each kind of table, in every type."""
    plain = Plain(gpu)
    return tuple(
        Kernel(name, table, partial(prepare, plain)) for name, (table, prepare) in _KERNELS.items()
    )
