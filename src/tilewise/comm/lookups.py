"""A long vector of which each rank holds a run, and in which any rank can look up any element.

It suits tables that are read here and there while arrays are built. A rank answers questions while
it waits for an agreement or for an answer of its own, so a look-up is safe within any work that all
ranks end with an agreement, and nowhere else.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from tilewise.comm.communicator import Communicator

Floats: TypeAlias = NDArray[np.float64]
_Question: TypeAlias = slice | NDArray[np.int64]

# The communicator uses the lower tags.
_QUESTION_TAG, _ANSWER_TAG, _RUN_TAG = 3, 4, 5
# Elements in a message, which bounds the memory that a question takes on both ranks.
_PIECE = 2**22


class Desk:
    """Where one rank asks the others for elements, and answers them."""

    def __init__(self, mpi: Any, wait: Callable[[list[Any], bool], None]) -> None:
        self._mpi, self._wait, self._asking = mpi, wait, threading.Lock()
        self._runs: WeakValueDictionary[int, Floats] = WeakValueDictionary()
        self._count = 0

    def offer(self, run: Floats) -> int:
        """Answer from this run for as long as it lives; all ranks get the same name for theirs."""
        self._count += 1
        self._runs[self._count] = run
        return self._count

    def ask(self, name: int, questions: Mapping[int, tuple[_Question, Floats]]) -> None:
        """Fill each array with what its question picks from that rank's run."""
        with self._asking:
            requests = []
            for rank, (question, answer) in questions.items():
                if rank == self._mpi.rank:
                    answer[:] = self._runs[name][question]
                else:
                    requests.append(self._mpi.Irecv(answer, rank, _ANSWER_TAG))
                    letter = self._mpi.rank, name, question
                    requests.append(self._mpi.isend(letter, rank, _QUESTION_TAG))
            self._wait(requests, True)

    def answer(self) -> bool:
        """Answer one question, if one has come."""
        message = self._mpi.improbe(tag=_QUESTION_TAG) if self._runs else None
        if message is None:
            return False
        rank, name, question = message.recv()
        # The asker has posted its receive and is polling, so this cannot block for long.
        self._mpi.Send(self._runs[name][question], rank, _ANSWER_TAG)
        return True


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
            requests = [comm.mpi.Irecv(piece, 0, _RUN_TAG) for piece in _pieces(self._run)]
        else:
            self._run[:] = values[: self._step]
            requests = [
                comm.mpi.Isend(piece, rank, _RUN_TAG)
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
