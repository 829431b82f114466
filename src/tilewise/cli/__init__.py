"""Private: the ``tilewise`` command."""

from tilewise.cli.entry import main

__all__ = ["main"]
