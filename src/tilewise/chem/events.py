"""What a calculation reports while it runs, and the lines that show it."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from tilewise.chem.determinant import Numbers, listed
from tilewise.chem.host import in_bytes


@dataclass(frozen=True, kw_only=True)
class Started:
    """The reference determinant is settled, and the integrals are about to be unpacked."""

    e_hf: float
    occupied: Numbers
    correlated: tuple[int, int]  # occupied and virtual orbitals; spin orbitals in an open shell
    irreps: int  # in use
    device: str
    ranks: int
    memory: int  # the bytes that each rank will need on its device
    host_memory: int  # the bytes of the Hamiltonian, which is on the host already


@dataclass(frozen=True, kw_only=True)
class Resumed:
    """A checkpoint has been read."""

    iterations: int
    slices: int  # of (T)


@dataclass(frozen=True, kw_only=True)
class Iteration:
    """An iteration has ended. Iteration 0 of CCSD is MP2, which has no step."""

    stage: str  # "CCSD", "Lambda", "response x(0)", "EOM irrep 1" and so on
    number: int
    energy: float | None = None  # the correlation energy, or an irrep's lowest root
    step: float | None = None  # the norm of the update, or of the largest residual
    seconds: float
    seconds_left: float | None = None  # in this stage, if it goes on as it has
    t1_diagnostic: float | None = None


@dataclass(frozen=True, kw_only=True)
class TriplesSlices:
    """So many slices of (T) have ended."""

    done: int
    total: int
    seconds_left: float | None = None


# What ``progress`` receives. A later release may add kinds, and fields to each.
Event: TypeAlias = Started | Resumed | Iteration | TriplesSlices


def _to_stderr(line: str) -> None:
    with suppress(OSError):
        if sys.stderr is not None:
            print(line, file=sys.stderr, flush=True)


class Log:
    """Shows events as lines of text."""

    def __init__(self, write: Callable[[str], object] = _to_stderr) -> None:
        self._write, self._stage, self._tenths = write, "", 0

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                self._write(_start(event))
            case Resumed(iterations=iterations, slices=slices):
                triples = f" and {slices} slices of (T)" if slices else ""
                self._write(f"Resuming after {iterations} iterations{triples}")
            case Iteration():
                if event.stage != self._stage:
                    self._stage = event.stage
                    heading = f"{'energy':>15} {'step':>8} {'T1':>7} {'seconds':>8} {'left':>8}"
                    self._write(f"{event.stage:18} {heading}")
                self._write(_iteration(event))
            case TriplesSlices(done=done, total=total, seconds_left=left) if (
                done and 10 * done // total > self._tenths
            ):
                self._tenths = 10 * done // total
                rest = f", {duration(left)} left" if left else ""
                self._write(f"(T) {done / total:4.0%}: {done} of {total} slices{rest}")


def _start(event: Started) -> str:
    kind = "spin orbitals" if isinstance(event.occupied[0], tuple) else "orbitals"
    symmetry = f" in {event.irreps} irreps" if event.irreps > 1 else ""
    place = event.device + (f" on each of {event.ranks} ranks" if event.ranks > 1 else "")
    return (
        f"Occupied orbitals: {listed(event.occupied)}\n"
        f"Correlating {event.correlated[0]} occupied and {event.correlated[1]} virtual "
        f"{kind}{symmetry}\n"
        f"Memory needed: about {in_bytes(event.memory)} on {place}, beside "
        f"{in_bytes(event.host_memory)} of integrals on the host"
    )


def _iteration(event: Iteration) -> str:
    def column(value: float | None, width: int, style: str) -> str:
        return ("" if value is None else format(value, style)).rjust(width)

    left = "" if event.seconds_left is None else duration(event.seconds_left)
    return (
        f"{event.number or 'MP2':>18} {column(event.energy, 15, '.10f')} "
        f"{column(event.step, 8, '.1e')} {column(event.t1_diagnostic, 7, '.4f')} "
        f"{event.seconds:8.3f} {left:>8}"
    ).rstrip()


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
