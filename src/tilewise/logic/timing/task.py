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
    """What a timing pass did. Start nodes are not counted.

    Attributes:
        recomputed: The number of nodes that were computed again.
        changed: The number of those at which a time came out different.
        arcs: The number of arcs into the recomputed nodes.
        seconds: How long the pass took.
    """

    recomputed: int
    changed: int
    arcs: int
    seconds: float


@dataclass(frozen=True, eq=False)
class Path:
    """A timing path. Each field has an entry for each node, from a start node on.

    Attributes:
        nodes: The nodes.
        tags: The tag at each.
        edges: ``RISE`` or ``FALL`` at each.
        arcs: The arc that leads to each, which is -1 for the first.
        arrivals: The arrival at each.
    """

    nodes: Longs
    tags: Longs
    edges: Longs
    arcs: Longs
    arrivals: Floats


class Timing(LevelHandle[ResidentTiming]):
    """An open timing task, as ``open_timing`` returns it. A ``with`` block closes it at its end."""

    def run(self, *, full: bool = False) -> Statistics:
        """Recompute the nodes that the changes since the last pass can alter.

        The bits are those of a full pass, which the first one is. A time that overflows is an
        error.

        Args:
            full: Whether to recompute every node.
        """
        with self._handle.use() as state:
            began = time.perf_counter()
            tallies = state.run(bool(full))
            seconds = time.perf_counter() - began
        return Statistics(tallies[RECOMPUTED], tallies[CHANGED], tallies[ARCS], seconds)

    def set_loads(self, nodes: ArrayLike, loads: ArrayLike) -> None:
        """Replace the loads of some nodes.

        Args:
            nodes: The nodes.
            loads: For each, the load of a rising and of a falling edge.
        """
        with self._handle.use() as state:
            rows = _distinct(nodes, "nodes", state.nodes)
            state.set_loads(rows, as_floats(loads, "loads", (len(rows), 2)))

    def set_arcs(self, numbers: ArrayLike, arcs: Arcs) -> None:
        """Replace whole arcs, with their sources. Their targets stay.

        Args:
            numbers: The arcs' positions in the problem.
            arcs: Their new fields.
        """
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
        """Replace the times of some start nodes.

        Args:
            nodes: The start nodes.
            arrivals: Their new arrivals, of shape (nodes, tags, 2, 2).
            transitions: Their new transitions, of shape (nodes, 2, 2).
        """
        with self._handle.use() as state:
            rows, tags = _distinct(nodes, "nodes", state.starts), state.frame.tags
            shape = (len(rows), 2, 2)
            state.set_starts(
                rows,
                None if arrivals is None else check_arrivals(arrivals, len(rows), tags),
                None if transitions is None else as_floats(transitions, "transitions", shape),
            )

    def read(self, name: str, nodes: ArrayLike | None = None) -> NDArray[Any]:
        """Return one of the last pass's outputs, with a row for each node.

        Args:
            name: ``"arrivals"`` has rows of shape (tags, 2, 2), and ``"transitions"`` of shape (2,
                2). ``"arrival_predecessors"`` and ``"transition_predecessors"`` add an axis with
                the arc that set each time and the tag and edge at its source, or -1. Ties go to the
                first arc, then the rising edge, then the first carry.
            nodes: The nodes to read; by default all.
        """
        with self._handle.use() as state:
            values, tags = super().read(name, nodes), state.frame.tags
        if not name.endswith("predecessors"):
            return values
        parts = np.stack([*np.divmod(values >> 1, tags), values & 1], axis=-1)
        parts[values < 0] = -1
        return parts

    def path(self, node: int, edge: int, *, tag: int = 0, bound: int = LATE) -> Path:
        """Return the path that set one arrival.

        Args:
            node: The node at which it ends.
            edge: ``RISE`` or ``FALL``.
            tag: The tag.
            bound: ``EARLY`` or ``LATE``.
        """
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
    """Validate a problem of static timing analysis, and put a copy of it on a device.

    Args:
        problem: The graph and its tables.
        device: The device; by default the ``device`` option decides.
        precision: ``"float64"`` gives the same bits on the CPU and on CUDA. ``"float32"``, on CUDA
            only, interpolates the tables in that type, and stays within 1e-4 ns or 2e-5 of a time.
        cancel: A token that stops a pass between levels.

    Examples:
        >>> chain = tw.logic.TimingProblem([0, 1, 2, 3], [1, 2], tw.logic.Arcs([0, 1], delays=0.5))
        >>> with tw.logic.open_timing(chain) as timing:
        ...     timing.run().recomputed, timing.path(2, tw.logic.RISE).arrivals.tolist()
        (2, [0.0, 0.5, 1.0])
    """
    return Timing(_TASK.open(check_timing(problem), device, precision=precision, cancel=cancel))


def _distinct(values: ArrayLike, name: str, below: int) -> Longs:
    rows = as_integers(values, name, (None,), 0, below)
    first = np.zeros(len(rows), bool)
    first[np.unique(rows, return_index=True)[1]] = True
    require(first, lambda k: f"{name}[{k}] repeats {rows[k]}")
    return rows
