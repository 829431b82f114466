"""The device under test: its data, its peers and its clock.

PyTorch makes and checks all data, on either device. The other contestants view the same memory.
"""

import argparse
import importlib.metadata
import os
import platform
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tilewise as tw

PEERS = {
    "cpu": {"NumPy": "numpy", "SciPy": "scipy", "pytblis": "pytblis"},
    "cuda": {"CuPy": "cupy", "cuTENSOR": "cupyx.cutensor"},
}
TUNED = ("float64", "float32", "complex128", "complex64")
HALVES = ("bfloat16", "float16")
# Operands repeat a stretch of noise, which is far quicker than drawing it. Its length is prime,
# so no stride falls in step with it.
_PERIOD = 1_000_003
# Seconds of work after which a card lowers its clock, to the cost of whoever runs next.
_LONG_TURN = 0.015


class Machine:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.device, self.threads, self.shrink = (
            arguments.device,
            arguments.threads,
            arguments.shrink,
        )
        self.on_gpu = self.device == "cuda"
        self.repeats = arguments.repeats or (3 if self.on_gpu else 2)
        self.asked_types = arguments.dtype
        self.seed, self.count = arguments.seed, arguments.count
        try:
            tw.configure(device=self.device, threads=self.threads)
            tw.asarray([0.0])
        except tw.BackendUnavailableError as error:
            raise RuntimeError(error) from error
        if self.on_gpu and not torch.cuda.is_available():
            raise RuntimeError("PyTorch finds no CUDA card")
        self.peers: dict[str, Any] = {}
        for name, module in PEERS[self.device].items():
            with suppress(ImportError):
                self.peers[name] = importlib.import_module(module)
        torch.set_num_threads(self.threads)
        torch.manual_seed(0)
        if "pytblis" in self.peers:
            self.peers["pytblis"].set_num_threads(self.threads)
        self._noise: dict[str, torch.Tensor] = {}
        self._last_turn = 0.0
        self._starts = random.Random(0)
        self._pool = ThreadPoolExecutor(self.threads)

    def describe(self) -> dict[str, Any]:
        modules = {"tilewise": tw, "NumPy": np, "PyTorch": torch, **self.peers}
        return {
            "device": self.device,
            "threads": self.threads,
            "processor": _processor(),
            "card": torch.cuda.get_device_name() if self.on_gpu else None,
            "platform": platform.platform(),
            "versions": {"Python": platform.python_version()}
            | {name: _version(m) for name, m in modules.items()},
            "missing": [name for name in PEERS[self.device] if name not in self.peers],
        }

    def types(self, default: Sequence[str] = TUNED[:1], among: Sequence[str] = TUNED) -> list[str]:
        """The element types that a table is to run in."""
        return [dtype for dtype in self.asked_types or default if dtype in among]

    def choose(self, one: Any, many: Any, gpu: Any) -> Any:
        """What suits one CPU thread, several, or a GPU."""
        return gpu if self.on_gpu else one if self.threads == 1 else many

    def extent(self, full: float, rank: int) -> int:
        """An extent of a tensor of this rank, smaller in a dry run."""
        return max(2, round(full / self.shrink ** (1 / rank)))

    def random(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        if dtype not in self._noise:
            kind = getattr(torch, dtype)
            self._noise[dtype] = torch.randn(2 * _PERIOD, dtype=kind, device=self.device)
        start, size = self._starts.randrange(_PERIOD), prod(shape)
        stretch = self._noise[dtype][start : start + min(size, _PERIOD)]
        return stretch.repeat(-(-size // _PERIOD))[:size].view(tuple(shape))

    def empty(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        return torch.empty(tuple(shape), dtype=getattr(torch, dtype), device=self.device)

    def native(self, tensor: torch.Tensor) -> Any:
        """The same memory as a NumPy or CuPy array."""
        return self.peers["CuPy"].from_dlpack(tensor) if self.on_gpu else tensor.numpy()

    def shared(self, tensor: torch.Tensor) -> tw.Array:
        """The same memory as a tilewise array; a copy for 16-bit floats, which few can share."""
        if (dtype := str(tensor.dtype).removeprefix("torch.")) in HALVES:
            return self.shared(tensor.float()).astype(dtype)
        return tw.asarray(self.native(tensor), copy=False)

    def tensor(self, result: Any) -> torch.Tensor:
        """Any contestant's result as a tensor, without leaving the device."""
        if isinstance(result, tw.Array):
            dense = self.empty(result.shape, result.dtype.name)
            names = ",".join(f"i{axis}" for axis in range(result.ndim))
            self.shared(dense)[names] = result[names]
            return dense
        if isinstance(result, float | complex | np.number):
            return torch.tensor(np.asarray(result), device=self.device)
        return result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)

    def parts(self, length: int) -> list[slice]:
        """A slice of ``range(length)`` for each thread."""
        cuts = sorted({length * n // self.threads for n in range(self.threads + 1)})
        return [slice(*ends) for ends in pairwise(cuts)]

    def spread(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Lend the threads to a peer that has none of its own."""
        return list((self._pool.map if len(items) > 1 else map)(function, items))

    def time(self, call: Callable[[], Any], calls: int = 1, warming: int = 0) -> tuple[float, Any]:
        """Seconds for each of some calls back to back, from idle to idle, and the last result."""
        if self.on_gpu and self._last_turn > _LONG_TURN:
            time.sleep(min(3 * self._last_turn, 0.12))
        # More than one long call would lower a card's clock.
        for _ in range(min(warming, 1) if self.on_gpu else warming):
            call()
        self._wait()
        if not self.on_gpu and self.threads > 1:
            _let_workers_rest()
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        result = call()
        self._wait()
        self._last_turn = time.perf_counter() - start
        return self._last_turn / calls, result

    def make_room(self) -> None:
        """Empty the card's memory pools once they hold half of it, since they do not share."""
        if self.on_gpu:
            with suppress(RuntimeError):  # a broken context is reported by the case that broke it
                free, total = torch.cuda.mem_get_info()
                if free < total / 2:
                    torch.cuda.empty_cache()
                    self.peers["CuPy"].get_default_memory_pool().free_all_blocks()

    def _wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()


def _let_workers_rest() -> None:
    """Wait until no thread pool is still spinning on the cores that the next contestant needs."""
    tasks, deadline = Path("/proc/self/task"), time.perf_counter() + 0.2
    if not tasks.exists():
        time.sleep(0.02)
        return
    for task in set(os.listdir(tasks)) - {str(threading.get_native_id())}:
        with suppress(OSError):
            while (
                time.perf_counter() < deadline and b") R " in (tasks / task / "stat").read_bytes()
            ):
                time.sleep(0.0005)


def _version(module: Any) -> str:
    with suppress(importlib.metadata.PackageNotFoundError):
        return str(getattr(module, "__version__", "")) or importlib.metadata.version(
            module.__name__
        )
    return "(version unknown)"


def _processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = found[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
