"""A launch of a user's kernel, checked and laid out once."""

import struct
import threading
from ctypes import byref
from typing import Any

import numpy as np

from tilewise.compute.backend import Buffer
from tilewise.compute.cuda import driver
from tilewise.compute.cuda.arrays import DeviceArray
from tilewise.compute.cuda.driver import Extent
from tilewise.compute.cuda.functions import Function
from tilewise.compute.cuda.named import plain_dtype
from tilewise.compute.cuda.work import QueuedWork
from tilewise.errors import InvalidError, LaunchError
from tilewise.structure.axis import as_integer

_MOST_BLOCKS = 2**31 - 1


class _Used(list[Any]):
    """What a launch keeps alive. It leaves the stream out, which could else never be dropped."""

    __hash__ = object.__hash__  # type: ignore[assignment]


class BoundLaunch:
    def __init__(
        self, stream: QueuedWork, function: Function, config: Any, arguments: tuple[Any, ...]
    ) -> None:
        self._stream, self._function, self._config = stream, function, config
        self._used, self._lock = _Used(), threading.Lock()
        self._foreign: list[Buffer] = []
        self._open = [n for n, given in enumerate(arguments) if isinstance(given, type | np.dtype)]
        parameters = [self._parameter(n, given) for n, given in enumerate(arguments, 1)]
        signature = [form for form, _ in parameters]
        self._values = [value for _, value in parameters]
        _check_sizes(function, [struct.calcsize(form) for form in signature])
        self._parameters = driver.lay_out(signature)
        self._call = (
            *(driver.library().cuLaunchKernelEx, byref(config), function._handle),
            *(self._parameters.pointers, None),
        )

    def __call__(self, blocks: Extent, *numbers: Any) -> None:
        stream, values, name = self._stream, self._values, self._function.name
        with self._lock:
            try:
                for place, number in zip(self._open, numbers, strict=True):
                    values[place] = number
                self._parameters.fill(*values)
            except (ValueError, struct.error, OverflowError) as error:
                raise InvalidError(
                    f"{name} was bound for {len(self._open)} numbers, and {numbers} do not fit them"
                ) from error
            if type(blocks) is int and 0 < blocks <= _MOST_BLOCKS:
                self._config.grid = (blocks, 1, 1)
            elif 0 in (grid := as_extent(blocks)):
                return
            else:
                self._config.grid = grid
            stream._keep(self._used)
            if self._foreign:
                stream._refuse_capture("use other libraries' arrays")
                sharers = stream._backend.loans.follow(self._foreign)
                stream._follow_statements()
            if status := stream._backend.context.run(*self._call):
                raise driver.failure(f"launching {name}", status, LaunchError)
            if self._foreign:
                stream._backend.queue.wait_for(stream._queue.record())
                stream._backend.loans.lead(sharers)

    def _parameter(self, number: int, given: Any) -> tuple[str, Any]:
        """Its ``struct`` format, and its value."""
        what = f"argument {number} of {self._function.name}"
        if given is None:
            return "Q", 0
        if isinstance(given, DeviceArray):
            if given.stream.device != self._stream.device:
                raise InvalidError(f"{what} is on {given.stream.device}, not {self._stream.device}")
            self._used.append(given._buffer)
            return "Q", given.address
        if isinstance(given, np.generic) or (isinstance(given, np.ndarray) and not given.shape):
            return f"{plain_dtype(given.dtype).itemsize}s", given.tobytes()
        if isinstance(given, np.dtype) or (isinstance(given, type) and np.generic in given.__mro__):
            if (code := plain_dtype(given).char) not in "?bBhHiIlLqQefd":
                raise InvalidError(f"{what} cannot be left open: {given} is not a real number")
            return code, 0
        if isinstance(given, int | float | complex | type):
            raise InvalidError(f"{what} needs a NumPy type, as in np.int32(7), not {given!r}")
        buffer, dtype, _, offset, *_ = self._stream._backend.adopt(given, must_share=True)
        self._used.append(buffer)
        self._foreign.append(buffer)
        return "Q", buffer.address + offset * dtype.itemsize


def _check_sizes(function: Function, sizes: list[int]) -> None:
    if function._sizes is None:
        return
    if len(sizes) != len(function._sizes):
        count = len(function._sizes)
        raise InvalidError(f"{function.name} takes {count} arguments, not {len(sizes)}")
    for number, (size, wanted) in enumerate(zip(sizes, function._sizes, strict=True), 1):
        if size != wanted:
            raise InvalidError(
                f"argument {number} of {function.name} has {size} bytes, but its parameter {wanted}"
            )


def as_extent(given: Any) -> tuple[int, ...]:
    listed = given if isinstance(given, tuple | list) else (given,)
    counts = tuple(as_integer(count, "a count of blocks or threads") for count in listed)
    if not 1 <= len(counts) <= 3 or not all(0 <= count <= _MOST_BLOCKS for count in counts):
        raise InvalidError(f"blocks and threads are one to three counts, not {given!r}")
    return driver.triple(counts)
