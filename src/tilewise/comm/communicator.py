"""Collective work among ranks, each piece of which begins with their agreeing on what it is.

That agreement is always the same small all-reduce. So ranks that have gone different ways still
meet in it, and get an error where they would otherwise hang or add up unrelated numbers.
"""

import hashlib
import os
import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from tilewise.comm import ending
from tilewise.comm.node import survey
from tilewise.comm.waiting import Progress, wait
from tilewise.compute.cards import take_place
from tilewise.errors import Error, InvalidError, TooLargeError
from tilewise.structure.owners import MAX_RANKS

_Value = TypeVar("_Value")
_LEAVING = "the end of the program"
_KEY = MPI.Comm.Create_keyval()
_opened: list["Communicator"] = []


@dataclass
class Ballot:
    """What local work brings to the agreement at its end; afterwards, the greatest wish."""

    details: bytes
    wish: int = 0


class Communicator:
    """Works on a duplicate of the user's communicator, so that their messages never meet ours."""

    def __init__(self, comm: Any) -> None:
        if comm.size > MAX_RANKS:
            raise TooLargeError(f"a communicator can have at most {MAX_RANKS:,} ranks")
        self.mpi = comm.Dup()
        self.rank, self.size = int(comm.rank), int(comm.size)
        self.node = survey(self.mpi)
        self.progress = Progress(self.mpi)
        self.lock = threading.RLock()  # held for the whole of a collective piece of work
        self._clock = (0, 0)
        self._closed: str | None = None
        self._stranded = False

    def disown(self) -> None:
        """In a forked child, whose messages the other ranks would take for its parent's."""
        self.lock = threading.RLock()
        self._closed = "this process was forked from a rank; use tw.options(comm=None) in it"

    def new_serial(self) -> tuple[int, int]:
        """A name for a new array that all ranks give it, and soon do again after going astray."""
        self._clock = (self._clock[0], self._clock[1] + 1)
        return self._clock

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
        with self.lock:
            if self._closed is not None:
                raise InvalidError(f"the ranks can no longer work together: {self._closed}")
            request, votes = self._vote(subject, details, error is not None, wish, version)
            self._wait([request])
            return self._count(votes, subject, error)

    @contextmanager
    def together(self, subject: str, details: bytes = b"") -> Iterator[Ballot]:
        """Local work, with no collective call in it, that fails on all ranks or on none."""
        ballot = Ballot(details)
        try:
            yield ballot
        except Exception as error:
            self.agree(subject, details, error=error)
            raise
        ballot.wish = self.agree(subject, ballot.details, ballot.wish)[0]

    def gather(self, value: _Value, subject: str = "an exchange of values") -> list[_Value]:
        """Every rank's value, in the order of the ranks."""
        with self.lock:
            self.agree(subject)
            return self._all_values(value)

    def strand(self) -> None:
        """Note that this rank broke off work in which the others are still waiting for it."""
        self._closed, self._stranded = f"rank {self.rank} failed in the midst of a statement", True
        self.progress.halt()

    def _vote(
        self,
        subject: str,
        details: bytes = b"",
        failed: bool = False,
        wish: int = 0,
        version: int = 0,
    ) -> tuple[Any, Any]:
        digest = int.from_bytes(hashlib.blake2b(subject.encode() + details, digest_size=7).digest())
        self._clock = (self._clock[0] + 1, 0)
        votes = np.array([digest, -digest, failed, wish, version, -version], np.int64)
        return self.mpi.Iallreduce(MPI.IN_PLACE, votes, MPI.MAX), votes

    def _count(self, votes: Any, subject: str, error: Exception | None) -> tuple[int, bool]:
        greatest, negated_least, failed, wish, newest, negated_oldest = votes.tolist()
        if greatest == -negated_least and not failed:
            return wish, newest == -negated_oldest
        lineage = [kind.__name__ for kind in type(error).__mro__]
        reports = self._all_values((subject, None if error is None else (lineage, str(error))))
        subjects = [subject for subject, _ in reports]
        if _LEAVING in subjects:
            self._closed = f"rank {subjects.index(_LEAVING)} has ended"
        if error is not None:
            raise error
        for rank, (_, failure) in enumerate(reports):
            if failure:
                raise _as_ours(rank, *failure)
        raise InvalidError(_disagreement(subjects))

    def _all_values(self, value: _Value) -> list[_Value]:
        data = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = np.empty(self.size, np.int64)
        own_size = np.array([len(data)], np.int64)
        self._wait([self.mpi.Iallgather(own_size, sizes)])
        if sizes.sum() >= 2**31:
            raise TooLargeError("the ranks' descriptions of this work take over 2 GiB")
        pool = np.empty(sizes.sum(), np.uint8)
        self._wait([self.mpi.Iallgatherv(data, (pool, sizes.tolist()))], len(pool) > 2**16)
        return [pickle.loads(part.data) for part in np.split(pool, sizes.cumsum()[:-1])]

    def _wait(self, requests: list[Any], moves_data: bool = False) -> None:
        try:
            wait(requests, self.node.crowded, moves_data)
        except BaseException:
            self.strand()
            raise


def attached(comm: Any) -> Communicator | None:
    if comm.size == 1:
        return None
    found: Communicator | None = comm.Get_attr(_KEY)
    if found is None:
        found = Communicator(comm)
        comm.Set_attr(_KEY, found)
        if not _opened:
            ending.watch(_leave)
        _opened.append(found)
        take_place(found.node.place)
    return found


def _disown_all() -> None:
    for comm in _opened:
        comm.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


def _leave() -> None:
    """Meet the other ranks once more, to tell any that still expect work of this one."""
    if any(comm._stranded for comm in _opened):
        ending.abort()
    waiting = [(comm, *comm._vote(_LEAVING)) for comm in _opened if not comm._closed]
    while waiting:
        comm, request, votes = entry = waiting.pop(0)
        if waiting and not request.Test():
            waiting.append(entry)
            continue
        comm._wait([request])
        try:
            comm._count(votes, _LEAVING, None)
        except Error:
            continue  # the ranks that are still at work report it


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
    rule = "every rank must make the same calls on spread arrays, in the same order"
    other = next((rank for rank, subject in enumerate(subjects) if subject != subjects[0]), None)
    if other is None:
        return f"the ranks have different arrays, numbers or options in {subjects[0]}; {rule}"
    return f"rank 0 is at {subjects[0]}, but rank {other} is at {subjects[other]}; {rule}"
