"""What is left of a statement under a threshold, given its operands' values."""

from collections.abc import Sequence

from tilewise.errors import within_limits
from tilewise.ir.request import Request
from tilewise.plan.screen import Screened, screen
from tilewise.plan.statement import Bound, analyse
from tilewise.runtime.measure import tile_norms
from tilewise.runtime.tensor import Tensor
from tilewise.structure.cache import Cache

_bound: Cache[Bound] = Cache(least_bytes=16 << 20, most_bytes=256 << 20, spared=64)


def screened(
    request: Request, threshold: float, operands: Sequence[Tensor], numbers: Sequence[complex]
) -> Screened | None:
    """None if the request does not heed the threshold."""
    if not request.screened:
        return None
    with within_limits("planning this statement"):
        if (bound := _bound.get(request)) is None:
            _bound.put(request, bound := analyse(request), 2 * request.nbytes)
        return screen(bound, threshold, numbers, lambda n: tile_norms(operands[n]))
