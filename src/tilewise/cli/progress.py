"""A calculation's progress on stderr: live on a terminal, and as plain lines in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import tilewise as tw
from tilewise.chem import Event, Iteration, Started, TriplesSlices
from tilewise.chem.events import Log, duration
from tilewise.cli.streams import tell


@contextmanager
def follow(first_stage: str) -> Iterator[Callable[[Event], None]]:
    """Give a function that shows events, and leave the terminal clean afterwards."""
    log = Log(tell)
    if tw.world().rank or sys.stderr is None or not sys.stderr.isatty():
        yield log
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
                    display.update(task, description="Unpacking the integrals")
                case Iteration(stage=stage, number=number):
                    display.update(task, description=f"{stage}, iteration {number + 1}")
                case TriplesSlices(done=done, total=total, seconds_left=left):
                    title = f"(T), {duration(left)} left" if left else "(T)"
                    display.update(task, description=title, completed=done, total=total)
                    return
            log(event)

        yield show
