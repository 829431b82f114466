"""``save``, ``load`` and pickles: round trips, damage, and failures while writing."""

import itertools
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

import tilewise as tw
from support.mutations import altered, pick
from support.ranks import run_tests
from support.scale import SCALE
from support.signed_groups import AXES, random_array
from tilewise import disk
from tilewise.structure.bundles import Arrangement, Column

pytestmark = pytest.mark.one_process("it edits files, or starts threads or processes")

FIXTURES = Path(__file__).parent / "data"
TYPES = ["bool", "int8", "uint64", "float16", "bfloat16", "float32", "complex64", "complex128"]


def samples():
    """What the files of format 1 in ``data`` hold. Those must never be written again."""
    rng = np.random.default_rng(0)
    spaces = {"occ": range(0, 2), "vir\n</é>": range(2, 4)}
    axis = tw.Axis(
        (2, 0, 1, 3), spaces=spaces, charges=[(0, 1), (1, 0), (1, 1), (0, 0)], group="U1xZ2"
    )
    x = rng.integers(-9, 9, (6, 6)).astype(float)
    return {
        "dense": tw.asarray(x, tiles=((1, 5), 4)),
        "a/b\0 sparse": tw.asarray(np.triu(x) * 1j, "complex64", tiles=2, sparse=True),
        "ruled": tw.ones((6, 6), "int32", tiles=axis, rule=tw.Rule((1, -1), (0, 1))),
        "antisymmetric": tw.asarray(x - x.T, tiles=2, antisymmetric=(0, 1)),
        "half": tw.asarray(x, "bfloat16"),
        "scalar": tw.asarray(2.5),
        "no elements": tw.zeros((0, 3)),
        "no tiles": tw.zeros((4, 4), tiles=2, sparse=True),
        "": tw.Array(),
    }


def special_samples():
    """What the files named ``format1_special`` hold: the other kinds, and the other types."""
    x = np.random.default_rng(0).integers(-9, 9, (6, 6)).astype(float)
    few, screened = scipy.sparse.coo_array(x * (x > 3)), tw.eye(2, tiles=1, sparse=True)
    screened._store(None, 0.0625)
    return {
        "symmetric": tw.asarray(x + x.T, tiles=2, symmetric=(0, 1)),
        "diagonal": tw.diagonal_array(tw.asarray(x[0], tiles=4), 3),
        "nested": tw.nested({(0,): x[:2, :3], (2,): x[:1, :1]}, (3,)),
        "screened": screened,
        **{name: tw.sparse.asarray(few, format=name) for name in ("csr", "csc", "coo")},
        "bsr": tw.sparse.asarray(few.tobsr((2, 3))),
        **{name: tw.asarray(abs(x[0]), name) for name in TYPES},
    }


def packed_samples():
    """What the files named ``format2`` hold."""
    rng, eightfold = np.random.default_rng(0), [((1, 0, 2, 3), 1), ((2, 3, 0, 1), 1)]
    band = {(0, 1): [[2.0]], (5, 900): [[3.0]]}
    return {
        "eightfold": random_array(rng, 4, AXES[0], eightfold)[0],
        "pairs": random_array(rng, 4, AXES[3], [((1, 0, 3, 2), -1)])[0],
        "triples": random_array(rng, 5, AXES[1], [((1, 0, 2, 3, 4), -1), ((0, 1, 3, 4, 2), 1)])[0],
        "large cells": tw.ones((70, 70), "int8", symmetric=(0, 1)),
        "banded": tw.from_tiles(band, (1000, 1000), 1, antisymmetric=(0, 1)),
    }


def charged_samples():
    """What the files named ``format2_charged`` hold: fermions, and fused axes with their arrows."""
    mode = tw.Axis((1, 2), charges=(0, 1), fermionic=True)
    spinful = tw.Axis((1, 1, 2), charges=[(0, 0), (1, 1), (1, -1)], fermionic=(True, False))
    charged, neutral = tw.Axis((1, 2), charges=(0, 1)), tw.Axis((2,), charges=(0,))
    odd = tw.random(tiles=[mode] * 3, rule=tw.Rule((1, -1, 1), 1), dtype=complex, seed=1)
    plain = tw.random(tiles=(charged, neutral, charged), rule=tw.Rule((1, -1, -1)), seed=2)
    return {
        "odd": odd,
        "spinful": tw.random(tiles=[spinful] * 2, rule=tw.Rule((1, -1)), seed=3),
        "fused fermions": tw.fuse_axes(odd, (1, 2)),
        "weights": tw.asarray([1.0, 2, 3], tiles=[mode]),
        "arrows": tw.fuse_axes(plain, (0, 1)),
    }


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for name in expected:
            assert_same(found[name], expected[name])
    elif repr(expected) == "tilewise.Array()":
        assert repr(found) == repr(expected)
    else:
        assert repr(found) == repr(expected)
        for name in ("axes", "dtype", "sparse", "stored_tiles", "rule", "screening_error"):
            assert getattr(found, name) == getattr(expected, name), name
        assert found.symmetries == expected.symmetries
        assert values_of(found) == values_of(expected)


def values_of(array):
    values = array.to_numpy()
    return (
        [np.asarray(x).tolist() for x in values.flat]
        if values.dtype == object
        else values.tobytes()
    )


def test_round_trip(tmp_path, device):
    with tw.options(device=device):
        arrays = samples()
    tw.save(tmp_path / "all.h5", arrays)
    loaded = tw.load(str(tmp_path / "all.h5"), device=device)
    assert_same(loaded, arrays)
    assert loaded["dense"].device == device
    assert_same(pickle.loads(pickle.dumps(arrays)), arrays)
    assert os.listdir(tmp_path) == ["all.h5"]


@pytest.mark.parametrize(
    ("name", "made"),
    [
        ("format1", samples),
        ("format1_special", special_samples),
        ("format2", packed_samples),
        ("format2_charged", charged_samples),
    ],
)
def test_every_format_still_opens_and_is_still_written(tmp_path, name, made):
    arrays = made()
    assert_same(tw.load(FIXTURES / f"{name}.h5"), arrays)
    assert_same(pickle.loads((FIXTURES / f"{name}.pickle").read_bytes()), arrays)
    if name.startswith("format2"):
        tw.save(tmp_path / "a.h5", arrays)
        assert datasets_of(tmp_path / "a.h5") == datasets_of(FIXTURES / f"{name}.h5")
        return
    # Symmetric arrays are now written packed. The others are written as they always were.
    tw.save(tmp_path / "a.h5", {key: x for key, x in arrays.items() if "symmetric" not in key})
    found, old = (datasets_of(path) for path in (tmp_path / "a.h5", FIXTURES / f"{name}.h5"))
    assert {x for key, x in found.items() if key[0].isdecimal()} < set(old.values())
    with h5py.File(tmp_path / "a.h5") as file:
        assert file.attrs["version"] == 1


def test_what_a_reader_of_format_1_would_misread_gets_format_2(tmp_path):
    for name, array in (charged_samples() | packed_samples()).items():
        tw.save(tmp_path / "a.h5", array)
        with h5py.File(tmp_path / "a.h5") as file:
            assert file.attrs["version"] == array.__reduce__()[2]["version"] == 2, name
    parts = [tw.Axis((1, 2), charges=(0, 1)), tw.Axis((2,), charges=(0,))]
    fused = tw.load(FIXTURES / "format2_charged.h5")["arrows"]
    assert tw.split_axis(fused, 0, parts).rule == tw.Rule((1, -1, -1))


def test_packed_values_load_whatever_cells_their_writer_chose(monkeypatch):
    x = np.subtract.outer(np.arange(9.0) ** 2, np.arange(9.0) ** 2)
    array = tw.asarray(x, tiles=((4, 5),) * 2, antisymmetric=(0, 1))
    tiling, ((axes, bundle),) = array._structure.arrangement
    coarse = Arrangement(tiling, (Column(axes, replace(bundle, edge=4)),))
    with monkeypatch.context() as patch:
        patch.setattr(Arrangement, "packing", lambda *_: coarse)
        state = pickle.dumps(array)
    assert len(state) != len(pickle.dumps(array))
    assert_same(loaded := pickle.loads(state), array)
    assert loaded.nbytes == array.nbytes


def datasets_of(path):
    with h5py.File(path) as file:
        file.visit((names := []).append)
        found = {name: file[name][()] for name in names if not name.isdecimal()}
    return {name: (values.dtype, values.shape, values.tobytes()) for name, values in found.items()}


@pytest.mark.parametrize("dtype", TYPES)
def test_views_of_every_type(tmp_path, dtype):
    x = np.random.default_rng(1).integers(0, 3, (5, 6, 7))
    with tw.options(device="reference"):
        whole = tw.asarray(x * (x > 1), dtype, tiles=2, sparse=dtype in TYPES[::2])
        for array in (whole, whole.blocks[::-1, 1:], whole.blocks[:1], tw.transpose(whole)):
            tw.save(tmp_path / "a.h5", array)
            assert_same(tw.load(tmp_path / "a.h5"), array)
            assert_same(pickle.loads(pickle.dumps(array)), array)


def test_the_documented_layout_needs_only_h5py(tmp_path):
    x = np.random.default_rng(2).random((1100, 1000))
    tw.save(tmp_path / "a.h5", tw.asarray(x))
    with h5py.File(tmp_path / "a.h5") as file:
        facts = json.loads(file["manifest"][()].tobytes())["array"]
        values = file[f"{facts['part']}/values"][()]
        assert file["0/values.crc32"][2] == zlib.crc32(values.tobytes()[2 * 2**22 :])
        with h5py.File(tmp_path / "packed.h5", "w") as copy:
            copy.attrs.update(file.attrs)
            file.visititems(
                lambda name, node: (
                    (
                        isinstance(node, h5py.Dataset)
                        and copy.create_dataset(name, data=node[()], compression=1)
                        and None
                    )
                    or None
                )
            )
    np.testing.assert_array_equal(values.reshape(x.shape), x)
    np.testing.assert_array_equal(tw.load(tmp_path / "packed.h5").to_numpy(), x)


def test_damage_is_an_error_or_harmless(tmp_path):
    path = tmp_path / "a.h5"
    with tw.options(device="reference"):
        arrays = dict(list(samples().items())[:3])
        tw.save(path, arrays)
        whole, refused = path.read_bytes(), 0
        for position in np.random.default_rng(3).integers(0, len(whole), 80 * SCALE):
            path.write_bytes(whole[:position])
            with pytest.raises(tw.FileError, match=r"cut short|damaged"):
                tw.load(path)
            flipped = bytes([whole[position] ^ 1 << position % 8])
            path.write_bytes(whole[:position] + flipped + whole[position + 1 :])
            try:
                assert_same(tw.load(path), arrays)
            except tw.FileError:
                refused += 1
    assert refused > 25


def rewrite_manifest(path, change):
    with h5py.File(path, "r+") as file:
        facts = json.loads(file["manifest"][()].tobytes())
        text = json.dumps(change(facts)).encode()
        del file["manifest"]
        file["manifest"] = np.frombuffer(text, np.uint8)
        file["manifest.crc32"][0] = zlib.crc32(text)


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "os.system"},
        {"dtype": "object"},
        {"dtype": "float32"},
        {"cuts": [[0, 6], [0, 6]]},
        {"cuts": [[0, 1, 4, 6], [0, 2, 4, 6]]},
        {"axes": [{"sizes": [2**40], "spaces": {}, "group": None, "charges": None}] * 2},
        {"rule": {"signs": [1, -1], "total": 0}},
        {"part": 7},
    ],
)
def test_a_manifest_is_not_trusted(tmp_path, change):
    tw.save(tmp_path / "a.h5", samples()["a/b\0 sparse"])
    rewrite_manifest(tmp_path / "a.h5", lambda facts: {"array": facts["array"] | change})
    with pytest.raises(tw.FileError, match="damaged"):
        tw.load(tmp_path / "a.h5")


def test_altered_facts_give_a_usable_array_or_an_error(tmp_path):
    rng, path, refused = np.random.default_rng(4), tmp_path / "a.h5", []
    arrays = [*samples().values(), *list(special_samples().values())[:8]]

    def unpickled(array):
        (loaded := tw.Array()).__setstate__(altered(rng, array.__reduce__()[2]))
        return loaded

    def loaded(array):
        tw.save(path, array)
        rewrite_manifest(path, lambda facts: altered(rng, facts))
        return tw.load(path)

    for number in range(200 * SCALE):
        try:
            found = (unpickled if number % 8 else loaded)(pick(rng, arrays))
            if repr(found) != "tilewise.Array()" and math.prod(found.shape) < 10**6:
                found.to_numpy()
            assert repr(pickle.loads(pickle.dumps(found))) == repr(found)
        except tw.Error as error:
            refused.append(type(error))
    assert 50 * SCALE < refused.count(tw.FileError) < 195 * SCALE


def test_sizes_that_are_only_claimed_are_not_allocated(tmp_path):
    for name, size, error in [
        ("manifest", 2**28 + 1, tw.TooLargeError),
        ("0/boxes", 2**40, tw.FileError),
    ]:
        tw.save(tmp_path / "a.h5", tw.ones(3))
        with h5py.File(tmp_path / "a.h5", "r+") as file:
            del file[name]
            dataset = file.create_dataset(name, size, np.uint8, chunks=2**19, compression=1)
            dataset[: 2**19] = np.random.default_rng(0).integers(256, size=2**19)
        with pytest.raises(error, match=r"the limit is|never written in full"):
            tw.load(tmp_path / "a.h5")


def test_other_files_are_named_for_what_they_are(tmp_path):
    path = tmp_path / "a.h5"
    with pytest.raises(tw.FileError, match="No such file"):
        tw.load(path)
    path.write_text("text")
    with pytest.raises(tw.FileError, match="not an HDF5 file"):
        tw.load(path)
    h5py.File(path, "w").close()
    with pytest.raises(tw.FileError, match=r"not one that tw\.save wrote"):
        tw.load(path)
    tw.save(path, tw.ones(3))
    with h5py.File(path, "r+") as file:
        del file["0/values"]
        file["0/values"] = h5py.ExternalLink(tmp_path / "other.h5", "values")
    with pytest.raises(tw.FileError, match="of its own"):
        tw.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["version"] = 3
    with pytest.raises(tw.FileError, match="format version 3"):
        tw.load(path)


def test_a_refused_save_changes_nothing(tmp_path):
    path, link = tmp_path / "a.h5", tmp_path / "link.h5"
    tw.save(path, tw.ones(3))
    path.chmod(0o640)
    link.symlink_to(path)
    tw.save(link, tw.ones(4))
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640
    for bad in ([tw.ones(3)], {"a": np.ones(3)}, {1: tw.ones(3)}):
        with pytest.raises(tw.InvalidError):
            tw.save(path, bad)
    for place in (tmp_path, tmp_path / "missing" / "a.h5"):
        with pytest.raises(tw.FileError, match="cannot write"):
            tw.save(place, tw.ones(3))
    assert tw.load(path).shape == (4,)


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX names and owners")
def test_names_links_and_owners(tmp_path):
    array = tw.ones(3)
    for name in ("größe 😀.h5", "😀" * 63, os.fsdecode(b"\xff.h5"), "-x\n"):
        tw.save(tmp_path / name, array)
        assert_same(tw.load(os.fsencode(tmp_path / name)), array)
    (tmp_path / "dangling").symlink_to("target")
    (tmp_path / "loop").symlink_to("loop")
    tw.save(tmp_path / "dangling", array)
    for place in (tmp_path / "loop", f"{tmp_path}/folder/", tmp_path / ("x" * 300), "\ud800"):
        with pytest.raises(tw.InvalidError):
            tw.save(place, array)
    assert len(os.listdir(tmp_path)) == 7 and (tmp_path / "loop").is_symlink()

    owner = (1, 1) if os.geteuid() == 0 else (os.geteuid(), max(os.getegid(), *os.getgroups(), 0))
    os.chown(tmp_path / "target", *owner)
    tw.save(tmp_path / "target", array)
    assert (tmp_path / "target").stat()[4:6] == owner


OUT_OF_DISK = """
import resource, sys, numpy, tilewise as tw
array = tw.asarray(numpy.ones(10**5))
for limit in (0, 100, 3000, 500_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    try:
        tw.save(sys.argv[1], array)
    except tw.FileError as error:
        print(error)
"""
KILLED = """
import os, signal, sys, numpy, tilewise as tw
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
tw.save(sys.argv[1], tw.asarray(numpy.ones(10**5)))
"""


@pytest.mark.skipif(os.name != "posix", reason="uses POSIX limits and signals")
def test_the_earlier_file_survives_a_full_disk_and_a_kill(tmp_path):
    path = tmp_path / "a.h5"
    tw.save(path, tw.ones(3))
    full = subprocess.run([sys.executable, "-c", OUT_OF_DISK, path], capture_output=True, text=True)
    assert (full.returncode, full.stdout.count("cannot write"), full.stderr) == (0, 4, "")
    assert os.listdir(tmp_path) == ["a.h5"]
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    assert tw.load(path).shape == (3,) and len(os.listdir(tmp_path)) == 2
    tw.save(tmp_path / "b.h5", tw.ones(3))
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "b.h5"]


def test_only_abandoned_drafts_are_deleted(tmp_path):
    recent, old = (tmp_path / f".a.h5.tilewise-00000000-999999999-{n:012}.tmp" for n in (1, 2))
    foreign = tmp_path / ".a.h5.0123456789ab.tmp"
    for file in (recent, old, foreign):
        file.touch()
    for file in (old, foreign):
        os.utime(file, (0, 0))
    with disk.drafting(tmp_path / "a.h5") as in_use:
        tw.save(tmp_path / "a.h5", tw.ones(3))
        assert set(tmp_path.iterdir()) == {recent, foreign, in_use, tmp_path / "a.h5"}


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_h5py_has_open_loads_and_is_replaced(tmp_path, mode):
    tw.save(path := tmp_path / "a.h5", tw.ones(3))
    with h5py.File(path, mode) as file:
        assert tw.load(path).tolist() == [1] * 3
        tw.save(path, tw.zeros(2))
        assert tw.load(path).tolist() == [0] * 2 and file["0/values"].shape == (3,)


@pytest.mark.slow
def test_an_interrupt_at_any_call_is_raised_and_leaves_a_whole_file(tmp_path):
    path, arrays = tmp_path / "a.h5", [tw.ones(3), tw.ones(4)]

    def is_interrupted(work, position):
        calls = itertools.count()

        def trace(*_):
            if next(calls) == position:
                signal.raise_signal(signal.SIGINT)

        try:
            sys.settrace(trace)
            work()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        assert next(calls) <= position, "the interrupt was lost"
        return False

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    tw.save(path, arrays[0])
    for work in (lambda: tw.save(path, arrays[1]), lambda: tw.load(path)):
        position = 0
        while is_interrupted(work, position):
            position += 1
            assert tw.load(path).tolist() in ([1] * 3, [1] * 4)
            assert os.listdir(tmp_path) == ["a.h5"]
        assert position > 50
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


@pytest.mark.slow
def test_on_ranks():
    run_tests(3, "tests/api/files_on_ranks.py")
