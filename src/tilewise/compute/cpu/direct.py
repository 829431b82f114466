"""Runs a compiled kernel that has no plan: all its arguments are words, given with each call."""

from collections.abc import Callable, Hashable
from functools import cache

from tilewise.compute.cpu.native.calls import ABSOLUTE, SCALARS, Call, Calls, as_words
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.jit import compiled

_TASKS_EACH = 8
_PLACES = ((SCALARS, 0), (ABSOLUTE, 0), (ABSOLUTE, 0))


@cache
def launcher(
    threads: int, write: Callable[..., Function], *variant: Hashable
) -> Callable[..., None]:
    """The kernel that ``write(*variant)`` describes finds the words where scalars would be."""
    tasks = threads * _TASKS_EACH if threads > 1 else 1
    run = Calls([Call(compiled(write, *variant), b"", tasks, threads, _PLACES, 0)]).run
    return lambda *words: run((), as_words(words))
