"""What every way of running a statement has in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from tilewise.compute.scope import Options

# The result, which is the target itself if that was written in place, and the bound on what
# screening left out.
Outcome: TypeAlias = tuple[Any, float]


class Native(NamedTuple):
    """One run as native calls, whose addresses are the scratch, the result and the operands."""

    calls: Sequence[Any]
    scalars: bytes
    scratch: int


class Runner(Protocol):
    """Made once for a request, and run on any values that fit it.

    It may also have ``native(numbers)``, which gives a ``Native`` or None.
    """

    nbytes: int  # that it keeps alive

    def run(
        self, target: Any, operands: Sequence[Any], numbers: Sequence[complex], options: Options
    ) -> Outcome:
        """``target`` is None unless the request's target exists."""
