"""``tw.profile``: the time, flops and bytes of each statement and kernel."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tilewise.compute.scope import current, overridden
from tilewise.compute.selection import get_backend
from tilewise.errors import Error, InvalidError
from tilewise.runtime import roof
from tilewise.runtime.recording import KernelRecord, Recorder, StatementRecord, open_recorders

_HEADINGS = ("calls", "host ms", "kernel ms", "GFLOP/s", "GB/s", "of roof", "statement")


class Profile:
    """What ran in a ``profile`` block. Printing it shows its ``table``."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._settings = recorder, current().settings

    @property
    def statements(self) -> list[StatementRecord]:
        """A record of each statement, in the order in which they ran."""
        self._recorder.settle()
        return list(self._recorder.statements)

    def table(self, *, kernels: bool = True, roof: bool = True) -> str:
        """Return a table with a row for each statement, slowest first, with its repeats added up.

        Args:
            kernels: Whether each kernel gets a row under its statement.
            roof: Whether to compare with the device's peak rates, which take a moment to measure
                the first time.
        """
        alike: dict[tuple[str, str], list[StatementRecord]] = defaultdict(list)
        for statement in (statements := self.statements):
            alike[statement.where, statement.text].append(statement)
        rows: list[Sequence[str]] = [_HEADINGS]
        for (where, text), runs in sorted(alike.items(), key=lambda item: -_seconds(item[1])):
            rows.append((*self._statement_row(runs, roof), f"{text}  ({where})"))
            steps: dict[tuple[str, str], list[KernelRecord]] = defaultdict(list)
            for kernel in _kernels_of(runs) if kernels else ():
                steps[kernel.name, kernel.device].append(kernel)
            for (name, device), own in steps.items():
                rows.append((f"{len(own):,}", "", *self._rates(own, roof), f"  {name} on {device}"))
        rows.append((*self._statement_row(statements, roof), "total"))
        rows.append(
            ("", f"{1e3 * self._outside(statements):,.3f}", *[""] * 4, "outside statements")
        )
        if not roof:
            rows = [(*row[:-2], row[-1]) for row in rows]
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
        return "\n".join("  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for ``chrome://tracing`` or Perfetto, with a track per thread and stream.

        Args:
            path: The JSON file to write.
        """
        tracks: dict[str, int] = {}
        events: list[dict[str, Any]] = []

        def add(track: str, name: str, start: float, seconds: float, **facts: Any) -> None:
            place = {"pid": os.getpid(), "tid": tracks.get(track, len(tracks))}
            if track not in tracks:
                tracks[track] = len(tracks)
                events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": track}})
            times = {"ts": 1e6 * start, "dur": 1e6 * seconds}
            events.append({"ph": "X", "name": name, **place, **times, "args": facts})

        for run in self.statements:
            thread, cost = f"thread {run.thread}", {"flops": run.flops, "bytes": run.bytes}
            add(thread, run.text, run.start, run.host_seconds, where=run.where, **cost)
            for step in run.kernels:
                track = thread if step.stream is None else f"{step.device}, stream {step.stream:#x}"
                facts = {"detail": step.detail, "flops": step.flops, "bytes": step.bytes}
                add(track, step.name, step.start, step.seconds, statement=run.text, **facts)
        _write(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def __repr__(self) -> str:
        return self.table()

    def _outside(self, statements: list[StatementRecord]) -> float:
        """The block's seconds in which no statement was being called."""
        recorder = self._recorder
        end = recorder.now() if recorder.closed is None else recorder.closed
        return max(0.0, end - recorder.opened - sum(run.host_seconds for run in statements))

    def _statement_row(self, runs: list[StatementRecord], with_roof: bool) -> tuple[str, ...]:
        host = f"{1e3 * sum(run.host_seconds for run in runs):,.3f}"
        return f"{len(runs):,}", host, *self._rates(_kernels_of(runs), with_roof)

    def _rates(self, kernels: list[KernelRecord], with_roof: bool) -> tuple[str, ...]:
        if not (seconds := sum(kernel.seconds for kernel in kernels)):
            return "0.000", "", "", ""
        flops, moved = sum(k.flops for k in kernels), sum(k.bytes for k in kernels)
        share = f"{sum(map(self._least_seconds, kernels)) / seconds:.0%}" if with_roof else ""
        rates = (f"{work / seconds / 1e9:,.1f}" for work in (flops, moved))
        return f"{1e3 * seconds:,.3f}", *rates, share

    def _least_seconds(self, kernel: KernelRecord) -> float:
        # What is streamed through a device is held to that device's roof.
        backend = get_backend(kernel.device.rpartition(" ")[2])
        with overridden({"memory": "device"}):
            seconds = kernel.bytes / roof.byte_rate(backend, self._settings)
            if kernel.dtype is None:
                return seconds
            rate = roof.flop_rate(backend, kernel.dtype, self._settings)
        return max(seconds, kernel.flops / rate)


@contextmanager
def profile() -> Iterator[Profile]:
    """Record the statements that this thread or task runs in a ``with`` block.

    Kernels on a GPU are timed by events, so they stay queued as they would be otherwise.

    Examples:
        >>> A = tw.ones((3, 3))
        >>> with tw.profile() as p:
        ...     C = (A["i,k"] * A["k,j"]).evaluate("i,j")
        >>> p.statements[0].flops
        54
    """
    recorder = Recorder(current().recorder)
    open_recorders.append(recorder)
    try:
        with overridden({"recorder": recorder}):
            yield Profile(recorder)
    except BaseException:
        with suppress(Error):  # the first failure is the one to report
            recorder.settle()
        raise
    finally:
        open_recorders.remove(recorder)
        recorder.closed = recorder.now()
    recorder.settle()


def _seconds(runs: list[StatementRecord]) -> float:
    return sum(run.seconds for run in runs)


def _kernels_of(runs: list[StatementRecord]) -> list[KernelRecord]:
    return [kernel for run in runs for kernel in run.kernels]


def _write(path: str | os.PathLike[str], text: str) -> None:
    try:
        Path(path).write_text(text, encoding="utf-8")
    except (OSError, TypeError, ValueError) as error:
        raise InvalidError(f"cannot write a trace to {path!r}: {error}") from error
