"""The loops over boxes and lines, compiled, since each layout may be seen only once."""

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.host_kernel import HostKernel
from tilewise.structure.rows import Ints

# The columns of a table of boxes. Then come a box's extents, and then its strides in the array.
FIRST, OFFSET, SECTOR, ROW, COLUMN, EXTENTS = range(6)
_LONG_RUN = 8


def components(nodes: int, first: Ints, second: Ints) -> tuple[int, Ints]:
    """The connected components of a graph with these edges, numbered by their first nodes."""
    table = np.concatenate([np.arange(nodes), first, second])
    return _label(table, nodes, len(first)), table[:nodes]


def _root(parent: NDArray[np.int64], node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@HostKernel
def _label(parent: NDArray[np.int64], nodes: int, edges: int) -> int:
    """Union-find in which a parent never follows its child. The edges' ends follow the nodes."""
    for edge in range(nodes, nodes + edges):
        one, other = _root(parent, parent[edge]), _root(parent, parent[edge + edges])
        if one < other:
            parent[other] = one
        else:
            parent[one] = other
    count = 0
    for node in range(nodes):
        if parent[node] == node:
            parent[node] = count
            count += 1
        else:
            parent[node] = parent[parent[node]]
    return count


def _copy_run(
    memory: NDArray[np.int32], to: int, to_step: int, at: int, at_step: int, count: int, words: int
) -> None:
    if to_step == words and at_step == words:
        for word in range(count * words):
            memory[to + word] = memory[at + word]
    elif words == 2:
        for n in range(count):
            memory[to + n * to_step] = memory[at + n * at_step]
            memory[to + n * to_step + 1] = memory[at + n * at_step + 1]
    else:
        for n in range(count):
            for word in range(words):
                memory[to + n * to_step + word] = memory[at + n * at_step + word]


@HostKernel
def copy_boxes(
    memory: NDArray[np.int32],
    boxes: NDArray[np.int64],
    matrices: NDArray[np.int64],
    count: int,
    rank: int,
    split: int,
    words: int,
    gathers: bool,
) -> None:
    """Copy between the boxes of an array and the matrices of its sectors, as ``copy_boxes.cu``.

    A matrix is three numbers, all in bytes: how far it lies from ``memory``, and its strides.
    """
    for number in range(count):
        box = boxes[number * (EXTENTS + 2 * rank) :]
        extents, strides, matrix = box[EXTENTS:], box[EXTENTS + rank :], matrices[3 * box[SECTOR] :]
        row_step, column_step = matrix[1] >> 2, matrix[2] >> 2
        corner = (matrix[0] >> 2) + box[ROW] * row_step + box[COLUMN] * column_step
        runs, length, inner = 1, 1, -1
        for axis in range(rank):
            runs *= extents[axis]
            if extents[axis] >= length or extents[axis] >= _LONG_RUN:
                length, inner = extents[axis], axis
        for run in range(runs // length):
            here, there, here_step, there_step = box[OFFSET] * words, corner, 0, 0
            rest, step = run, column_step
            for axis in range(rank - 1, -1, -1):
                step = row_step if axis == split - 1 else step
                if axis == inner:
                    here_step, there_step = strides[axis] * words, step
                elif extents[axis] > 1:
                    index, rest = rest % extents[axis], rest // extents[axis]
                    here, there = here + index * strides[axis] * words, there + index * step
                step *= extents[axis]
            if gathers:
                _copy_run(memory, there, there_step, here, here_step, length, words)
            else:
                _copy_run(memory, here, here_step, there, there_step, length, words)
