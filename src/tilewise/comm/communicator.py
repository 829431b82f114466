"""Collective work among ranks, each piece of which begins with their agreeing on what it is.

That agreement is always the same small all-reduce. So ranks that have gone different ways still
meet in it, and get an error where they would otherwise hang or add up unrelated numbers.
"""

import hashlib
import os
import pickle
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from tilewise.comm import ending
from tilewise.comm.desk import Desk
from tilewise.comm.node import survey
from tilewise.comm.waiting import Progress, wait
from tilewise.compute.cards import take_place
from tilewise.compute.scope import current
from tilewise.errors import Error, InvalidError, TooLargeError
from tilewise.structure.owners import MAX_RANKS

_Value = TypeVar("_Value")
# MPI before version 4 counts in 32 bits, so a longer message goes in pieces.
PIECE = 1 << 30
# Transfers have tag 0, and no message has tag 1.
_SHIFT_TAG = 2
_RULE = "every rank must make the same calls on spread arrays, in the same order"
_opened: list["Communicator"] = []


@dataclass
class Ballot:
    """What local work brings to the agreement at its end; afterwards, what ``agree`` returns."""

    details: bytes
    wish: int = 0
    version: int = 0
    alike: bool = True


class _Lease:
    """All arrays of a communicator hold the same one, so its life tells if any is left."""


@dataclass(frozen=True)
class Serial:
    """The name of a spread array."""

    clock: tuple[int, int]
    lease: _Lease = field(repr=False)


class Communicator:
    """Works on a duplicate of the user's communicator, so that their messages never meet ours."""

    def __init__(self, comm: Any) -> None:
        if comm.size > MAX_RANKS:
            raise TooLargeError(f"a communicator can have at most {MAX_RANKS:,} ranks")
        self.mpi = comm.Dup()
        self.rank, self.size = int(comm.rank), int(comm.size)
        self.node = survey(self.mpi)
        self.progress = Progress(self.mpi)
        self.desk = Desk(self.mpi, self.wait)
        self.lock = threading.RLock()  # held for the whole of a collective piece of work
        self._clock = (0, 0)
        self._closed: str | None = None
        self._stranded = False
        self._lease = weakref.ref(_Lease())
        self._released = False  # by the user, who has freed their communicator
        self._farewell: tuple[Any, Any] | None = None  # this rank's last vote

    def disown(self) -> None:
        """In a forked child, whose messages the other ranks would take for its parent's."""
        self.lock = threading.RLock()
        self._closed = "this process was forked from a rank; use tw.options(comm=None) in it"

    def new_serial(self) -> Serial:
        """A name for a new array that all ranks give it, and soon do again after going astray."""
        self._clock = (self._clock[0], self._clock[1] + 1)
        self._lease = weakref.ref(lease := self._lease() or _Lease())
        return Serial(self._clock, lease)

    def agree(
        self,
        subject: str,
        details: bytes = b"",
        wish: int = 0,
        version: int = 0,
        error: Exception | None = None,
    ) -> tuple[int, bool]:
        """Check that all ranks are at the same work; return the greatest of their wishes, and
        whether they have the same version.

        If some rank brings an error, all raise it.
        """
        _refuse_while_tracing()
        with self.lock:
            if self._closed is not None:
                raise InvalidError(f"the ranks can no longer work together: {self._closed}")
            request, votes = self._vote(subject, details, error is not None, wish, version)
            self.wait([request])
            return self._count(votes, subject, error)

    @contextmanager
    def together(self, subject: str, details: bytes = b"") -> Iterator[Ballot]:
        """Local work, with no collective call in it, that fails on all ranks or on none."""
        _refuse_while_tracing()
        ballot = Ballot(details)
        try:
            yield ballot
        except Exception as error:
            self.agree(subject, details, error=error)
            raise
        ballot.wish, ballot.alike = self.agree(subject, ballot.details, ballot.wish, ballot.version)

    def gather(self, value: _Value, subject: str = "an exchange of values") -> list[_Value]:
        """Every rank's value, in the order of the ranks."""
        with self.lock:
            self.agree(subject)
            return self._all_values(value)

    def shift(self, value: _Value, step: int, subject: str) -> _Value:
        """Give a value to the rank ``step`` further round the ring; return the one that arrives."""
        with self.lock:
            with self.together(subject):
                data = np.frombuffer(pickle.dumps(value), np.uint8)
            source, target = (self.rank - step) % self.size, (self.rank + step) % self.size
            size = self._all_values(len(data))[source]
            with self.together(subject):
                arrival = np.empty(size, np.uint8)
            requests = [self.mpi.Irecv(piece, source, _SHIFT_TAG) for piece in pieces_of(arrival)]
            requests += [self.mpi.Isend(piece, target, _SHIFT_TAG) for piece in pieces_of(data)]
            self.wait(requests, moves_data=True)
        received: _Value = pickle.loads(arrival.data)
        return received

    def broadcast(self, arrays: Sequence[NDArray[Any]]) -> None:
        """Fill contiguous arrays, on whose sizes the ranks have just agreed, from rank 0's."""
        with self.lock:
            for array in arrays:
                pieces = pieces_of(array.reshape(-1).view(np.uint8))
                self.wait([self.mpi.Ibcast(piece) for piece in pieces], moves_data=True)

    def strand(self) -> None:
        """Note that this rank broke off work in which the others are still waiting for it."""
        self._closed, self._stranded = f"rank {self.rank} failed in the midst of a statement", True
        self.progress.halt()

    def _retire(self) -> bool:
        """Tell the ranks that this one will do no more work; return whether all have heard it."""
        if self._closed is None:
            self._closed = "their communicator has been freed"
            self._farewell = self._vote("", leaving=True)
        return self._farewell is None or bool(self._farewell[0].Test())

    def _vote(
        self,
        subject: str,
        details: bytes = b"",
        failed: bool = False,
        wish: int = 0,
        version: int = 0,
        leaving: bool = False,
    ) -> tuple[Any, Any]:
        digest = int.from_bytes(hashlib.blake2b(subject.encode() + details, digest_size=7).digest())
        self._clock = (self._clock[0] + 1, 0)
        leaver = self.rank if leaving else -1
        votes = np.array([digest, -digest, failed, wish, version, -version, leaver], np.int64)
        return self.mpi.Iallreduce(MPI.IN_PLACE, votes, MPI.MAX), votes

    def _count(self, votes: Any, subject: str, error: Exception | None) -> tuple[int, bool]:
        greatest, negated_least, failed, wish, newest, negated_oldest, leaver = votes.tolist()
        if leaver >= 0:
            self._closed = f"rank {leaver} has ended, or has freed the communicator"
            raise error or InvalidError(
                f"rank {self.rank} is at {subject}, but rank {leaver} is at the end of the "
                f"program, or has freed the communicator; {_RULE}"
            )
        if greatest == -negated_least and not failed:
            return wish, newest == -negated_oldest
        lineage = [kind.__name__ for kind in type(error).__mro__]
        reports = self._all_values((subject, None if error is None else (lineage, str(error))))
        if error is not None:
            raise error
        for rank, (_, failure) in enumerate(reports):
            if failure:
                raise _as_ours(rank, *failure)
        raise InvalidError(_disagreement([subject for subject, _ in reports]))

    def _all_values(self, value: _Value) -> list[_Value]:
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = np.empty(self.size, np.int64)
        own_size = np.array([len(data)], np.int64)
        self.wait([self.mpi.Iallgather(own_size, sizes)])
        if sizes.sum() >= 2**31:
            raise TooLargeError("the ranks' descriptions of this work take over 2 GiB")
        pool = np.empty(sizes.sum(), np.uint8)
        self.wait([self.mpi.Iallgatherv(data, (pool, sizes.tolist()))], len(pool) > 2**16)
        return [pickle.loads(part.data) for part in np.split(pool, sizes.cumsum()[:-1])]

    def wait(self, requests: list[Any], moves_data: bool = False) -> None:
        """Until the requests have ended, answer the other ranks' look-ups."""
        try:
            wait(requests, self.node.crowded, moves_data, self.desk.answer)
        except BaseException:
            self.strand()
            raise


def attached(comm: Any) -> Communicator | None:
    if comm.size == 1:
        return None
    found: Communicator | None = comm.Get_attr(_KEY)
    if found is None:
        _free_unused()
        found = Communicator(comm)
        comm.Set_attr(_KEY, found)
        ending.watch(_leave)
        _opened.append(found)
        take_place(found.node.place)
    return found


def pieces_of(data: Any, wanted: int | None = None) -> list[Any]:
    size = min(wanted or PIECE, PIECE)
    return [(data[start : start + size], MPI.BYTE) for start in range(0, len(data), size)]


def _release(_comm: Any, _key: int, ours: Communicator) -> None:
    ours._released = True
    _free_unused()


_KEY = MPI.Comm.Create_keyval(delete_fn=_release)


def _free_unused() -> None:
    """Free our duplicates of the communicators that the user has freed and no array needs.

    Arrays die at different times on different ranks, so nothing here waits for another rank.
    """
    for comm in list(_opened):
        if comm._released and not (comm._lease() or comm._stranded) and comm._retire():
            _opened.remove(comm)
            comm.progress.close()
            comm.mpi.Free()


def _disown_all() -> None:
    for comm in _opened:
        comm.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def _leave() -> None:
    """Meet the other ranks once more, to tell any that still expect work of this one."""
    if any(comm._stranded for comm in _opened):
        ending.abort()
    for comm in _opened:
        comm._retire()
    while _opened:
        if (comm := _opened.pop())._farewell is not None:
            comm.wait([comm._farewell[0]])


def _as_ours(rank: int, lineage: list[str], message: str) -> Error:
    """Another rank's failure, as the nearest of its classes that is one of our errors."""
    kinds: dict[str, type[Error]] = {"MemoryError": TooLargeError}
    unseen = [Error]
    while unseen:
        kinds[unseen[0].__name__] = unseen[0]
        unseen += unseen.pop(0).__subclasses__()
    for name in lineage:
        if name in kinds:
            return kinds[name](f"on rank {rank}: {message}")
    return Error(f"on rank {rank}: {lineage[0]}: {message}")


def _disagreement(subjects: list[str]) -> str:
    other = next((rank for rank, subject in enumerate(subjects) if subject != subjects[0]), None)
    if other is None:
        return f"the ranks have different arrays, numbers or options in {subjects[0]}; {_RULE}"
    return f"rank 0 is at {subjects[0]}, but rank {other} is at {subjects[other]}; {_RULE}"


def _refuse_while_tracing() -> None:
    """Collective work is one step of a traced program on all ranks, with tiles or without."""
    if (trace := current().trace) is not None:
        trace.refuse()
