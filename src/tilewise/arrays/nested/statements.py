"""Assignments and reductions that involve nested arrays."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from tilewise.api.resident import check_cast
from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression, as_expression
from tilewise.arrays.nested.inference import Given
from tilewise.arrays.nested.rewrite import Rewritten, rewritten
from tilewise.arrays.nested.shapes import regridded
from tilewise.arrays.nested.storage import Nested, nested_of
from tilewise.arrays.storage import leading
from tilewise.arrays.trees import IGNORE_ZEROS
from tilewise.dtypes import DType
from tilewise.errors import InvalidError
from tilewise.notation.form import INNER, Names
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.explain import Explanation
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Tensor
from tilewise.structure.storage_views import Stored
from tilewise.tensors import convert
from tilewise.tensors.stores import conformed, through


def assign_nested(target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
    """``target[left] = right``, where the target, an operand or both are nested."""
    if (first := leading(right._arrays)) and first.precedence > Nested.precedence:
        return first.assign(target, left, right, dtype)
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


def with_inner_names(terms: Sequence[Expression], left: Names) -> tuple[list[Expression], Names]:
    """For NumPy's elementwise functions, whose operands come with their outer names alone."""
    storages = [nested_of(term._arrays[0]) if term._arrays else None for term in terms]
    ranks = sorted({own.shapes.inner for own in storages if own is not None})
    if len(ranks) > 1:
        raise InvalidError(f"elements of {ranks[0]} and of {ranks[1]} axes cannot be combined")
    inner = (INNER, *(f"a{axis}" for axis in range(ranks[0])))
    named = [
        term if own is None else term._arrays[0]._indexed((*term._form.names, *inner))
        for term, own in zip(terms, storages, strict=True)
    ]
    return named, (*left, *inner)


def filled(array: Array, value: Any) -> Array:
    """The nested array, with this number throughout each of its elements."""
    outer = convert.identity(array.ndim).names
    left = with_inner_names([array._indexed(outer)], outer)[1]
    array._evaluate(left, as_expression(value))
    return array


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
            array = holding(convert.mask_of((array._storage or array._contents()).backend, layout))
        elif own is not None and layout is not None:
            array = holding(own.tensor.viewed(layout))
        arrays.append(array)
    return Expression(plan.form, tuple(arrays), expression._scalars)
