"""Users' own kernels, compiled and loaded once."""

import re
from collections.abc import Sequence
from ctypes import c_void_p
from typing import TYPE_CHECKING

from tilewise.compute.cuda import driver
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import compile_source
from tilewise.compute.cuda.named import card_named
from tilewise.compute.once import Once
from tilewise.errors import CompileError, DeviceError, InvalidError
from tilewise.structure.axis import as_integer

if TYPE_CHECKING:
    from tilewise.compute.cuda.device import CudaBackend

_MOST_THREADS = 1024


class Function:
    """A kernel on one card, as ``function`` makes it. A ``Stream`` launches it.

    Attributes:
        name: The kernel's name in its source.
        device: The card.

    Examples:
        >>> kernel = tw.compute.cuda.function("__global__ void f(double* x) { *x = 1; }", "f")
        >>> kernel.resident_blocks(32) > 0
        True
    """

    def __init__(self, backend: "CudaBackend", module: c_void_p, name: str, symbol: str) -> None:
        self.name, self.device = name, backend.device
        self._backend = backend
        self._handle = driver.find_function(module, symbol, backend.card)
        self._sizes = driver.parameter_sizes(self._handle)

    def resident_blocks(self, threads: int, shared: int = 0) -> int:
        """Return how many blocks the card runs at once, and so may run ``together``.

        Args:
            threads: The threads of a block.
            shared: The bytes of dynamic shared memory of a block.
        """
        if not 0 < (threads := as_integer(threads, "threads")) <= _MOST_THREADS:
            raise InvalidError(f"a block has from 1 to {_MOST_THREADS:,} threads, not {threads}")
        shared = as_shared(shared, self._backend.card)
        each = self._backend.context.run(driver.resident_blocks, self._handle, threads, shared)
        return each * self._backend.card.multiprocessors

    def __repr__(self) -> str:
        return f"<CUDA function {self.name} on {self.device}>"


_modules: Once[tuple[str, bytes], c_void_p] = Once()
_functions: Once[tuple[str, bytes, str], Function] = Once()


def function(
    source: str, name: str, options: Sequence[str] = (), *, device: str = "cuda"
) -> Function:
    """Compile and load a kernel. A source is compiled once for each full set of options.

    Args:
        source: CUDA C++.
        name: The name of a ``__global__`` function that is no template and is in no namespace.
        options: Options for NVRTC, such as ``"--fmad=false"``. They override the defaults, which
            round ``/`` and ``sqrt`` exactly, keep subnormal numbers and allow FMA.
        device: The card, such as ``"cuda"`` or ``"cuda:1"``.

    Examples:
        >>> tw.compute.cuda.function("__global__ void f(double* x) { *x = 1; }", "f").name
        'f'
    """
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise InvalidError(f"a kernel's name is an identifier, not {name!r}")
    backend = card_named(device)
    cubin = compile_source(source, options, architecture=backend.card.architecture)

    def load() -> Function:
        symbol = _symbol_of(name, cubin)
        try:
            module = _modules.get((backend.device, cubin), lambda: driver.load_module(cubin))
        except DeviceError as error:
            if type(error) is not DeviceError:
                raise
            raise CompileError(f"{name} does not load on {backend.device}: {error}") from error
        return Function(backend, module, name, symbol)

    return _functions.get((backend.device, cubin, name), lambda: backend.context.run(load))


def as_shared(given: int, card: Card) -> int:
    """A user's count of the bytes of dynamic shared memory."""
    if not 0 <= (nbytes := as_integer(given, "shared")) <= card.shared_per_block:
        raise InvalidError(f"shared must be from 0 to {card.shared_per_block:,} bytes, not {given}")
    return nbytes


def _symbol_of(name: str, cubin: bytes) -> str:
    """The name in the machine code, which is mangled unless the kernel is ``extern "C"``."""
    pattern = rf"\.nv\.info\.({name}|_Z{len(name)}{name}\w*)\0".encode()
    found = sorted({symbol.decode() for symbol in re.findall(pattern, cubin)})
    if name not in found and len(found) != 1:
        problem = "several kernels" if found else "no __global__ function"
        raise InvalidError(f'the source has {problem} named "{name}" outside any namespace')
    return name if name in found else found[0]
