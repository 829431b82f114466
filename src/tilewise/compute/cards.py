"""Which card a GPU without a number means: the ranks of a node take its visible cards in turn."""

from functools import cache

from tilewise.compute.cache import house_cupy_cache

FORKED = (
    "a process that was forked after its parent had used a GPU cannot use one. Start workers with "
    'multiprocessing.get_context("spawn"), or fork them first'
)

# This process's number among the ranks of its node; None until a communicator has been given.
_place: int | None = None


def take_place(place: int) -> None:
    """The first communicator decides, so that a process keeps its card."""
    global _place
    _place = place if _place is None else _place


def own_card(kind: str) -> str:
    ordinal = _place % _card_count() if _place else 0
    return f"{kind}:{ordinal}" if ordinal else kind


@cache
def _card_count() -> int:
    house_cupy_cache()
    try:
        from cupy.cuda import runtime

        return max(1, int(runtime.getDeviceCount()))
    except (ImportError, OSError, RuntimeError):
        return 1  # opening the card will say what is missing
