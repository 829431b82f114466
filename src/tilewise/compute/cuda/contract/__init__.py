"""The CUDA kernels of the *contract* primitive."""

from functools import partial

from tilewise.compute.backend import Kernel
from tilewise.compute.cuda.contract.dense import ROUTES, prepare_route, prepare_sliced
from tilewise.compute.cuda.contract.grouped import prepare_grouped
from tilewise.compute.cuda.contract.large_tiles import prepare_large_tiles
from tilewise.compute.cuda.contract.panel_groups import NAME, prepare_grouped_panels
from tilewise.compute.cuda.gpu import Gpu
from tilewise.tables import Contraction, GroupedContraction

__all__ = ["kernels"]


def kernels(gpu: Gpu) -> tuple[Kernel, ...]:
    """The contraction kernels, in the order in which they are offered a table."""
    return (
        *(Kernel(name, Contraction, partial(prepare_route, name, gpu)) for name in ROUTES),
        Kernel("sliced contract", Contraction, partial(prepare_sliced, gpu)),
        Kernel("large tiles", GroupedContraction, partial(prepare_large_tiles, gpu)),
        Kernel(NAME, GroupedContraction, partial(prepare_grouped_panels, gpu)),
        Kernel("grouped contract", GroupedContraction, partial(prepare_grouped, gpu)),
    )
