"""The CPU back end: BLAS, and kernels that LLVM compiles for the host's vector unit."""

from tilewise.compute.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
