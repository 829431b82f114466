"""Scratch for native calls that is kept from one to the next, since fresh pages are slow."""

from typing import NamedTuple

import numpy as np

from tilewise.compute.host import address_of


class Workspace(NamedTuple):
    words: memoryview
    address: int


class Workspaces:
    """Each use has one to itself, even if it is that of a signal's handler or a finaliser.

    Pages that are never touched cost nothing.
    """

    def __init__(self, words: int) -> None:
        self._words, self._idle = words, list[Workspace]()
        self.give_back = self._idle.append

    def take(self) -> Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            memory = np.empty(self._words, np.int64)
            return Workspace(memory.data.cast("B").cast("q"), address_of(memory))
