"""Every kernel addresses elements more than 2³¹ into a buffer, of which few pages are touched."""

import numpy as np
import pytest

from compute_check import generator, launches, whole_numbers
from tilewise.compute.backend import Settings
from tilewise.compute.selection import get_backend
from tilewise.dtypes import FLOAT32
from tilewise.errors import TooLargeError
from tilewise.tables import Dim, GroupedContraction, Matrices, Placement
from tilewise.tables.build import make_contraction, make_map, make_reduction
from tilewise.tables.program import copy_program

N = 20  # every matrix is N×N
FAR = 2**31 // (N - 2) + 1  # a row stride that takes the last two rows beyond 2³¹
COPY = copy_program(FLOAT32, FLOAT32)


def place(offset, *strides):
    return Placement(np.array([offset]), np.array([strides]))


def matrix(offset, stride):
    return Matrices(np.array([offset]), np.array([[1, N, N]]), np.array([[0, stride, 1]]))


def tables(x, y, source, target):
    """Each kind of table with its result, given the offset and row stride of ``x`` and of that."""
    (start, down), (to, step), square = source, target, np.array([[N, N]])
    yield make_map(COPY, square, place(to, step, 1), [place(start, down, 1)]), x
    yield make_map(COPY, square, place(to, step, 1), [place(start, 1, down)]), x.T
    # The sum of a column of x fills a whole row.
    cube, out, summed = np.array([[N] * 3]), place(to, step, 1, 0), place(start, 1, 0, down)
    yield make_reduction("sum", COPY, cube, out, [summed], 2), np.outer(x.sum(0), np.ones(N))
    for rows, depth, product in ((down, 1, x @ y), (1, down, x.T @ y)):
        groups = [], [Dim(N, rows, 0, step)], [Dim(N, 0, 1, 1)], [Dim(N, depth, N, 0)]
        yield make_contraction(FLOAT32, groups, (start, 0, to)), product
    pair, stacks = np.zeros(1, np.int32), (matrix(start, down), matrix(0, N), matrix(to, step))
    yield GroupedContraction(FLOAT32, False, False, False, *stacks, np.arange(2), pair, pair), x @ y


def test_offsets_and_strides_beyond_32_bits(device):
    backend, rng = get_backend(device), generator("far")
    try:
        memory = backend.allocate(4 * N * FAR)
    except TooLargeError as error:
        pytest.skip(str(error))
    x, y = (whole_numbers(rng, FLOAT32, (N, N)) for _ in "xy")
    other = backend.upload(y.ravel().view(np.uint8))

    def run(launch, out, inputs, scalars=()):
        launch.run(out, inputs, scalars, backend.allocate(launch.workspace))
        backend.synchronize()

    def rows(offset, stride):
        return [memory.part(4 * (offset + n * stride), 4 * N) for n in range(N)]

    copy_table = make_map(COPY, np.array([[N]]), place(0, 1), [place(0, 1)])
    _, copy_row = next(launches(backend, copy_table, Settings()))

    def write(where, values):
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
            arguments = (
                ([memory], ()) if hasattr(table, "program") else ([memory, other], [np.float32(1)])
            )
            for name, launch in launches(backend, table, Settings()):
                write(target, np.full((N, N), np.nan, np.float32))
                run(launch, memory, *arguments)
                found = [backend.download(row).view(np.float32) for row in rows(*target)]
                np.testing.assert_array_equal(found, expected, f"{name} on {table}")
