"""Values that are made once, however many threads ask for them."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar
from weakref import WeakSet

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class Once(Generic[_Key, _Value]):
    """A thread that asks for a value in the making waits for it. A failure is not remembered."""

    def __init__(self) -> None:
        self._values: dict[_Key, _Value] = {}
        self._locks: dict[_Key, threading.Lock] = {}
        _instances.add(self)

    def __contains__(self, key: _Key) -> bool:
        return key in self._values

    def get(self, key: _Key, make: Callable[[], _Value]) -> _Value:
        if key not in self._values:
            try:
                with self._locks.setdefault(key, threading.Lock()):
                    if key not in self._values:
                        self._values.setdefault(key, make())
            finally:
                self._locks.pop(key, None)
        return self._values[key]


def _forget_locks() -> None:
    for once in _instances:
        once._locks.clear()


_instances: WeakSet[Once] = WeakSet()  # type: ignore[type-arg]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)
