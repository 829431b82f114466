"""Where a rank answers the others' questions about the runs of vectors that it holds."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]
_Question: TypeAlias = slice | NDArray[np.int64]

# The communicator uses the lower tags.
_QUESTION_TAG, _ANSWER_TAG, RUN_TAG = 3, 4, 5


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
