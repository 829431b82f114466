"""A calculation's progress on stderr: live on a terminal, and as plain lines in a log."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tilewise.chem import Event, Iteration, Started, TriplesSlices
from tilewise.cli.streams import tell


@contextmanager
def follow(first_stage: str) -> Iterator[Callable[[Event], None]]:
    """Give a function that shows events, and leave the terminal clean afterwards."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield _Log()
        return

    from rich import progress as columns
    from rich.console import Console

    # While the display lives, Rich prints what is written to stderr above it.
    with columns.Progress(
        columns.SpinnerColumn(),
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.TaskProgressColumn(),
        columns.TimeElapsedColumn(),
        console=Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=5,
    ) as display:
        task = display.add_task(first_stage, total=None)

        def show(event: Event) -> None:
            match event:
                case Started():
                    tell(_describe_start(event))
                    display.update(task, description="Unpacking the integrals")
                case Iteration():
                    tell(_describe_iteration(event))
                    display.update(task, description=f"CCSD iteration {event.number + 1}")
                case TriplesSlices():
                    display.update(task, description="(T)", completed=event.done, total=event.total)

        yield show


class _Log:
    def __init__(self) -> None:
        self._tenths = 0

    def __call__(self, event: Event) -> None:
        match event:
            case Started():
                tell(_describe_start(event))
            case Iteration():
                tell(_describe_iteration(event))
            case TriplesSlices(done, total) if done and 10 * done // total > self._tenths:
                self._tenths = 10 * done // total
                tell(f"(T) {done / total:4.0%}: {done} of {total} slices")


def listed(orbitals: Iterable[int]) -> str:
    """As ``--occupied`` takes them."""
    return ",".join(map(str, orbitals))


def _describe_start(event: Started) -> str:
    return (
        f"Occupied orbitals: {listed(event.occupied)}\n"
        f"Correlating {len(event.occupied) - event.frozen} occupied and {event.virtual} virtual "
        f"orbitals on {event.device}"
    )


def _describe_iteration(event: Iteration) -> str:
    if event.number == 0:
        heading = f"{'iteration':>9} {'correlation':>15} {'change':>9} {'step':>8} {'seconds':>8}"
        return f"{heading}\n{'MP2':>9} {event.energy:15.10f} {event.seconds:27.3f}"
    return (
        f"{event.number:9} {event.energy:15.10f} {event.change:9.1e} {event.step:8.1e} "
        f"{event.seconds:8.3f}"
    )
