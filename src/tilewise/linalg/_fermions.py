"""The signs that make a fermionic array the matrix that it is in products, and back."""

from collections.abc import Sequence
from dataclasses import replace

from tilewise.arrays.array import Array, holding
from tilewise.compute.scope import current
from tilewise.errors import InvalidError
from tilewise.linalg._matrix import Matrix
from tilewise.structure.axis import same_charges
from tilewise.structure.signs import Exchanges, of_contraction, of_permutation, of_reversal
from tilewise.tensors.signs import with_signs

_SPLITTINGS = ("svd", "qr", "lq")
_OF_OPERATORS = ("det", "eig", "expm", "inv", "pinv", "slogdet", "solve", "sqrtm")


def signed(function: str, operands: Sequence[Matrix]) -> list[Matrix]:
    a, b = operands[0], operands[-1]
    if function not in (*_SPLITTINGS, *_OF_OPERATORS, "eigh"):
        raise InvalidError(f"{function} takes no fermionic arrays")
    rules = [x.rule for x in operands if x.rule and x.tensor.layout.is_graded]
    if len({rule.signs[: a.split] for rule in rules}) > 1 or len(rules) < len(operands):
        raise InvalidError("a and b must both be fermionic, with the same arrows on their rows")
    if not all(map(same_charges, a.tiling[: a.split], b.tiling)):
        raise InvalidError("the fermionic rows of a and b must stand on equal axes")
    return [replace(x, tensor=with_signs(x.tensor, _exchanges(function, x))) for x in operands]


def _exchanges(function: str, matrix: Matrix) -> Exchanges:
    rule, columns = matrix.tensor.layout.rule, matrix.order[matrix.split :]
    assert rule is not None
    pairs = of_permutation(rule, matrix.order)
    if function in _SPLITTINGS or matrix.is_right_side:
        return pairs
    # The columns of v·w·conj(v) come in reverse order.
    return pairs ^ (of_reversal if function == "eigh" else of_contraction)(rule, columns)


def as_operator(result: Array, rows: int) -> Array:
    """The array that acts in products as this matrix does; its first axes are the rows."""
    if not (result.rule and result._structure.is_graded and current().graded):
        return result
    pairs = of_contraction(result.rule, range(rows, result.ndim))
    return holding(with_signs(result._contents(), pairs))
