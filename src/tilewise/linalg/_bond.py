"""The new axis of a factorisation, along which the vectors of all sectors are laid."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.linalg._matrix import Matrix
from tilewise.linalg._sectors import Grid, Side
from tilewise.runtime.cache import plans
from tilewise.structure.axis import Axis, default_tiling
from tilewise.structure.charges import group_name, reduced
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, offsets_of
from tilewise.structure.rule import Rule, rule_moduli, total_of


class Factor(NamedTuple):
    """All of a result but its values."""

    grid: Grid
    sparse: bool
    rule: Rule | None


_Describe: TypeAlias = Callable[[Matrix, Side, Ints], Factor]


def _remembered(describe: _Describe) -> _Describe:
    """Sweeps factorise matrices of one structure again and again, and keep the same vectors."""

    @wraps(describe)
    def look_up(matrix: Matrix, side: Side, vectors: Ints) -> Factor:
        key = (describe, matrix.structure, side, vectors.tobytes())
        factor: Factor | None = plans.get(key)
        if factor is None:
            factor = describe(matrix, side, vectors)
            plans.put(key, factor, factor.grid.nbytes + matrix.tensor.layout.nbytes)
        return factor

    return look_up


@_remembered
def left_factor(matrix: Matrix, rows: Side, vectors: Ints) -> Factor:
    """Its column ``n`` is the next vector of sector ``vectors[n]``."""
    rule, charges = None, None
    if matrix.rule is not None:
        signs = matrix.rule.signs[: matrix.split]
        charges = _of_sectors(rows, rows.charges(signs, rule_moduli(matrix.rule, matrix.tiling)))
        rule = None if charges is None else Rule((*signs, -1))
    return Factor(Grid.filled(rows, _bond(matrix, rows, vectors, charges)), matrix.sparse, rule)


@_remembered
def right_factor(matrix: Matrix, columns: Side, vectors: Ints) -> Factor:
    """Its row ``n`` is the next vector of sector ``vectors[n]``. It keeps the rule's total."""
    rule, charges = None, None
    if matrix.rule is not None:
        signs, moduli = matrix.rule.signs[matrix.split :], rule_moduli(matrix.rule, matrix.tiling)
        lacking = reduced(total_of(matrix.rule, moduli) - columns.charges(signs, moduli), moduli)
        rule, charges = Rule((1, *signs), matrix.rule.total), _of_sectors(columns, lacking)
    bond = _bond(matrix, columns, vectors, charges)
    return Factor(Grid.filled(bond, columns), matrix.sparse, rule)


def flattened(parts: list[NDArray[Any]], dtype: Any) -> tuple[NDArray[Any], Ints]:
    """The numbers of all sectors end to end, and the sector of each."""
    sizes = np.array([len(part) for part in parts], np.int64)
    return np.concatenate([np.zeros(0, dtype), *parts]), np.repeat(np.arange(len(parts)), sizes)


def padded(vectors: Ints, side: Side, length: int) -> Ints:
    """With further vectors up to ``length``, from the first sectors that have room for them."""
    room = side.size - np.bincount(vectors, minlength=len(side.size))
    taken = np.clip(length - len(vectors) - offsets_of(room)[:-1], 0, room)
    return np.concatenate([vectors, np.repeat(np.arange(len(room)), taken)])


def _of_sectors(side: Side, of_lines: Ints) -> Ints | None:
    """The charge of each sector; None if its lines differ, as those of ``q + q' = 0`` would."""
    charges = np.zeros((len(side.size), of_lines.shape[1]), np.int64)
    charges[side.sector] = of_lines
    return charges if np.array_equal(charges[side.sector], of_lines) else None


def _bond(matrix: Matrix, side: Side, vectors: Ints, charges: Ints | None) -> Side:
    """A sparse matrix's has a tile for each run of vectors from one sector."""
    starts = np.flatnonzero(np.diff(vectors, prepend=-1))
    cuts, sector = np.append(starts, len(vectors)), vectors[starts]
    if matrix.rule is not None and charges is not None:
        group = group_name(rule_moduli(matrix.rule, matrix.tiling))
        axis = Axis(np.diff(cuts), charges=charges[sector], group=group)
    elif matrix.sparse and len(sector) > 1:
        axis = Axis(np.diff(cuts))
    else:
        alike = [Axis(a.sizes) for a in reversed(matrix.tiling) if a.extent == len(vectors)]
        axis = alike[0] if alike else default_tiling((len(vectors),) * 2)[0]
    lines = Pattern((0,), (cuts,), np.arange(len(sector))[:, None])
    return Side.of((axis,), lines, sector, len(side.size))
