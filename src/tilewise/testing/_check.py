"""Runs a table through every kernel that accepts it, and holds the result against NumPy's.

Whatever a kernel has no right to read or write is poisoned, and must come back unchanged.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tilewise.compute.backend import Backend, Launch, Settings, choose_kernel
from tilewise.compute.selection import get_backend
from tilewise.dtypes import kind_of
from tilewise.tables import Table
from tilewise.testing._data import (
    Draw,
    Rng,
    Values,
    fractions,
    pick,
    whole_numbers,
)
from tilewise.testing._layouts import POISON, Operand

GUARD = 512  # bytes on either side of every buffer; a multiple of any alignment

Boxes: TypeAlias = list[Values]
# For each box of the output its values, and the magnitude whose rounding they may differ by.
Expected: TypeAlias = Iterator[tuple[Values, Callable[[], Values]]]


@dataclass(frozen=True, eq=False)
class Case:
    """A table, and its meaning in terms of the boxes that it was built from.

    ``oracle(old, *inputs)`` takes lists of boxes. An operand that is listed twice is one buffer.
    """

    table: Table
    out: Operand
    inputs: tuple[Operand, ...]
    scalars: tuple[Any, ...]
    oracle: Callable[..., Expected]
    reads_out: bool = False


class Trial:
    """Data for a case, and the result that it must give."""

    def __init__(
        self,
        case: Case,
        rng: Rng,
        values: Draw,
        *,
        exact: bool,
        edit: Callable[..., None] | None = None,
    ) -> None:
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

    def run(
        self, backend: Backend, launch: Launch, label: str, shifts: Sequence[int] = (0,)
    ) -> bytes:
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

    def _compare(self, result: Values, label: str) -> None:
        if result.tobytes() == self.expected.tobytes():
            return
        gaps = ~self.written
        assert result[gaps].tobytes() == self.expected[gaps].tobytes(), f"stray write by {label}"
        wrong = np.flatnonzero(self.written & ~_agree(result, self.expected, self.slack))
        assert not len(wrong), (
            f"{len(wrong)} of {self.written.sum()} elements are wrong, first at {wrong[:5]}: "
            f"{result[wrong[:5]]} for {self.expected[wrong[:5]]}, from {label}"
        )


def _agree(result: Values, expected: Values, slack: Values) -> Any:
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

    def __init__(self, backend: Backend, flat: Values, shift: int) -> None:
        self.backend, self.dtype = backend, flat.dtype
        self.start = GUARD + shift * flat.itemsize
        memory = np.full(self.start + flat.nbytes + GUARD, POISON, np.uint8)
        memory[self.start : -GUARD] = flat.view(np.uint8)
        self.whole = backend.upload(memory)
        self.buffer = self.whole.part(self.start, flat.nbytes)

    def fetch(self, label: str) -> Values:
        memory = self.backend.download(self.whole)
        assert (memory[: self.start] == POISON).all(), f"write before {label}"
        assert (memory[-GUARD:] == POISON).all(), f"write beyond {label}"
        return memory[self.start : -GUARD].view(self.dtype)


def launches(backend: Backend, table: Table, settings: Settings) -> Iterator[tuple[str, Launch]]:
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


def check(
    device: str,
    case: Case,
    rng: Rng,
    values: Draw = whole_numbers,
    *,
    exact: bool = True,
    edit: Callable[..., None] | None = None,
    **settings: Any,
) -> None:
    """Check one set of data in every kernel, on aligned buffers and on misaligned ones."""
    backend, trial = get_backend(device), Trial(case, rng, values, exact=exact, edit=edit)
    shifts = tuple(int(shift) for shift in rng.permutation([0, 1, pick(rng, (1, 2, 3))]))
    for threads in _thread_counts(device, rng):
        for name, launch in launches(backend, case.table, Settings(threads, **settings)):
            label = f"{name} ({launch.detail}) on {threads} threads"
            trial.run(backend, launch, label)
            trial.run(backend, launch, label, shifts)


def check_rounding(device: str, case: Case, rng: Rng) -> None:
    """Check precision, and that the bits repeat; our own CPU kernels', at any thread count too."""
    if kind_of(case.out.dtype) not in "fc":
        return
    backend, trial = get_backend(device), Trial(case, rng, fractions, exact=False)
    earlier: dict[str, bytes] = {}
    for threads in _thread_counts(device, rng):
        for name, launch in launches(backend, case.table, Settings(threads)):
            label = f"{name} ({launch.detail}) on {threads} threads"
            bits = trial.run(backend, launch, label)
            repeats = trial.run(backend, launch, label) == bits
            assert repeats, f"a rerun changed the bits of {label}\n{case.table}"
            if device == "cpu" and "blas" not in label.lower():
                repeats = earlier.setdefault(name, bits) == bits
                assert repeats, f"the thread count changed the bits of {label}\n{case.table}"


def check_sums(device: str, case: Case, rng: Rng) -> None:
    """Check a table that adds terms up: exactly on whole numbers, then on fractions."""
    check(device, case, rng)
    check_rounding(device, case, rng)


def _thread_counts(device: str, rng: Rng) -> tuple[int, ...]:
    several = pick(rng, (2, 3, 5, 16))
    return (1, several) if get_backend(device).on_host and device != "reference" else (1,)
