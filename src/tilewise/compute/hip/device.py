"""The back end of one card, on those calls of CuPy that its CUDA and ROCm builds share.

So the same class also runs on an NVIDIA card, which is how it is tested. All its work goes to the
default stream.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any

import cupy
import numpy as np
from cupy.cuda import compiler, driver, function, runtime

from tilewise.compute.backend import Buffer, HostBytes, host_bytes
from tilewise.compute.cache import cached
from tilewise.compute.cuda import portable
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import Code
from tilewise.compute.cuda.contract.route import PORTABLE
from tilewise.compute.cuda.gpu import Grid, Launcher
from tilewise.compute.cuda.sparse import GpuKernels
from tilewise.compute.hip.source import whole_source
from tilewise.errors import (
    AllocationError,
    BackendUnavailableError,
    CompileError,
    DeviceError,
    TooLargeError,
)

_OPTIONS = ("-std=c++17",)
_MOST_THREADS = 2**32 - 1  # in one launch on an AMD card
_LDS_BYTES = 64 << 10  # of shared memory in a block there
_PARAMETER_ALIGNMENT = 16


class HipBackend:
    on_host = False

    def __init__(self, ordinal: int, kind: str = "hip") -> None:
        self.device = f"{kind}:{ordinal}" if ordinal else kind
        try:
            if ordinal >= (count := runtime.getDeviceCount()):
                raise BackendUnavailableError(f"{self.device} names no card; there are {count}")
            facts = runtime.getDeviceProperties(ordinal)
        except runtime.CUDARuntimeError as error:
            raise BackendUnavailableError(f"{self.device} is not usable: {error}") from error
        self.ordinal, self.capacity = ordinal, int(facts["totalGlobalMem"])
        sizes = facts["multiProcessorCount"], _LDS_BYTES, _LDS_BYTES, facts["l2CacheSize"]
        self.card = Card(facts["name"].decode(), PORTABLE, *sizes)
        self._target = facts.get("gcnArchName", b"").decode() or "{major}.{minor}".format(**facts)
        self._functions: dict[Code, Any] = {}
        self.kernels, self.sparse = portable.kernels(self), GpuKernels(self)

    def allocate(self, nbytes: int) -> Buffer:
        with self.library_calls():
            try:
                if nbytes > self.capacity:
                    raise MemoryError
                memory = cupy.empty(nbytes, np.uint8)
            except MemoryError as error:
                free, total = runtime.memGetInfo()
                raise AllocationError(
                    f"cannot allocate {nbytes:,} bytes on {self.device}: "
                    f"{free:,} of {total:,} are free"
                ) from error
        return Buffer(memory, memory.data.ptr, nbytes)

    def upload(self, data: HostBytes) -> Buffer:
        buffer = self.allocate(data.nbytes)
        self._copy(buffer.address, data.ctypes.data, data.nbytes, runtime.memcpyHostToDevice)
        return buffer

    def download(self, buffer: Buffer) -> HostBytes:
        data = host_bytes(buffer.nbytes)
        self._copy(data.ctypes.data, buffer.address, data.nbytes, runtime.memcpyDeviceToHost)
        return data

    def synchronize(self) -> None:
        with self.library_calls():
            cupy.cuda.Stream.null.synchronize()

    def describe(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "name": self.card.name,
            "architecture": self._target,
            "multiprocessors": self.card.multiprocessors,
            "memory_bytes": self.capacity,
            "runtime": runtime.runtimeGetVersion(),
            "cupy": cupy.__version__,
        }

    def launcher(self, code: Code, grid: Grid, signature: Sequence[str]) -> Launcher:
        blocks = grid.blocks if isinstance(grid.blocks, tuple) else (grid.blocks,)
        if blocks[0] * grid.threads > _MOST_THREADS:
            raise TooLargeError(
                f"{blocks[0]:,} blocks are too many for one launch on {self.device}"
            )
        if code not in self._functions:
            self._functions[code] = self._load(code)
        kernel, formats = self._functions[code], [struct.Struct(each) for each in signature]
        counts = (len(each.unpack(bytes(each.size))) for each in formats)
        shares = [slice(*ends) for ends in pairwise(accumulate(counts, initial=0))]

        def launch(*arguments: Any) -> None:
            packed = (f.pack(*arguments[share]) for f, share in zip(formats, shares, strict=True))
            with self.library_calls():
                kernel(blocks, (grid.threads,), tuple(map(_by_value, packed)), grid.shared)

        return launch

    def _load(self, code: Code) -> Any:
        # Not through ``RawModule``, which makes the compiler flush subnormal numbers to zero.
        source, module = whole_source(code), function.Module()
        key = repr((self._target, cupy.cuda.nvrtc.getVersion(), runtime.driverGetVersion(), source))
        with self.library_calls():
            try:
                image = cached(
                    "hip", key, lambda: compiler.compile_using_nvrtc(source, _OPTIONS)[0]
                )
            except compiler.CompileException as error:
                raise CompileError(f"a variant of {code.file} did not compile:\n{error}") from error
            module.load(image)
            kernel = module.get_function(code.entry)
            if not runtime.is_hip:  # NVIDIA's cards grant over 48 KiB only on request
                limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                static = driver.funcGetAttribute(
                    driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel.ptr
                )
                driver.funcSetAttribute(kernel.ptr, limit, _LDS_BYTES - static)
        return kernel

    def _copy(self, target: int, source: int, nbytes: int, direction: int) -> None:
        if nbytes:
            with self.library_calls():
                runtime.memcpy(target, source, nbytes, direction)

    @contextmanager
    def library_calls(self) -> Iterator[None]:
        """A block in which CuPy works on this card, in order with our own work."""
        try:
            with cupy.cuda.Device(self.ordinal), cupy.cuda.Stream.null:
                yield
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            raise DeviceError(f"{self.device} failed: {error}") from error


def _by_value(packed: bytes) -> Any:
    """CuPy passes an array of one element as that element; the padding stands for a struct's."""
    padded = packed + bytes(-len(packed) % _PARAMETER_ALIGNMENT)
    return np.frombuffer(padded, [("bytes", np.uint8, len(padded))])
