"""Which card a GPU without a number means: the ranks of a node take its visible cards in turn."""

from functools import cache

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
    try:
        from cupy.cuda import runtime

        return max(1, int(runtime.getDeviceCount()))
    except (ImportError, RuntimeError):
        return 1  # opening the card will say what is missing
