"""Recursion without Python's stack, since a product of n factors may be a tree n deep.

A recursive function is written as a generator: it yields a list of the calls that it would make,
and is sent the list of their results.
"""

from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")
Recursion: TypeAlias = Generator[list["Recursion[Any]"], list[Any], _Result]


def unwound(call: Recursion[_Result]) -> _Result:
    """The result of such a call."""
    callers: list[tuple[Recursion[Any], list[Recursion[Any]], list[Any]]] = []
    wanted: list[Recursion[Any]] = []
    results: Any = None
    while True:
        if wanted and len(results) < len(wanted):
            callers.append((call, wanted, results))
            call, results = wanted[len(results)], None
        try:
            wanted, results = call.send(results), []
        except StopIteration as end:
            if not callers:
                return end.value  # type: ignore[no-any-return]
            call, wanted, results = callers.pop()
            results.append(end.value)
