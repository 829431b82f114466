"""The operator ``@``, with short cuts for the inner loops of solvers on sparse matrices."""

from typing import Any

from tilewise.api.numpy_like.sharing import root_of
from tilewise.api.shaping.arguments import compressed
from tilewise.arrays.array import Array, holding, result_of
from tilewise.notation.form import Form, operand_form
from tilewise.runtime.tensor import Tensor

# The statement of a matrix times an array of each rank.
_MATRIX_TIMES = {
    rank: (Form("einsum", (operand_form("i,k"), operand_form(names)), ("k",)), left)
    for rank, names, left in [(1, "k", ("i",)), (2, "k,j", ("i", "j"))]
}


def matmul(a: Array, b: Any) -> Any:
    if not isinstance(b, Array):
        return a._operate("matmul", a, b)
    if (own := compressed(a)) and (x := _plain(b)):
        if product := own.times(x, False):
            return holding(product)
        # The general route takes longer than a card's kernel.
        if len(shape := x.layout.shape) in _MATRIX_TIMES and a.shape[1:] == shape[:1]:
            return result_of(*_MATRIX_TIMES[len(shape)], (own, x))
    elif (own := compressed(b)) and (x := _plain(a)) and (product := own.times(x, True)):
        return holding(product)
    return a._operate("matmul", a, b)


def _plain(a: Array) -> Tensor | None:
    """None for special storage, and for its views, which would have to be computed."""
    return a._tensor if type(a) is Array or root_of(a)._storage is None else None
