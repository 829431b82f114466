"""Arrays of every kind free their memory when dropped, and work in threads and forked workers."""

import gc
import multiprocessing
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest

import tilewise as tw
from support.mixed_steps import Scene
from tilewise.compute import Buffer

pytestmark = pytest.mark.one_process("it edits files, or starts threads or processes")


def run(seed, device, folder):
    (folder / str(seed)).mkdir()
    Scene(seed, device, folder / str(seed)).run(steps=8)


@pytest.mark.slow
def test_no_buffer_waits_for_the_garbage_collector(tmp_path):
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        for seed in range(30):
            run(seed, "reference", tmp_path)
        gc.collect()
        buffers = sum(isinstance(found, Buffer) for found in gc.garbage)
        closures = {x.__qualname__ for x in gc.garbage if type(x) is type(run)}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not buffers, closures


def test_threads_share_plans_and_layouts(tmp_path):
    def steps(thread):
        (tmp_path / f"thread{thread}").mkdir()
        for seed in range(6):
            run(seed, "reference", tmp_path / f"thread{thread}")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(steps, range(3)))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork")
def test_forked_workers(tmp_path):
    run(0, "cpu", tmp_path)
    # Python warns of forking a process that has threads.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pool = multiprocessing.get_context("fork").Pool(2)
    with pool:
        pool.starmap_async(run, [(seed, "cpu", tmp_path) for seed in (1, 2)]).get(timeout=300)


def test_a_library_that_another_thread_is_still_importing(monkeypatch):
    for name in ("scipy.sparse", "torch"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert tw.asarray(tw.asarray([1, 2]).to_numpy()).tolist() == [1, 2]
