"""The CUDA kernels, in the order in which they are offered a table."""

from functools import partial

from tilewise.compute.backend import Kernel
from tilewise.compute.cuda import contract, half_sum, portable
from tilewise.compute.cuda.gpu import Gpu
from tilewise.compute.cuda.mapping import prepare_map
from tilewise.compute.cuda.reduction import prepare_reduction
from tilewise.tables import Contraction, Map, Reduction


def kernels(gpu: Gpu) -> tuple[Kernel, ...]:
    return (
        Kernel(half_sum.NAME, Contraction, partial(half_sum.prepare_half_sum, gpu)),
        *contract.kernels(gpu),
        Kernel("cuda map", Map, partial(prepare_map, gpu)),
        Kernel("cuda reduce", Reduction, partial(prepare_reduction, gpu)),
        *portable.kernels(gpu),
    )
