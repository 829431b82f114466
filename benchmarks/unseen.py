"""Contractions that nobody tuned: seeded families, held against the roof and the peers."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice, product

import torch

import tilewise as tw
from benchmarks.dense import einsum_calls, operands, prepare, set_roof
from benchmarks.families import LAYERS, Shape, gate_shapes, matrix_shapes, random_shapes
from benchmarks.machine import HALVES, TUNED, Machine
from benchmarks.race import race
from benchmarks.results import OURS, Aim, Case, Row

# Targets and goals on a GPU, as shares of the roof.
_RANDOM = {
    "float64": (0.62, 0.8),
    "float32": (0.62, 0.8),
    "complex128": (0.68, 0.88),
    "complex64": (0.85, 1.2),
}
_GATES, _HALF = (0.8, 0.95), (0.45, 0.7)
_WORST = Aim("peer", "worst", 0.95)
_SIDES = ((1000, 1000), (3001, 2001), (100_000, 30), (30, 100_000))
_MOST_AXES = 24  # that PyTorch is sure to permute on a GPU


def random(machine: Machine) -> Iterator[Case]:
    for dtype in machine.types(TUNED if machine.on_gpu else TUNED[:1]):
        aims = _on_gpu(machine, _RANDOM[dtype]) or (Aim("peer", "mean", 1.8, 2), _WORST)
        yield from _cases(machine, "Random", _drawn(machine), dtype, aims)


def matmul(machine: Machine) -> Iterator[Case]:
    drawn = islice(matrix_shapes(machine.seed, machine.on_gpu), machine.count)
    shapes = [_shrunk(machine, shape) for shape in drawn]
    for dtype in machine.types(TUNED, among=(*TUNED, *HALVES)):
        yield from _cases(
            machine, "Matrix products", shapes, dtype, (Aim("peer", "mean", 1), _WORST)
        )


def gates(machine: Machine) -> Iterator[Case]:
    rank = max(10, machine.choose(22, 24, 26) - machine.shrink.bit_length() + 1)
    for dtype in machine.types(["complex64"]):
        shapes = islice(gate_shapes(machine.seed, rank), machine.count)
        yield from _cases(machine, "Gates", shapes, dtype, _on_gpu(machine, _GATES))


def matvec(machine: Machine) -> Iterator[Case]:
    aims = () if machine.on_gpu else (Aim("peer", "mean", 1, 1.3),)
    scale = machine.choose(1, 2, 4)
    for dtype, subscripts, sides in product(machine.types(TUNED), ("ik,k->i", "ki,k->i"), _SIDES):
        shape = Shape(subscripts, {i: scale * n for i, n in zip("ik", sides, strict=True)})
        measure = partial(_matvec, machine, _shrunk(machine, shape))
        yield Case("Matrix times vector", str(shape), dtype, measure, aims)


def _matvec(machine: Machine, shape: Shape, row: Row) -> None:
    a, b = operands(machine, row, *shape)
    set_roof(machine, row)
    matrix, name = a if shape.subscripts[0] == "i" else a.T, "CuPy" if machine.on_gpu else "NumPy"
    contestants = {
        OURS: partial(tw.einsum, shape.subscripts, machine.shared(a), machine.shared(b)),
        name: partial(machine.peers[name].matmul, machine.native(matrix), machine.native(b)),
    }
    race(machine, row, contestants)


def half(machine: Machine) -> Iterator[Case]:
    layers = [_shrunk(machine, shape, machine.choose(64, 8, 1)) for shape in LAYERS]
    for dtype in machine.types(["bfloat16"], among=HALVES):
        yield from _cases(
            machine, "Half", [*_drawn(machine), *layers], dtype, _on_gpu(machine, _HALF)
        )


def _drawn(machine: Machine) -> list[Shape]:
    shapes = islice(random_shapes(machine.seed, machine.on_gpu), machine.count)
    return [_shrunk(machine, shape) for shape in shapes]


def _shrunk(machine: Machine, shape: Shape, factor: int = 1) -> Shape:
    rank = max(map(len, shape.shapes))
    extents = {i: machine.extent(n / factor ** (1 / rank), rank) for i, n in shape.extents.items()}
    return shape._replace(extents=extents)


def _on_gpu(machine: Machine, share: tuple[float, float]) -> tuple[Aim, ...]:
    return (Aim("limit", "mean", *share), _WORST) if machine.on_gpu else ()


def _cases(
    machine: Machine, section: str, shapes: Iterable[Shape], dtype: str, aims: tuple[Aim, ...]
) -> Iterator[Case]:
    for shape in shapes:
        measure = partial(_measure, machine, shape)
        yield Case(
            section, str(shape), dtype, measure, aims, partial(prepare, machine, *shape, dtype)
        )


def _measure(machine: Machine, shape: Shape, row: Row) -> None:
    a, b = operands(machine, row, *shape)
    set_roof(machine, row)
    row.worst_first = True
    if row.dtype not in HALVES:
        expected = _product(shape.subscripts, a, b) if a.ndim > _MOST_AXES else None
        race(machine, row, einsum_calls(machine, shape.subscripts, a, b), expected=expected)
        return
    contestants = {
        OURS: partial(tw.einsum, shape.subscripts, machine.shared(a), machine.shared(b)),
        "PyTorch": lambda: torch.einsum(shape.subscripts, a, b).contiguous(),
    }

    def widened(name: str, result: tw.Array | torch.Tensor) -> torch.Tensor:
        return machine.tensor(result.astype("float32")) if name == OURS else result.float()

    expected = _product(shape.subscripts, a.float(), b.float())
    race(machine, row, contestants, expected=expected, read=widened, tolerance=2e-2)


def _product(subscripts: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """PyTorch's result, put together from slices of ``a`` where there are too many axes."""
    left, right, result = subscripts.replace("->", ",").split(",")
    if max(len(left), len(result)) <= _MOST_AXES:
        return torch.einsum(subscripts, a, b).contiguous()
    index = next(index for index in left if index not in right)
    slices = a.unbind(left.index(index))
    parts = [_product(subscripts.replace(index, ""), part, b) for part in slices]
    place = result.index(index)
    stacked = torch.stack([part.view(part.shape[:place].numel(), -1) for part in parts], 1)
    return stacked.view(*parts[0].shape[:place], len(parts), *parts[0].shape[place:])
