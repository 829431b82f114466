"""Contractions at the sizes where other routes are chosen, and past 32-bit offsets and counts."""

import numpy as np
import pytest

import tilewise as tw
from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cuda.contract.dense import ROUTES
from tilewise.compute.selection import get_backend
from tilewise.dtypes import TUNED
from tilewise.tables import Dim, GroupedContraction, Matrices
from tilewise.tables.build import make_contraction
from tilewise.testing._data import generator, pick, seeds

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


@pytest.mark.parametrize("seed", seeds(16))
def test_billions_of_terms(backend, plain_options, seed):
    cupy, rng = pytest.importorskip("cupy"), generator("billions", seed)
    dtype, sizes = TUNED[seed % 4], pick(rng, ((100, 700, 70_000), (1500,) * 3, (10**5, 90, 300)))
    groups = [letters[: pick(rng, (1, 2, 2))] for letters in ("ab", "cd", "kl")]
    extents = {
        index: round(size ** (1 / len(group)) * rng.uniform(0.8, 1.2))
        for group, size in zip(groups, sizes, strict=True)
        for index in group
    }
    m, n, k = groups
    left, right, out = ("".join(rng.permutation(list(t))) for t in (m + k, k + n, m + n))

    def whole_numbers(term):
        parts = rng.integers(-2, 3, [2, *map(extents.get, term)], np.int8)
        real, imaginary = cupy.asarray(parts).astype(dtype)
        return real + 1j * imaginary if dtype.kind == "c" else real

    a, b, c = map(whole_numbers, (left, right, out))
    A, B, C = (tw.asarray(x) for x in (a, b, c))
    product = A[",".join(left)].conj() * B[",".join(right)]
    expected = cupy.einsum(f"{left},{right}->{out}", a.conj(), b)
    C[",".join(out)] += 2 * product
    assert np.array_equal(C.to_numpy(), (c + 2 * expected).get()), product.explain(",".join(out))
    C[",".join(out)] = product
    assert np.array_equal(C.to_numpy(), expected.get()), product.explain(",".join(out))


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
