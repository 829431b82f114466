"""The cache of plans, bounded in bytes and in entries."""

import os
import threading
from collections import OrderedDict
from typing import Any


class PlanCache:
    """Drops the entries that were used longest ago, but never the newest."""

    def __init__(self, max_bytes: int, max_entries: int) -> None:
        self.max_bytes, self.max_entries = max_bytes, max_entries
        self.nbytes = 0
        self.insertions = 0
        # The inner key is a token, whose hash is free; the full key is hashed once a look-up.
        self._entries: dict[object, tuple[object, Any]] = {}
        self._ages: OrderedDict[object, tuple[object, int]] = OrderedDict()
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self, key: object) -> Any:
        try:
            token, value = self._entries[key]
            self._ages.move_to_end(token)
        except KeyError:
            return None
        return value

    def put(self, key: object, value: Any, nbytes: int) -> None:
        with self._lock:
            if key in self._entries:
                return
            token = object()
            self._ages[token] = (key, nbytes)
            self._entries[key] = (token, value)
            self.nbytes += nbytes
            self.insertions += 1
            while len(self._ages) > 1 and (
                self.nbytes > self.max_bytes or len(self._ages) > self.max_entries
            ):
                _, (old_key, old_bytes) = self._ages.popitem(last=False)
                del self._entries[old_key]
                self.nbytes -= old_bytes


plans = PlanCache(max_bytes=2**30, max_entries=8192)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=plans.reset_lock)
