"""Splitting levels into tasks: rows of ``(begin, end, after)``, all three numbers of nodes.

A task may start once every node below ``after`` is finished.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tilewise.logic.arrays import Longs


def split_levels(levels: Longs, grains: Longs) -> Longs:
    """Tasks of at most ``grains[k]`` nodes for level ``k``."""
    counts = -(-np.diff(levels) // grains)
    level = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(level)) - (np.cumsum(counts) - counts)[level]
    begins = levels[level] + within * grains[level]
    ends = np.minimum(begins + grains[level], levels[level + 1])
    return np.stack([begins, ends, levels[level]], axis=1)


def join_lone_tasks(tasks: Longs, most: int) -> Longs:
    """Join runs of levels that have one task each, so that a thread need not hand them on."""
    if not len(tasks):
        return tasks
    first = tasks[:, 0] == tasks[:, 2]
    lone = first & np.append(first[1:], True)
    joins = lone[1:] & lone[:-1] & (np.diff(tasks[:, 0] // most) == 0)
    joined: Longs = tasks[np.append(True, ~joins)]
    joined[:, 1] = np.append(joined[1:, 0], tasks[-1, 1])
    return joined


def batches(tasks: Longs, labels: Longs, first_node: int) -> Iterator[tuple[int, int]]:
    """The runs of tasks with one label, from the task that holds ``first_node`` on."""
    start = int(np.searchsorted(tasks[:, 1], first_node, side="right"))
    if start < len(tasks):
        changes = start + 1 + np.flatnonzero(np.diff(labels[start:]))
        yield from pairwise([start, *changes.tolist(), len(tasks)])


def side_by_side(tasks: Longs) -> int:
    """How many of these tasks can run at once, on average."""
    return -(-len(tasks) // (1 + int(np.count_nonzero(np.diff(tasks[:, 2])))))
