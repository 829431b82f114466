"""A cache that stays small for work that never repeats, and grows for a loop that does."""

import os
import threading
from collections import OrderedDict
from typing import Generic, TypeVar

_Value = TypeVar("_Value")

# What an entry takes beside its value: its key, and its place in the tables here.
_ENTRY_BYTES = 1024
# How many dropped keys are remembered, at least; twice as many at most.
_REMEMBERED = 2**15


class Cache(Generic[_Value]):
    """Drops the entries that were used longest ago, once they take more than its budget.

    The budget starts at ``least_bytes``. It grows by the size of each entry that was dropped and
    had to be made again, and shrinks by half the size of each new one. The newest ``spared``
    entries may exceed it. Only a single entry may exceed ``most_bytes``.
    """

    def __init__(self, least_bytes: int, most_bytes: int, spared: int) -> None:
        self.least_bytes, self.most_bytes, self.spared = least_bytes, most_bytes, spared
        self.budget = least_bytes
        self.nbytes = 0
        self.insertions = 0
        # The inner key is a token, whose hash is free; the full key is hashed once a look-up.
        self._entries: dict[object, tuple[object, _Value]] = {}
        self._ages: OrderedDict[object, tuple[object, int]] = OrderedDict()
        self._dropped: tuple[set[int], set[int]] = (set(), set())  # lately, and before that
        self._lock = threading.Lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_lock)

    def get(self, key: object) -> _Value | None:
        if (entry := self._entries.get(key)) is None:
            return None
        try:
            self._ages.move_to_end(entry[0])
        except KeyError:  # it is being dropped
            self._entries.pop(key, None)
            return None
        return entry[1]

    def put(self, key: object, value: _Value, nbytes: int) -> None:
        nbytes += _ENTRY_BYTES
        with self._lock:
            token = object()
            self._ages[token] = (key, nbytes)
            if self._entries.setdefault(key, (token, value))[0] is not token:
                del self._ages[token]
                return
            if self._dropped[0]:
                change = nbytes if self._was_dropped(key) else -nbytes // 2
                self.budget = min(max(self.budget + change, self.least_bytes), self.most_bytes)
            self.nbytes += nbytes
            self.insertions += 1
            while len(self._ages) > 1 and self.nbytes > (
                self.budget if len(self._ages) > self.spared else self.most_bytes
            ):
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        _, (key, nbytes) = self._ages.popitem(last=False)
        self._entries.pop(key, None)  # Ctrl-C or a fork may have come between the two tables
        self.nbytes -= nbytes
        if len(self._dropped[0]) >= _REMEMBERED:
            self._dropped = (set(), self._dropped[0])
        self._dropped[0].add(_fingerprint(key))

    def _was_dropped(self, key: object) -> bool:
        (lately, earlier), mark = self._dropped, _fingerprint(key)
        return mark in lately or mark in earlier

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
