"""Stopping work from another thread."""

from tilewise.errors import CancelledError


class CancelToken:
    """Work that was given this token stops at its next step once :meth:`cancel` is called."""

    def __init__(self) -> None:
        self._cancelled = False

    @property
    def cancelled(self) -> bool:
        """Whether :meth:`cancel` has been called."""
        return self._cancelled

    def cancel(self) -> None:
        """Stop the work. Any thread may call this, and it cannot be undone."""
        self._cancelled = True

    def check(self) -> None:
        """Raise ``CancelledError`` if the token has been cancelled."""
        if self._cancelled:
            raise CancelledError("the work was cancelled")
