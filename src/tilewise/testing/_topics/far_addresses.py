"""Every kernel addresses elements more than 2³¹ into a buffer, of which few pages are touched."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pytest

from tilewise.compute.backend import Buffer, Launch, Settings
from tilewise.compute.selection import get_backend
from tilewise.dtypes import FLOAT32, DType
from tilewise.errors import TooLargeError
from tilewise.tables import Contraction, Dim, GroupedContraction, Matrices, Placement, Table
from tilewise.tables.build import make_contraction, make_map, make_reduction
from tilewise.tables.program import copy_program
from tilewise.testing._check import launches
from tilewise.testing._data import Values, generator, whole_numbers

N = 20  # every matrix is N×N
FAR = 2**31 // (N - 2) + 1  # a row stride that takes the last two rows beyond 2³¹
COPY = copy_program(FLOAT32, FLOAT32)

Where: TypeAlias = tuple[int, int]  # the offset and the row stride of a matrix


def place(offset: int, *strides: int) -> Placement:
    return Placement(np.array([offset]), np.array([strides]))


def matrix(offset: int, stride: int) -> Matrices:
    return Matrices(np.array([offset]), np.array([[1, N, N]]), np.array([[0, stride, 1]]))


def tables(x: Values, y: Values, source: Where, target: Where) -> Iterator[tuple[Table, Values]]:
    """Each kind of table with its result, given where ``x`` and that result lie."""
    (start, down), (to, step), square = source, target, np.array([[N, N]])
    yield make_map(COPY, square, place(to, step, 1), [place(start, down, 1)]), x
    yield make_map(COPY, square, place(to, step, 1), [place(start, 1, down)]), x.T
    # The sum of a column of x fills a whole row.
    cube, out, summed = np.array([[N] * 3]), place(to, step, 1, 0), place(start, 1, 0, down)
    yield make_reduction("sum", COPY, cube, out, [summed], 2), np.outer(x.sum(0), np.ones(N))
    for rows, depth, product in ((down, 1, x @ y), (1, down, x.T @ y)):
        groups: list[list[Dim]] = [
            [],
            [Dim(N, rows, 0, step)],
            [Dim(N, 0, 1, 1)],
            [Dim(N, depth, N, 0)],
        ]
        yield make_contraction(FLOAT32, groups, (start, 0, to)), product
    pair, stacks = np.zeros(1, np.int32), (matrix(start, down), matrix(0, N), matrix(to, step))
    yield GroupedContraction(FLOAT32, False, False, False, *stacks, np.arange(2), pair, pair), x @ y


@pytest.mark.parametrize("dtype", [FLOAT32], ids=str)
def test_offsets_and_strides_beyond_32_bits(device: str, dtype: DType) -> None:
    backend, rng = get_backend(device), generator("far")
    try:
        memory = backend.allocate(4 * N * FAR)
    except TooLargeError as error:
        pytest.skip(str(error))
    x, y = (whole_numbers(rng, dtype, (N, N)) for _ in "xy")
    other = backend.upload(y.ravel().view(np.uint8))

    def run(launch: Launch, out: Buffer, inputs: list[Buffer], scalars: Sequence[Any] = ()) -> None:
        launch.run(out, inputs, scalars, backend.allocate(launch.workspace))
        backend.synchronize()

    def rows(offset: int, stride: int) -> list[Buffer]:
        return [memory.part(4 * (offset + n * stride), 4 * N) for n in range(N)]

    copy_table = make_map(COPY, np.array([[N]]), place(0, 1), [place(0, 1)])
    _, copy_row = next(launches(backend, copy_table, Settings()))

    def write(where: Where, values: Values) -> None:
        for row, line in zip(rows(*where), values, strict=True):
            run(copy_row, row, [backend.upload(line.view(np.uint8))])

    for source, target in (
        ((0, FAR), (N * N, N)),
        ((0, N), (N * N, FAR)),
        (((N - 1) * FAR, -FAR), ((N - 1) * FAR + N, -FAR)),
        ((2**31 + 3, N), (2**31 + 3 + N * N, N)),
    ):
        write(source, x)
        for table, expected in tables(x, y, source, target):
            multiplies = isinstance(table, Contraction | GroupedContraction)
            inputs, scalars = ([memory, other], [np.float32(1)]) if multiplies else ([memory], [])
            for name, launch in launches(backend, table, Settings()):
                write(target, np.full((N, N), np.nan, np.float32))
                run(launch, memory, inputs, scalars)
                found = [backend.download(row).view(np.float32) for row in rows(*target)]
                np.testing.assert_array_equal(found, expected, f"{name} on {table}")
