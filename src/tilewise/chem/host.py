"""The threads and the memory of the machine."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import tilewise as tw

T = TypeVar("T")

# Elements in a piece: enough to hide the cost of a NumPy call, and few enough to stay in cache.
PIECE = 1 << 16


def in_threads(work: Callable[[range], T], rows: int, row_length: int) -> list[T]:
    """The results of ``work`` on consecutive pieces of ``range(rows)``; NumPy frees the GIL."""
    step = max(1, PIECE // max(1, row_length))
    pieces = [range(rows)[start : start + step] for start in range(0, rows, step)]
    threads = min(tw.get_options()["threads"], len(pieces))
    if threads < 2:
        return list(map(work, pieces))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, pieces))


def memory_of(device: str) -> int | None:
    """The bytes that a device has, where its back end says; a container's limit counts."""
    return tw.compute.get_backend(device).describe().get("memory_bytes")


def require_host_memory(needed: int, what: str, hint: str = "") -> None:
    if (installed := memory_of("cpu")) is not None and needed > installed:
        raise tw.TooLargeError(
            f"{what} need {in_bytes(needed)}, and this machine has {in_bytes(installed)}{hint}"
        )


def in_bytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{max(size / 2**20, 1):.0f} MiB"
