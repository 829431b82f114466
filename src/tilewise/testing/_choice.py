"""How tests keep to the types and the sizes that a suite was asked for."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pytest

from tilewise.dtypes import FLOAT32, FLOAT64, DType, arithmetic_type, real_type
from tilewise.testing._data import Rng, pick
from tilewise.testing._formulas import Formula

_Choice = TypeVar("_Choice")
_Test = TypeVar("_Test", bound=Callable[..., None])

_large: set[Callable[..., None]] = set()


def large(test: _Test) -> _Test:
    """Mark a test as worth its time on tuned kernels only."""
    _large.add(test)
    return test


def is_large(test: Callable[..., None]) -> bool:
    return test in _large


@dataclass(frozen=True)
class Types:
    """The element types under test.

    A *choice* is a type, a formula, or a tuple that ends in one. Parameters named ``dtype``,
    ``formula`` or ``task`` are choices, and are filtered before a test is collected.
    """

    chosen: frozenset[DType]

    def filter(self, choices: Iterable[_Choice]) -> list[_Choice]:
        return [choice for choice in choices if self._admits(choice)]

    def among(self, choices: Iterable[_Choice]) -> list[_Choice]:
        """The choices that are under test; with none, the test is skipped."""
        return self.filter(choices) or pytest.skip("none of its types is among those chosen")

    def pick(self, rng: Rng, choices: Iterable[_Choice]) -> _Choice:
        return pick(rng, self.among(choices))

    def in_turn(self, turn: int, choices: Iterable[_Choice]) -> _Choice:
        kept = self.among(choices)
        return kept[turn % len(kept)]

    @property
    def real(self) -> DType:
        """The widest real type under test, for cases that are about shape."""
        return self.among([FLOAT64, FLOAT32])[0]

    def _admits(self, choice: Any) -> bool:
        choice = choice[-1] if isinstance(choice, tuple) else choice
        if not isinstance(choice, Formula):
            return np.dtype(choice) in self.chosen
        used = {step.dtype for step in choice.program}
        implied = {companion(t) for t in self.chosen for companion in (arithmetic_type, real_type)}
        return used <= self.chosen | implied and not used.isdisjoint(self.chosen)
