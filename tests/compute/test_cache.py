"""The kernel cache when the home directory cannot be written."""

import os
import tempfile

import pytest

from tilewise.compute.cache import cached

pytestmark = pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")


@pytest.fixture
def spare(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # not even root can make a directory in a file
    monkeypatch.delenv("TILEWISE_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"tilewise-{os.getuid()}"


def test_a_private_temporary_directory_stands_in(spare):
    assert cached("test", "key", lambda: b"first") == b"first"
    assert cached("test", "key", lambda: b"second") == b"first"
    assert spare.stat().st_mode & 0o777 == 0o700


def test_one_that_others_can_write_is_not_trusted(spare):
    cached("test", "key", lambda: b"first")
    spare.chmod(0o777)
    assert cached("test", "key", lambda: b"second") == b"second"
