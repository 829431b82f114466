"""The errors that tilewise raises, each with a stable ``code``."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """Base of every tilewise error."""

    code = "ERROR"


class InvalidError(Error, ValueError):
    """The arguments or the input make no sense; nothing was written."""

    code = "INVALID"


class BackendUnavailableError(Error):
    """The device that was asked for cannot be used on this machine."""

    code = "BACKEND_UNAVAILABLE"


class TooLargeError(Error, MemoryError):
    """The work does not fit in memory, or is past a stated limit."""

    code = "TOO_LARGE"


class CompileError(Error):
    """A kernel failed to compile."""

    code = "COMPILE"


class DeviceError(Error):
    """A device failed while copying or computing."""

    code = "DEVICE"


class BackendFaultError(DeviceError):
    """A back end raised an exception that is none of tilewise's, which is this one's cause."""

    code = "BACKEND_FAULT"


class CancelledError(Error):
    """The work was stopped before it ended."""

    code = "CANCELLED"


@contextmanager
def within_limits(work: str) -> Iterator[None]:
    """Report the exhaustion of Python's own memory or stack as a :class:`TooLargeError`."""
    try:
        yield
    except TooLargeError:
        raise
    except MemoryError as error:
        raise TooLargeError(f"{work} ran out of memory. {error}".strip()) from error
    except RecursionError as error:
        raise TooLargeError(f"{work} nests too deeply; split it into several steps") from error
