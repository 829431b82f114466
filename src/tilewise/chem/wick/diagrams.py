"""Wick's theorem: the full contractions of products of operators, as terms of an equation.

With antisymmetric tensors, all contractions that have the same number of lines between each two
operators are equal. They form one *diagram*, of weight 1 / Π (equivalent lines)!. Its sign is
(-1)^(hole lines + loops), where a loop leaves a tensor x[p,q,r,s] by p after entering by r.

For a closed shell, each antisymmetric tensor is a signed sum over the orders of its last indices,
of one tensor over spatial orbitals. Spin is then constant along a loop, and its sum gives 2.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain, combinations_with_replacement, groupby, permutations, product
from typing import NamedTuple, TypeAlias

from tilewise.chem.wick.operators import Operator, Product, Vertex, terms_of

# An index is a name that begins with its space, "o" or "v".
Names: TypeAlias = tuple[str, ...]


class Factor(NamedTuple):
    name: str
    indices: Names
    excites: bool = False  # whether the first half of the indices belongs to annihilators


class Term(NamedTuple):
    weight: Fraction
    factors: tuple[Factor, ...]


class _Line(NamedTuple):
    creator: int  # the positions of two vertices
    annihilator: int
    space: str


# The first vertex of a diagram is the one that is left open.
_Diagram: TypeAlias = tuple[Product, tuple[_Line, ...]]
# The spaces of successive lines, each with the vertex that it enters.
_Path: TypeAlias = tuple[tuple[str, int], ...]
_Columns: TypeAlias = list[list[tuple[str, str]]]  # for each vertex, (creator, annihilator)

NOTHING = Vertex("", 0, "", "")


def free_indices(spaces: str) -> Names:
    return tuple(f"{space}{n}" for n, space in enumerate(spaces))


def contracted(given: Operator, opened: Vertex, spaces: str, spin_free: bool) -> list[Term]:
    """The reference's expectation value, with a vertex taken out. Its lines get ``free_indices``.

    The terms are still to be summed over the permutations that leave that vertex as it is.
    """
    diagrams: dict[_Diagram, Fraction] = defaultdict(Fraction)
    for vertices, weight in terms_of(given):
        if opened == NOTHING:
            vertices = (NOTHING, *vertices)
        for first in (n for n, vertex in enumerate(vertices) if vertex == opened):
            for lines in _contractions(vertices):
                repeats = math.prod(map(math.factorial, Counter(lines).values()))
                diagrams[_canonical(vertices, lines, first)] += weight / repeats
    found = (
        (vertices, columns, weight * share)
        for (vertices, lines), weight in sorted(diagrams.items())
        if weight
        for columns, share in (_spin_summed if spin_free else _as_drawn)(vertices, lines)
    )
    return [term for item in found if (term := _term(*item, spaces, spin_free))]


def _contractions(vertices: Product) -> Iterator[tuple[_Line, ...]]:
    rise = sum(x.rank * ((x.created == "v") - (x.created == "o")) for x in vertices)
    if abs(rise) > sum(x.rank for x in vertices if x.created == "ov"):
        return

    def joined(u: int, unused: Counter[int]) -> Iterator[tuple[_Line, ...]]:
        if u == len(vertices):
            yield ()
            return
        # A creator contracts with an annihilator on its right as a hole, and else as a particle.
        lines = [_Line(u, w, "o" if u < w else "v") for w in unused if w != u]
        lines = [
            line
            for line in lines
            if line.space in vertices[u].created and line.space in vertices[line[1]].removed
        ]
        for chosen in combinations_with_replacement(lines, vertices[u].rank):
            if (taken := Counter(line.annihilator for line in chosen)) <= unused:
                yield from (chosen + rest for rest in joined(u + 1, unused - taken))

    yield from joined(0, Counter({w: x.rank for w, x in enumerate(vertices)}))


def _renumberings(vertices: Product, first: int) -> Iterator[dict[int, int]]:
    """The ways to put one vertex first and sort the others, as new positions by old ones."""
    others = sorted(set(range(len(vertices))) - {first}, key=lambda n: (vertices[n], n))
    alike = (permutations(run) for _, run in groupby(others, vertices.__getitem__))
    for runs in product(*alike):
        yield {old: new for new, old in enumerate(chain([first], *runs))}


def _canonical(vertices: Product, lines: Sequence[_Line], first: int) -> _Diagram:
    return min(
        (
            tuple(vertices[old] for old in new),
            tuple(sorted(_Line(new[u], new[w], space) for u, w, space in lines)),
        )
        for new in _renumberings(vertices, first)
    )


def _ends(vertices: Product, lines: Sequence[_Line], end: int) -> list[list[str]]:
    """The names of the lines at each vertex's creators (0) or annihilators (1), holes first."""
    named = sorted((f"{line.space}_{n:02}", line[end]) for n, line in enumerate(lines))
    return [[name for name, at in named if at == u] for u in range(len(vertices))]


def _as_drawn(vertices: Product, lines: Sequence[_Line]) -> Iterator[tuple[_Columns, int]]:
    pairs = zip(_ends(vertices, lines, 0), _ends(vertices, lines, 1), strict=True)
    yield [list(zip(*pair, strict=True)) for pair in pairs], 1


def _spin_summed(vertices: Product, lines: Sequence[_Line]) -> Iterator[tuple[_Columns, int]]:
    created, removed = _ends(vertices, lines, 0), _ends(vertices, lines, 1)
    entered = {name: w for w, names in enumerate(removed) for name in names}
    renumberings = list(_renumberings(vertices, 0))
    counts: Counter[tuple[_Path, ...]] = Counter()
    for orders in product(*map(permutations, removed[1:])):
        after = dict(zip(chain(*orders), chain(*created[1:]), strict=True))
        paths = [_followed(start, after) for start in created[0]]
        while after:
            paths.append(_followed(next(iter(after)), after)[:-1])
        counts[
            min(
                tuple(sorted(_turned([(x[0], new[entered[x]]) for x in path]) for path in paths))
                for new in renumberings
            )
        ] += 1
    for loops, count in sorted(counts.items()):
        columns: _Columns = [[] for _ in vertices]
        for n, loop in enumerate(loops):
            names = [f"{space}_{n}_{k}" for k, (space, _) in enumerate(loop)]
            for k, (_, w) in enumerate(loop):
                columns[w].append((names[(k + 1) % len(loop)], names[k]))
        by_spaces = [sorted(x, key=lambda pair: (pair[0][0], pair[1][0])) for x in columns]
        yield by_spaces, count * 2 ** (len(loops) - vertices[0].rank)


def _followed(start: str, after: dict[str, str]) -> list[str]:
    """The lines from this one on, which are used up. A loop ends with its first line again."""
    path = [start]
    while path[-1] in after:
        path.append(after.pop(path[-1]))
    return path


def _turned(loop: list[tuple[str, int]]) -> _Path:
    return min(tuple(loop[k:] + loop[:k]) for k in range(len(loop)))


def _term(
    vertices: Product, columns: _Columns, weight: Fraction, spaces: str, spin_free: bool
) -> Term | None:
    """None if the open lines are in other spaces than these."""
    rank, free = vertices[0].rank, free_indices(spaces)
    wanted = (free[rank:], free[:rank]) if vertices[0].excites else (free[:rank], free[rank:])
    slots = list(zip(*wanted, strict=True))
    if spin_free:
        ordered = sorted(slots, key=lambda pair: (pair[0][0], pair[1][0]))
    else:
        ordered = list(zip(*map(sorted, wanted), strict=True))
    renamed = dict(zip(chain(*columns[0]), chain(*ordered), strict=True))
    if any(old[0] != new[0] for old, new in renamed.items()):
        return None
    columns = [[(renamed.get(p, p), renamed.get(q, q)) for p, q in x] for x in columns[1:]]
    after = {q: p for p, q in chain(slots, *columns)}
    exchanges = sum(name[0] == "o" for name in after)
    while after:
        exchanges += bool(_followed(next(iter(after)), after))
    factors = map(_factor, vertices[1:], columns)
    return Term(weight * (-1) ** exchanges, tuple(sorted(factors, key=lambda x: x.excites)))


def _factor(vertex: Vertex, columns: list[tuple[str, str]]) -> Factor:
    created, removed = zip(*columns, strict=True)
    indices = removed + created if vertex.excites else created + removed
    block = f"_{spaces_of(indices)}" if vertex.created == vertex.removed else ""
    return Factor(vertex.name + block, indices, vertex.excites)


def spaces_of(indices: Names) -> str:
    return "".join(name[0] for name in indices)


def exchangeable(indices: Names, spin_free: bool) -> list[list[Names]]:
    """A tensor's symmetry, as groups of like members, which may be permuted.

    Over spin orbitals a member is an index, and an exchange gives -1. Otherwise it is a pair.
    """
    rank, groups = len(indices) // 2, defaultdict(list)
    for n in range(rank if spin_free else 2 * rank):
        member = indices[n::rank] if spin_free else indices[n : n + 1]
        groups[n // rank, spaces_of(member)].append(member)
    return list(groups.values())
