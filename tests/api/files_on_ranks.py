"""Files written on some ranks and read on others; ``test_files.py`` starts this on three."""

import tracemalloc

import numpy as np
import pytest
from mpi4py import MPI

import tilewise as tw
from tilewise.api.files import load, save

WORLD = MPI.COMM_WORLD


def arrays():
    x = np.random.default_rng(0).normal(size=(23, 17, 9))
    x[5:15, :10] = 0
    dense = tw.asarray(x, tiles=(5, 5, 4))
    return {
        "dense": dense,
        "view": dense.blocks[::-1, 1:],
        "sparse": tw.asarray(x, "bfloat16", tiles=5, sparse=True),
        "one tile": tw.asarray(x[0]),
        "symmetric": tw.asarray(x[0] @ x[0].T, tiles=4, symmetric=(0, 1)),
        "number": tw.asarray(1j),
        "nothing": tw.zeros((3, 0)),
    }


@pytest.mark.parametrize(("writers", "readers"), [(3, 2), (2, 3), (1, 3), (3, 1)])
def test_any_ranks_read_what_any_wrote(tmp_path, monkeypatch, writers, readers):
    monkeypatch.setattr(save, "_WINDOW", 500)
    with tw.options(comm=None, device="reference"):
        expected = arrays()
        tw.save(tmp_path / f"alone{WORLD.rank}.h5", expected)
    first, second = (WORLD.Split(WORLD.rank < count) for count in (writers, readers))
    if WORLD.rank < writers:
        with tw.options(comm=first, distribution="cyclic", device="reference"):
            tw.save(tmp_path / "a.h5", arrays())
    WORLD.Barrier()
    if WORLD.rank < readers:
        with tw.options(comm=second, device="reference"):
            found = tw.load(tmp_path / "a.h5")
            assert (len(found["dense"].local_tiles()) < 60) == (readers > 1)
            for name, array in expected.items():
                assert (found[name].axes, found[name].nbytes) == (array.axes, array.nbytes)
                np.testing.assert_array_equal(found[name].to_numpy(), array.to_numpy())
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "alone0.h5").read_bytes()


def test_no_rank_holds_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_WINDOW", 2 * load.SPAN)
    with tw.options(device="reference"):
        array = tw.random((2400, 2400), seed=0, tiles=200, distribution="cyclic")
        tracemalloc.start()
        tw.save(tmp_path / "a.h5", array)
        found = tw.load(tmp_path / "a.h5")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 0.7 * array.nbytes
    whole = np.random.default_rng(0).random(array.shape)
    for (i, j), tile in found.local_tiles().items():
        np.testing.assert_array_equal(tile, whole[200 * i :, 200 * j :][:200, :200])


def test_all_ranks_hear_of_a_failure(tmp_path):
    with pytest.raises(tw.FileError, match="cannot write"):
        tw.save(tmp_path / "missing" / "a.h5", tw.ones((4, 4), tiles=2))
    tw.save(tmp_path / "a.h5", tw.full((1200, 1200), 7.0, tiles=400))
    if WORLD.rank == 0:
        with (tmp_path / "a.h5").open("r+b") as file:
            file.seek(10**6)
            file.write(b"damage")
    WORLD.Barrier()
    with pytest.raises(tw.FileError, match="checksum"):
        tw.load(tmp_path / "a.h5")


def test_ranks_must_save_the_same_arrays_to_the_same_file(tmp_path):
    rank, path = WORLD.rank, tmp_path / "a.h5"
    a, b = tw.full(4, 1.0, tiles=2), tw.full(4, 2.0, tiles=2)
    tw.save(path, a)
    (own := tmp_path / str(rank)).mkdir()
    for where, what, message in [
        (path, b if rank else a, "different arrays"),
        (path, {"a": a[:2], "b": a[2:] if rank else a[:2]}, "different arrays"),
        (path, tw.full(3, rank, distribution="replicated"), "different values"),
        (tmp_path / f"{rank}.h5", b, "one file"),
        (own / "a.h5", b, "one file"),
    ]:
        with pytest.raises(tw.InvalidError, match=message):
            tw.save(where, what)
    WORLD.Barrier()
    assert [file.name for file in tmp_path.rglob("*.*")] == ["a.h5"]
    assert tw.load(path).tolist() == [1] * 4
    tw.save(own / ".." / "a.h5", b)
    with tw.options(comm=None):
        tw.save(own / "a.h5", tw.full(4, rank))
    with pytest.raises(tw.InvalidError, match="different files"):
        tw.load(own / "a.h5")
