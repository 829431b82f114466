"""Sparse statements under ``memory_limit`` and ``execution_space``, and when they are repeated."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import tilewise as tw
from support.lazy_device import lazy_device
from tilewise.compute.sparse.host import HostKernels
from tilewise.storage.compressed import storage

pytestmark = pytest.mark.usefixtures("plain_options")
M = sp.random_array((60, 60), density=0.2, rng=0).toarray()
U = np.random.default_rng(0).standard_normal((60, 16))
STATEMENTS = {
    "ij,jr->ir": M @ U,
    "ji,jr->ir": M.T @ U,
    "ij,jk->ik": M @ M,
    "ij,ir,jr->ij": M * (U @ U.T),
    "ij->j": M.sum(0),
}


def einsum(text, device):
    S, D = tw.sparse.asarray(M, device=device), tw.asarray(U, device=device)
    operands = [D if "r" in names else S for names in text.partition("->")[0].split(",")]
    return lambda: tw.einsum(text, *operands)


class OnLazyDevice:
    """The host's sparse kernels, on the memory of a device with streams."""

    def __init__(self, device):
        self.device, self.calls = device, []

    def __getattr__(self, name):
        def kernel(*arguments):
            self.device.synchronize()
            self.calls.append(name)
            result = getattr(HostKernels(tw.compute.HostMemory().allocate), name)(*arguments)
            return None if name == "multiply_sparse" else self.device.upload(result.memory)

        return kernel


@pytest.fixture
def card():
    device = lazy_device()
    device.sparse = OnLazyDevice(device)
    return device


@pytest.mark.one_process("it counts kernels or bytes, or reads a description")
@pytest.mark.parametrize(("text", "refused"), [*zip(STATEMENTS, [0, 2, 3, 1, 2], strict=True)])
def test_the_limit_is_kept_or_the_statement_refused(card, text, refused):
    run, refusals = einsum(text, card.device), 0
    run()  # tables of indices belong to the pattern, and stay
    for limit in (100, 4000, 20_000, 400_000):
        card.peak = before = card.in_use
        try:
            with tw.options(memory_limit=limit):
                result = run()
        except tw.TooLargeError as error:
            assert "memory_limit" in str(error)
            refusals += 1
        else:
            assert_allclose(result.to_numpy(), STATEMENTS[text])
            del result
        if text != "ij,jk->ik":  # whose tables are new each time, as is its pattern
            assert card.peak - before <= limit + U.nbytes
    assert refusals == refused


@pytest.mark.parametrize("text", STATEMENTS)
def test_a_host_scope_runs_no_kernel_on_the_device(card, text):
    run = einsum(text, card.device)
    card.log.clear(), card.sparse.calls.clear()
    with tw.options(execution_space="host"):
        result = run()
    assert result.device == card.device and not card.logged("kernel") + card.sparse.calls
    assert_allclose(result.to_numpy(), STATEMENTS[text])


@pytest.mark.one_process("it counts kernels or bytes, or reads a description")
def test_host_arrays_are_multiplied_on_the_execution_space(card):
    run = einsum("ij,jr->ir", "reference")
    for _ in range(2):
        with tw.options(execution_space=card.device):
            assert_allclose(run().to_numpy(), M @ U)
    assert card.sparse.calls == ["multiply"] * 2 and card.in_use == 0
    for limit in (5000, 20_000):  # under the operands, and under them with the result
        with (
            tw.options(execution_space=card.device, memory_limit=limit),
            pytest.raises(tw.TooLargeError, match="memory_limit"),
        ):
            run()


@pytest.mark.parametrize("text", STATEMENTS)
@pytest.mark.parametrize("space", ["host", "cuda"])
def test_execution_spaces_with_a_card(cuda, text, space):
    home = "cpu" if space == "cuda" else cuda
    with tw.options(execution_space=space):
        result = einsum(text, home)()
    assert result.device == home
    assert_allclose(result.to_numpy(), STATEMENTS[text])


def test_a_repeated_product_is_not_planned_again(device, monkeypatch):
    rng, planned = np.random.default_rng(0), []
    plan = storage.Lowering
    monkeypatch.setattr(storage, "Lowering", lambda *given: planned.append(1) or plan(*given))
    # The same counts of entries in other places, and operands that are one array or several.
    for turn, c in enumerate([2.0, -0.5, 0.0, 3.0]):
        a, b, x, z = rng.permutation(M), rng.permutation(M), *rng.random((2, 60))
        A, B = (tw.sparse.asarray(m, device=device) for m in (a, b))
        X, Z = (tw.asarray(v, device=device, distribution="replicated") for v in (x, z))
        B, b, Z, z = (B, b, Z, z) if turn % 2 else (A, a, X, x)
        planned.clear()
        assert_allclose((A @ X).to_numpy(), a @ x)
        X["i"] += c * A["i,j"] * B["k,j"] * Z["k"] - X["i"] / 2
        assert_allclose(X.to_numpy(), x / 2 + c * a @ b.T @ z)
        assert turn < 2 or not planned
