"""Python loops as machine code: their arguments, their order, and their cache."""

from types import ModuleType
from typing import NamedTuple

import numpy as np
import pytest
from numpy.typing import NDArray

import tilewise as tw
from tilewise.compute import HostKernel

Words = NDArray[np.uint32]


class Scaled(NamedTuple):
    factor: float
    out: NDArray[np.float64]


def _below(words: Words) -> int:
    return words[0] - words[1]


@HostKernel
def differences(words: Words, count: int, scaled: Scaled) -> int:
    for k in range(count):
        scaled.out[k] = scaled.factor * _below(words[k:])
    return count


@HostKernel
def pascal(begin: int, end: int, thread: int, rows: Words, width: int) -> None:
    for k in range(begin, end):
        rows[k] = rows[k - width] + rows[k - width - 1]


def test_arguments_are_checked_and_loads_are_signed():
    words, out = np.array([1, 2**32 - 1, 0], np.uint32), np.zeros(2)
    assert differences(words, 2, Scaled(0.5, out)) == 2
    assert out.tolist() == [1 - 2**31, 2**31 - 0.5]
    for wrong in (words.astype(np.int32), words[::2], [1, 2, 3]):
        with pytest.raises(tw.InvalidError, match="contiguous array of uint32"):
            differences(wrong, 1, Scaled(0.5, out))
    with pytest.raises(tw.InvalidError, match="takes 3 arguments"):
        differences(words)
    for misuse in (
        lambda: differences(words, 1.5, Scaled(0.5, out)),
        lambda: differences(words, 2**63, Scaled(0.5, out)),
        lambda: differences(words, 1, Scaled(np.complex128(1j), out)),
        lambda: differences(words, 1, 0.5),
        lambda: differences.spread([(0, 1, 0)], 1),
        lambda: pascal.spread([(0, 1)] * 3, 1, words, 0),
        lambda: pascal.spread([(0, 1, 0)], 0, words, 0),
        lambda: HostKernel(len),
    ):
        with pytest.raises(tw.InvalidError):
            misuse()
    with pytest.raises(tw.CompileError, match='must annotate "x"'):
        HostKernel(lambda x: x)(1)


@pytest.mark.parametrize("threads", [1, 3])
def test_ranges_wait_for_earlier_ones(threads):
    rows, expected = np.zeros((2, 41, 4001), np.uint32)
    rows[0, 1:] = expected[0, 1:] = np.arange(4000)
    for row in range(1, 41):
        expected[row, 1:] = expected[row - 1, 1:] + expected[row - 1, :-1]
    begins = [(row, 4001 * (row + 1) + k) for row in range(40) for k in range(1, 4001, 500)]
    pascal.spread([(k, k + 500, 4000 * row) for row, k in begins], threads, rows, 4001)
    np.testing.assert_array_equal(rows, expected)
    with pytest.raises(tw.InvalidError, match="wait for more than comes before"):
        pascal.spread([(4002, 4003, 1)], threads, rows, 4001)


def test_the_cache_follows_constants_and_may_be_unwritable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    scope = {"config": ModuleType("config")}
    exec("def step() -> 'int': return STEP + config.STEP", scope)
    exec("def add(x: 'int') -> int: return x + step()", scope)
    for steps in ((1, 10), (2, 10), (2, 20)):
        scope["STEP"], scope["config"].STEP = steps
        assert HostKernel(scope["add"])(100) == 100 + sum(steps)


def test_a_kernel_cannot_raise():
    def fussy(x: int) -> int:
        if x:
            raise ValueError("no")
        return x

    with pytest.raises(tw.CompileError, match="the kernel fussy"):
        HostKernel(fussy)(0)
