"""Typed arrays on a card, for users' own kernels."""

from ctypes import c_size_t, c_uint, c_void_p
from math import prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise.compute import transfer
from tilewise.compute.backend import Buffer, host_bytes
from tilewise.compute.cuda.work import QueuedWork
from tilewise.errors import CopyError, InvalidError


class DeviceArray:
    """A C-ordered array on a card, as a ``Stream`` makes it. Its copies are queued on that stream.

    ``x[start:stop]`` is a view of some rows, so ``x[a:b].read()`` brings back only those.

    Attributes:
        stream: The stream that made it.
        shape: The extent of each axis.
        dtype: The type of its numbers or records.
        address: The pointer to its first element.
        nbytes: Its size in bytes.
        size: The number of its elements.

    Examples:
        >>> x = tw.compute.cuda.new_stream().upload([1.0, 2.0, 3.0])
        >>> x[1:].read().tolist()
        [2.0, 3.0]
    """

    def __init__(
        self, stream: QueuedWork, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self.stream, self.shape, self.dtype = stream, shape, dtype
        self.address, self.nbytes, self.size = buffer.address, buffer.nbytes, prod(shape)
        self._buffer = buffer

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __getitem__(self, rows: slice) -> "DeviceArray":
        if not self.shape or not isinstance(rows, slice) or rows.step not in (None, 1):
            raise InvalidError(f"a device array takes one slice of rows, not {rows!r}")
        try:
            start, stop, _ = rows.indices(self.shape[0])
        except TypeError as error:
            raise InvalidError(f"a slice of rows has whole numbers, unlike {rows!r}") from error
        count, row = max(stop - start, 0), prod(self.shape[1:]) * self.dtype.itemsize
        part = self._buffer.part(start * row, count * row)
        return DeviceArray(self.stream, part, (count, *self.shape[1:]), self.dtype)

    def read(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """Wait for the stream, raise its errors, and return the values on the host.

        Args:
            out: A NumPy array of the same shape and type to write into; by default a new one.
        """
        if out is None:
            out = host_bytes(self.nbytes).view(self.dtype).reshape(self.shape)
        elif not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (self.shape, self.dtype):
            raise InvalidError(f"out must be a {self.dtype} array of shape {self.shape}")
        elif not out.flags.writeable:
            raise InvalidError("out is read-only")
        self.stream.synchronize()
        transfer.to_host(self.stream._backend, self.stream._queue, out, self._buffer)
        return out

    def write(self, values: ArrayLike) -> None:
        """Wait for the stream, and replace the values.

        Args:
            values: Host values of the same shape. They may change once the call returns.
        """
        given = self._typed(values)
        if given.shape != self.shape:
            raise InvalidError(f"values of shape {given.shape} cannot fill shape {self.shape}")
        self.stream._refuse_capture("write")
        transfer.to_device(self.stream._backend, self.stream._queue, self._buffer, given)

    def fill(self, value: Any) -> None:
        """Queue the setting of every element.

        Args:
            value: One number or record.
        """
        element = self._typed(value)
        if element.shape:
            raise InvalidError(f"fill takes one value, not an array of shape {element.shape}")
        if not self.size:
            return
        self.stream._keep(self._buffer)
        raw = element.tobytes()
        width = next(n for n in (4, 2, 1) if len(raw) % n == 0 and self.address % n == 0)
        words = np.frombuffer(raw, f"u{width}").tolist()
        call, stream = self.stream._backend.context.call, self.stream._queue.handle
        if len(set(words)) == 1:
            run = (c_void_p(self.address), c_uint(words[0]), c_size_t(self.nbytes // width))
            call(f"cuMemsetD{8 * width}Async", *run, stream, kind=CopyError)
            return
        for number, word in enumerate(words):  # each is a column of a matrix with a row an element
            column = (c_void_p(self.address + number * width), c_size_t(len(raw)), c_uint(word))
            extents = (c_size_t(1), c_size_t(self.size))
            call(f"cuMemsetD2D{8 * width}Async", *column, *extents, stream, kind=CopyError)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.size:
            self.stream._backend.loans.outlive_streams(self._buffer)
        return {
            "shape": self.shape,
            "typestr": self.dtype.str,
            "descr": self.dtype.descr,
            "data": (self.address if self.size else 0, False),
            "stream": self.stream.address,
            "version": 3,
        }

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype} {self.shape} on {self.stream.device}>"

    def _typed(self, values: Any) -> NDArray[Any]:
        try:
            if isinstance(values, np.ndarray):
                return values.astype(self.dtype, casting="same_kind", copy=False)
            if self.dtype.names:
                return np.asarray(values, self.dtype)
            kind = np.asarray(values).dtype.kind
            if self.dtype.kind in "biu" and kind in "fc":
                raise TypeError("they are not integers")
            if kind == "c" and self.dtype.kind != "c":
                raise TypeError("they are complex")
            # As Python's numbers, those that are out of range are refused rather than wrapped.
            return np.asarray(np.asarray(values).tolist() if kind in "iu" else values, self.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidError(f"these values cannot be stored as {self.dtype}: {error}") from error
