"""A tilewise back end on PyTorch's CPU tensors, which it treats as a device's memory.

It is written to be read: each box and each pair of tiles costs a few PyTorch calls.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tilewise import BackendUnavailableError, TooLargeError
from tilewise.compute import (
    Buffer,
    Contraction,
    GroupedContraction,
    HostMemory,
    Kernel,
    Launch,
    Map,
    Reduction,
    Settings,
)

Product = Contraction | GroupedContraction
Multiply = Callable[[Tensor, Tensor], Tensor]

# PyTorch stores and converts these, but has little arithmetic for them. Sums and products wrap
# round to the same bits in the signed type.
SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
# Every other operation has PyTorch's own name.
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "conj": torch.conj_physical,
    "imag": lambda x: x.imag.resolve_neg(),
    "abs2": lambda x: x.real * x.real + x.imag * x.imag if x.is_complex() else x * x,
    "equal": torch.eq,
    "rint": torch.round,
    "quotient": partial(torch.div, rounding_mode="trunc"),
}


def torch_type(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def signed(x: Tensor) -> Tensor:
    return x.view(SIGNED[x.dtype]) if x.dtype in SIGNED else x


def constant(value: Any, dtype: np.dtype[Any]) -> Tensor:
    return torch.tensor(np.asarray(value, dtype).item(), dtype=torch_type(dtype))


class Box(NamedTuple):
    """Strided elements of a buffer. PyTorch has no negative strides, so those axes are flipped."""

    view: Tensor
    flipped: list[int]

    def read(self) -> Tensor:
        return self._flip(self.view)

    def write(self, values: Tensor) -> None:
        signed(self.view).copy_(self._flip(signed(values).expand(self.view.shape)))

    def _flip(self, x: Tensor) -> Tensor:
        return signed(x).flip(self.flipped).view(x.dtype) if self.flipped else x


def box(buffer: Buffer, dtype: np.dtype[Any], offset: Any, extents: Any, strides: Any) -> Box:
    flat = buffer.memory[: buffer.nbytes - buffer.nbytes % dtype.itemsize].view(torch_type(dtype))
    flipped = [axis for axis, stride in enumerate(strides) if stride < 0]
    lowest = offset + sum((extents[axis] - 1) * strides[axis] for axis in flipped)
    # as_strided counts from the start of the allocation, of which a buffer may be a part.
    start = flat.storage_offset() + int(lowest)
    return Box(flat.as_strided(list(extents), [abs(s) for s in strides], start), flipped)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.is_complex() and not dtype.is_complex:
        x = x != 0 if dtype == torch.bool else x.real
    if x.dtype == torch.float64 and dtype == torch.float16:
        # PyTorch goes through float32, and so rounds twice. Rounding to odd makes that harmless.
        bits, dropped = x.view(torch.int64), (1 << 29) - 1
        x = ((bits | ((bits & dropped) + dropped)) & ~dropped).view(torch.float64)
    return x.to(dtype)


def cube_root(x: Tensor) -> Tensor:
    root = x.abs().pow(1 / 3).copysign(x)
    return root - ((root - x / root / root) / 3).nan_to_num(0)  # one step of Newton's method


def fmod(x: Tensor, y: Tensor) -> Tensor:
    """In steps, since PyTorch's own gives NaN where ``x / y`` overflows."""
    step = 2.0 ** (700 if x.dtype == torch.float64 else 100)
    return reduce(torch.fmod, (y * step * step, y * step, y), x)


def operate(op: str, args: list[Tensor]) -> Tensor:
    """One operation; unsigned results come in the signed type."""
    unsigned, (x, *others) = args[0].dtype in SIGNED, map(signed, args)
    if op in ("cbrt", "fmod"):
        return cube_root(x) if op == "cbrt" else fmod(x, *others)
    if op == "abs" and not args[0].dtype.is_signed:
        return x
    if unsigned and op in ("less", "less_equal"):
        top = torch.iinfo(x.dtype).min
        x, others = x ^ top, [others[0] ^ top]
    if unsigned and op == "bitwise_right_shift":
        return x >> others[0] & ~(torch.iinfo(x.dtype).min >> others[0] << 1)
    return (OPERATIONS.get(op) or getattr(torch, op))(x, *others)


def evaluate(table: Map | Reduction, n: int, inputs: Sequence[Buffer], scalars: Any) -> Tensor:
    """The table's program on its box ``n``."""
    extents = table.extents[n].tolist()
    values: list[Tensor] = []
    for op, dtype, args in table.program:
        if op == "input":
            offsets, strides = table.inputs[args[0]]
            value = box(inputs[args[0]], dtype, offsets[n], extents, strides[n]).read()
        elif op in ("scalar", "zero"):
            value = constant(scalars[args[0]] if op == "scalar" else 0, dtype)
        elif op == "constant":
            value = constant(args[0], dtype)
        elif op == "cast":
            value = cast(values[args[0]], torch_type(dtype))
        else:
            value = operate(op, [values[arg] for arg in args])
            value = value.view(torch_type(dtype)) if dtype.kind == "u" else value
        values.append(value)
    return values[-1].expand(extents)


def run_map(table: Map, out: Buffer, inputs: Sequence[Buffer], scalars: Any, _: Buffer) -> None:
    dtype, (offsets, strides) = table.program[-1].dtype, table.out
    for n, extents in enumerate(table.extents):
        box(out, dtype, offsets[n], extents, strides[n]).write(evaluate(table, n, inputs, scalars))


def fold(op: str, terms: Tensor) -> Tensor:
    """Reduce the last axis, in the terms' own type."""
    x = signed(terms)
    if op in ("sum", "prod"):
        return (torch.sum if op == "sum" else torch.prod)(x, -1, dtype=x.dtype)
    extreme = torch.amin if op == "min" else torch.amax
    if terms.dtype in SIGNED:
        # With the top bit inverted, signed numbers have the order of the unsigned ones.
        top = torch.iinfo(x.dtype).min
        return extreme(x ^ top, -1) ^ top
    return extreme(x, -1)


def run_reduction(
    table: Reduction, out: Buffer, inputs: Sequence[Buffer], scalars: Any, _: Buffer
) -> None:
    dtype, (offsets, strides), kept = table.program[-1].dtype, table.out, table.kept
    for start, stop in pairwise(table.first):
        rows = [evaluate(table, n, inputs, scalars).flatten(kept) for n in range(start, stop)]
        target = box(out, dtype, offsets[start], table.extents[start, :kept], strides[start, :kept])
        target.write(fold(table.op, torch.cat(rows, -1)))


def store_sum(
    table: Product, multiply: Multiply, pairs: list[tuple[Tensor, Tensor]], alpha: Any, c: Box
) -> None:
    """``c = α Σ a @ b`` over pairs of stacks of matrices, added to ``c`` if the table says so."""

    def operand(x: Tensor, conjugated: bool) -> Tensor:
        x = signed(x.to(torch_type(table.out_dtype)))
        return x.conj() if conjugated else x

    products = (multiply(operand(a, table.conj_a), operand(b, table.conj_b)) for a, b in pairs)
    total = reduce(torch.add, products).reshape(c.view.shape)
    if alpha != 1:
        total = total * signed(constant(alpha, table.out_dtype))
    c.write(signed(c.read()) + total if table.accumulate else total)


def run_contraction(
    table: Contraction,
    multiply: Multiply,
    out: Buffer,
    inputs: Sequence[Buffer],
    scalars: Any,
    _: Buffer,
) -> None:
    def tensor(slot: int, buffer: Buffer, dtype: np.dtype[Any], dims: Sequence[Any]) -> Box:
        extents, strides = [d.extent for d in dims], [(d.a, d.b, d.c)[slot] for d in dims]
        return box(buffer, dtype, table.offsets[slot], extents, strides)

    batch, m, n, k = table.sizes
    a = tensor(0, inputs[0], table.dtype, table.batch + table.m + table.k).read()
    b = tensor(1, inputs[1], table.dtype, table.batch + table.k + table.n).read()
    c = tensor(2, out, table.out_dtype, table.batch + table.m + table.n)
    store_sum(table, multiply, [(a.reshape(batch, m, k), b.reshape(batch, k, n))], scalars[0], c)


def run_grouped(
    table: GroupedContraction,
    multiply: Multiply,
    out: Buffer,
    inputs: Sequence[Buffer],
    scalars: Any,
    _: Buffer,
) -> None:
    a = [box(inputs[0], table.dtype, *stack).read() for stack in zip(*table.a, strict=True)]
    b = [box(inputs[1], table.dtype, *stack).read() for stack in zip(*table.b, strict=True)]
    for stack, span in zip(zip(*table.c, strict=True), pairwise(table.first), strict=True):
        pairs = [(a[table.pair_a[p]], b[table.pair_b[p]]) for p in range(*span)]
        store_sum(table, multiply, pairs, scalars[0], box(out, table.out_dtype, *stack))


def prepare_boxes(run: Callable[..., None], table: Map | Reduction, _: Settings) -> Launch:
    return Launch(partial(run, table), f"{len(table.extents)} boxes")


def prepare_bmm(run: Callable[..., None], table: Product, _: Settings) -> Launch | str:
    if table.dtype.kind == "b":
        return "torch.bmm has no kernel for booleans"
    return Launch(partial(run, table, torch.bmm))


def prepare_counting(run: Callable[..., None], table: Product, _: Settings) -> Launch | str:
    if table.dtype.kind != "b":
        return "it is for booleans only"
    return Launch(partial(run, table, lambda a, b: torch.bmm(a.float(), b.float()) > 0))


class TorchBackend:
    """The device "torch". The class is its own opener: tilewise calls it with the number."""

    device = "torch"
    on_host = False  # its buffers hold tensors, not NumPy arrays
    capacity = HostMemory().capacity
    kernels = (
        Kernel("bmm", Contraction, partial(prepare_bmm, run_contraction)),
        Kernel("counting", Contraction, partial(prepare_counting, run_contraction)),
        Kernel("grouped bmm", GroupedContraction, partial(prepare_bmm, run_grouped)),
        Kernel("grouped counting", GroupedContraction, partial(prepare_counting, run_grouped)),
        Kernel("map", Map, partial(prepare_boxes, run_map)),
        Kernel("reduce", Reduction, partial(prepare_boxes, run_reduction)),
    )

    def __init__(self, ordinal: int) -> None:
        if ordinal:
            raise BackendUnavailableError(f'there is no device "torch:{ordinal}", only "torch"')

    def allocate(self, nbytes: int) -> Buffer:
        refusal = f"cannot allocate {nbytes:,} bytes on torch, which has {self.capacity:,}"
        if nbytes > self.capacity:
            raise TooLargeError(refusal)
        try:
            memory = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        except RuntimeError as error:
            raise TooLargeError(refusal) from error
        return Buffer(memory, memory.data_ptr(), nbytes)

    def upload(self, data: NDArray[np.uint8]) -> Buffer:
        buffer = self.allocate(data.nbytes)
        buffer.memory.numpy()[:] = data
        return buffer

    def download(self, buffer: Buffer) -> NDArray[np.uint8]:
        return np.array(buffer.memory.numpy())

    def synchronize(self) -> None:
        """PyTorch's CPU calls end before they return, so nothing is ever queued."""

    def describe(self) -> dict[str, Any]:
        return {"device": self.device, "torch": str(torch.__version__)}
