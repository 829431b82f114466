"""Host arrays through a device that cannot hold them."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from support.lazy_device import LazyQueue, lazy_device
from support.scale import SCALE
from tilewise.compute import AllocationError, CopyError, transfer

pytestmark = pytest.mark.usefixtures("plain_options")
LIMIT = 24_000


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(transfer, "LEAST_STAGED", 2048)


def operand(rng, shape, dtype, sparse):
    """Sparse on ragged tiles, or dense with axes that are permuted, reversed and spaced."""
    values = rng.integers(-3, 4, shape).astype(dtype)
    if values.dtype.kind == "c":
        values += 1j * rng.integers(-3, 4, shape)
    if sparse:
        edge = int(rng.choice([3, 7, 40]))
        present = rng.random([-(-n // edge) for n in shape]) < 0.6
        values *= present[np.ix_(*(np.arange(n) // edge for n in shape))]
        return tw.asarray(values, tiles=edge, sparse=True), values
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, -1, 2], len(shape))
    room = np.zeros([shape[axis] * abs(steps[axis]) for axis in order], dtype)
    view = room.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = values
    return tw.asarray(view, copy=False), values


CASES = {
    "ik,kj->ij": (70, 90, 80),
    "ik,jk->ji": (5, 3, 2500),
    "i,j->ij": (100, 90),
    "bik,bkj->bij": (9, 20, 25, 30),
    "ikl,ljk->ji": (30, 25, 14, 15),
    "ij,ji->": (90, 100),
    "ijk->kij": (20, 21, 22),
    "ijk->j": (20, 21, 22),
    "ij->i": (3, 4000),
    "ij,j->ij": (90, 100),
    "ij,jk,kl->il": (60, 61, 62, 63),
}


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("subscripts", CASES)
def test_statements_match_numpy_exactly(queued_device, subscripts, sparse):
    given, left = subscripts.split("->")
    extents = dict(zip(sorted(set(given) - {","}), CASES[subscripts], strict=True))
    for seed in range(SCALE):
        rng = np.random.default_rng([seed, len(subscripts)])
        dtype = "complex128" if seed % 3 == 1 or "b" in given else "float64"
        shapes = [[extents[name] for name in names] for names in given.split(",")]
        arrays, values = zip(*(operand(rng, s, dtype, sparse) for s in shapes), strict=True)
        with tw.options(execution_space=queued_device, memory_limit=LIMIT, threads=2):
            result = tw.einsum(subscripts, *arrays)
        assert result.device == "cpu"
        assert_array_equal(result.to_numpy(), np.einsum(subscripts, *values, optimize=True))
        assert len(left) == result.ndim


@pytest.mark.parametrize("limit", [LIMIT, 10**7], ids=["streamed", "resident"])
@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
def test_updates_and_reductions(queued_device, limit, sparse):
    rng = np.random.default_rng(1)
    (A, a), (B, b), (C, c) = (operand(rng, (75, 75), "float64", sparse) for _ in range(3))
    with tw.options(execution_space=queued_device, memory_limit=limit), tw.profile() as p:
        C["i,j"] += 2 * A["i,k"] * B["j,k"] - B["j,i"]
        C["i,j"] = C["j,i"]
        assert (A["i,j"] - 2 * B["j,i"]).max() == (a - 2 * b.T).max()
        assert_allclose(A["i,j"].norm(), np.linalg.norm(a))
    assert_array_equal(C.to_numpy(), (c + 2 * a @ b.T - b.T).T)
    expected = f"host through {queued_device}" if limit == LIMIT else queued_device
    assert p.statements[0].kernels[0].device == expected


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", "bfloat16", "complex64"])
def test_other_types_read_only_operands_and_empty_arrays(queued_device, dtype):
    x = (np.random.default_rng(0).random((90, 90)) < 0.3).astype(tw.zeros(0, dtype).dtype)
    x.flags.writeable = False
    expected = tw.einsum("ik,jk->ij", x, x).to_numpy()
    with tw.options(execution_space=queued_device, memory_limit=LIMIT):
        assert_array_equal(tw.einsum("ik,jk->ij", x, x).to_numpy(), expected, strict=True)
        assert not tw.einsum("ki,kj->ij", x[:0], x[:0]).to_numpy().any()


def test_the_device_holds_no_more_than_the_limit_and_copies_have_streams_of_their_own():
    device, x = lazy_device(), np.ones((100, 100))
    device.peak = 0
    with tw.options(execution_space=device.device, memory_limit=LIMIT):
        assert_array_equal(tw.einsum("ik,kj", x, x).to_numpy(), x * 100)
        assert "pieces by numpy contract" in tw.explain("ik,kj", x, x)
    streams = [{entry[0] for entry in device.logged(what)} for what in ("in", "kernel", "out")]
    assert device.peak <= LIMIT and len(set.union(*streams)) == 3


@pytest.mark.parametrize(
    ("limit", "taken", "error"), [(600, 0, tw.TooLargeError), (LIMIT, 30_000, AllocationError)]
)
def test_what_cannot_fit_is_refused_before_anything_is_written(limit, taken, error):
    device = lazy_device(capacity=50_000)
    _held = device.allocate(taken)
    A, C = tw.ones((100, 100)), tw.zeros((100, 100))
    scope = tw.options(execution_space=device.device, memory_limit=limit)
    with scope, pytest.raises(error, match=r"\d bytes.*\d (are )?free"):
        C["i,j"] = A["i,j"] + A["i,k"] * A["k,j"]
    assert not C.to_numpy().any()


@pytest.mark.parametrize("failing", [0, 3, 40, 200, None])
def test_a_failed_copy_or_a_cancel_stops_it_cleanly(failing, monkeypatch):
    device, A, token = lazy_device(), tw.ones((100, 100)), tw.compute.CancelToken()
    if failing is None:
        monkeypatch.setattr(LazyQueue, "wait_for", lambda *_: token.cancel())
    else:
        device.failing_copy = next(device.copies) + 1 + failing
    with tw.options(execution_space=device.device, memory_limit=LIMIT, threads=2):
        with tw.options(cancel=token), pytest.raises((CopyError, tw.CancelledError)):
            tw.einsum("ik,kj", A, A)
        monkeypatch.undo()
        if device.in_use:
            gc.collect()
        assert device.in_use == 0 and not any(q.waiting for q in device.queues.values())
        assert (tw.einsum("ik,kj", A, A).to_numpy() == 100).all()
