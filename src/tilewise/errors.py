"""The errors that tilewise raises, each with a stable ``code``."""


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


class CancelledError(Error):
    """The work was stopped before it ended."""

    code = "CANCELLED"
