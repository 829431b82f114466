"""A cache that stays small for work that never repeats, and grows for a loop that does."""

import os
import threading
from collections import OrderedDict
from typing import Generic, TypeAlias, TypeVar

_Value = TypeVar("_Value")

# What an entry takes beside its value: its key, and its place in the tables here.
_ENTRY_BYTES = 1024
# How many dropped keys are remembered, at least; twice as many at most.
_REMEMBERED = 2**15
_EPOCH = object()

# Tokens, whose hash is free, with their keys and bytes; the one used longest ago comes first.
_Ages: TypeAlias = OrderedDict[object, tuple[object, int]]


class Cache(Generic[_Value]):
    """Drops the entries that were used longest ago, once they take more than ``least_bytes``.

    The newest ``spared`` entries may exceed that. One that was dropped and had to be made again is
    kept apart, where new ones do not push it out, until it has been idle for longer than such
    entries took to come back. Only a single entry may exceed ``most_bytes``.
    """

    def __init__(self, least_bytes: int, most_bytes: int, spared: int) -> None:
        self.least_bytes, self.most_bytes, self.spared = least_bytes, most_bytes, spared
        self.nbytes = self.insertions = self._new_bytes = 0
        self._entries: dict[object, tuple[object, _Value, _Ages]] = {}
        self._new: _Ages = OrderedDict()
        self._proven: _Ages = OrderedDict()
        # Time is counted in the bytes of new entries. An epoch outlasts the longest absence.
        self._now = self._epoch_start = self._epoch_length = 0
        self._dropped: tuple[dict[int, int], dict[int, int]] = ({}, {})  # lately, and before that
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_lock)

    def get(self, key: object) -> _Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        try:
            entry[2].move_to_end(entry[0])
        except KeyError:  # it is being dropped
            self._entries.pop(key, None)
            return None
        return entry[1]

    def put(self, key: object, value: _Value, nbytes: int) -> None:
        nbytes += _ENTRY_BYTES
        with self._lock:
            dropped_at = self._dropped_at(key) if self._dropped[0] else None
            token, ages = object(), self._new if dropped_at is None else self._proven
            ages[token] = (key, nbytes)
            if self._entries.setdefault(key, (token, value, ages))[0] is not token:
                del ages[token]
                return
            self.nbytes += nbytes
            self.insertions += 1
            if dropped_at is None:
                self._new_bytes, self._now = self._new_bytes + nbytes, self._now + nbytes
            else:
                absence = self._now - dropped_at + self._new_bytes
                self._epoch_length = max(self._epoch_length, absence + absence // 4)
            self._make_room(token)

    def _make_room(self, newest: object) -> None:
        while self._new_bytes > self.least_bytes and len(self._new) > max(self.spared, 1):
            self._drop_oldest(self._new)
        if self._proven and self._now > self._epoch_start + self._epoch_length:
            # What stands before the mark has not been used since it was set.
            while _EPOCH in self._proven:
                self._drop_oldest(self._proven)
            if self._proven:
                self._proven[_EPOCH], self._epoch_start = (_EPOCH, 0), self._now
            else:
                self._epoch_length = 0
        for ages in (self._proven, self._new):
            while self.nbytes > self.most_bytes and len(ages) > (newest in ages):
                self._drop_oldest(ages)

    def _drop_oldest(self, ages: _Ages) -> None:
        _, (key, nbytes) = ages.popitem(last=False)
        self._entries.pop(key, None)  # Ctrl-C or a fork may have come between the two tables
        self.nbytes -= nbytes
        self._new_bytes -= nbytes * (ages is self._new)
        if len(self._dropped[0]) >= _REMEMBERED:
            self._dropped = ({}, self._dropped[0])
        self._dropped[0][_fingerprint(key)] = self._now

    def _dropped_at(self, key: object) -> int | None:
        (lately, earlier), mark = self._dropped, _fingerprint(key)
        return lately.get(mark, earlier.get(mark))

    def _forget_lock(self) -> None:
        self._lock = threading.Lock()


def _fingerprint(key: object) -> int:
    """A hash in which layouts count by ``signature``: one that is made again is another object."""
    parts = key if isinstance(key, tuple) else (key,)
    return hash(
        tuple(
            [_fingerprint(x) if isinstance(x, tuple) else getattr(x, "signature", x) for x in parts]
        )
    )
