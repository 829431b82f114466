"""Tasks: validation, the choice of an implementation, failures, cancellation and threads."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewise as tw
from tilewise.compute import BackendFaultError, CancelToken, Implementation, Task, UnsupportedError
from tilewise.compute import cuda as layer

SOURCE = "__global__ void triple(long long* x) { x[threadIdx.x] *= 3; }"


class OnCpu:
    def __init__(self, values, context):
        self.values, self.context = np.array(values), context

    def triple(self, times):
        for _ in range(times):
            self.context.check()
            self.values *= 3

    def read(self):
        return self.values.copy()


class OnCuda:
    def __init__(self, values, context):
        self.values, self.context = context.stream.upload(values, np.int64), context
        triple = layer.function(SOURCE, "triple", device=context.device)
        self.launch = context.stream.bind(triple, len(values), self.values)

    def triple(self, times):
        for _ in range(times):
            self.context.check()
            self.launch(1)

    def read(self):
        return self.values.read()


def validate(values):
    if not len(values):
        raise tw.InvalidError("there are no values")


TASK = Task(
    "tripling",
    {"int64": "exact", "rough": "within 1"},
    {"cpu": Implementation(OnCpu, ["int64"]), "cuda": Implementation(OnCuda)},
    validate,
)


def test_data_stays_resident_and_threads_take_turns(tuned_device):
    def triple(_):
        with handle.use() as state:
            state.triple(2)

    with tw.options(device=tuned_device), TASK.open([1, -2]) as handle:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(triple, range(8)))
        with handle.use() as state:
            assert_array_equal(state.read(), [3**16, -2 * 3**16])
    assert (handle.device, handle.precision, handle.closed) == (tuned_device, "int64", True)


def test_each_handle_has_its_own_stream(cuda):
    with TASK.open([1], cuda).use() as first, TASK.open([1], cuda).use() as second:
        assert first.context.stream.address != second.context.stream.address


def test_closing_frees_the_state(tuned_device):
    handle = TASK.open([1], tuned_device)
    with handle.use() as state:
        alive = weakref.ref(state)
    del state
    handle.close()
    handle.close()
    assert alive() is None
    with pytest.raises(tw.InvalidError, match="closed"), handle.use():
        pass


def test_a_problem_is_validated_before_any_device_is_touched():
    with pytest.raises(tw.InvalidError, match="no values"):
        TASK.open([], "cuda:99")
    with pytest.raises(tw.InvalidError, match="int64, rough"):
        TASK.open([1], precision="float8")


@pytest.mark.parametrize(
    ("device", "precision", "able"), [("reference", None, "cpu, cuda"), ("cpu", "rough", "cuda")]
)
def test_a_missing_implementation_is_never_replaced(device, precision, able):
    with pytest.raises(UnsupportedError, match=f"one for {able}$") as caught:
        TASK.open([1], device, precision=precision)
    assert caught.value.code == "UNSUPPORTED"


def test_an_unexpected_exception_is_a_fault_and_leaves_the_handle_usable():
    with pytest.raises(BackendFaultError, match="tripling") as caught:
        TASK.open([[1], [1, 2]])
    assert isinstance(caught.value.__cause__, ValueError)
    handle = TASK.open([1])
    for raised, seen in ((KeyError, BackendFaultError), (KeyboardInterrupt, KeyboardInterrupt)):
        with pytest.raises(seen), handle.use():
            raise raised
    with handle.use() as state:
        assert state.read() == 1


def test_either_token_stops_long_work(tuned_device):
    own, option = CancelToken(), CancelToken()
    handle = TASK.open([0], tuned_device, cancel=own)
    for token, scope in ((option, option), (own, None)):
        with tw.options(cancel=scope), pytest.raises(tw.CancelledError), handle.use() as state:
            threading.Timer(0.01, token.cancel).start()
            state.triple(10**12)


def test_the_context_follows_the_threads_option():
    with TASK.open([1]).use() as state, tw.options(threads=5):
        assert state.context.threads == 5
