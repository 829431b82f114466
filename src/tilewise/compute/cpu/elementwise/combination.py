"""A real linear combination of any number of contiguous vectors, in one pass and with no plan."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cache

from tilewise.compute.backend import Buffer
from tilewise.compute.cpu.machine import host_machine
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.values import I64, POINTER, Type

_TERM = struct.Struct("dq").pack  # a weight and an address


def combine(out: Buffer, weights: Sequence[float], vectors: Sequence[Buffer]) -> None:
    """``out = Σ weight·vector`` in double precision, added from left to right."""
    terms = b"".join([_TERM(w, x.address) for w, x in zip(weights, vectors, strict=True)])
    _loaded()(out.address, out.nbytes, terms, len(terms))


@cache
def _loaded() -> Callable[[int, int, bytes, int], None]:
    types = ctypes.c_void_p, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64
    return ctypes.CFUNCTYPE(None, *types)(compiled(_combination, host_machine().vector_bytes // 2))


def _combination(lanes: int) -> Function:
    f = Function(POINTER, I64, POINTER, I64)
    (out, nbytes, terms, term_bytes), done = f.args, f.variable(0)
    for width in lanes, 1:
        vector = Type("double", width)
        with f.steps(done, nbytes, 8 * width) as start:
            total = f.variable(f.constant(-0.0, vector))
            with f.loop(0, term_bytes, 16) as term:
                weight = (terms + term).load(Type("double")).splat(width)
                total.add(weight * ((terms + term + 8).load(POINTER) + start).load(vector))
            (out + start).store(total)
    return f
