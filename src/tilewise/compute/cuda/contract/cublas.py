"""cuBLAS's GEMM, through CuPy's bindings and a handle of our own."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tilewise.compute.backend import Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.contract.route import PORTABLE
from tilewise.compute.cuda.gpu import Gpu
from tilewise.dtypes import FLOAT64, TUNED, DType, is_bfloat16, real_type
from tilewise.errors import BackendUnavailableError, DeviceError, LaunchError
from tilewise.tables import Contraction
from tilewise.tables.gemm import Gemm

# Members of cudaDataType_t, cublasOperation_t, cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
_OPERATIONS = {"N": 0, "T": 1, "C": 2}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_DEFAULT_ALGORITHM = -1
_NO_REDUCED_PRECISION_SUMS = 16

# multiply(c, a, b, alpha), with the addresses of the tensors' first elements, and a scalar of the
# sums' type.
Multiply = Callable[[int, int, int, Any], None]


class _Handle:
    """A handle for one stream, since streams that share one need not repeat their bits.

    The settings of CuPy's own handle are the user's to change.
    """

    def __init__(self, stream: int) -> None:
        self._stream = stream
        try:
            import cupy
            from cupy_backends.cuda.libs import cublas
        except (ImportError, RuntimeError) as error:
            raise BackendUnavailableError(f"cuBLAS cannot be loaded: {error}") from error
        self._cuda, self._library, self._lock = cupy.cuda, cublas, threading.Lock()
        try:
            self._handle = cublas.create()
            cublas.setMathMode(self._handle, _NO_REDUCED_PRECISION_SUMS)
        except cublas.CUBLASError as error:
            raise DeviceError(f"cuBLAS failed to start: {error}") from error

    def call(self, name: str, *arguments: int) -> None:
        function = getattr(self._library, name)
        try:
            with self._lock:
                # The bindings queue on CuPy's current stream, which a side queue sets to its own.
                if self._cuda.get_current_stream().ptr == self._stream:
                    function(self._handle, *arguments)
                else:
                    with self._cuda.Stream.null:
                        function(self._handle, *arguments)
        except self._library.CUBLASError as error:
            raise LaunchError(f"cuBLAS failed in {name}: {error}") from error


_handles: WeakKeyDictionary[Gpu, dict[int, _Handle]] = WeakKeyDictionary()


def refusal(card: Card, dtype: DType) -> str | None:
    """Why cuBLAS cannot multiply this type on this card, if it cannot."""
    if card.capability == PORTABLE:
        return "cuBLAS is not portable"
    if dtype.name not in _TYPES or (is_bfloat16(dtype) and card.capability < (8, 0)):
        return f"cuBLAS has no {dtype.name} product on this card"
    return None


def uses_tf32(card: Card, dtype: DType, settings: Settings) -> bool:
    single = dtype in TUNED and real_type(dtype) != FLOAT64
    return settings.tf32 and single and card.capability >= (8, 0)


def bind(gpu: Gpu, gemm: Gemm, table: Contraction, settings: Settings) -> Multiply:
    dtype, sum_dtype, accumulate = table.dtype, table.sum_dtype, table.accumulate
    kind, out_kind = _TYPES[dtype.name], _TYPES[table.out_dtype.name]
    if real_type(dtype) == FLOAT64:
        compute = _COMPUTE_64F
    else:
        compute = _COMPUTE_TF32 if uses_tf32(gpu.card, dtype, settings) else _COMPUTE_32F
    left, right = gemm.left, gemm.right
    shape = (_OPERATIONS[left.trans], _OPERATIONS[right.trans], gemm.m, gemm.n, gemm.k)
    of_left: tuple[int, ...] = (kind, left.leading)
    of_right: tuple[int, ...] = (kind, right.leading)
    of_c: tuple[int, ...] = (out_kind, gemm.c_leading)
    name = "gemmEx"
    if gemm.batch > 1:
        name = "gemmStridedBatchedEx"
        of_left += (left.batch_stride,)
        of_right += (right.batch_stride,)
        of_c += (gemm.c_batch_stride, gemm.batch)

    handles, size = _handles.setdefault(gpu, {}), sum_dtype.itemsize
    beta, pair = np.array(accumulate, sum_dtype).tobytes(), ctypes.c_char * (2 * size)

    def multiply(c: int, a: int, b: int, alpha: Any) -> None:
        if (handle := handles.get(stream := gpu.stream)) is None:
            handle = handles.setdefault(stream, _Handle(stream))
        scalars = pair.from_buffer_copy(alpha.tobytes() + beta)
        at = ctypes.addressof(scalars)
        first, second = (b, a) if left.slot else (a, b)
        operands = (at, first, *of_left, second, *of_right, at + size, c, *of_c)
        handle.call(name, *shape, *operands, compute, _DEFAULT_ALGORITHM)

    return multiply
