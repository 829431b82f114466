"""The memory half of a back end, and what it says about itself."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tilewise.compute.backend import Backend, Buffer, HostBytes, Settings, choose_kernel
from tilewise.compute.host import address_of
from tilewise.compute.selection import canonical_device, get_backend
from tilewise.dtypes import FLOAT32
from tilewise.errors import TooLargeError
from tilewise.tables import Contraction, GroupedContraction, Map, Placement, Reduction
from tilewise.tables.build import make_map
from tilewise.tables.program import copy_program
from tilewise.testing._data import generator

# The largest is past the sizes at which allocators turn to pools and to pages of their own.
SIZES = (0, 1, 7, 64, 4099, (2 << 20) + 5)
WIDEST_ELEMENT = 16


def random_bytes(nbytes: int, seed: int = 0) -> HostBytes:
    return generator("bytes", nbytes, seed).integers(0, 256, nbytes, np.uint8)


def assert_holds(backend: Backend, buffer: Buffer, data: HostBytes) -> None:
    assert buffer.nbytes == data.nbytes
    assert_array_equal(backend.download(buffer), data, strict=True)


def test_allocations_are_aligned_and_apart(device: str) -> None:
    backend, sizes = get_backend(device), [size for size in SIZES * 3 if size]
    buffers = [backend.allocate(size) for size in sizes]
    assert [buffer.nbytes for buffer in buffers] == sizes
    buffers += [backend.upload(random_bytes(size + 1)[1:]) for size in sizes]
    for buffer in buffers:
        assert isinstance(buffer, Buffer)
        assert buffer.address % WIDEST_ELEMENT == 0
    for lower, upper in pairwise(sorted(buffers, key=lambda buffer: buffer.address)):
        assert lower.address + lower.nbytes <= upper.address


@pytest.mark.parametrize("nbytes", SIZES)
def test_upload_and_download_make_copies(device: str, nbytes: int) -> None:
    backend, data = get_backend(device), random_bytes(nbytes)
    given = data.copy()
    buffer = backend.upload(given)
    given += 1
    assert_holds(backend, buffer, data)
    backend.download(buffer)[:] += 1
    assert_holds(backend, buffer, data)


def test_upload_takes_read_only_bytes_at_any_address(device: str) -> None:
    backend, data = get_backend(device), random_bytes(100)
    data.flags.writeable = False
    for start in range(4):
        assert_holds(backend, backend.upload(data[start:]), data[start:])


def test_buffers_may_be_empty(device: str) -> None:
    backend, nothing = get_backend(device), random_bytes(0)
    empty, full = backend.allocate(0), backend.allocate(8)
    for buffer in (empty, empty.part(0, 0), full.part(0, 0), full.part(8, 0)):
        assert_holds(backend, buffer, nothing)


@pytest.mark.parametrize("nbytes", SIZES[-2:])
def test_a_part_is_a_window_that_outlives_its_parent(device: str, nbytes: int) -> None:
    backend, data = get_backend(device), random_bytes(nbytes)
    whole = backend.upload(data)
    outer = whole.part(3, nbytes - 10)
    inner = outer.part(14, 1001)
    assert (outer.address, inner.address) == (whole.address + 3, whole.address + 17)
    assert_holds(backend, outer, data[3:-7])
    del whole, outer
    # Had the memory been freed, one of these would most likely be given it.
    others = [backend.upload(~data) for _ in range(4)]
    assert_holds(backend, inner, data[17:1018])
    assert_holds(backend, others[0], ~data)


def test_download_waits_for_a_kernel_that_writes_a_part(device: str) -> None:
    backend, count = get_backend(device), 500_000
    flat = Placement(np.zeros(1, np.int64), np.ones((1, 1), np.int64))
    table = make_map(copy_program(FLOAT32, FLOAT32), np.array([[count]]), flat, [flat])
    launch = choose_kernel(backend, table, Settings()).launch
    values, expected = np.arange(count, dtype=FLOAT32).view(np.uint8), random_bytes(4 * count + 12)
    whole = backend.upload(expected)
    # As in a statement, nothing holds on to the input or the workspace once the work is queued.
    launch.run(
        whole.part(4, values.nbytes),
        [backend.upload(values)],
        [],
        backend.allocate(launch.workspace),
    )
    backend.upload(~values)
    expected[4:-8] = values
    assert_holds(backend, whole, expected)


def test_threads_share_the_memory(device: str) -> None:
    backend = get_backend(device)

    def round_trips(seed: int) -> None:
        for nbytes in (7, 4099, 200_000) * 4:
            data = random_bytes(nbytes, seed)
            assert_holds(backend, backend.upload(data), data)
        backend.synchronize()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(round_trips, range(4)))


@pytest.mark.parametrize("power", [60, 63, 70])
def test_too_much_is_refused_and_the_device_stays_usable(device: str, power: int) -> None:
    backend, data = get_backend(device), random_bytes(100)
    with pytest.raises(TooLargeError):
        backend.allocate(2**power)
    backend.synchronize()
    assert_holds(backend, backend.upload(data), data)


def test_capacity_does_not_depend_on_what_is_in_use(device: str) -> None:
    backend = get_backend(device)
    capacity = backend.capacity
    assert isinstance(capacity, int)
    held = backend.upload(np.ones(16 << 20, np.uint8))
    assert held.nbytes <= backend.capacity == capacity < 2**60


def test_host_buffers_are_numpy_arrays(device: str) -> None:
    backend, data = get_backend(device), random_bytes(100)
    assert isinstance(backend.on_host, bool)
    if backend.on_host:
        part = backend.upload(data).part(8, 40)
        assert address_of(part.memory) == part.address
        assert_array_equal(part.memory, data[8:48], strict=True)


def test_the_device_describes_itself(device: str) -> None:
    backend = get_backend(device)
    assert backend.device == canonical_device(backend.device) == device
    facts = backend.describe()
    assert isinstance(facts, dict) and facts
    assert json.loads(json.dumps(facts, allow_nan=False)).keys() == facts.keys()


def test_kernels_have_names_of_their_own_and_cover_every_table(device: str) -> None:
    kernels = get_backend(device).kernels
    names = [kernel.name for kernel in kernels]
    assert all(names) and len(set(names)) == len(names)
    for table in (Map, Reduction, Contraction, GroupedContraction):
        assert any(issubclass(table, kernel.takes) for kernel in kernels)
