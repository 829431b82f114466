"""When the residual of an eigenvalue is small enough, in the operator's own units."""

from dataclasses import dataclass

# A residual of this many rounding errors of the operator can be made no smaller.
_ROUNDINGS = 16


@dataclass
class Accuracy:
    """The arithmetic here is Python's own, which gives the same bits on every rank."""

    tolerance: float
    epsilon: float = 0.0
    size: float = 0.0  # a lower bound on the operator's norm
    width: float = 0.0  # and on the width of its spectrum

    def observe(self, epsilon: float, size: float, width: float) -> None:
        self.epsilon = epsilon
        self.size, self.width = max(self.size, size, width / 2), max(self.width, width)

    @property
    def rounding(self) -> float:
        return _ROUNDINGS * self.epsilon * self.size

    def scale(self, value: complex) -> float:
        """Neither a few vast eigenvalues nor a vast shift of all of them may loosen the goal."""
        return min(abs(value), self.width)

    def goal(self, value: complex) -> float:
        return self.tolerance and max(self.tolerance * self.scale(value), self.rounding)

    def margin(self, value: complex) -> float:
        """Another root is better than this one only if it is so by more than this."""
        return 4 * max(self.goal(value), self.rounding)
