"""A product of many dense factors as a graph: what a path costs, a cheap one, and its slices.

cotengra searches. It is seeded, and its effort is counted in trials and never in seconds, so every
run and every rank finds the same order.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias

from tilewise.errors import TooLargeError
from tilewise.structure.lazy import cached_property

# As NumPy has it: the positions to take out at each step, their product going on the end.
Path: TypeAlias = Sequence[Sequence[int]]
# For each index that is cut, how many of its elements one slice takes.
Widths: TypeAlias = Mapping[int, int]

MAX_SLICES = 1 << 20
# Up to so many factors, dynamic programming finds the best order in a few milliseconds.
_OPTIMAL = 12
# Costs are in multiply-adds, of which a core does about 1e10 a second: of writing an element, of
# a greedy trial for each pair of neighbours, and of reordering one subtree.
_WRITE, _NEIGHBOURS, _SUBTREE = 16, 4e3, 1e7
_OBJECTIVE = f"combo-{_WRITE}"
_LUCK = 4  # what a new order may still gain, when slices seem too many
_HOPELESS = 1e22  # no machine would finish, whatever more trials found
# The search may take this share of the contraction's own cost, up to a few seconds.
_SHARE, _MOST_EFFORT = 0.3, 4e10
_MOST_TRIALS, _SUBTREES = 128, 48  # of one round


class Step(NamedTuple):
    """The factors are numbered first, and then the result of each step."""

    parts: tuple[int, ...]
    carried: tuple[int, ...]  # the indices of the parts
    kept: tuple[int, ...]


@dataclass(frozen=True)
class Network:
    terms: tuple[tuple[int, ...], ...]  # the indices of each factor, once each
    output: tuple[int, ...]
    extents: tuple[tuple[int, int], ...]

    @cached_property
    def shape(self) -> dict[int, int]:
        return dict(self.extents)

    def steps(self, path: Path) -> list[Step]:
        terms, present, steps = list(self.terms), list(range(len(self.terms))), []
        uses = Counter(itertools.chain(self.output, *terms))
        for positions in path:
            parts = tuple(present.pop(n) for n in sorted(positions, reverse=True))[::-1]
            met = Counter(index for part in parts for index in terms[part])
            kept = tuple(index for index, count in met.items() if uses[index] > count)
            uses.subtract({index: count - 1 for index, count in met.items()})
            present.append(len(terms))
            terms.append(kept)
            steps.append(Step(parts, tuple(met), kept))
        return steps

    def size(self, indices: Iterable[int], widths: Widths | None = None) -> int:
        shape = self.shape
        return prod((widths or shape).get(index, shape[index]) for index in indices)

    def cost(self, path: Path) -> int:
        return sum(self.size(x.carried) + _WRITE * self.size(x.kept) for x in self.steps(path))

    def slices(self, widths: Widths) -> int:
        return prod(-(-self.shape[index] // width) for index, width in widths.items())

    def varying(self, steps: Sequence[Step], widths: Widths) -> list[bool]:
        """For each factor and result, whether it differs from slice to slice."""
        varies = [not widths.keys().isdisjoint(term) for term in self.terms]
        for step in steps:
            varies.append(any(varies[part] for part in step.parts))
        return varies

    def peak(self, steps: Sequence[Step], widths: Widths) -> int:
        """The most elements of intermediates at one time. What all slices share is made first."""
        varies, first = self.varying(steps, widths), len(self.terms)
        sizes = [0] * first + [self.size(step.kept, widths) for step in steps[:-1]] + [0]
        live = peak = 0
        for n in sorted(range(first, len(sizes)), key=varies.__getitem__):
            peak = max(peak, live := live + sizes[n])
            live -= sum(sizes[p] for p in steps[n - first].parts if varies[p] == varies[n])
        return peak

    @cached_property
    def spelled(self) -> tuple[list[list[str]], list[str], dict[str, int]]:
        """With a character for each index, as cotengra takes them."""
        terms = [[*map(_letter, term)] for term in self.terms]
        return terms, [*map(_letter, self.output)], {_letter(i): n or 1 for i, n in self.extents}


def _letter(index: int) -> str:
    return chr(0x10000 + index)


@lru_cache(maxsize=64)
def searched_path(network: Network) -> Path:
    import cotengrust

    best: Path = cotengrust.optimize_greedy(*network.spelled)
    cost = network.cost(best)
    if len(network.terms) <= _OPTIMAL:
        return min(
            best, cotengrust.optimize_optimal(*network.spelled, _OBJECTIVE), key=network.cost
        )
    uses = Counter(itertools.chain(*network.terms))
    trial = _NEIGHBOURS * (len(network.terms) + sum(n * min(n, 16) for n in uses.values()))
    spent, trials = trial, 8
    for seed in itertools.count():
        budget = _SHARE * min(cost, _MOST_EFFORT / _SHARE)
        if spent + trials * trial > budget or (seed and cost > _HOPELESS):
            return best
        path = _greedy(network, trials, seed)
        spent, trials = spent + trials * trial, min(2 * trials, _MOST_TRIALS)
        if budget > _SUBTREES * _SUBTREE:
            path, spent = _reordered(network, path), spent + _SUBTREES * _SUBTREE
        cost, best = min((cost, best), (network.cost(path), path), key=lambda pair: pair[0])
    raise AssertionError


def sliced(network: Network, path: Path, room: int, may_reorder: bool) -> tuple[Path, Widths]:
    """A path, and slices in which its intermediates take no more than ``room`` elements."""
    steps, widths = network.steps(path), dict[int, int]()
    if network.peak(steps, widths) <= room:
        return path, widths
    part = network
    while (peak := network.peak(steps, widths)) > room:
        can_help = any(part.size(step.kept) > 1 for step in steps[:-1])
        # Each cut at least doubles the slices, and the excess falls by no more than they grow.
        if not can_help or peak << len(widths) > room * MAX_SLICES * _LUCK:
            raise _too_many_slices()
        widths |= dict.fromkeys(_next_cut(part, path), 1)
        part = replace(network, extents=tuple((network.shape | widths).items()))
        if may_reorder:
            steps = network.steps(path := _after_a_cut(part, path, room))
    for index in list(widths):
        for width in _wider(network.shape[index]):
            wider = {i: w for i, w in {**widths, index: width}.items() if w < network.shape[i]}
            if network.peak(steps, wider) <= room:
                widths = wider
                break
    if network.slices(widths) > MAX_SLICES:
        raise _too_many_slices()
    return path, widths


def _after_a_cut(part: Network, path: Path, room: int) -> Path:
    """A cut opens orders that are far from the old one. What still exceeds the room counts too."""
    paths = [_reordered(part, start) for start in (path, _greedy(part, _MOST_TRIALS // 4, 0))]
    return min(paths, key=lambda p: part.cost(p) * max(part.peak(part.steps(p), {}), room))


def _wider(extent: int) -> Iterator[int]:
    """cotengra cuts an index into single elements, which would make a long one's products thin."""
    while extent > 1:
        yield extent
        extent = -(-extent // 2)


def _too_many_slices() -> TooLargeError:
    return TooLargeError(
        f"the intermediates of this network do not fit memory_limit, even in {MAX_SLICES:,} "
        "slices; raise that limit, or give a better path in optimize="
    )


def _greedy(network: Network, trials: int, seed: int) -> Path:
    from cotengrust import optimize_random_greedy_track_flops

    return optimize_random_greedy_track_flops(*network.spelled, trials, seed=seed)[0]


def _tree(network: Network, path: Path) -> Any:
    from cotengra import ContractionTree

    tree = ContractionTree.from_path(*network.spelled, path=path, optimize="greedy")
    tree.contract_stats()  # from the leaves up, or else cotengra would recurse down a tall tree
    return tree


def _reordered(network: Network, path: Path) -> Path:
    """With the best order within each of the costliest subtrees."""
    tree = _tree(network, path).subtree_reconfigure_(maxiter=_SUBTREES, minimize=_OBJECTIVE, seed=0)
    return tuple(tree.get_path())


def _next_cut(network: Network, path: Path) -> list[int]:
    from cotengra import SliceFinder

    finder = SliceFinder(_tree(network, path), target_slices=2, minimize="size", seed=0)
    indices = sorted(ord(letter) - ord(_letter(0)) for letter in finder.search(4)[0])
    return [index for index in indices if network.shape[index] > 1]
