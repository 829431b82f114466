"""Memory that other libraries share, while one side or the other is kept busy on a real card."""

from types import SimpleNamespace

import numpy as np
import pytest

import tilewise as tw
from tilewise.compute import cuda as layer
from tilewise.compute import dlpack

SIZE = 1 << 18
SOURCE = """
extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 60000000;) {} }
extern "C" __global__ void twice(double* x) { x[blockIdx.x * 256 + threadIdx.x] *= 2; }
"""


class Interface:
    def __init__(self, array, read_only=False):
        self.array = array
        data = (array.data.ptr, read_only)
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | {"data": data}


class Capsules:
    def __init__(self, array, flags=0):
        self.array, self.flags, self.__dlpack_device__ = array, flags, array.__dlpack_device__

    def __dlpack__(self, **asked):
        capsule = self.array.__dlpack__(**asked)
        dlpack.add_flags(capsule, self.flags)
        return capsule


class OldCapsules(Capsules):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class FrozenByInterface(Capsules, Interface):
    def __init__(self, array):
        Capsules.__init__(self, array)
        Interface.__init__(self, array, read_only=True)


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


@pytest.fixture
def stall(cupy):
    """Keeps a stream, by default tilewise's, busy for some hundredths of a second."""
    spin = cupy.RawKernel(SOURCE, "spin")

    def stall(stream=cupy.cuda.Stream.null):
        with stream:
            spin((1,), (1,), ())

    return stall


@pytest.fixture(params=["cupy", "torch", "interface", "capsules"])
def other(request, cupy, stall):
    """A library with a side stream, which is current inside ``on_side()``."""
    stream = cupy.cuda.Stream(non_blocking=True)
    library = SimpleNamespace(
        stall=lambda: stall(stream),
        wait=stream.synchronize,
        on_side=lambda: stream,
        full=lambda value: cupy.full(SIZE, float(value)),
        wrap={"interface": Interface, "capsules": Capsules}.get(request.param, lambda x: x),
        take=cupy.asarray if request.param == "interface" else cupy.from_dlpack,
    )
    if request.param == "torch":
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch has no CUDA")
        library.on_side = lambda: torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr))
        library.full = lambda value: torch.full((SIZE,), value, dtype=torch.float64, device="cuda")
        library.take = torch.from_dlpack
    return library


# The first round compiles and allocates, which makes everything wait.
ROUNDS = range(3)


def only_value(array):
    (value,) = np.unique(array.to_numpy())
    return value


@pytest.mark.parametrize("leaves_stream", [False, True])
def test_a_copy_ends_before_the_source_changes(other, stall, leaves_stream):
    for _ in ROUNDS:
        with other.on_side():
            x = other.full(1)
            other.wait()
            stall()
            A = None if leaves_stream else tw.asarray(other.wrap(x))
        A = tw.asarray(other.wrap(x)) if leaves_stream else A
        with other.on_side():
            x += 6
        assert only_value(A) == 1


def test_statements_on_borrowed_memory_take_their_turn(other, stall):
    for _ in ROUNDS:
        with other.on_side():
            x = other.full(1)
            A = tw.asarray(other.wrap(x), copy=False)
            other.stall()
            x += 1
            before = A * 10
            stall()
            A += 1
            late = A * 10
            x *= 2
            other.stall()
            x += 1
            assert only_value(A) == 7 == float(x.max())
            assert (only_value(before), only_value(late)) == (20, 30)


def test_borrowed_memory_is_read_before_it_is_reused(other, stall):
    for _ in ROUNDS:
        with other.on_side():
            x = other.full(1)
            stall()
            B = tw.asarray(other.wrap(x), copy=None) * 2
            del x
            reused = [other.full(7) for _ in range(3)]
        assert only_value(B) == 2 and reused


def test_statements_on_lent_memory_take_their_turn(cuda, other, stall):
    for _ in ROUNDS:
        A = tw.ones(SIZE, device=cuda)
        with other.on_side():
            x = other.take(A)
            other.stall()
            x += 1
            A *= 10
            stall()
            A += 1
            assert float((x + 0).max()) == 21 == only_value(A)


def test_lent_memory_is_read_before_it_is_reused(cuda, other):
    for _ in ROUNDS:
        with other.on_side():
            x = other.take(tw.ones(SIZE, device=cuda))
            other.stall()
            y = x * 2
            del x
        reused = [tw.full(SIZE, 7.0, device=cuda) for _ in range(3)]
        other.wait()
        assert float(y.max()) == 2 and reused


def test_a_users_kernel_takes_its_turn(other, stall):
    stream, twice = layer.new_stream(), layer.function(SOURCE, "twice")
    for _ in ROUNDS:
        with other.on_side():
            x = other.full(1)
            launch = stream.bind(twice, 256, other.wrap(x))
            other.stall()
            x += 1
            launch(SIZE // 256)
            stall()
            launch(SIZE // 256)
            assert float((x + 1).max()) == 9


def test_a_users_kernel_is_not_given_a_copy_to_write(cuda):
    S = tw.ones((16, 16), tiles=4, sparse=True, device=cuda)
    with pytest.raises(tw.InvalidError, match="only a dense array"):
        layer.new_stream().launch(layer.function(SOURCE, "twice"), 1, 256, S)


@pytest.mark.parametrize(
    "frozen",
    [
        lambda x: Interface(x, read_only=True),
        lambda x: Capsules(x, dlpack.READ_ONLY),
        OldCapsules,
        FrozenByInterface,
    ],
)
def test_read_only_memory_is_not_written(cupy, frozen):
    x = cupy.ones(8)
    A = tw.asarray(frozen(x), copy=False)
    with pytest.raises(tw.InvalidError, match="read-only"):
        A *= 0
    own = tw.asarray(frozen(x))
    own *= 3
    assert x.all() and (A + own).sum() == 32


def test_jax_arrays_are_read_only(cuda, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    x = pytest.importorskip("jax.numpy").ones(8)
    if x.__dlpack_device__()[0] != dlpack.CUDA:
        pytest.skip("this JAX has no CUDA")
    for array in (x, x.astype("bfloat16")):
        A = tw.asarray(array, copy=False)
        with pytest.raises(tw.InvalidError, match="read-only"):
            A *= 0
        assert A.sum() == 8
