"""Assignments and reductions that involve nested arrays."""

from functools import lru_cache
from typing import Any

from tilewise.array import convert
from tilewise.array.array import Array, holding
from tilewise.array.expression import Expression
from tilewise.array.nested.inference import Given
from tilewise.array.nested.rewrite import Rewritten, rewritten
from tilewise.array.nested.shapes import regridded
from tilewise.array.nested.storage import Nested, nested_of
from tilewise.array.resident import check_cast
from tilewise.array.shaping.stores import conformed, mask_of, through
from tilewise.array.storage import leading
from tilewise.array.trees import IGNORE_ZEROS
from tilewise.dtypes import DType
from tilewise.notation.form import Names
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.explain import Explanation
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Tensor
from tilewise.structure.storage_views import Stored


def assign_nested(target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
    """``target[left] = right``, where the target, an operand or both are nested."""
    described = None if target._is_empty else _given(None, target)._replace(layout=None)
    plan = rewritten(right, _operands(right), left, described)
    plain = _bound(plan, right, target)
    if plan.shapes is not None:
        tensor, target._screening_error = _elements(plan, plain, nested_of(target), dtype)
        target._storage = Nested(tensor, plan.shapes)
    elif not target._is_empty:
        target._evaluate(plan.left, plain, dtype)
    else:
        result = Array()
        result._evaluate(plan.left, plain, dtype)
        tensor = result._contents()
        sparse = not tensor.layout.blocks.pattern.is_full and bool(left)
        tensor = convert.converted(tensor, tiling=plan.tiling, sparse=sparse)
        target._replace(tensor, result.screening_error)


def reduce(name: str, expression: Expression) -> Any:
    plan = rewritten(expression, _operands(expression), (), reduction=name)
    plain = _bound(plan, expression)
    if name in IGNORE_ZEROS or plan.shapes is None:
        return plain._reduce(name)
    # The tiles of other extents are not elements, so they must not count as zeros.
    with options(threshold=0):
        tensor = _elements(plan, plain, None, None)[0]
    return holding(through(tensor, Stored()))["i"]._reduce(name)


def explain(expression: Expression, left: Names) -> Explanation:
    plan = rewritten(expression, _operands(expression), left)
    return _bound(plan, expression).explain(",".join(plan.left))


def _elements(
    plan: Rewritten, plain: Expression, old: Nested | None, dtype: DType | None
) -> tuple[Tensor, float]:
    """The tensor of a nested result, and its screening error."""
    assert plan.layout is not None and plan.shapes is not None
    dtype = dtype if old is None else old.dtype
    if leading(plain._arrays):
        result = Array()
        result._evaluate(plan.left, plain)
        check_cast(result.dtype, result.dtype if dtype is None else dtype)
        return conformed(result._contents(), plan.layout, dtype), result.screening_error
    target: Any = plan.layout
    if old is not None and old.shapes == plan.shapes:
        target = old.tensor.viewed(
            _on_axes(old.tensor.layout, plan.layout.tiling[old.shapes.outer :])
        )
    tensor, error, _ = evaluate(
        plain._form, plan.left, plain._tensors(), plain._scalars, target, dtype, True
    )
    if old is not None and tensor is target:
        return old.tensor, error
    return conformed(tensor, plan.layout), error


_on_axes = lru_cache(maxsize=64)(regridded)


def _operands(expression: Expression) -> tuple[Given, ...]:
    return tuple(_given(slot, array) for slot, array in enumerate(expression._arrays))


def _given(slot: int | None, array: Array) -> Given:
    if own := nested_of(array):
        return Given(slot, own.shapes.shape, own.tensor.layout, own.shapes)
    return Given(slot, array.shape, None if array._storage else array._contents().layout)


def _bound(plan: Rewritten, expression: Expression, *others: Array) -> Expression:
    """The plan's form on this expression's arrays."""
    arrays = []
    for slot, _, layout, _ in plan.operands:
        array = (*expression._arrays, *others)[slot or 0]
        own = nested_of(array)
        if slot is None and layout is not None:
            array = holding(mask_of((array._storage or array._contents()).backend, layout))
        elif own is not None and layout is not None:
            array = holding(own.tensor.viewed(layout))
        arrays.append(array)
    return Expression(plan.form, tuple(arrays), expression._scalars)
