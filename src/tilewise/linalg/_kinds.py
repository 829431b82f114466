"""Which kind of work suits the operands of a call."""

from dataclasses import replace
from typing import Any

from tilewise.api.shaping.axes import broadcast_to
from tilewise.compute.scope import current
from tilewise.errors import InvalidError
from tilewise.linalg._by_element import ByNest, ByStack
from tilewise.linalg._by_ranks import ByRanks
from tilewise.linalg._by_sector import BySector
from tilewise.linalg._fermions import signed
from tilewise.linalg._matrix import Matrix
from tilewise.linalg._work import Needs, Work


def work_on(needs: Needs, *operands: Matrix) -> Work:
    a, b = operands[0], operands[-1]
    if (a.tensor.layout.is_graded or b.tensor.layout.is_graded) and current().graded:
        operands = tuple(signed(needs.function, operands))
    if a.nested is not None or b.nested is not None:
        return ByNest(needs, operands)
    if a is not b and a.batch != b.batch:
        raise InvalidError(f"a is a batch of shape {a.batch}, but b has one of shape {b.batch}")
    if not a.outer and (a.tensor.spread or b.tensor.spread):
        return ByRanks(needs, operands)
    if not a.outer and (a.sparse or b.sparse):
        return BySector(needs, operands)
    return ByStack(needs, operands)


def right_side_of(a: Matrix, array: Any, as_numpy: bool) -> Matrix:
    """Its axes are those of the batch, the rows, and any others.

    ``as_numpy``, that of a stack is one vector or else matrices, and is broadcast.
    """
    b, skipped = Matrix.unsplit(array, "b"), len(a.outer)
    if a.outer and a.nested is None and b.nested is None:
        if as_numpy:
            rows, shape = a.shape[0], array.shape
            if shape[-2:][:1] != (rows,):
                raise InvalidError(
                    f"b has shape {shape}, but for this stack it is one vector of {rows}, or "
                    f"matrices of {rows} rows; for a stack of vectors give b[..., None]"
                )
            b = Matrix.unsplit(broadcast_to(array, a.batch + shape[-2:]), "b")
        b = replace(b, order=b.order[skipped:], outer=b.order[:skipped])
    return replace(b, split=a.split, is_right_side=True)
