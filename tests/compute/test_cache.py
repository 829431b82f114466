"""The on-disk cache: hits, damage, races, its size, and homes that cannot be written."""

import errno
import hashlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from tilewise.compute import cache
from tilewise.compute.cache import cached, house_cupy_cache
from tilewise.compute.cpu.native import jit

posix = pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tests"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A home that is yet to be made, and none of the variables that choose a cache."""
    for variable in ("TILEWISE_CACHE_DIR", "CUPY_CACHE_DIR"):
        monkeypatch.setenv(variable, "")  # so that whatever the test sets is undone
        monkeypatch.delenv(variable)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setattr(cache, "find_spec", lambda name: True)  # as if CuPy were installed
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "home"


@pytest.fixture
def spare(home):
    home.touch()  # not even root can make a directory in a file
    return home.parent / f"tilewise-{os.getuid()}"


def never():
    raise AssertionError("the entry was built again")


def test_each_key_is_built_once(folder):
    for key, data in (("a", b"first"), ("b", b""), ("../c", b"third")):
        assert cached("tests", key, lambda data=data: data) == data
        assert cached("tests", key, never) == data


DAMAGE = {
    "emptied": lambda entry, sound: entry.write_bytes(b""),
    "cut": lambda entry, sound: entry.write_bytes(sound[:-1]),
    "zeroed": lambda entry, sound: entry.write_bytes(bytes(len(sound))),
    "flipped": lambda entry, sound: entry.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1])),
    "a directory": lambda entry, sound: entry.mkdir(),
    "unreadable": lambda entry, sound: entry.symlink_to(entry),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_repaired(folder, damage):
    cached("tests", "key", lambda: b"data")
    (entry,) = folder.iterdir()
    sound = entry.read_bytes()
    entry.unlink()
    DAMAGE[damage](entry, sound)
    assert cached("tests", "key", lambda: b"anew") == b"anew"
    assert cached("tests", "key", never) == b"anew"


def test_an_entry_under_another_name_is_rejected(folder):
    for key in "ab":
        cached("tests", key, key.encode)
    one, other = folder.iterdir()
    one.write_bytes(other.read_bytes())
    assert [cached("tests", key, key.encode) for key in "ab"] == [b"a", b"b"]


def test_works_where_nothing_can_be_written(folder):
    folder.parent.write_text("a file where the folder should be")
    assert cached("tests", "key", lambda: b"data") == b"data"


def test_a_full_disk_leaves_nothing(folder, monkeypatch):
    def full(descriptor, mode):
        os.close(descriptor)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "open", full, raising=False)
    assert cached("tests", "key", lambda: b"data") == b"data"
    assert not list(folder.iterdir())


def test_a_failed_build_leaves_nothing(folder):
    with pytest.raises(ZeroDivisionError):
        cached("tests", "key", lambda: 1 / 0)
    assert not folder.exists()


def test_racing_writers_leave_whole_entries(folder):
    def fetch(n):
        return cached("tests", str(n // 8), lambda: bytes([n // 8]) * 100_000)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fetch, range(80))) == [bytes([n // 8]) * 100_000 for n in range(80)]
    assert len(list(folder.iterdir())) == 10


def test_four_processes_fill_an_empty_cache_at_once(folder):
    program = "import numpy, tilewise; assert tilewise.asarray(numpy.ones(3))['i'].sum() == 3"
    source = Path(cache.__file__).parents[2]
    racers = [subprocess.Popen([sys.executable, "-c", program], cwd=source) for _ in range(4)]
    assert [racer.wait() for racer in racers] == [0] * 4
    assert {path.suffix for path in (folder.parent / "cpu").iterdir()} == {""}


@pytest.mark.parametrize("other", ["host_target", "_toolchain"])
def test_code_for_another_processor_or_compiler_has_another_key(monkeypatch, other):
    def key():
        with pytest.raises(KeyError) as asked:
            jit.loaded("absent", "the same kernel", never)
        return asked.value.args

    monkeypatch.setattr(jit, "cached", lambda section, key, build: {}[key])
    ours = key()
    assert key() == ours
    monkeypatch.setattr(jit, other, lambda: "another")
    assert key() != ours


def test_the_oldest_entries_go_but_no_foreign_file(folder, monkeypatch):
    def name(key):
        return hashlib.sha256(key.encode()).hexdigest()

    monkeypatch.setattr(cache, "SECTION_BYTES", 2500)
    for time, key in enumerate("abc", start=1):
        cached("tests", key, lambda: bytes(1000))
        os.utime(folder / name(key), (time, time))
    for other in ("notes.txt", f"{name('killed')}.x1_y.partial"):
        (folder / other).write_bytes(bytes(3000))
        os.utime(folder / other, (0, 0))
    trimming = next(key for key in map(str, count()) if name(key).startswith("00"))
    cached("tests", trimming, lambda: bytes(1000))
    assert {path.name for path in folder.iterdir()} == {name("c"), name(trimming), "notes.txt"}


@posix
def test_the_default_is_in_the_users_cache(home):
    cached("tests", "key", lambda: b"data")
    house_cupy_cache()
    assert list((home / "cache" / "tilewise" / "tests").iterdir())
    assert list(home.parent.iterdir()) == [home] and "CUPY_CACHE_DIR" not in os.environ


@posix
def test_a_private_temporary_directory_stands_in(spare):
    assert cached("tests", "key", lambda: b"first") == b"first"
    assert cached("tests", "key", never) == b"first"
    assert spare.stat().st_mode & 0o777 == 0o700
    house_cupy_cache()
    assert os.environ["CUPY_CACHE_DIR"] == str(spare / "cupy")


@posix
def test_one_that_others_can_write_is_not_trusted(spare):
    cached("tests", "key", lambda: b"first")
    spare.chmod(0o777)
    assert cached("tests", "key", lambda: b"second") == b"second"


@posix
def test_a_user_with_no_home_gets_no_cache_in_the_working_directory(home, monkeypatch):
    home.mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    cached("tests", "key", lambda: b"data")
    house_cupy_cache()
    assert cached("tests", "key", never) == b"data" and not list(home.iterdir())
