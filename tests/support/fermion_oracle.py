"""Fermionic arrays in dense NumPy, by the rules of the manual: one exchange at a time."""

from typing import NamedTuple

import numpy as np

import tilewise as tw


class Dense(NamedTuple):
    values: np.ndarray
    names: list
    arrows: list  # 0 for a leg that is not fermionic
    odd: list  # for each leg, the parity of each element

    @staticmethod
    def of(array, names):
        odd = []
        for axis in array.axes:
            charges = np.array(axis.charges or [0] * len(axis)).reshape(len(axis), -1)
            odd.append(np.repeat((charges * axis.fermionic).sum(axis=1) % 2, axis.sizes))
        return Dense(array.to_numpy(), list(names), list(array.rule.signs), odd)

    def parity(self, leg):
        return self.odd[leg].reshape([-1 if n == leg else 1 for n in range(len(self.odd))])

    def exchanged(self, leg):
        """With this leg and the next."""
        order = [*range(leg), leg + 1, leg, *range(leg + 2, len(self.names))]
        values = self.values * (-1) ** (self.parity(leg) * self.parity(leg + 1))
        return Dense(values.transpose(order), *([own[n] for n in order] for own in self[1:]))

    def moved_last(self, leg):
        for place in range(leg, len(self.names) - 1):
            self = self.exchanged(place)
        return self

    def ordered(self, names):
        for name in names:
            self = self.moved_last(self.names.index(name))
        return self

    def conj(self):
        count = sum(map(self.parity, range(len(self.names))))
        values = self.values.conj() * (-1) ** (count * (count - 1) // 2)
        return self._replace(values=values, arrows=[-arrow for arrow in self.arrows])

    def __mul__(self, other):
        lists = (mine + theirs for mine, theirs in zip(self[1:], other[1:], strict=True))
        return Dense(np.multiply.outer(self.values, other.values), *lists).traced()

    def traced(self):
        for name in {name for name in self.names if self.names.count(name) == 2}:
            for arrow in (-1, 1):
                own = [
                    n for n, x in enumerate(self.names[: None if arrow < 0 else -1]) if x == name
                ]
                self = self.moved_last(min(own, key=self.arrows.__getitem__))
            self = Dense(np.trace(self.values, 0, -2, -1), *(own[:-2] for own in self[1:]))
        return self


def random_axis(rng, group):
    charges = {
        "Z2": [0, 1],
        "U1": [0, 1, 2][: rng.integers(2, 4)],
        "U1xZ2": [(0, 0), (1, 1), (1, 0)],
    }[group]
    flags = (True, False) if "x" in group else True
    sizes = rng.integers(1, 3, len(charges)) if len(charges) < 3 else [1] * 3
    return tw.Axis(sizes, charges=charges, group=group, fermionic=flags)


def random_array(rng, axes, arrows, dtype=float, **options):
    """With a total charge that some tile has, which may be odd."""
    total = sum(
        arrow * np.array(axis.charges[rng.integers(len(axis))])
        for arrow, axis in zip(arrows, axes, strict=True)
        if arrow
    )
    rule = tw.Rule(arrows, total.tolist())
    return tw.random(tiles=axes, rule=rule, dtype=dtype, seed=int(rng.integers(1 << 30)), **options)
