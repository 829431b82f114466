"""The errors that tilewise raises, each with a stable ``code``."""

import reprlib
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Error(Exception):
    """The base of every tilewise error. Each kind has a ``code`` that never changes.

    Examples:
        >>> try:
        ...     tw.zeros(-1)
        ... except tw.Error as error:
        ...     print(error.code)
        INVALID
    """

    code = "ERROR"

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class InvalidError(Error, ValueError):
    """The arguments or the input make no sense; nothing was written."""

    code = "INVALID"


class FileError(InvalidError, OSError):
    """A file cannot be read or written, or is damaged. A failed save leaves the old file whole."""

    code = "FILE"

    def __str__(self) -> str:
        return printable(super().__str__())


class BackendUnavailableError(Error):
    """The device that was asked for cannot be used on this machine."""

    code = "BACKEND_UNAVAILABLE"


class MissingExtraError(BackendUnavailableError):
    """A package that one of tilewise's extras brings is not installed."""

    code = "MISSING_EXTRA"


class UnsupportedError(BackendUnavailableError):
    """The device works, but has no implementation of what was asked for."""

    code = "UNSUPPORTED"


class TooLargeError(Error, MemoryError):
    """The work does not fit in memory, or is past a stated limit."""

    code = "TOO_LARGE"


class AllocationError(TooLargeError):
    """A device could not give the memory that was asked of it."""

    code = "ALLOCATION"


class CompileError(Error):
    """A kernel failed to compile."""

    code = "COMPILE"


class DeviceError(Error):
    """A device failed while copying or computing."""

    code = "DEVICE"


class CopyError(DeviceError):
    """A copy to, from or on a device failed."""

    code = "COPY"


class LaunchError(DeviceError):
    """A kernel could not be started, or failed as it ran."""

    code = "LAUNCH"


class BackendFaultError(DeviceError):
    """A back end raised an exception of another library, which is this error's cause."""

    code = "BACKEND_FAULT"


class CancelledError(Error):
    """The work was stopped before it ended."""

    code = "CANCELLED"


def brief(value: object) -> str:
    """``repr(value)`` for a message, cut short however long or deep the value is."""
    writer = reprlib.Repr()
    writer.maxstring = writer.maxother = 100
    writer.maxlist = writer.maxtuple = 16
    try:
        return writer.repr(value)
    except ValueError:  # Python will not write an integer of thousands of digits
        return f"<{type(value).__name__} too long to show>"


def printable(value: object) -> str:
    """``str(value)`` with escapes for all that a terminal would act on, as in a file's name."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def clipped(text: str, most: int = 400) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


class within_limits:
    """Reports the exhaustion of Python's own memory or stack as a ``TooLargeError``.

    It is a block or a decorator. ``contextlib`` would cost more than many a call that it guards.
    """

    def __init__(self, work: str) -> None:
        self._work = work

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, MemoryError) and not isinstance(error, TooLargeError):
            raise TooLargeError(f"{self._work} ran out of memory. {error}".strip()) from error
        if isinstance(error, RecursionError):
            message = f"{self._work} nests too deeply; split it into several steps"
            raise TooLargeError(message) from error

    def __call__(self, function: _Function) -> _Function:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                return function(*arguments, **keywords)
            except (MemoryError, RecursionError):
                with self:
                    raise

        return cast(_Function, call)
