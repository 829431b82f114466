"""A long vector of which each rank holds a run, and in which any rank can look up any element.

It suits tables that are read here and there while arrays are built. A rank answers questions while
it waits for an agreement or for an answer of its own, so a look-up is safe within any work that all
ranks end with an agreement, and nowhere else.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tilewise.comm.desk import RUN_TAG, Floats

if TYPE_CHECKING:
    from tilewise.comm.communicator import Communicator

# Elements in a message, which bounds the memory that a question takes on both ranks.
_PIECE = 2**22


class SpreadVector:
    """Read as a NumPy vector is, by ``take`` or a slice. ``nbytes`` is this rank's share."""

    ndim = 1

    def __init__(self, comm: "Communicator", values: Floats | None) -> None:
        """Collective. The first rank gives the values, and may drop them afterwards."""
        length = comm.gather(0 if values is None else len(values), "spreading a vector")[0]
        self.shape, self._step, self._desk = (length,), -(-length // comm.size) or 1, comm.desk
        with comm.together("spreading a vector"):
            self._run = np.empty(len(range(length)[comm.rank * self._step :][: self._step]))
        self.nbytes, self._name = self._run.nbytes, comm.desk.offer(self._run)
        if values is None:
            requests = [comm.mpi.Irecv(piece, 0, RUN_TAG) for piece in _pieces(self._run)]
        else:
            self._run[:] = values[: self._step]
            requests = [
                comm.mpi.Isend(piece, rank, RUN_TAG)
                for rank in range(1, comm.size)
                for piece in _pieces(values[rank * self._step :][: self._step])
            ]
        comm.wait(requests, moves_data=True)
        comm.agree("spreading a vector")  # no rank is asked before its run is whole

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<spread vector {self._name}, of {len(self):,} elements>"

    def __getitem__(self, span: slice) -> Floats:
        start, stop, stride = span.indices(len(self))
        assert stride == 1
        values = rest = np.empty(max(stop - start, 0))
        while len(rest):
            rank, first = divmod(stop - len(rest), self._step)
            count = min(len(rest), self._step - first, _PIECE)
            self._desk.ask(self._name, {rank: (slice(first, first + count), rest[:count])})
            rest = rest[count:]
        return values

    def take(self, places: NDArray[np.int64], mode: str) -> Floats:
        assert mode == "clip"
        values = np.empty(np.shape(places))
        wanted = np.clip(places, 0, len(self) - 1).ravel()
        for piece, out in zip(_pieces(wanted), _pieces(values.reshape(-1)), strict=True):
            ranks = piece // self._step
            # Keys of 16 bits get a radix sort.
            order = np.argsort(ranks.astype(np.min_scalar_type(ranks.max())), kind="stable")
            offsets, answers = (piece - ranks * self._step)[order], np.empty(len(piece))
            counts = np.bincount(ranks)
            ends, questions = counts.cumsum(), {}
            for rank in np.flatnonzero(counts).tolist():
                run = slice(ends[rank] - counts[rank], ends[rank])
                questions[rank] = offsets[run], answers[run]
            self._desk.ask(self._name, questions)
            out[order] = answers
        return values

    def pieces(self) -> Iterator[Floats]:
        """All the values, in order."""
        return (self[start : start + _PIECE] for start in range(0, len(self), _PIECE))


def _pieces(vector: NDArray[Any]) -> list[NDArray[Any]]:
    return [vector[start : start + _PIECE] for start in range(0, len(vector), _PIECE)]
