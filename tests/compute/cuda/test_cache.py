"""The on-disk cache: hits, damage, folders that cannot be written, and races."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tilewise.compute.cache import cache_directory, cached


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("the entry was built again")


def test_each_key_is_built_once():
    for key, data in (("a", b"first"), ("b", b""), ("../c", b"third")):
        assert cached("tests", key, lambda data=data: data) == data
        assert cached("tests", key, never) == data


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_damage_is_repaired(folder, damage):
    cached("tests", "key", lambda: b"data")
    (entry,) = (folder / "tests").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("tests", "key", lambda: b"anew") == b"anew"
    assert cached("tests", "key", never) == b"anew"


def test_an_entry_under_another_name_is_rejected(folder):
    for key in "ab":
        cached("tests", key, key.encode)
    one, other = (folder / "tests").iterdir()
    one.write_bytes(other.read_bytes())
    assert [cached("tests", key, key.encode) for key in "ab"] == [b"a", b"b"]


def test_works_where_nothing_can_be_written(folder):
    folder.write_text("a file where the folder should be")
    assert cached("tests", "key", lambda: b"data") == b"data"


def test_a_failed_build_leaves_nothing(folder):
    with pytest.raises(ZeroDivisionError):
        cached("tests", "key", lambda: 1 / 0)
    assert not folder.exists()


def test_racing_writers_leave_whole_entries(folder):
    def fetch(n):
        return cached("tests", str(n // 8), lambda: bytes([n // 8]) * 100_000)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(fetch, range(80))) == [bytes([n // 8]) * 100_000 for n in range(80)]
    assert len(list((folder / "tests").iterdir())) == 10


def test_default_is_in_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWISE_CACHE_DIR")
    for variable in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert cache_directory() == tmp_path / "tilewise"
