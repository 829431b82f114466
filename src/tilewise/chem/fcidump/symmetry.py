"""Whether a file's integrals have eightfold symmetry, or only fourfold.

Over real orbitals (pq|rs) = (pq|sr), and a file gives only one of them. Over plane waves the two
differ, and a file leaves out the one that conservation of momentum makes zero. No key of the header
says which kind a file is. So for p > q and r > s the reader keeps (pq|rs), *direct*, apart from
(pq|sr), *crossed*, and the integrals themselves decide.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.chem.hamiltonian import Floats, Indices, pair_count, pair_index
from tilewise.chem.host import PIECE

# Repeats of an integral may differ by their rounding, in files written with six decimals too.
REPEAT_TOLERANCE = 2e-6
# No program leaves out an integral this large, or one that symmetry ties to it, for being small.
_LARGE = 1e-4


class Symmetry(Enum):
    EIGHTFOLD = auto()
    FOURFOLD = auto()
    UNKNOWN = auto()


def given(slots: Floats) -> NDArray[np.bool_]:
    """An explicit zero is kept as -0.0, which tells it from a slot that was never given."""
    return np.asarray(slots.view(np.int64) != 0)


def symmetry_of(direct: Floats, crossed: Floats, h: Floats) -> Symmetry:
    """For packed triangles that begin with the integrals over the orbitals of the matrix h."""
    differ = both = False
    for start, x, y in _pieces(direct, crossed):
        differ |= bool(((np.abs(x - y) > REPEAT_TOLERANCE) & _has_two_forms(start, x, h)).any())
        both |= bool((given(x) & given(y)).any())
    if not differ or _shows_real_orbitals(direct, crossed, h):
        return Symmetry.EIGHTFOLD
    if both:
        return Symmetry.FOURFOLD

    # Every law that allows (pq|rs) allows (ps|rq). Real orbitals then have (pr|qs) as well.
    conserves = real = True
    for p, q, r, s in _general_integrals(direct, crossed, len(h)):
        places, third = (
            pair_index(pair_index(p, x), pair_index(y, z)) for x, y, z in ((s, r, q), (r, q, s))
        )
        as_crossed = (p - s) * (r - q) < 0
        conserves &= bool(given(np.where(as_crossed, crossed[places], direct[places])).all())
        real &= all((given(direct[x]) | given(crossed[x])).all() for x in (places, third))
    return Symmetry.EIGHTFOLD if real else Symmetry.FOURFOLD if conserves else Symmetry.UNKNOWN


def complete(direct: Floats, crossed: Floats, h: Floats, symmetry: Symmetry) -> None:
    """Fill in the integrals that a file of this symmetry leaves out as repeats."""
    for start, x, y in _pieces(direct, crossed):
        if symmetry is Symmetry.EIGHTFOLD:
            np.copyto(x, y, where=~given(x))
        else:
            np.copyto(y, x, where=~_has_two_forms(start, x, h))


def _shows_real_orbitals(direct: Floats, crossed: Floats, h: Floats) -> bool:
    """Whether the exchange integrals would be impossible if absent ones were zero."""
    p, q = np.tril_indices(len(h), -1)
    pq, rr = pair_index(p, q), pair_index(*np.diag_indices(len(h)))
    hopping, exchange = direct[pair_index(pq, pq)], crossed[pair_index(pq, pq)]
    # |(pq|pq)| ≤ (pq|qp) by Schwarz's inequality; and (pq|pq) ≠ 0 if p and q have one momentum.
    coupling = np.abs([h[p, q], *(direct[pair_index(pq, x)] for x in rr)]).max(axis=0)
    lacking = (np.minimum(coupling, np.abs(exchange)) > _LARGE) & ~given(hopping)
    return bool((lacking | (np.abs(hopping) > np.abs(exchange) + REPEAT_TOLERANCE)).any())


def _general_integrals(direct: Floats, crossed: Floats, n: int) -> Iterator[tuple[Indices, ...]]:
    """The p, q, r and s of large integrals between two different pairs of two orbitals."""
    first, second = np.tril_indices(n)
    for triangle, order in ((direct, 1), (crossed, -1)):
        for start, values in _pieces(triangle[: pair_count(len(first))]):
            pq, rs = _pairs_at(start + np.flatnonzero(np.abs(values) > _LARGE))
            p, q, (r, s) = first[pq], second[pq], (first[rs], second[rs])[::order]
            general = (pq != rs) & (p != q) & (r != s)
            yield p[general], q[general], r[general], s[general]


def _has_two_forms(start: int, piece: Floats, h: Floats) -> NDArray[np.bool_]:
    distinct = np.tile(np.not_equal(*np.tril_indices(len(h))), 2)
    pq, rs = _pairs_at(start + np.arange(len(piece)))
    return np.asarray(distinct[pq] & distinct[rs])


def _pairs_at(places: Indices) -> tuple[Indices, Indices]:
    rows = ((np.sqrt(8.0 * places + 1) - 1) / 2).astype(np.int64)
    return rows, places - (rows * (rows + 1) >> 1)


def _pieces(*triangles: Floats) -> Iterator[tuple[Any, ...]]:
    for start in range(0, len(triangles[0]), 4 * PIECE):
        yield start, *(x[start : start + 4 * PIECE] for x in triangles)
