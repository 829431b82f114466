"""Contractions whose offsets and counts of elements do not fit in 32 bits."""

import numpy as np
import pytest

from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cuda.contract.dense import ROUTES
from tilewise.compute.selection import get_backend
from tilewise.tables import Dim, GroupedContraction, Matrices
from tilewise.tables.build import make_contraction
from tilewise.testing._data import generator

FAR = 2**31 + 64
INT8, FLOAT32 = np.dtype("int8"), np.dtype("float32")


@pytest.fixture
def backend(cuda):
    if get_backend(cuda).capacity < 24 << 30:
        pytest.skip("the card has under 24 GiB")
    return get_backend(cuda)


def upload(backend, values):
    return backend.upload(values.ravel().view(np.uint8))


def run(backend, launch, dtype, out, a, b):
    launch.run(out, [a, b], [dtype.type(1)], backend.allocate(launch.workspace))


def test_a_result_of_more_than_two_to_the_32_elements(backend):
    rng, n = generator("result"), 66_001
    a, b = (rng.integers(-128, 128, (n, 3), np.int8) for _ in "ab")
    dims = [[], [Dim(n, 3, 0, n)], [Dim(n, 0, 3, 1)], [Dim(3, 1, 1, 0)]]
    launch = choose_kernel(backend, make_contraction(INT8, dims), Settings()).launch
    out = backend.allocate(n * n)
    run(backend, launch, INT8, out, upload(backend, a), upload(backend, b))
    for row in (0, n // 2, n // 2 + 1, n - 1, *rng.integers(n, size=20).tolist()):
        assert np.array_equal(backend.download(out.part(row * n, n)).view(INT8), b @ a[row])


def test_a_sum_of_more_than_two_to_the_31_terms(backend):
    a, out = backend.allocate(FAR + 5), backend.allocate(1)
    a.memory.fill(1)
    a.memory[-1] = 7
    table = make_contraction(INT8, [[], [], [], [Dim(FAR + 5, 1, 1, 0)]])
    run(backend, choose_kernel(backend, table, Settings()).launch, INT8, out, a, a)
    assert backend.download(out)[0] == (FAR + 4 + 49) % 256


def test_tiles_far_apart(backend):
    """The two halves of A and of C, in one buffer, lie more than 2³¹ elements apart."""
    rng, n = generator("far"), 40
    a, b = (rng.integers(-3, 4, shape).astype(FLOAT32) for shape in ((2, n, n), (n, n)))
    memory = backend.allocate(4 * (FAR + 2 * n * n))
    for half, values in enumerate(a):
        memory.memory.view(FLOAT32)[half * FAR :][: n * n].set(values.ravel())

    def stacks(offsets):
        rows = np.ones((len(offsets), 1), np.int64)
        return Matrices(np.array(offsets), rows * (1, n, n), rows * (0, n, 1))

    dims = [[], [Dim(2, FAR, 0, -FAR), Dim(n, n, 0, n)], [Dim(n, 0, 1, 1)], [Dim(n, 1, n, 0)]]
    dense = make_contraction(FLOAT32, dims, (0, 0, FAR + n * n))
    routes = [route(backend, dense, Settings()) for route in ROUTES.values()]
    sides = stacks([0, FAR]), stacks([0]), stacks([FAR + n * n, n * n])
    pairs = np.arange(3), np.arange(2, dtype=np.int32), np.zeros(2, np.int32)
    grouped = GroupedContraction(FLOAT32, False, False, False, *sides, *pairs)
    launches = [route.build() for route in routes if not isinstance(route, str)]
    for launch in (*launches, choose_kernel(backend, grouped, Settings()).launch):
        results = [memory.part(4 * int(offset), 4 * n * n) for offset in sides[2].offsets]
        for result in results:
            result.memory.fill(255)
        run(backend, launch, FLOAT32, memory, memory, upload(backend, b))
        for result, values in zip(results, a, strict=True):
            assert np.array_equal(backend.download(result).view(FLOAT32), (values @ b).ravel())
