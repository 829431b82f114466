"""Calls from kernels into the C library's mathematics, a register at a time where it can."""

import ctypes
import platform
import re
import sys
from functools import cache

import llvmlite.binding as llvm

from tilewise.compute.cpu.native.host import has_feature
from tilewise.compute.cpu.native.values import Type, Value
from tilewise.errors import CompileError

_INTRINSICS = ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")
# Their vector forms may be an ulp off where users expect no error, as in log10(1000) or 3.0 ** 3.
_SCALAR_ONLY = ("pow", "cbrt", "hypot", "exp2", "log2", "log10")
# The x86 vector function ABI: a processor's feature, its letter in a name, and a register's bits.
_VECTOR_ABIS = (("avx512dq", "e", 512), ("avx2", "d", 256), ("sse2", "b", 128))


def call_math(name: str, *args: Value) -> Value:
    """The C function ``name`` of each lane.

    Vectors of every length go through the same routine, so that an element's bits do not depend
    on where in a row it lies.
    """
    if name in _INTRINSICS:
        return args[0].apply(name, *args[1:])
    code, (scalar, lanes) = args[0].code, args[0].type
    symbol, width = _routine(name, scalar, len(args))
    piece = Type(scalar, width)
    signature = ", ".join([str(piece)] * len(args))
    code.declarations[f"declare {piece} @{symbol}({signature}) nounwind readnone willreturn"] = None
    result = args[0]
    for start in range(0, lanes, width or 1):
        if width:
            parts = [x.shuffle([min(start + n, lanes - 1) for n in range(width)]) for x in args]
        else:
            parts = [code.emit(piece, f"extractelement {x}, i32 {start}") for x in args]
        value = code.emit(piece, f"call {piece} @{symbol}({', '.join(map(str, parts))})")
        value = value.shuffle([n % width for n in range(lanes)]) if width else value.splat(lanes)
        result = result.shuffle([n + lanes * (n >= start) for n in range(lanes)], value)
    return result


def link(code: bytes) -> None:
    """Tell LLVM the address of each routine that an object file calls."""
    for symbol in map(bytes.decode, re.findall(rb"tilewise\.libm\.(\w+)\0", code)):
        library = _vector_library() if symbol.startswith("_ZGV") else _scalar_library()
        address = ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value
        llvm.add_symbol(f"tilewise.libm.{symbol}", address)


@cache
def edition() -> tuple[object, ...]:
    """What decides which routines there are."""
    return platform.libc_ver(), _vector_library() is not None


@cache
def _routine(name: str, scalar: str, arity: int) -> tuple[str, int]:
    """A symbol that kernels can call, and its lanes; 0 if it takes plain numbers."""
    plain = name + "f" * (scalar == "float")
    # Windows defines hypotf in a header, and exports only _hypotf.
    candidates = [(_scalar_library(), symbol, 0) for symbol in (plain, f"_{plain}")]
    abi = next((abi for abi in _VECTOR_ABIS if has_feature(abi[0])), None)
    if abi and name not in _SCALAR_ONLY and (library := _vector_library()):
        width = abi[2] // Type(scalar).bits
        candidates.insert(0, (library, f"_ZGV{abi[1]}N{width}{'v' * arity}_{plain}", width))
    for library, symbol, width in candidates:
        if hasattr(library, symbol):
            # Under a name of our own, LLVM neither folds the call nor swaps it for another.
            return f"tilewise.libm.{symbol}", width
    raise CompileError(f"this system's C library has no {plain}")


@cache
def _scalar_library() -> ctypes.CDLL:
    names = {"win32": "ucrtbase", "linux": "libm.so.6"}
    return _opened(names.get(sys.platform)) or ctypes.CDLL(None)


@cache
def _vector_library() -> ctypes.CDLL | None:
    """The GNU C library's vector functions."""
    return _opened("libmvec.so.1")


def _opened(name: str | None) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None
