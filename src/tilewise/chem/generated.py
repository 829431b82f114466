"""Runs a method whose equations come from Wick's theorem."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import accumulate, combinations_with_replacement, pairwise, permutations

import numpy as np

import tilewise as tw
from tilewise.chem import wick
from tilewise.chem.amplitudes import (
    Amplitudes,
    Equations,
    indices_of,
    orders,
    over_gaps,
    packed,
    symmetrised,
    unpacked,
)
from tilewise.chem.integrals import Blocks, Integrals
from tilewise.chem.problem import Problem
from tilewise.chem.sectors import axis_of, rule_of
from tilewise.chem.wick.equations import (
    Part,
    completed,
    exchanged,
    in_slices,
    parts_of,
    unsymmetrised,
)
from tilewise.errors import InvalidError

# The elements in a slice of a correction. Each slice of a block-sparse one is planned anew.
_SLICE = 1 << 24
# Amplitudes with more elements are unpacked a slice at a time. A card needs long launches.
_HOST_WHOLE, _GPU_WHOLE = 1 << 20, 1 << 26


def highest_rank(method: wick.Method) -> int:
    return max({*method.residuals, *method.perturbative})


def slice_edge(problem: Problem, rank: int, device: str) -> int:
    """The occupied orbitals in a slice, which is about as large as the packed amplitudes."""
    o, on_host = len(problem.spaces[0]), tw.compute.get_backend(device).on_host
    if rank < 3 or problem.elements(rank) <= (_HOST_WHOLE if on_host else _GPU_WHOLE):
        return o
    return max(o // orders(rank, problem.closed), 1)


def correction_edge(problem: Problem, rank: int) -> int:
    """The occupied orbitals along each edge of a slice."""
    tiles = math.ceil((problem.elements(rank) / _SLICE) ** (1 / rank))
    return -(-len(problem.spaces[0]) // max(tiles, 1))


class _Arrays(dict[str, tw.Array]):
    """Each is made when it is first asked for."""

    def __init__(self, make: Callable[["_Arrays", str], tw.Array], known: dict[str, tw.Array]):
        super().__init__(known)
        self._make = make

    def __missing__(self, name: str) -> tw.Array:
        self[name] = self._make(self, name)
        return self[name]


def _unpacked(arrays: _Arrays) -> _Arrays:
    return _Arrays(lambda _, name: unpacked(arrays[name]), {})


class _Projections:
    """Equations that are indexed as amplitudes are. Beyond doubles, their values are packed.

    Products need their factors unpacked, so large ones run in slices of their first index.
    """

    def __init__(
        self, problem: Problem, equations: Sequence[wick.Equation], rank: int, device: str
    ) -> None:
        self._problem, self._equations, (o, _) = problem, equations, problem.spaces
        self._parts = dict.fromkeys(part for x in equations for part in parts_of(x))
        self._holes, self._slices = o.axis, list[slice]()
        if (edge := slice_edge(problem, rank, device)) < len(o):
            self._holes = axis_of(o.labels, edge, o.group)
            self._slices = [slice(*x) for x in pairwise(accumulate(self._holes.sizes, initial=0))]
        sums = partial(_sums, equations, problem.closed)
        self._sums = tw.jit(sums) if problem.is_large(rank) else sums

    def __call__(self, arrays: _Arrays) -> list[tw.Array]:
        closed, whole = self._problem.closed, _unpacked(arrays)
        totals = [tw.Array() for _ in self._equations]
        for some in self._slices or (None,):
            sums = self._sums(
                {
                    (name, axis): whole[name]
                    if axis is None or some is None
                    else unpacked(arrays[name][*[slice(None)] * axis, some].copy())
                    for name, axis in self._parts
                }
            )
            for n, total in enumerate(totals):
                x = sums.pop(0) if some is None else self._placed(sums.pop(0), some)
                x = symmetrised(x, closed) if x.ndim > 4 else x
                if some is None:
                    totals[n] = x
                else:
                    total[indices_of(x)] += x[indices_of(x)]
                del x
        pairs = zip(self._equations, totals, strict=True)
        return [x if x.ndim > 4 else completed(equation, x) for equation, x in pairs]

    def zeros(self, rank: int) -> tw.Array:
        """Stored as the values are."""
        axes, closed = self._axes(rank), self._problem.closed
        shape, rule = [x.extent for x in axes], rule_of(axes, (1,) * rank + (-1,) * rank, 0)
        if rank < 3:
            return tw.zeros(shape, tiles=axes, rule=rule)
        return tw.zeros(shape, tiles=axes, rule=rule, symmetries=_symmetries(rank, closed))

    def _placed(self, x: tw.Array, some: slice) -> tw.Array:
        """The array that stores only this slice."""
        axes = self._axes(x.ndim // 2)
        whole = tw.zeros([axis.extent for axis in axes], tiles=axes, sparse=True)
        whole[some] = x
        return whole

    def _axes(self, rank: int) -> list[tw.Axis]:
        o, v = self._problem.spaces
        return [self._holes if rank > 2 else o.axis] * rank + [v.axis] * rank


class Generated:
    def __init__(self, problem: Problem, method: wick.Method, g: Integrals) -> None:
        self._problem, self._method, self._g = problem, method, g
        self._project = partial(wick.project, spin_free=problem.closed)
        block, spaces = Blocks(problem), dict(zip("ov", problem.spaces, strict=True))
        fock = {"oo": g.foo, "ov": g.fov, "vo": g.fov.T.copy(), "vv": g.fvv}
        self._bare = _Arrays(lambda _, name: block(*map(spaces.__getitem__, name)), fock)
        self._energy = wick.expectation(method.energy, spin_free=problem.closed)
        self._sources = {f"t{n}": self._project(x, n) for n, x in method.perturbative.items()}
        program = partial(_Projections, problem, rank=highest_rank(method), device=g.fov.device)
        self._residuals = program([self._project(x, n) for n, x in method.residuals.items()])
        self._perturbative = {name: program([x]) for name, x in self._sources.items()}

    @property
    def equations(self) -> Equations:
        return Equations(self._method.name, self.energy, self.residuals, self.completed)

    def completed(self, t: Amplitudes) -> Amplitudes:
        """Ranks that are not solved for stay zero, but singles and doubles are always there."""
        solved = self._method.residuals
        ranks = [self._residuals.zeros(n) for n in range(1, max(2, *solved) + 1)]
        for n, x in enumerate(t):
            if n + 1 in solved and n < 2:
                ranks[n] = x
            elif n + 1 in solved:  # a checkpoint may have other tiles
                ranks[n][indices_of(x)] = packed(x, self._problem.closed)[indices_of(x)]
        return Amplitudes(*ranks)

    def energy(self, t: Amplitudes) -> tw.Array:
        return self._energy(_unpacked(self._arrays(t)))

    def residuals(self, t: Amplitudes) -> Amplitudes:
        found = dict(zip(self._method.residuals, self._residuals(self._arrays(t)), strict=True))
        return Amplitudes(*(found[n] if n in found else 0 * x for n, x in enumerate(t, 1)))

    def correction(self, t: Amplitudes) -> float | None:
        if (given := self._method.correction) is None:
            return None
        rank, closed, arrays = given.rank, self._problem.closed, _unpacked(self._arrays(t))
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
            return over_gaps(self._g, self._perturbative[name](arrays)[0])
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


def _sums(
    equations: Sequence[wick.Equation], closed: bool, parts: Mapping[Part, tw.Array]
) -> list[tw.Array]:
    sums = (unsymmetrised(equation, parts) for equation in equations)
    return [_physical(x) if closed and x.ndim > 4 else x for x in sums]


def _physical(x: tw.Array) -> tw.Array:
    """Without the part that excites nothing, for which there is no equation to solve."""
    names, rank, part = indices_of(x).split(","), x.ndim // 2, tw.Array()
    terms = (
        weight * x[",".join(names[:rank] + [names[rank + n] for n in order])]
        for order, weight in _two_spins(rank).items()
    )
    part[indices_of(x)] = reduce(operator.add, terms)
    return part


def _symmetries(rank: int, closed: bool) -> list[tuple[list[int], int]]:
    """The exchanges of neighbours: pairs of a hole and a particle, or spin orbitals alone."""
    found = []
    for n in range(rank - 1):
        for firsts in [(n, n + rank)] if closed else [(n,), (n + rank,)]:
            order = [k + (k in firsts) - (k - 1 in firsts) for k in range(2 * rank)]
            found.append((order, 1 if closed else -1))
    return found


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
