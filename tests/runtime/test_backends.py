"""Opening, ordering and failure of back ends, with faults injected into the reference."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from tilewise.compute import Contraction, Kernel, Launch, Map, selection
from tilewise.compute.reference import ReferenceBackend

_numbers = itertools.count()


def registered(*first, on_open=lambda: None):
    """The name of a new kind of device: the reference, with these kernels ahead of its own."""
    kind = f"mock{next(_numbers)}"

    def opener(ordinal):
        on_open()
        backend = ReferenceBackend()
        backend.device, backend.kernels = kind, (*first, *backend.kernels)
        return backend

    tw.compute.register(kind, opener)
    return kind


def raising(error):
    def fail(*_):
        raise error

    return fail


def square(device):
    A = tw.ones((3, 3), device=device)
    return tw.einsum("ik,kj", A, A).to_numpy()


def test_a_declined_table_goes_to_the_next_kernel_and_explain_says_why():
    device = registered(Kernel("picky", Contraction, lambda *_: "too small for me"))
    assert_array_equal(square(device), 3)
    A = tw.ones((3, 3), device=device)
    assert "not picky: too small for me" in tw.explain("ik,kj", A, A)


def test_the_order_of_kernels_can_be_overridden():
    broken = Kernel("broken", Contraction, raising(tw.CompileError("no")))
    device = registered(broken)
    with tw.options(kernels={device: ["numpy contract"]}):
        assert_array_equal(square(device), 3)
    with pytest.raises(tw.CompileError):
        square(device)
    with tw.options(kernels={device: ["typo"]}), pytest.raises(tw.InvalidError, match="broken"):
        square(device)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (tw.DeviceError("launch"), "DEVICE"),
        (MemoryError(), "TOO_LARGE"),
        (ZeroDivisionError("bug"), "BACKEND_FAULT"),
    ],
)
@pytest.mark.parametrize("stage", ["prepare", "run"])
def test_a_kernel_that_fails_is_an_error_and_is_not_replaced(error, code, stage):
    prepare = raising(error) if stage == "prepare" else lambda *_: Launch(raising(error))
    with pytest.raises(tw.Error) as caught:
        square(registered(Kernel("faulty", Contraction, prepare)))
    assert caught.value.code == code
    assert error in (caught.value, caught.value.__cause__)


def test_every_kernel_is_prepared_before_the_first_one_writes():
    device = registered(Kernel("faulty", Contraction, raising(tw.CompileError("no"))))
    A, C = tw.ones((3, 3), device=device), tw.zeros((3, 3), device=device)
    with pytest.raises(tw.CompileError):
        C["i,j"] = A["i,j"] + A["i,k"] * A["k,j"]
    assert_array_equal(C.to_numpy(), 0)


def test_a_device_that_computes_wrongly_is_refused_and_the_verdict_stands():
    opened = []
    idle = Kernel("idle", Map, lambda *_: Launch(lambda *_: None))
    device = registered(idle, on_open=lambda: opened.append(1))
    for _ in range(2):
        with pytest.raises(tw.BackendUnavailableError, match="wrong answer"):
            tw.ones(3, device=device)
    assert opened == [1]


def test_preparation_runs_once_in_the_background():
    threads, release = [], threading.Event()
    device = registered(on_open=lambda: (threads.append(threading.get_ident()), release.wait(30)))
    futures = [tw.compute.prepare(device) for _ in range(3)]
    assert not any(future.done() for future in futures)
    release.set()
    assert {future.result() for future in futures} == {tw.compute.get_backend(device)}
    assert len(threads) == 1 and threads != [threading.get_ident()]


def test_preparation_compiles_common_kernels_once():
    tables = []
    device = registered(Kernel("spy", Contraction, lambda table, _: tables.append(table) or "no"))
    for future in [tw.compute.prepare(device) for _ in range(3)]:
        future.result()
    cases = [(table.dtype.name, table.sizes) for table in tables]
    assert len(set(cases)) == len(cases) and {name for name, _ in cases} == {"float32", "float64"}


def test_a_failed_preparation_is_in_the_future_and_in_every_later_use():
    device = registered(on_open=raising(tw.compute.MissingExtraError("install it")))
    assert tw.compute.prepare(device).exception().code == "MISSING_EXTRA"
    with pytest.raises(tw.compute.MissingExtraError, match="install it"):
        tw.ones(3, device=device)


def test_gpu_is_the_first_kind_that_prepares(monkeypatch):
    absent = registered(on_open=raising(tw.BackendUnavailableError("no card")))
    broken = registered(on_open=raising(OSError("no library")))
    good = registered()
    monkeypatch.setattr(selection, "_GPUS", (absent, good, registered()))
    assert tw.ones(3, device="gpu").device == good
    monkeypatch.setattr(selection, "_GPUS", (absent, broken))
    with pytest.raises(tw.BackendUnavailableError, match=r"no card.*no library") as caught:
        tw.ones(3, device="gpu")
    assert caught.value.code == "BACKEND_UNAVAILABLE"


@pytest.mark.parametrize("call", ["allocate", "upload", "download", "synchronize"])
@pytest.mark.parametrize(
    ("error", "code"), [(OSError("bug"), "BACKEND_FAULT"), (MemoryError(), "ALLOCATION")]
)
def test_an_exception_in_a_memory_call_is_one_of_ours(call, error, code, monkeypatch):
    device = registered()
    backend = tw.compute.get_backend(device)
    monkeypatch.setattr(backend._backend, call, raising(error))
    with pytest.raises(tw.Error) as caught:
        tw.asarray(np.ones(3), device=device)["i"].sum()
        tw.synchronize()
    assert (caught.value.code, caught.value.__cause__) == (code, error)


def test_a_cancelled_statement_stops_between_steps():
    token, calls = tw.compute.CancelToken(), []
    real = ReferenceBackend.kernels[0]

    def cancelling(table, settings):
        launch = real.prepare(table, settings)
        return replace(launch, run=lambda *a: (calls.append(token.cancel()), launch.run(*a)))

    device = registered(replace(real, prepare=cancelling))
    A, C = tw.ones((3, 3), device=device), tw.Array()
    with tw.options(cancel=token), pytest.raises(tw.CancelledError) as caught:
        C["i,j"] = A["i,k"] * A["k,l"] * A["l,j"]
    assert (caught.value.code, len(calls)) == ("CANCELLED", 1)
    C["i,j"] = A["i,k"] * A["k,l"] * A["l,j"]
    assert_array_equal(C.to_numpy(), np.full((3, 3), 9))


def test_back_ends_are_found_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plugged.py").write_text(
        "from tilewise.compute.reference import ReferenceBackend\n"
        "class Plugged(ReferenceBackend):\n"
        "    def __init__(self, ordinal): self.device = f'plugged:{ordinal}'\n"
    )
    metadata = tmp_path / "plugged-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugged\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[tilewise.backends]\nplugged = plugged:Plugged\nunplugged = no_such_module:open\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    selection._installed.cache_clear()
    try:
        assert tw.ones(2, device="plugged:2").device == "plugged:2"
        with pytest.raises(tw.BackendUnavailableError, match="no_such_module"):
            tw.ones(2, device="unplugged")
    finally:
        selection._installed.cache_clear()


@pytest.mark.parametrize("kind", ["cpu", "gpu", "Not a word"])
def test_built_in_kinds_cannot_be_replaced(kind):
    with pytest.raises(tw.InvalidError):
        tw.compute.register(kind, lambda _: ReferenceBackend())
