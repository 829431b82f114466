"""A name for this process that no other of its program has, and that is the same on every run.

It is loaded with the package, so that it sees every later fork.
"""

import os
import sys

# For each ancestor, how many children it had forked when the next one began; then our own count.
_forks = [0]


def _count_fork() -> None:
    _forks[-1] += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=lambda: _forks.append(0))


def process_name() -> str:
    # Workers that are spawned inherit nothing, but ``multiprocessing`` numbers them.
    current = getattr(sys.modules.get("multiprocessing.process"), "current_process", None)
    return repr((_forks[:-1], current()._identity if current else ()))
