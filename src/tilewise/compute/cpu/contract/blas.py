"""Large matrix products, handed to the very BLAS that NumPy uses."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.machine import AVX512, Machine
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import KernelFunction, Tables, bind
from tilewise.compute.cpu.native.numbers import scalar_of, stored_type
from tilewise.compute.cpu.native.values import Type
from tilewise.dtypes import DType
from tilewise.tables import Contraction
from tilewise.tables.gemm import as_gemm

LEAST_EXTENT = 512  # below this the packing kernel is faster
LEAST_FLOPS = 2e9  # for each thread; OpenBLAS's go on spinning for tens of milliseconds
_LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_SPELLINGS = (
    ("scipy_cblas_{}gemm64_", ctypes.c_int64),
    ("cblas_{}gemm64_", ctypes.c_int64),
    ("cblas_{}gemm$NEWLAPACK$ILP64", ctypes.c_int64),
    ("scipy_cblas_{}gemm", ctypes.c_int),
    ("cblas_{}gemm", ctypes.c_int),
)
_COLUMN_MAJOR, _TRANSPOSITIONS = 102, {"N": 111, "T": 112, "C": 113}


class Blas(NamedTuple):
    library: ctypes.CDLL
    spelling: str
    integer: type[ctypes.c_int64 | ctypes.c_int]
    controller: Any  # threadpoolctl's; None for a library whose threads cannot be set

    @property
    def name(self) -> str:
        return str(self.controller.internal_api) if self.controller else "accelerate"

    def gemm(self, letter: str) -> int:
        """The routine's address."""
        return _address(self.library, self.spelling.format(letter)) or 0


class _Plan(NamedTuple):
    """Three ``_Matrix`` rows follow it: the left factor, the right one and the result."""

    gemm: Address
    batch: Field
    m: Field
    n: Field
    k: Field
    accumulate: Field


class _Matrix(NamedTuple):
    input: Field
    transposition: Field
    leading: Field
    offset: Field  # in bytes, like the stride
    batch_stride: Field


class _ThreadCount:
    """A BLAS has one thread count for the process, so calls that want different ones take turns."""

    def __init__(self) -> None:
        self.reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.users = self.current = self.original = 0

    @contextmanager
    def set_to(self, controller: Any, threads: int) -> Iterator[None]:
        with self.changed:
            self.changed.wait_for(lambda: not self.users or self.current == threads)
            if not self.users:
                self.current, self.original = threads, controller and controller.num_threads
                if controller and self.original != threads:
                    controller.set_num_threads(threads)
            self.users += 1
        try:
            yield
        finally:
            with self.changed:
                self.users -= 1
                if not self.users and controller and self.original != threads:
                    controller.set_num_threads(self.original)
                self.changed.notify_all()


_thread_count = _ThreadCount()


@cache
def find_blas() -> Blas | None:
    controllers = ThreadpoolController().select(user_api="blas").lib_controllers
    libraries = [each.dynlib for each in controllers if "numpy" in each.filepath]
    with suppress(OSError, KeyError):
        # Except on Windows, looking a name up in NumPy's module searches what it is linked to.
        libraries.insert(0, ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__))
    for library in libraries:
        for spelling, integer in _SPELLINGS:
            name = spelling.format("d")
            if address := _address(library, name):
                owner = next((c for c in controllers if _address(c.dynlib, name) == address), None)
                # A library that is not recognised may be the unoptimised reference BLAS.
                if owner or "NEWLAPACK" in spelling:
                    return Blas(library, spelling, integer, owner)
    return None


def _address(library: ctypes.CDLL, name: str) -> int | None:
    return ctypes.cast(library[name], ctypes.c_void_p).value if hasattr(library, name) else None


def describe_blas() -> dict[str, Any]:
    blas = find_blas()
    if blas is None or blas.controller is None:
        return {"blas": blas and blas.name, "blas_version": None, "blas_threads": None}
    found = blas.controller
    return {
        "blas": blas.name,
        "blas_version": found.version,
        "blas_threads": found.num_threads,
    }


def prepare_blas(machine: Machine, table: Contraction, settings: Settings) -> Launch | str:
    dtype, gemm = table.dtype, as_gemm(table)
    if dtype.name not in _LETTERS:
        return f"BLAS has no routine for {dtype}"
    if isinstance(gemm, str):
        return gemm
    if min(gemm.m, gemm.n, gemm.k) < LEAST_EXTENT:
        return f"an extent of {gemm.m}×{gemm.n}×{gemm.k} is under {LEAST_EXTENT}"
    if settings.threads > 1 and table.flops < LEAST_FLOPS * gemm.batch * settings.threads:
        return "it is too short to make up for BLAS's threads spinning after it"
    if (blas := find_blas()) is None:
        return "NumPy is linked to no optimised BLAS that is recognised"
    if machine.unit == AVX512.unit and blas.name == "openblas":
        return "with AVX-512 the packing kernel is as fast as OpenBLAS, or faster"
    letter, size = _LETTERS[dtype.name], dtype.itemsize
    left, right = gemm.left, gemm.right
    plan = [*_Plan(blas.gemm(letter), *gemm[:4], table.accumulate)]
    for slot, trans, leading, stride in (left, right, (2, "N", *gemm[-2:])):
        offset = table.offsets[slot] * size
        plan += _Matrix(slot, _TRANSPOSITIONS[trans], leading, offset, stride * size)
    return bind(
        compiled(_call_gemm, dtype, f"i{8 * ctypes.sizeof(blas.integer)}"),
        plan,
        Tables(),
        inputs=2,
        nanoseconds=table.flops / 50,
        detail=f"{letter}gemm {left.trans}{right.trans}",
        guard=partial(_thread_count.set_to, blas.controller, settings.threads),
    )


def _call_gemm(dtype: DType, integer: str) -> Function:
    f = KernelFunction(2, [dtype])
    plan, rows = f.read(_Plan, f.header.plan), f.header.plan + 8 * len(_Plan._fields)
    matrices = [f.read(_Matrix, rows, row) for row in range(3)]
    bases = [*(matrix.input.equals(0).select(*f.inputs) for matrix in matrices[:2]), f.header.out]
    head = [f.constant(_COLUMN_MAJOR), *(matrix.transposition for matrix in matrices[:2])]
    head = [each.convert("trunc", "i32") for each in head]
    head += [size.convert("trunc", integer) for size in (plan.m, plan.n, plan.k)]
    alpha, beta = f.scalars[0], f.stack(dtype.itemsize)
    beta.store(f.constant(0, stored_type(dtype, 1)))
    beta.store(plan.accumulate.convert("sitofp", scalar_of(dtype)))
    if dtype.kind != "c":  # CBLAS takes only complex scalars by their address
        alpha, beta = (each.load(Type(scalar_of(dtype))) for each in (alpha, beta))
    with f.loop(0, plan.batch) as index:
        a, b, c = (
            (
                base + (each.offset + each.batch_stride * index),
                each.leading.convert("trunc", integer),
            )
            for base, each in zip(bases, matrices, strict=True)
        )
        f.call(plan.gemm, *head, alpha, *a, *b, beta, *c)
    return f
