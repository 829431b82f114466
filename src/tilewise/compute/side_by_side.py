"""Runs calls of other libraries side by side, if they let go of the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import cache
from typing import Any, TypeAlias

from tilewise.compute.scope import current

Job: TypeAlias = Callable[[], Any]

# OpenBLAS has buffers for only so many callers at once.
MOST_WORKERS = 32


@cache
def _pool() -> ThreadPoolExecutor:
    """Its threads last, since each has its own handles to a card's libraries."""
    return ThreadPoolExecutor(MOST_WORKERS, "tilewise")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def in_turn(jobs: Sequence[Job]) -> list[Any]:
    if (cancel := current().cancel) is None:
        return [job() for job in jobs]
    results = []
    for job in jobs:
        cancel.check()
        results.append(job())
    return results


def side_by_side(
    jobs: Sequence[Job], workers: int, setting: Callable[[], AbstractContextManager[object]]
) -> list[Any]:
    """Each worker, this thread among them, takes the next job inside its own ``setting``.

    Of the jobs that fail, the first one's error is raised, and only once all workers have ended.
    """
    waiting, results = deque(range(len(jobs))), [None] * len(jobs)
    failures: dict[int, Exception] = {}

    def work() -> None:
        with setting():
            while not failures:
                try:
                    number = waiting.popleft()
                except IndexError:
                    return
                try:
                    (results[number],) = in_turn([jobs[number]])
                except Exception as error:
                    failures[number] = error

    helpers = []
    try:
        for _ in range(min(workers, len(jobs), MOST_WORKERS) - 1):
            helpers.append(_pool().submit(copy_context().run, work))
        work()
    finally:
        waiting.clear()
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    if failures:
        raise failures[min(failures)]
    for helper in started:
        helper.result()
    return results
