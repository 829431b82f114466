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
    """The reference determinant is settled, and the integrals are about to be unpacked.

    Attributes:
        e_hf: The energy of the reference.
        occupied: Its occupied orbitals, as in ``Result``.
        correlated: The numbers of occupied and of virtual orbitals; of spin orbitals in an open
            shell.
        irreps: The number of irreps in use.
        device: Where the calculation runs.
        ranks: The number of ranks.
        memory: The bytes that each rank will need on its device.
        host_memory: The bytes of the Hamiltonian, which is on the host already.
    """

    e_hf: float
    occupied: Numbers
    correlated: tuple[int, int]
    irreps: int
    device: str
    ranks: int
    memory: int
    host_memory: int


@dataclass(frozen=True, kw_only=True)
class Resumed:
    """A checkpoint has been read.

    Attributes:
        iterations: The iterations that it holds.
        slices: The slices of (T) that it holds.
    """

    iterations: int
    slices: int


@dataclass(frozen=True, kw_only=True)
class Iteration:
    """An iteration has ended. Iteration 0 of CCSD is MP2, which has no step.

    Attributes:
        stage: A name such as ``"CCSD"``, ``"Lambda"``, ``"response x(0)"`` or ``"EOM irrep 1"``.
        number: The iteration's number within the stage.
        energy: The correlation energy, or an irrep's lowest root.
        step: The norm of the update, or of the largest residual.
        seconds: The time that it took.
        seconds_left: The time left in this stage, if it goes on as it has.
        t1_diagnostic: That of the present amplitudes.
    """

    stage: str
    number: int
    energy: float | None = None
    step: float | None = None
    seconds: float
    seconds_left: float | None = None
    t1_diagnostic: float | None = None


@dataclass(frozen=True, kw_only=True)
class TriplesSlices:
    """So many slices of (T) have ended.

    Attributes:
        done: The slices that have ended.
        total: The number of all slices.
        seconds_left: The time left, if they go on as they have.
    """

    done: int
    total: int
    seconds_left: float | None = None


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
