"""Stopping work from another thread."""

from tilewise.errors import CancelledError


class CancelToken:
    """A switch that stops work at its next step. The ``cancel`` option and tasks take one.

    Examples:
        >>> token = tw.compute.CancelToken()
        >>> token.cancel()
        >>> token.check()
        Traceback (most recent call last):
        tilewise.errors.CancelledError: the work was cancelled
    """

    def __init__(self) -> None:
        self._cancelled = False

    @property
    def cancelled(self) -> bool:
        """Whether ``cancel`` has been called."""
        return self._cancelled

    def cancel(self) -> None:
        """Stop the work. Any thread may call this, and it cannot be undone."""
        self._cancelled = True

    def check(self) -> None:
        """Raise ``CancelledError`` if the token has been cancelled."""
        if self._cancelled:
            raise CancelledError("the work was cancelled")
