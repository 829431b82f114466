"""A matrix that all ranks share, with as much of NumPy's interface as the work on a sector uses.

Whatever has one number for each row or each column is a NumPy array, the same on all ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from tilewise.dtypes import DType
from tilewise.structure.rows import Ints, are_equal

_SUBJECT = "a shared sector"


class Deal(NamedTuple):
    """The rows and the columns of each rank, which holds the elements where they cross."""

    rows: Sequence[Ints]
    columns: Sequence[Ints]

    @staticmethod
    def of(rows: Sequence[Ints], columns: Sequence[Ints], ranks: int) -> "Deal":
        """From the rows and the columns of a grid of ranks. Any further ranks hold nothing."""
        idle = [np.zeros(0, np.int64)] * (ranks - len(rows) * len(columns))
        return Deal([own for own in rows for _ in columns] + idle, [*columns] * len(rows) + idle)

    def shape_on(self, rank: int) -> tuple[int, int]:
        return len(self.rows[rank]), len(self.columns[rank])

    def is_same(self, other: "Deal") -> bool:
        return all(map(are_equal, [*self.rows, *self.columns], [*other.rows, *other.columns]))


@dataclass(eq=False)
class Shared(NDArrayOperatorsMixin):
    library: Any  # it has the ranks' communicator, and multiplies such matrices
    shape: tuple[int, int]
    deal: Deal
    local: NDArray[Any]

    ndim = 2

    @property
    def dtype(self) -> DType:
        return self.local.dtype

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def places(self) -> tuple[Ints, Ints]:
        """This rank's rows and columns."""
        rank = self.library.comm.rank
        return self.deal.rows[rank], self.deal.columns[rank]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **given: Any) -> Any:
        if ufunc is np.matmul:
            return self.library.product(*inputs)
        if method != "__call__":
            return NotImplemented
        if "out" in given:
            given["out"] = self.local
        return replace(self, local=ufunc(*map(self._own_part, inputs), **given))

    def copy(self) -> "Shared":
        return replace(self, local=self.local.copy("K"))

    def conj(self) -> "Shared":
        return replace(self, local=self.local.conj())

    def swapaxes(self, *_: int) -> "Shared":
        return Shared(self.library, self.shape[::-1], Deal(*self.deal[::-1]), self.local.T)

    def where(self, test: Callable[[Ints, Ints], Any]) -> "Shared":
        """With zeros but where the numbers of the row and the column pass a test."""
        return replace(self, local=np.where(test(*np.ix_(*self.places)), self.local, 0))

    def take(self, chosen: Ints, axis: int) -> "Shared":
        """Distinct rows or columns, which stay where they are."""
        if axis == 0:
            return self.swapaxes().take(chosen, 1).swapaxes()
        numbers = np.full(self.shape[1], -1)
        numbers[chosen] = np.arange(len(chosen))
        columns = [new[new >= 0] for new in map(numbers.take, self.deal.columns)]
        local = self.local[:, numbers[self.places[1]] >= 0]
        return Shared(
            self.library, (self.shape[0], len(chosen)), Deal(self.deal.rows, columns), local
        )

    def any(self) -> bool:
        return any(self._from_all(self.local.any()))

    def max(self, axis: int | None = None) -> Any:
        """Of elements that are not negative."""
        return self._reduced(np.maximum, axis)

    def sum(self, axis: int) -> Any:
        return self._reduced(np.add, axis)

    def diagonal(self, offset: int = 0, *_: int) -> NDArray[Any]:
        """The main one, or one below it."""
        rows, columns = self.places
        numbers, i, j = np.intersect1d(rows + offset, columns, True, True)
        found = np.zeros(min(self.shape[0] + offset, self.shape[1]), self.dtype)
        for places, values in self._from_all((numbers, self.local[i, j])):
            found[places] = values
        return found

    def dealt(self, deal: Deal) -> "Shared":
        """A column-major copy, held in another way. What no rank held is zero."""
        comm = self.library.comm
        with comm.together(_SUBJECT):
            local = np.zeros(deal.shape_on(comm.rank), self.dtype, "F")
        if deal.is_same(self.deal):
            local[...] = self.local
            return Shared(self.library, self.shape, deal, local)

        def common(giver: int, taker: int, end: int) -> Any:
            """Where what passes between two ranks lies on the giver (1) or the taker (2)."""
            sides = zip(self.deal, deal, strict=True)
            found = [np.intersect1d(old[giver], new[taker], True, True) for old, new in sides]
            return np.ix_(found[1][end], found[0][end])

        for step in range(comm.size):
            piece = self.local.T[common(comm.rank, (comm.rank + step) % comm.size, 1)]
            piece = comm.shift(piece, step, _SUBJECT) if step else piece
            local.T[common((comm.rank - step) % comm.size, comm.rank, 2)] = piece
        return Shared(self.library, self.shape, deal, local)

    def _own_part(self, operand: Any) -> Any:
        """Of a shared matrix, a number, or a row or column that is broadcast."""
        if isinstance(operand, Shared):
            return (operand if operand.deal.is_same(self.deal) else operand.dealt(self.deal)).local
        if not np.ndim(operand):
            return operand
        operand = np.atleast_2d(operand)
        for axis, places in enumerate(self.places):
            if operand.shape[axis] == self.shape[axis]:
                operand = operand.take(places, axis)
        return operand

    def _reduced(self, ufunc: np.ufunc, axis: int | None) -> Any:
        parts = self._from_all(ufunc.reduce(self.local, axis, initial=0))
        if axis is None:
            return ufunc.reduce(parts)
        found = np.zeros(self.shape[axis + 1], self.dtype)
        for places, part in zip(self.deal[axis + 1], parts, strict=True):
            found[places] = ufunc(found[places], part)
        return found

    def _from_all(self, value: Any) -> list[Any]:
        values: list[Any] = self.library.comm.gather(value, _SUBJECT)
        return values
