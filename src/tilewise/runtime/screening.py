"""What is left of a statement under a threshold, given its operands' values."""

from collections.abc import Sequence

from tilewise.errors import within_limits
from tilewise.ir.request import Request
from tilewise.plan.screen import Screen, Screened
from tilewise.plan.statement import analyse
from tilewise.runtime.measure import tile_norms
from tilewise.runtime.tensor import Tensor
from tilewise.structure.cache import Cache

_screens: Cache[Screen] = Cache(least_bytes=16 << 20, most_bytes=256 << 20, spared=64)


def screened(
    request: Request, threshold: float, operands: Sequence[Tensor], numbers: Sequence[complex]
) -> Screened | None:
    """None if the request does not heed the threshold."""
    if not request.screened:
        return None
    with within_limits("planning this statement"):
        screen = (known := _screens.get(request)) or Screen(analyse(request))
        outcome = screen(threshold, numbers, lambda n: tile_norms(operands[n]))
    if known is None:
        _screens.put(request, screen, 2 * request.nbytes + screen.relations.nbytes)
    return outcome
