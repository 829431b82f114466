"""The CUDA kernels, in the order in which they are offered a table."""

from tilewise.compute.backend import Kernel
from tilewise.compute.cuda import contract
from tilewise.compute.cuda.gpu import Gpu


def kernels(gpu: Gpu) -> tuple[Kernel, ...]:
    return (*contract.kernels(gpu),)
