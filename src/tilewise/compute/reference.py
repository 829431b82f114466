"""The three primitives in plain NumPy: slow, and the standard that other back ends are held to."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Buffer, Kernel, Launch, Settings
from tilewise.compute.host import HostMemory
from tilewise.dtypes import DType
from tilewise.tables import Contraction, GroupedContraction, Map, Reduction
from tilewise.tables.program import BITWISE, COMPARISONS, MATH, SHIFTS, slot_types

Values: TypeAlias = NDArray[Any]


def _complex(real: Values, imaginary: Values) -> Values:
    pairs = np.stack(np.broadcast_arrays(real, imaginary), axis=-1)
    return np.ascontiguousarray(pairs).view(f"c{2 * real.itemsize}")[..., 0]


OPERATIONS: dict[str, Callable[..., Values]] = {
    "neg": np.negative,
    "conj": np.conjugate,
    "abs": np.abs,
    "abs2": lambda x: x.real * x.real + x.imag * x.imag,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "complex": _complex,
    "quotient": lambda x, y: (x - np.fmod(x, y)) // y,
    **{op: getattr(np, op) for op in (*MATH, *COMPARISONS, *BITWISE, *SHIFTS)},
    **{op: getattr(np, op) for op in ("real", "imag", "where")},
    # Given one exponent for all, NumPy would take a square root for 0.5, which differs at -∞.
    "pow": lambda x, y: np.power(*map(np.array, np.broadcast_arrays(x, y))),
}
_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def _view(buffer: Buffer, dtype: DType, offset: Any, extents: Any, strides: Any) -> Values:
    """A strided window on a buffer; NumPy checks that it lies within."""
    size = dtype.itemsize
    steps = [int(stride) * size for stride in strides]
    # NumPy checks the bounds of every buffer but an empty one.
    assert buffer.nbytes or not all(extents), "a table reads a tensor that has no memory"
    return np.ndarray(tuple(extents), dtype, buffer.memory, int(offset) * size, steps)


def _evaluate(
    table: Map | Reduction, box: int, inputs: Sequence[Buffer], scalars: Sequence[Any]
) -> Values:
    extents, types = table.extents[box], slot_types(table.program, "input")
    values: list[Values] = []
    for op, dtype, args in table.program:
        if op == "input":
            slot = args[0]
            offsets, strides = table.inputs[slot]
            values.append(_view(inputs[slot], types[slot], offsets[box], extents, strides[box]))
        elif op in ("scalar", "zero"):
            values.append(np.full(1, scalars[args[0]] if args else 0, dtype))
        elif op == "constant":
            values.append(np.full(1, args[0], dtype))
        elif op == "cast":
            value = values[args[0]]
            drops_imaginary = value.dtype.kind == "c" and dtype.kind not in "bc"
            values.append((value.real if drops_imaginary else value).astype(dtype))
        else:
            values.append(OPERATIONS[op](*(values[arg] for arg in args)))
    return np.broadcast_to(values[-1], tuple(extents))


def _map(table: Map, out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any]) -> None:
    dtype, (offsets, strides) = table.program[-1].dtype, table.out
    for box, extents in enumerate(table.extents):
        target = _view(out, dtype, offsets[box], extents, strides[box])
        target[...] = _evaluate(table, box, inputs, scalars)


def _reduce(
    table: Reduction, out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any]
) -> None:
    dtype, (offsets, strides), kept = table.program[-1].dtype, table.out, table.kept
    reducer, axes = _REDUCERS[table.op], tuple(range(kept, table.extents.shape[1]))
    for start, stop in zip(table.first[:-1], table.first[1:], strict=True):
        boxes = (_evaluate(table, box, inputs, scalars) for box in range(start, stop))
        target = _view(
            out, dtype, offsets[start], table.extents[start, :kept], strides[start, :kept]
        )
        target[...] = reduce(reducer, (reducer.reduce(box, axes, dtype) for box in boxes))


def _multiply(table: Contraction | GroupedContraction, a: Values, b: Values) -> Values:
    a, b = a.astype(table.out_dtype), b.astype(table.out_dtype)
    product: Values = (a.conj() if table.conj_a else a) @ (b.conj() if table.conj_b else b)
    return product


def _contract(
    table: Contraction, out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any]
) -> None:
    def tensor(slot: int, buffer: Buffer, dtype: DType, dims: Sequence[Any]) -> Values:
        extents, strides = [d.extent for d in dims], [d[1 + slot] for d in dims]
        return _view(buffer, dtype, table.offsets[slot], extents, strides)

    batch, m, n, k = table.sizes
    a = tensor(0, inputs[0], table.dtype, table.batch + table.m + table.k).reshape(batch, m, k)
    b = tensor(1, inputs[1], table.dtype, table.batch + table.k + table.n).reshape(batch, k, n)
    c = tensor(2, out, table.out_dtype, table.batch + table.m + table.n)
    _store(table, c, scalars[0], _multiply(table, a, b).reshape(c.shape))


def _contract_groups(
    table: GroupedContraction, out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any]
) -> None:
    def product(pair: int) -> Values:
        a = _view(inputs[0], table.dtype, *(column[table.pair_a[pair]] for column in table.a))
        b = _view(inputs[1], table.dtype, *(column[table.pair_b[pair]] for column in table.b))
        return _multiply(table, a, b)

    for output, (start, stop) in enumerate(zip(table.first[:-1], table.first[1:], strict=True)):
        c = _view(out, table.out_dtype, *(column[output] for column in table.c))
        _store(table, c, scalars[0], reduce(np.add, map(product, range(start, stop))))


def _store(table: Contraction | GroupedContraction, c: Values, alpha: Any, total: Values) -> None:
    scaled = total if alpha == 1 else alpha * total
    c[...] = c + scaled if table.accumulate else scaled


def _prepare(function: Callable[..., None], table: Any, settings: Settings) -> Launch:
    def run(out: Buffer, inputs: Sequence[Buffer], scalars: Sequence[Any], _: Buffer) -> None:
        with np.errstate(all="ignore"):
            function(table, out, inputs, scalars)

    return Launch(run)


class ReferenceBackend(HostMemory):
    device = "reference"
    kernels: Sequence[Kernel] = (
        Kernel("numpy contract", Contraction, partial(_prepare, _contract)),
        Kernel("numpy grouped contract", GroupedContraction, partial(_prepare, _contract_groups)),
        Kernel("numpy map", Map, partial(_prepare, _map)),
        Kernel("numpy reduce", Reduction, partial(_prepare, _reduce)),
    )

    def describe(self) -> dict[str, Any]:
        return {"device": self.device, "numpy": np.__version__}
