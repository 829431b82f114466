"""The cache stays small for work that never repeats, and grows for a loop."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime import one_rank, screening
from tilewise.runtime.evaluate import runners
from tilewise.structure.cache import Cache
from tilewise.structure.layout import sparse_layout, view_of

MB = 1 << 20


def misses(cache, keys, nbytes=MB):
    before = cache.insertions
    for key in keys:
        if cache.get(key) is None:
            cache.put(key, "value", nbytes)
    return cache.insertions - before


def test_the_least_recently_used_go_first():
    cache = Cache(3.5 * MB, 100 * MB, spared=0)
    misses(cache, "abcad")
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c", "d"]


def test_a_loop_that_does_not_fit_is_planned_twice_at_most():
    cache = Cache(10 * MB, 1000 * MB, spared=0)
    assert [misses(cache, range(100)) for _ in range(3)] == [100, 91, 0]
    misses(cache, range(100, 400))
    assert cache.nbytes <= 10 * MB


def test_work_that_repeats_stays_among_more_that_does_not():
    cache, fresh = Cache(10 * MB, 1000 * MB, spared=0), iter(range(20, 10_000))
    sweeps = ([n // 5 if n % 5 == 0 else next(fresh) for n in range(100)] for _ in range(8))
    assert [misses(cache, keys) for keys in sweeps][3:] == [80] * 5
    assert cache.nbytes <= 31 * MB


def test_a_few_large_entries_stay_up_to_the_hard_limit():
    cache = Cache(MB, 100 * MB, spared=8)
    assert [misses(cache, "abc", 30 * MB) for _ in range(2)] == [3, 0]
    misses(cache, "defgabcdefg", 30 * MB)
    assert cache.nbytes <= 100 * MB
    misses(cache, ["huge"], 1000 * MB)
    assert cache.get("huge") and not cache.get("g")


def test_a_layout_that_is_made_again_is_known_again():
    whole = tw.ones((5, 7), tiles=1)._contents().layout

    def keys():
        for n in range(1, 21):
            yield "plan", (sparse_layout(whole.tiling, whole.tiles().take(np.arange(n))),)

    cache = Cache(5 * MB, 100 * MB, spared=0)
    assert [misses(cache, keys()) for _ in range(3)] == [20, 16, 0]


def test_a_remembered_view_does_not_keep_its_parents_layout():
    whole = tw.ones((11, 3), tiles=1)._contents()
    layout = sparse_layout(whole.layout.tiling, whole.layout.tiles().take(np.arange(7)))
    view_of(layout, (range(2), range(2)))
    alive = weakref.ref(layout)
    del layout
    assert alive() is None


@pytest.mark.slow
def test_changing_statements_leave_memory_flat(monkeypatch):
    rng = np.random.default_rng(0)

    def statements(count):
        for _ in range(count):
            n = rng.integers(6, 12)
            values = rng.normal(size=(n, n)) * (rng.random((n, n)) < 0.4)
            A, C = tw.asarray(values, tiles=1, sparse=True), tw.Array()
            with tw.options(threshold=rng.random() / 2):
                C["i,j"] = rng.random() * A["i,k"] * A["k,j"]
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    for name, value in {"least_bytes": MB // 8, "spared": 0}.items():
        for cache in (runners, one_rank._variants, screening._screens):
            monkeypatch.setattr(cache, name, value)
    with tw.options(device="reference"):
        statements(2)
        tracemalloc.start()
        try:
            early = statements(5)
            assert statements(12) - early < MB // 4  # each would add some 60 kB
        finally:
            tracemalloc.stop()
