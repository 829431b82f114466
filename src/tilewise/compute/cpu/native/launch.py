"""Binds compiled kernels to their tables as launches, and joins launches into one."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tilewise.compute.backend import Launch
from tilewise.compute.cpu.native.calls import (
    INPUTS,
    OUT,
    SCALARS,
    WORKSPACE,
    Call,
    Calls,
    Guard,
    Place,
    as_words,
)
from tilewise.compute.cpu.native.function import Function, Known
from tilewise.compute.cpu.native.pool import MAX_THREADS, Header
from tilewise.compute.cpu.native.values import I64, POINTER, Value
from tilewise.compute.host import address_of
from tilewise.dtypes import DType
from tilewise.structure.rows import Ints, sorted_union


class Tables:
    """Keeps alive the arrays that a plan points to."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.nbytes = 0

    def add(self, table: ArrayLike, dtype: type = np.int64) -> int:
        """The address of a contiguous table."""
        array: Any = np.ascontiguousarray(table, dtype)
        self.arrays.append(array)
        self.nbytes += array.nbytes
        return address_of(array)

    def add_columns(self, columns: Iterable[Any]) -> int:
        """The address of a table of records, given by fields that are arrays or numbers."""
        fields = list(columns)
        table = np.empty((*np.broadcast(*fields).shape, len(fields)), np.int64)
        for number, field in enumerate(fields):
            table[..., number] = field
        return self.add(table)

    def add_records(self, fields: Any, limits: Mapping[str, int]) -> tuple[int, Known]:
        """A named tuple of columns, less those that hold a single value within their limit."""
        columns = fields._asdict()
        known = tuple(
            (name, int(columns.pop(name)[0]))
            for name, limit in limits.items()
            if 0 <= columns[name][0] <= limit and (columns[name] == columns[name][0]).all()
        )
        return self.add_columns(columns.values()), known


class KernelFunction(Function):
    """A function that the pool can run, with its frame unpacked."""

    def __init__(self, inputs: int, scalars: Sequence[DType]) -> None:
        super().__init__(POINTER, POINTER, I64)
        frame, self.counter, self.thread = self.args
        self.header = self.read(Header, frame)
        start = 8 * len(Header._fields)
        self.inputs = [(frame + (start + 8 * n)).load(POINTER) for n in range(inputs)]
        self.scalars: list[Value] = []  # their addresses
        start = 0
        for dtype in scalars:
            self.scalars.append(self.header.scalars + start)
            start += dtype.itemsize


def useful_threads(threads: int, nanoseconds: float) -> int:
    """How many threads are worth waking for work that takes one about this long."""
    return max(1, min(threads, MAX_THREADS, int(nanoseconds / 8000)))


def balance(costs: Any, threads: int, tasks_each: int = 8) -> Ints:
    """The bounds of runs of consecutive items, each run of about the same cost."""
    if threads == 1:
        return np.array([0, len(costs)])
    total = np.cumsum(costs, dtype=np.float64)
    marks = np.linspace(0, total[-1], threads * tasks_each + 1)[1:-1]
    return sorted_union(np.array([0, len(costs)]), np.searchsorted(total - costs / 2, marks))


def bind(
    kernel: int,
    plan: Sequence[int],
    tables: Tables,
    *,
    inputs: int,
    nanoseconds: float,
    tasks: int = 1,
    threads: int = 1,
    detail: str = "",
    workspace: int = 0,
    guard: Guard | None = None,
) -> Launch:
    """The launch of one kernel. ``nanoseconds`` is roughly its time on one thread."""
    threads, places = min(threads, tasks), _own_places(inputs)
    call = Call(kernel, as_words(plan), tasks, threads, places, nanoseconds, tables, guard)
    if guard is None:
        detail += ", 1 thread" if threads == 1 else f", {threads} threads"
    return Launch(Calls((call,)), detail, workspace, tables.nbytes)


@cache
def _own_places(inputs: int) -> tuple[Place, ...]:
    return tuple((slot, 0) for slot in range(SCALARS, INPUTS + inputs))


def calls_of(launch: Launch) -> Sequence[Call]:
    assert isinstance(launch.run, Calls)
    return launch.run.calls


def redirected(
    launch: Launch,
    inputs: Sequence[int],
    *,
    out: int = OUT,
    scalars: Place = (SCALARS, 0),
    skipped: int = 0,
) -> Launch:
    """As a part of a larger launch, with its output and inputs in the given slots of that one.

    Its own workspace starts after ``skipped`` bytes of the larger one's.
    """
    places = (scalars, (out, 0), (WORKSPACE, skipped), *((slot, 0) for slot in inputs))
    calls = Calls([call.moved(places) for call in calls_of(launch)])
    return Launch(calls, launch.detail, skipped + launch.workspace, launch.nbytes)


def in_turn(launches: Sequence[Launch], detail: str) -> Launch:
    """Launches on the same slots, one after another."""
    calls = Calls([call for launch in launches for call in calls_of(launch)])
    workspace = max(launch.workspace for launch in launches)
    return Launch(calls, detail, workspace, sum(launch.nbytes for launch in launches))
