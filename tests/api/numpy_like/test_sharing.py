"""Memory that goes to NumPy, PyTorch and CuPy and back, without a copy."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from tilewise.compute import dlpack

pytestmark = pytest.mark.one_process("it hands an array to NumPy or pickle, which never gather one")

x = np.arange(24.0).reshape(4, 6)


@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack])
def test_numpy_sees_and_makes_later_writes(export):
    A = tw.asarray(x[:, :4], tiles=3)
    whole, part = export(A), export(A[::-2, 1:].T)
    assert_array_equal(part, x[::-2, 1:4].T)
    A["i,j"] = A["j,i"]  # goes through a new buffer
    assert_array_equal(whole, x[:, :4].T)
    if whole.flags.writeable:  # from_dlpack's are read-only before NumPy 2.2
        whole[3, 1] = -1
        assert A[3, 1] == part[0, 0] == -1
    del A
    gc.collect()
    assert whole[0, 1] == 6


def test_lending_a_view_forgets_the_norms_of_its_parent():
    A, C = tw.asarray(1e-12 * x, tiles=2), tw.Array()
    with tw.options(threshold=1e-6):
        C["i,j"] = A["i,k"] * A["j,k"]
        np.asarray(A[1:])[...] = 1
        C["i,j"] = A["i,k"] * A["j,k"]
    assert C[3, 3] == 6


def test_what_cannot_be_shared_is_copied_or_refused():
    S, A = tw.asarray(x * (x < 12), tiles=2, sparse=True), tw.asarray(x)
    for array in (S, A[[0, 1]].truncate(), A.blocks[[0, 0]]):
        assert_array_equal(np.from_dlpack(array), array.to_numpy())
        with pytest.raises(ValueError, match="only a dense array"):
            np.asarray(array, copy=False)
        with pytest.raises(BufferError):
            array.__dlpack__(copy=False)
    assert not np.shares_memory(np.array(A), np.asarray(A))
    assert np.asarray(A, "f4").dtype == "f4"
    assert not np.asarray(tw.broadcast_to(A, (2, 4, 6))).flags.writeable
    assert np.asarray(tw.zeros((0, 3))).shape == (0, 3) and np.asarray(A.sum()) == 276


def test_a_capsule_says_whether_it_is_a_copy_or_read_only(tuned_device):
    def flags(array, **asked):
        return dlpack.flags_of(array.__dlpack__(max_version=(1, 0), **asked))

    A = tw.asarray(x, device=tuned_device)
    S, frozen = tw.asarray(A, tiles=2, sparse=True), tw.broadcast_to(A, (2, 4, 6))
    copied = dlpack.flags_of(x.__dlpack__(max_version=(1, 0), copy=True))
    read_only = dlpack.flags_of(np.broadcast_to(x, (2, 4, 6)).__dlpack__(max_version=(1, 0)))
    assert flags(A) == flags(A, copy=False) == 0 and copied and read_only
    assert flags(A, copy=True) == flags(S) == flags(frozen, copy=True) == copied
    assert flags(frozen, copy=False) == read_only
    assert flags(frozen) == (read_only if tuned_device == "cpu" else copied)
    assert flags(A, dl_device=(1, 0)) == (0 if tuned_device == "cpu" else copied)
    assert dlpack.flags_of(frozen.__dlpack__()) is None
    with pytest.raises(BufferError, match="read-only"):
        frozen.__dlpack__(copy=False)


@pytest.mark.parametrize("dtype", ["float64", "complex64", "bool", "bfloat16"])
def test_pytorch_shares_both_ways(tuned_device, dtype):
    torch = pytest.importorskip("torch")
    if tuned_device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    A = tw.asarray(x, dtype, device=tuned_device)
    t = torch.from_dlpack(A[1:, ::2].T)
    assert t.dtype == getattr(torch, dtype) and t.tolist() == A[1:, ::2].T.tolist()
    t[0, 0] = 0
    assert not A[1, 0]
    tw.asarray(t, copy=False)[1, 1] = False
    assert not t[1, 1] and not A[2, 2] and A[2, 4]


def test_a_lazy_view_of_pytorchs_is_copied_but_never_shared():
    t = pytest.importorskip("torch").tensor([1 + 2j, 3j])
    for view in (t.conj(), t.conj().imag):
        assert tw.asarray(view, copy=None).tolist() == view.tolist()
        with pytest.raises(tw.InvalidError, match="lazily"):
            tw.asarray(view, copy=False)


def test_cupy_shares_both_ways(cuda):
    import cupy

    for export in (cupy.from_dlpack, cupy.asarray):
        A = tw.asarray(x, device=cuda)
        part = export(A[::-1, 1::2])
        assert_array_equal(part.get(), x[::-1, 1::2])
        part[0] = -1
        A *= 2
        assert A[3, 1] == -2 and float(part[1, 0]) == 26
        assert_array_equal((A + part[:, :1]).to_numpy(), A.to_numpy() + part.get()[:, :1])
        del A
        gc.collect()
        assert tw.zeros((4, 6), device=cuda).sum() == 0 and float(part[1, 0]) == 26
        assert export(tw.zeros((0, 3), device=cuda)).shape == (0, 3)
    S = tw.asarray(x * (x < 12), tiles=2, sparse=True, device=cuda)
    assert_array_equal(cupy.from_dlpack(S).get(), S.to_numpy())


def test_a_consumers_stream_waits_for_our_work(cuda):
    import cupy

    A = tw.ones((4096, 4096), device=cuda)
    for export in (cupy.from_dlpack, cupy.asarray) * 2:
        C = tw.zeros_like(A)
        for _ in range(4):
            C["i,j"] += A["i,k"] * A["k,j"]
        with cupy.cuda.Stream(non_blocking=True):
            assert float(export(C)[-1, -1]) == 4 * 4096


def test_nothing_leaves_the_card_unasked(cuda):
    A = tw.asarray(x, device=cuda)
    with pytest.raises(tw.InvalidError, match="to_numpy"):
        np.asarray(A)
    with pytest.raises(tw.InvalidError, match="to_device"):
        x.copy().__iadd__(A)
    assert np.exp(x + A).sum().device == A.device
    assert_array_equal(np.from_dlpack(A, device="cpu"), x)
