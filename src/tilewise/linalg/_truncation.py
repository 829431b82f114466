"""Which values a truncation keeps. The values of a stack come with a row for each element."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.errors import InvalidError
from tilewise.linalg._work import Choice
from tilewise.structure.axis import as_integer

# Equal values come out of LAPACK at most about this many roundings of the largest apart.
_ROUNDINGS = 16
_LEAST = np.finfo(np.float64).smallest_subnormal


class Truncation(NamedTuple):
    max_rank: int | None
    max_discarded: float | None
    degeneracy: float | None

    @staticmethod
    def of(max_rank: Any, max_discarded: Any, degeneracy: Any) -> "Truncation":
        if max_rank is not None and (max_rank := as_integer(max_rank, "max_rank")) < 1:
            raise InvalidError(f"max_rank must be at least 1, not {max_rank}")
        return Truncation(
            max_rank, _share(max_discarded, "max_discarded"), _share(degeneracy, "degeneracy")
        )

    @property
    def truncates(self) -> bool:
        return self.max_rank is not None or self.max_discarded is not None

    def largest(self, sizes: NDArray[Any], unseen: NDArray[Any] | None = None) -> Choice:
        """From the largest size down. ``unseen`` are the norms of parts that were not factorised.

        The elements of a stack all keep as many as the one that needs most.
        """
        order, count = (-sizes).argsort(kind="stable"), sizes.shape[-1]
        if not self.truncates or not sizes.size:
            return Choice(order[..., : self.max_rank])
        falling = sizes[order] if sizes.ndim == 1 else np.take_along_axis(sizes, order, -1)
        top = np.maximum(falling[..., :1], _LEAST, dtype=np.float64)
        lost = np.zeros((*sizes.shape[:-1], count + 1))  # if the values from here on are left out
        np.divide(falling, top, out=lost[..., :-1])
        lost *= lost
        if unseen is not None:
            lost[..., -1] = ((unseen / top) ** 2).sum(axis=-1)
        lost = np.add.accumulate(lost[..., ::-1], -1)[..., ::-1]
        lost /= np.maximum(lost[..., :1], 1)
        rank = limit = min(count, self.max_rank or count)
        if self.max_discarded is not None:
            rank = min(rank, max(1, int((lost > self.max_discarded).sum(axis=-1).max())))
        if self.degeneracy is not None and rank < count:
            rank = self._between_multiplets(falling.reshape(-1, count), rank, limit)
        discarded = lost[..., rank]
        return Choice(order[..., :rank], discarded if discarded.ndim else float(discarded))

    def _between_multiplets(self, falling: NDArray[Any], rank: int, limit: int) -> int:
        """The nearest rank, down from this one if there is any, that splits no multiplet."""
        noise = _ROUNDINGS * np.finfo(falling.dtype).eps * falling[:, :1]
        above, below = falling[:, :-1], falling[:, 1:]
        splits = (above - below <= self.degeneracy * above + noise) & (noise > 0)
        ranks = np.append(1 + np.flatnonzero(~splits.any(axis=0)), falling.shape[1])
        if ranks[0] > limit:
            raise InvalidError(
                f"max_rank={limit} would split the first multiplet, which has {ranks[0]} values; "
                "allow that many, or leave out degeneracy"
            )
        return int(ranks[ranks <= rank].max(initial=ranks[0]))


def everything(values: NDArray[Any]) -> Choice:
    """All values, as they stand."""
    return Choice(np.broadcast_to(np.arange(values.shape[-1]), values.shape))


def where(wanted: NDArray[np.bool_], what: str) -> NDArray[np.int64]:
    """The places that are wanted, of which the elements of a stack must have equally many."""
    counts = wanted.sum(axis=-1).ravel()
    if (counts != counts[:1]).any():
        raise InvalidError(
            f"the matrices of this stack have from {counts.min()} to {counts.max()} {what}, which "
            "one array cannot hold; give them as a nested array"
        )
    return wanted.nonzero()[-1].reshape(*wanted.shape[:-1], counts.max(initial=0))


def _share(value: Any, name: str) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < 1):
        raise InvalidError(f"{name} is a share, from 0 to under 1, not {value!r}")
    return None if value is None else float(value)
