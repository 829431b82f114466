"""Memory, threads, other libraries' arrays and 64-bit indices, on a real card."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cuda.foreign import ordinal_of
from tilewise.compute.cuda.opening import open_backend
from tilewise.compute.selection import get_backend
from tilewise.dtypes import bfloat16
from tilewise.errors import BackendUnavailableError, InvalidError, TooLargeError
from tilewise.tables import Placement
from tilewise.tables.build import make_map, make_reduction
from tilewise.testing._formulas import convert, copy


@pytest.fixture
def backend(cuda):
    return get_backend(cuda)


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


@pytest.fixture
def torch(cuda):
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    return module


def place(*strides):
    return Placement(np.zeros(1, np.int64), np.array([strides], np.int64))


def run(backend, table, out, *inputs):
    launch = choose_kernel(backend, table, Settings()).launch
    launch.run(out, inputs, (), backend.allocate(launch.workspace))
    return launch.detail


def read(backend, view):
    buffer, dtype, shape, offset, strides, _ = view
    steps = [stride * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, backend.download(buffer), offset * dtype.itemsize, steps)


class InterfaceOnly:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, **changes}


@pytest.mark.parametrize("nbytes", [0, 1, 100_003])
def test_bytes_come_back(backend, nbytes):
    data = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
    assert np.array_equal(backend.download(backend.duplicate(backend.upload(data))), data)


def test_description_is_json(backend):
    assert json.loads(json.dumps(backend.describe()))["multiprocessors"] > 0


def test_too_much_memory_is_refused_and_survived(backend):
    for nbytes in (backend.describe()["memory_bytes"], 2**70):
        with pytest.raises(TooLargeError, match="are free"):
            backend.allocate(nbytes)
    assert backend.allocate(1).address % 256 == 0


def test_missing_card_is_named(cuda):
    with pytest.raises(BackendUnavailableError, match="cuda:999 names no card"):
        open_backend(999)


def test_threads_share_a_launch(backend):
    table = make_map(copy("int64").program, np.array([[300, 200]]), place(200, 1), [place(1, 300)])
    launch = choose_kernel(backend, table, Settings()).launch

    def transposes(seed):
        data = np.arange(60_000).reshape(200, 300) + seed
        source, out = backend.upload(data.ravel().view(np.uint8)), backend.allocate(data.nbytes)
        launch.run(out, [source], (), backend.allocate(0))
        return backend.download(out).tobytes() == data.T.tobytes()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(transposes, range(200)))


@pytest.mark.parametrize("wrap", [lambda array: array, InterfaceOnly], ids=["cupy", "interface"])
def test_adopts_strided_views_without_copying(backend, cupy, wrap):
    host = np.arange(210.0).reshape(5, 6, 7)
    array = cupy.asarray(host)
    for index in (np.s_[:], np.s_[::-1, 1::2, 5:0:-3], np.s_[2, 3, 4, ...], np.s_[:0]):
        view = backend.adopt(wrap(array[index]))
        array += 1
        host += 1
        assert np.array_equal(read(backend, view), host[index])
    assert ordinal_of(wrap(array)) == 0


@pytest.mark.parametrize("wrap", [lambda array: array, InterfaceOnly], ids=["cupy", "interface"])
def test_waits_for_the_producer(backend, cupy, wrap):
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.zeros(1 << 26, np.float32)
        for _ in range(200):
            array += 1
        view = backend.adopt(wrap(array[-4:]))
    assert read(backend, view).tolist() == [200] * 4


def test_adopts_and_keeps_a_bfloat16_tensor(backend, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.arange(24, device="cuda").to(torch.bfloat16).reshape(4, 6).T[1:]
        view, address = backend.adopt(tensor), tensor.data_ptr()
        del tensor
        gc.collect()
        torch.full((24,), -1, device="cuda", dtype=torch.bfloat16)
    assert (view.dtype, view.buffer.address) == (bfloat16(), address)
    assert np.array_equal(read(backend, view), np.arange(24).reshape(4, 6).T[1:])


def test_refuses_tensors_whose_memory_is_not_their_value(backend, torch):
    numbers = torch.ones(4, dtype=torch.complex64, device="cuda")
    for tensor in (numbers.conj(), numbers.conj().imag, numbers.clone().requires_grad_()):
        with pytest.raises(InvalidError):
            backend.adopt(tensor)


def test_refuses_what_it_cannot_view(backend, cupy):
    array = cupy.zeros(8)
    for obj in (np.zeros(3), InterfaceOnly(array, shape=(3,), strides=(12,))):
        with pytest.raises(InvalidError):
            backend.adopt(obj)


def test_more_elements_than_32_bits_count(backend, cupy):
    rows, columns = 65_600, 65_537
    if cupy.cuda.runtime.memGetInfo()[0] < 4 * rows * columns:
        pytest.skip("the card has too little free memory")
    down, across = (cupy.arange(n).astype(np.uint8) for n in (rows, columns))
    source = down[:, None] * np.uint8(3) + across
    extents, given = np.array([[rows, columns]]), backend.adopt(source).buffer
    out = backend.allocate(source.nbytes)
    for strides, expected in ((place(columns, 1), source), (place(1, rows), source.T)):
        table = make_map(copy("uint8").program, extents, strides, [place(columns, 1)])
        assert "64-bit" in run(backend, table, out, given)
        assert (out.memory.reshape(expected.shape) == expected).all()

    program = convert("uint8", "int64").program
    row_sums = source.sum(axis=1, dtype=np.int64)
    for kept, expected in ((0, row_sums.sum(keepdims=True)), (1, row_sums)):
        table = make_reduction("sum", program, extents, place(kept, 0), [place(columns, 1)], kept)
        run(backend, table, out, given)
        assert (out.memory[: expected.nbytes].view(np.int64) == expected).all()
