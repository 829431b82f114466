"""Runs a table through every kernel that accepts it, and holds the result against NumPy's.

Whatever a kernel has no right to read or write is poisoned, and must come back unchanged.
"""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewise.compute.backend import Launch, Settings, choose_kernel
from tilewise.compute.selection import get_backend
from tilewise.dtypes import FLOAT16, bfloat16, kind_of, supported

BFLOAT16 = bfloat16()
HALVES = (FLOAT16, BFLOAT16)
SUPPORTED = supported()

SCALE = float(os.environ.get("TILEWISE_TEST_SCALE", "1"))
GUARD = 512  # bytes on either side of every buffer; a multiple of any alignment
POISON = 0xFF  # as bytes, a NaN in every floating type


def seeds(count):
    """The seeds of a random test, as many as TILEWISE_TEST_SCALE asks for."""
    return range(max(1, round(count * SCALE)))


def generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def whole_numbers(rng, dtype, shape):
    """Values whose sums and products are exact in any order; integers are left to wrap round."""
    if dtype.kind == "b":
        return rng.random(shape) < pick(rng, (0.02, 0.2, 0.5))
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return _floats(dtype, lambda: rng.integers(-3, 4, shape, np.int8).astype(np.float32))


def fractions(rng, dtype, shape):
    """Values that use every bit, so that the precision and the order of a sum both show."""
    return _floats(dtype, lambda: rng.random(shape) * 2 - 1)


def _floats(dtype, draw):
    return np.asarray(draw() + 1j * draw() if dtype.kind == "c" else draw()).astype(dtype)


class Box(NamedTuple):
    offset: int
    extents: tuple
    strides: tuple


@dataclass(frozen=True, eq=False)
class Operand:
    """Strided boxes in a buffer of ``size`` elements."""

    dtype: np.dtype
    size: int
    boxes: list

    def views(self, flat):
        item = flat.itemsize
        return [
            np.ndarray(extents, flat.dtype, flat, offset * item, [s * item for s in strides])
            for offset, extents, strides in self.boxes
        ]

    def poisoned(self):
        poison = 1 if self.dtype.kind == "b" else POISON
        return np.full(self.size * self.dtype.itemsize, poison, np.uint8).view(self.dtype)

    def filled(self, rng, values):
        flat = self.poisoned()
        for view in self.views(flat):
            view[...] = values(rng, self.dtype, view.shape)
        return flat


@dataclass(frozen=True, eq=False)
class Case:
    """A table, and its meaning in terms of the boxes that it was built from.

    ``oracle(old, *inputs)`` takes lists of boxes. For each box of the output it yields the values,
    and a function for the magnitude whose rounding they may differ by. An operand that is listed
    twice is one buffer.
    """

    table: object
    out: Operand
    inputs: tuple
    scalars: tuple
    oracle: Callable
    reads_out: bool = False


class Trial:
    """Data for a case, and the result that it must give."""

    def __init__(self, case, rng, values, *, exact, edit=None):
        self.case = case
        self.data = {operand: operand.filled(rng, values) for operand in case.inputs}
        if case.out not in self.data:
            old = case.out.filled(rng, values) if case.reads_out else case.out.poisoned()
            self.data[case.out] = old
        boxes = [operand.views(self.data[operand]) for operand in (case.out, *case.inputs)]
        if edit:
            edit(*boxes)
        self.expected = self.data[case.out].copy()
        self.written = np.zeros(case.out.size, bool)
        self.slack = np.zeros(case.out.size)
        rounds = not exact and case.out.dtype.kind in "fc" and case.out.dtype.itemsize > 2
        targets = (case.out.views(a) for a in (self.expected, self.written, self.slack))
        with np.errstate(all="ignore"):
            for (value, magnitude), expected, written, slack in zip(
                case.oracle(*boxes), *targets, strict=True
            ):
                expected[...], written[...] = value, True
                if rounds:
                    info = np.finfo(case.out.dtype)
                    slack[...] = magnitude() * float(info.eps) + 4 * float(info.smallest_subnormal)

    def run(self, backend, launch, label, shifts=(0,)):
        """Run on fresh buffers, each moved off alignment by some elements, and check the result."""
        case = self.case
        buffers = {
            operand: _Guarded(backend, flat, shifts[n % len(shifts)])
            for n, (operand, flat) in enumerate(self.data.items())
        }
        workspace = _Guarded(backend, np.full(launch.workspace, POISON, np.uint8), 0)
        inputs = [buffers[operand].buffer for operand in case.inputs]
        launch.run(buffers[case.out].buffer, inputs, case.scalars, workspace.buffer)
        backend.synchronize()
        label = f"{label}, buffers shifted by {shifts}\n{case.table}"
        workspace.fetch(f"the workspace of {label}")
        for operand in set(case.inputs) - {case.out}:
            after = buffers[operand].fetch(f"an input of {label}")
            assert after.tobytes() == self.data[operand].tobytes(), f"input changed by {label}"
        result = buffers[case.out].fetch(f"the output of {label}")
        self._compare(result, label)
        return result.tobytes()

    def _compare(self, result, label):
        if result.tobytes() == self.expected.tobytes():
            return
        gaps = ~self.written
        assert result[gaps].tobytes() == self.expected[gaps].tobytes(), f"stray write by {label}"
        wrong = np.flatnonzero(self.written & ~_agree(result, self.expected, self.slack))
        assert not len(wrong), (
            f"{len(wrong)} of {self.written.sum()} elements are wrong, first at {wrong[:5]}: "
            f"{result[wrong[:5]]} for {self.expected[wrong[:5]]}, from {label}"
        )


def _agree(result, expected, slack):
    if result.dtype.kind == "b":
        return result.view(np.uint8) == expected.view(np.uint8)
    if result.dtype.kind in "iu":
        return result == expected
    with np.errstate(all="ignore"):
        if result.dtype.itemsize == 2:
            result, expected = result.astype(np.float32), expected.astype(np.float32)
        close = (result == expected) | (np.isfinite(expected) & (abs(result - expected) <= slack))
        if result.dtype.kind == "c":
            # Which part of a complex product is NaN and which infinite depends on its formula.
            return close | (~np.isfinite(result) & ~np.isfinite(expected))
        return close | (np.isnan(result) & np.isnan(expected))


class _Guarded:
    """A copy of ``flat`` on the device, between two poisoned zones."""

    def __init__(self, backend, flat, shift):
        self.backend, self.dtype = backend, flat.dtype
        self.start = GUARD + shift * flat.itemsize
        memory = np.full(self.start + flat.nbytes + GUARD, POISON, np.uint8)
        memory[self.start : -GUARD] = flat.view(np.uint8)
        self.whole = backend.upload(memory)
        self.buffer = self.whole.part(self.start, flat.nbytes)

    def fetch(self, label):
        memory = self.backend.download(self.whole)
        assert (memory[: self.start] == POISON).all(), f"write before {label}"
        assert (memory[-GUARD:] == POISON).all(), f"write beyond {label}"
        return memory[self.start : -GUARD].view(self.dtype)


def launches(backend, table, settings):
    """The kernel that the back end chooses, then each later one that would accept the table."""
    choice = choose_kernel(backend, table, settings)
    yield choice.kernel, choice.launch
    asked = {choice.kernel, *(name for name, _ in choice.declined)}
    for kernel in backend.kernels:
        if isinstance(table, kernel.takes) and kernel.name not in asked:
            launch = kernel.prepare(table, settings)
            if isinstance(launch, Launch):
                yield kernel.name, launch
            else:
                assert launch.strip(), f"{kernel.name} declined without a reason"


def check(device, case, rng, values=whole_numbers, *, exact=True, edit=None, **settings):
    """Check one set of data in every kernel, on aligned buffers and on misaligned ones."""
    backend, trial = get_backend(device), Trial(case, rng, values, exact=exact, edit=edit)
    shifts = tuple(int(shift) for shift in rng.permutation([0, 1, pick(rng, (1, 2, 3))]))
    for threads in _thread_counts(device, rng):
        for name, launch in launches(backend, case.table, Settings(threads, **settings)):
            label = f"{name} ({launch.detail}) on {threads} threads"
            trial.run(backend, launch, label)
            trial.run(backend, launch, label, shifts)


def check_rounding(device, case, rng):
    """Check precision, and that the bits repeat: outside BLAS, at any thread count too."""
    if kind_of(case.out.dtype) not in "fc":
        return
    backend, trial = get_backend(device), Trial(case, rng, fractions, exact=False)
    earlier = {}
    for threads in _thread_counts(device, rng):
        for name, launch in launches(backend, case.table, Settings(threads)):
            label = f"{name} ({launch.detail}) on {threads} threads"
            bits = trial.run(backend, launch, label)
            repeats = trial.run(backend, launch, label) == bits
            assert repeats, f"a rerun changed the bits of {label}\n{case.table}"
            if "blas" not in label.lower():
                repeats = earlier.setdefault(name, bits) == bits
                assert repeats, f"the thread count changed the bits of {label}\n{case.table}"


def check_sums(device, case, rng):
    """Check a table that adds terms up: exactly on whole numbers, then on fractions."""
    check(device, case, rng)
    check_rounding(device, case, rng)


def _thread_counts(device, rng):
    several = pick(rng, (2, 3, 5, 16))
    return (1, several) if device == "cpu" else (1,)
