"""Opening the timing task, changing its problem, and running its passes."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise import InvalidError
from tilewise.compute import CancelToken, Implementation, Task
from tilewise.logic.arrays import Floats, Longs, as_count, as_floats, as_integers, require
from tilewise.logic.handle import LevelHandle, on_cuda, on_host
from tilewise.logic.timing.kernel import ARCS, CHANGED, RECOMPUTED
from tilewise.logic.timing.problem import (
    LATE,
    Arcs,
    TimingProblem,
    check_arcs,
    check_arrivals,
    check_timing,
)
from tilewise.logic.timing.resident import ResidentTiming

_TASK = Task(
    "timing",
    {
        "float64": "the same bits on every back end and for any number of threads",
        "float32": "within max(1e-4 ns, 2e-5 relative) of float64",
    },
    {
        "cpu": Implementation(partial(ResidentTiming, on_host), ["float64"]),
        "cuda": Implementation(partial(ResidentTiming, on_cuda)),
    },
)


@dataclass(frozen=True)
class Statistics:
    """What a pass did. Start nodes are not counted."""

    recomputed: int  # nodes
    changed: int  # nodes, of those, at which a time came out different
    arcs: int  # into the recomputed nodes
    seconds: float


@dataclass(frozen=True, eq=False)
class Path:
    """A row for each node from a start node on. The first has the arc -1."""

    nodes: Longs
    tags: Longs
    edges: Longs
    arcs: Longs
    arrivals: Floats


class Timing(LevelHandle[ResidentTiming]):
    """An open timing task; see :func:`open_timing`."""

    def run(self, *, full: bool = False) -> Statistics:
        """Recompute the forward cone that the changes alter; the first pass does every node."""
        with self._handle.use() as state:
            began = time.perf_counter()
            tallies = state.run(bool(full))
            seconds = time.perf_counter() - began
        return Statistics(tallies[RECOMPUTED], tallies[CHANGED], tallies[ARCS], seconds)

    def set_loads(self, nodes: ArrayLike, loads: ArrayLike) -> None:
        """Replace these nodes' loads, each for a rising and a falling edge."""
        with self._handle.use() as state:
            rows = _distinct(nodes, "nodes", state.nodes)
            state.set_loads(rows, as_floats(loads, "loads", (len(rows), 2)))

    def set_arcs(self, numbers: ArrayLike, arcs: Arcs) -> None:
        """Replace whole arcs. Their targets stay."""
        with self._handle.use() as state:
            rows = _distinct(numbers, "numbers", len(state.frame.targets))
            state.set_arcs(rows, *check_arcs(state.frame, arcs, state.frame.targets[rows]))

    def set_starts(
        self,
        nodes: ArrayLike,
        *,
        arrivals: ArrayLike | None = None,
        transitions: ArrayLike | None = None,
    ) -> None:
        """Replace the arrivals or the transitions of start nodes."""
        with self._handle.use() as state:
            rows, tags = _distinct(nodes, "nodes", state.starts), state.frame.tags
            shape = (len(rows), 2, 2)
            state.set_starts(
                rows,
                None if arrivals is None else check_arrivals(arrivals, len(rows), tags),
                None if transitions is None else as_floats(transitions, "transitions", shape),
            )

    def read(self, name: str, nodes: ArrayLike | None = None) -> NDArray[Any]:
        """One of the last pass's outputs, with a row for each of ``nodes``, by default all.

        Predecessors have a last axis of the arc and the tag and edge at its source, or of -1.
        """
        with self._handle.use() as state:
            values, tags = super().read(name, nodes), state.frame.tags
        if not name.endswith("predecessors"):
            return values
        parts = np.stack([*np.divmod(values >> 1, tags), values & 1], axis=-1)
        parts[values < 0] = -1
        return parts

    def path(self, node: int, edge: int, *, tag: int = 0, bound: int = LATE) -> Path:
        """The path that set one arrival."""
        with self._handle.use() as state:
            state.require_current()
            shape = (state.nodes, state.frame.tags, 2, 2)
            given = {"node": node, "tag": tag, "bound": bound, "edge": edge}
            where = [as_count(given[k], k, 0, n - 1) for k, n in zip(given, shape, strict=True)]
            steps, arrivals = state.trace(int(np.ravel_multi_index(where, shape)))
        if np.isinf(arrivals[-1]):
            raise InvalidError(f"tag {tag} does not arrive at node {node} on that edge")
        nodes, tags, _, edges = np.unravel_index(steps[:, 0], shape)
        return Path(nodes, tags, edges, steps[:, 1], arrivals)


def open_timing(
    problem: TimingProblem,
    device: str | None = None,
    *,
    precision: str = "float64",
    cancel: CancelToken | None = None,
) -> Timing:
    """Validate ``problem`` and put a copy on ``device``, by default the ``device`` option's."""
    return Timing(_TASK.open(check_timing(problem), device, precision=precision, cancel=cancel))


def _distinct(values: ArrayLike, name: str, below: int) -> Longs:
    rows = as_integers(values, name, (None,), 0, below)
    first = np.zeros(len(rows), bool)
    first[np.unique(rows, return_index=True)[1]] = True
    require(first, lambda k: f"{name}[{k}] repeats {rows[k]}")
    return rows
