"""Runs a method whose equations come from Wick's theorem."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import combinations_with_replacement, permutations

import numpy as np

import tilewise as tw
from tilewise.chem import wick
from tilewise.chem.amplitudes import Amplitudes, Equations, indices_of, over_gaps
from tilewise.chem.integrals import Blocks, Integrals
from tilewise.chem.manifolds import amplitude_count
from tilewise.chem.problem import Problem
from tilewise.chem.sectors import rule_of
from tilewise.chem.wick.equations import exchanged, in_slices
from tilewise.errors import InvalidError

# The elements in a slice of a correction. Each slice of a block-sparse one is planned anew.
_SLICE = 1 << 24


def correction_edge(problem: Problem, rank: int) -> int:
    """The occupied orbitals along each edge of a slice."""
    tiles = math.ceil((amplitude_count(problem, rank) / _SLICE) ** (1 / rank))
    return -(-len(problem.spaces[0]) // max(tiles, 1))


class _Arrays(dict[str, tw.Array]):
    """Each is made when it is first asked for."""

    def __init__(self, make: Callable[["_Arrays", str], tw.Array], known: dict[str, tw.Array]):
        super().__init__(known)
        self._make = make

    def __missing__(self, name: str) -> tw.Array:
        self[name] = self._make(self, name)
        return self[name]


class Generated:
    def __init__(self, problem: Problem, method: wick.Method, g: Integrals) -> None:
        self._problem, self._method, self._g = problem, method, g
        self._project = partial(wick.project, spin_free=problem.closed)
        block, spaces = Blocks(problem), dict(zip("ov", problem.spaces, strict=True))
        fock = {"oo": g.foo, "ov": g.fov, "vo": g.fov.T.copy(), "vv": g.fvv}
        self._bare = _Arrays(lambda _, name: block(*map(spaces.__getitem__, name)), fock)
        self._energy = wick.expectation(method.energy, spin_free=problem.closed)
        self._residuals = {n: self._project(x, n) for n, x in method.residuals.items()}
        self._sources = {f"t{n}": self._project(x, n) for n, x in method.perturbative.items()}

    @property
    def equations(self) -> Equations:
        return Equations(self._method.name, self.energy, self.residuals, self.completed)

    def completed(self, t: Amplitudes) -> Amplitudes:
        """Ranks that are not solved for stay zero, but singles and doubles are always there."""
        solved = self._method.residuals
        ranks = range(1, max(2, *solved) + 1)
        return Amplitudes(
            *(t[n - 1] if n in solved and n <= len(t) else self._zeros(n) for n in ranks)
        )

    def energy(self, t: Amplitudes) -> tw.Array:
        return self._energy(self._arrays(t))

    def residuals(self, t: Amplitudes) -> Amplitudes:
        arrays = self._arrays(t)
        return Amplitudes(
            *(
                self._physical(self._residuals[n](arrays)) if n in self._residuals else 0 * x
                for n, x in enumerate(t, 1)
            )
        )

    def correction(self, t: Amplitudes) -> float | None:
        if (given := self._method.correction) is None:
            return None
        rank, closed, arrays = given.rank, self._problem.closed, self._arrays(t)
        ket = wick.excitation(rank, "ket")
        sides = (
            wick.derivative(given.left * ket, ket, spin_free=closed),
            self._project(given.right, rank),
        )
        if not all(sides):
            return 0.0
        left, right = (in_slices(side, arrays) for side in sides)
        o, edge, parts = len(self._problem.spaces[0]), correction_edge(self._problem, rank), []
        for starts in combinations_with_replacement(range(0, o, edge), rank):
            ranges = [slice(start, start + edge) for start in starts]
            x, y = over_gaps(self._g, right(ranges), 0.0, ranges), left(ranges)
            names = tuple((at := indices_of(x)).split(","))
            if closed:  # the sum over spins
                y = exchanged(y, names, [list(zip(names[rank:]))], -1, own=2)
            parts.append(len(set(permutations(starts))) * float(x[at].dot(y[at])))
        return math.fsum(parts) / math.factorial(rank) * (2 if closed else 1 / math.factorial(rank))

    def _arrays(self, t: Amplitudes) -> _Arrays:
        return _Arrays(self._made, dict(zip(t._fields, t, strict=True)))

    def _made(self, arrays: _Arrays, name: str) -> tw.Array:
        if name in self._sources:
            if name in self._sources[name].names:
                raise InvalidError(f"the perturbative amplitudes {name} depend on themselves")
            return over_gaps(self._g, self._sources[name](arrays))
        kind, _, spaces = name.partition("_")
        if (kind, len(spaces)) in (("f", 2), ("v", 4)):
            return self._bare[spaces]
        if (kind, len(spaces)) in (("fdressed", 2), ("vdressed", 4)):
            return self._dressed(arrays, spaces, len(spaces))
        raise InvalidError(
            f"{self._method.name} names {name}, but a method has only the Hamiltonian's operators, "
            "and the amplitudes t of the ranks that it solves for or makes perturbatively"
        )

    def _dressed(self, arrays: _Arrays, spaces: str, axes: int) -> tw.Array:
        """A block of exp(-T1) H exp(T1), as far as its first axes go.

        A created virtual orbital takes in occupied ones, and a removed occupied one virtual ones.
        """
        if not axes:
            return self._bare[spaces] if len(spaces) > 2 else self._field(arrays["t1"], spaces)
        if (key := f"{spaces} {axes}") not in arrays:
            at, name, block = ",".join("pqrs"[: len(spaces)]), "pqrs"[axes - 1], tw.Array()
            created, before = 2 * axes <= len(spaces), self._dressed(arrays, spaces, axes - 1)
            if spaces[axes - 1] == ("o" if created else "v"):
                return before
            other = spaces[: axes - 1] + ("o" if created else "v") + spaces[axes:]
            mixing = -arrays["t1"][f"x,{name}"] if created else arrays["t1"][f"{name},x"]
            block[at] = (
                before[at] + mixing * self._dressed(arrays, other, axes - 1)[at.replace(name, "x")]
            )
            arrays[key] = block
        return arrays[key]

    def _field(self, t1: tw.Array, spaces: str) -> tw.Array:
        """The Fock matrix, with the field of the electrons that the singles move."""
        p, q, fock = spaces[0], spaces[1], tw.Array()
        field = self._bare[f"{p}o{q}v"]["p,k,q,c"] * t1["k,c"]
        if self._problem.closed:
            field = 2 * field - self._bare[f"{p}ov{q}"]["p,k,c,q"] * t1["k,c"]
        fock["p,q"] = self._bare[spaces]["p,q"] + field
        return fock

    def _zeros(self, rank: int) -> tw.Array:
        axes = [space.axis for space in self._problem.spaces for _ in range(rank)]
        rule = rule_of(axes, (1,) * rank + (-1,) * rank, 0)
        return tw.zeros([axis.extent for axis in axes], tiles=axes, rule=rule)

    def _physical(self, x: tw.Array) -> tw.Array:
        """Without the part that excites nothing, for which there is no equation to solve."""
        if not self._problem.closed or (rank := x.ndim // 2) < 3:
            return x
        names, part = indices_of(x).split(","), tw.Array()
        terms = (
            weight * x[",".join(names[:rank] + [names[rank + n] for n in order])]
            for order, weight in _two_spins(rank).items()
        )
        part[indices_of(x)] = reduce(operator.add, terms)
        return part


@cache
def _two_spins(rank: int) -> dict[tuple[int, ...], float]:
    """The weights of the orders of the virtual indices, in the projector on what two spins allow.

    That is the range of the overlaps of the excitations, ±2^loops.
    """
    orders = np.array(list(permutations(range(rank))))
    spins = np.array(list(np.ndindex(*[2] * rank)))
    moved = spins[:, orders] @ 2 ** np.arange(rank)  # [spins, order]
    signs = np.linalg.det(np.eye(rank)[orders]).round()
    overlaps = (moved[:, :, None] == moved[:, None]).sum(axis=0) * np.outer(signs, signs)
    # The weights are whole numbers over rank!, so every processor gets the same ones.
    weights = (overlaps @ np.linalg.pinv(overlaps, 1e-9, hermitian=True)[0] * len(orders)).round()
    return {
        tuple(x): w / len(orders)
        for x, w in zip(orders.tolist(), weights.tolist(), strict=True)
        if w
    }
