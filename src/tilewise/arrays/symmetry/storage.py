"""Arrays with symmetric or antisymmetric groups of axes, which store only their unique tiles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import sqrt
from typing import Any

import numpy as np

from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression
from tilewise.arrays.storage import Storage
from tilewise.arrays.symmetry.check import among_unique, asymmetry, check_sign, tolerance, whole
from tilewise.arrays.symmetry.names import leaf_count
from tilewise.arrays.symmetry.recipe import Case, Recipe, recipe_for
from tilewise.arrays.symmetry.rewrite import Given
from tilewise.arrays.symmetry.symmetrize import mean
from tilewise.compute.backend import Backend
from tilewise.dtypes import DType, arithmetic_type, as_dtype, kind_of, promote, real_type
from tilewise.errors import InvalidError
from tilewise.notation.form import SCALAR, Form, Names
from tilewise.runtime.evaluate import evaluate, plan_only
from tilewise.runtime.explain import Explanation, describe
from tilewise.runtime.options import options
from tilewise.runtime.tensor import Spread, Tensor, allocate_like
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import Layout, empty_layout, view_of
from tilewise.structure.permutations import (
    Group,
    Groups,
    as_groups,
    permutation_count,
)
from tilewise.structure.rule import Rule
from tilewise.tensors import convert


@dataclass(eq=False)
class Symmetric(Storage):
    unique: Array
    groups: Groups
    # Inherited symmetry gives way to values that lack it; declared symmetry refuses them.
    declared: bool = True

    kind = "symmetric"
    precedence = 20

    @property
    def tiling(self) -> Tiling:
        return self.unique.axes

    @property
    def dtype(self) -> DType:
        return self.unique.dtype

    @property
    def backend(self) -> Backend:
        return self.unique._contents().backend

    @property
    def stored_tiles(self) -> int:
        return self.unique.stored_tiles

    @property
    def nbytes(self) -> int:
        return self.unique.nbytes

    @property
    def rule(self) -> Rule | None:
        return self.unique.rule

    @property
    def spread(self) -> Spread | None:
        return self.unique._contents().spread

    def outline(self) -> Layout:
        return self.unique._contents().layout

    def expanded(self) -> Tensor:
        return self.part(tuple(range(len(axis)) for axis in self.tiling))

    def part(self, chosen: tuple[Sequence[int], ...]) -> Tensor:
        everything = self.plain(whole(holding(self)), ())
        views = [t.viewed(*view_of(t.layout, chosen)) for t in everything._tensors()]
        if len(views) == 1:
            return views[0]
        names, like = convert.identity(len(chosen)).names, empty_layout(views[0].layout.tiling)
        return evaluate(everything._form, names, views, (), like, self.dtype)[0]

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Storage | Tensor:
        unique = self.unique._copied(copy)
        if unique.dtype.kind == "b":
            # A value and its negative are both true.
            return Symmetric(unique, tuple(Group(g.axes, 1) for g in self.groups), self.declared)
        is_signed = any(group.sign < 0 for group in self.groups)
        if is_signed and unique.dtype != self.dtype and not _has_negatives(unique):
            return copy(self.expanded())
        return Symmetric(unique, self.groups, self.declared)

    def plain(self, expression: Expression, left: Names) -> Expression:
        return _rewritten(expression, left, wanted=())[0]

    def explain(self, expression: Expression, left: Names) -> Explanation:
        right = _rewritten(expression, left, wanted=None)[0]
        return describe(*plan_only(right._form, left, right._tensors(), right._scalars))

    def reduce(self, name: str, expression: Expression) -> Any:
        if name in ("dot", "inner") and _pairs_up(*expression._form.parts):
            # As a product, it is summed over unique tiles alone.
            one, other = expression._form.parts
            form = Form("product", (Form("conj", (one,)) if name == "inner" else one, other))
            name, expression = "sum", Expression(form, expression._arrays)
        return super().reduce(name, expression)

    def assign(self, target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
        own = target._storage
        if target._is_empty:
            _assign_new(target, left, right, dtype)
        elif isinstance(own, Symmetric):
            own._assign_here(target, left, right)
        else:
            target._evaluate(left, _rewritten(right, left, (), dtype=target.dtype)[0], dtype)

    def saved(self) -> tuple[dict[str, Any], dict[str, Array]]:
        facts = {
            "symmetric": [axes for axes, sign in self.groups if sign > 0],
            "antisymmetric": [axes for axes, sign in self.groups if sign < 0],
            "declared": self.declared,
        }
        return facts, {"unique": self.unique}

    @classmethod
    def restored(cls, facts: Mapping[str, Any], arrays: Mapping[str, Array]) -> Storage:
        unique = arrays["unique"]
        groups = as_groups(facts["symmetric"], facts["antisymmetric"], unique.axes)
        check_sign(unique.dtype, groups)
        check_unique(unique, groups)
        return cls(unique, groups, bool(facts["declared"]))

    def _assign_here(self, target: Array, left: Names, right: Expression) -> None:
        if right._form is SCALAR and right._scalars[0] == 0:
            self.unique[",".join(left)] = right
            target._screening_error = 0.0
            return
        updates = right._form.kind == "sum" and right._form.parts[0] == Form("operand", (), left)
        updates = updates and right._arrays[0] is target
        plain, recipe = _rewritten(right, left, self.groups, self.unique._contents(), updates)
        if recipe.groups and recipe.is_masked:
            self.unique._evaluate(left, plain)
            target._screening_error = _whole_error(self.unique.screening_error, self.groups)
            return
        values = holding(
            allocate_like(self.unique._contents(), empty_layout(self.tiling, self.rule), self.dtype)
        )
        values._evaluate(left, plain if recipe.groups else right)
        if recipe.groups:
            self.unique = unique_part(values, self.groups)
            target._screening_error = _whole_error(values.screening_error, self.groups)
            return
        if not self.declared:
            target._storage, target._tensor = None, values._tensor
            target._screening_error = values.screening_error
            return
        error = values.screening_error
        if asymmetry(values, self.groups, whole(values).norm()):
            # Terms that nearly cancel leave their own rounding behind, and screening its error.
            if failure := asymmetry(values, self.groups, _scale(right, left, values)):
                raise InvalidError(f"{failure}; the target was declared to be")
            # Tiles on the diagonal are stored whole, and must not keep what is left of either.
            given, values = values, holding(convert.emptied(values._contents()))
            with options(threshold=0):
                values._evaluate(convert.identity(given.ndim).names, mean(given, self.groups))
            error = error and error + (whole(given) - whole(values)).norm()
        self.unique = unique_part(values, self.groups)
        target._screening_error = error


def unique_part(values: Array, groups: Groups) -> Array:
    tiles, is_unique = among_unique(values._contents().layout, groups)
    return holding(convert.converted(values._contents(), sparse=True, keep=tiles.take(is_unique)))


def check_unique(array: Array, groups: Groups) -> None:
    if not (groups and array.sparse and among_unique(array._contents().layout, groups)[1].all()):
        raise InvalidError(
            "only unique tiles can be given: those whose numbers do not fall within any group"
        )


def _has_negatives(values: Array) -> bool:
    """Whether the type holds the negative of each value."""
    if values.dtype.kind != "i" or not values.size:
        return values.dtype.kind != "u"
    return bool(whole(values).min() > np.iinfo(values.dtype).min)


def _assign_new(target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
    plain, (_, tiling, groups, is_masked) = _rewritten(right, left, wanted=None, dtype=dtype)
    if not groups:
        return target._evaluate(left, plain, dtype)
    like = empty_layout(tiling)
    tensor, error, _ = evaluate(
        plain._form, left, plain._tensors(), plain._scalars, like, dtype, True
    )
    unique = holding(tensor) if is_masked else unique_part(holding(tensor), groups)
    target._storage = Symmetric(unique, groups, declared=False)
    target._screening_error = _whole_error(error, groups)


def _whole_error(of_unique_tiles: float, groups: Groups) -> float:
    return of_unique_tiles * sqrt(permutation_count([group.axes for group in groups]))


def _stored(array: Array) -> Tensor:
    return (array._storage.unique if isinstance(array._storage, Symmetric) else array)._contents()


def _rewritten(
    right: Expression,
    left: Names,
    wanted: Groups | None,
    target: Tensor | None = None,
    updates: bool = False,
    dtype: DType | None = None,
) -> tuple[Expression, Recipe]:
    tensors = [_stored(array) for array in right._arrays]
    types = [getattr(x, "dtype", None) for x in (*tensors, *right._scalars, target)]
    wide, wraps = _arithmetic(right._form, frozenset([*types, dtype]))
    operands = tuple(
        Given(t.layout, a._storage.groups if a._storage else (), t.dtype in wide)
        for t, a in zip(tensors, right._arrays, strict=True)
    )
    arrays = _first_equal([id(array) for array in right._arrays])
    scalars = _first_equal([(type(scalar), scalar) for scalar in right._scalars])
    like = None if target is None else empty_layout(target.layout.tiling)
    case = Case(right._form, left, operands, arrays, scalars, wraps, wanted, like, updates)
    recipe = recipe_for(case)
    new = []
    for slot, layout in recipe.rewritten.sources:
        if slot is None:
            backend = (target or tensors[0]).backend
            new.append(convert.mask_of(backend, layout))
        else:
            tensor = tensors[slot]
            new.append(tensor if layout is tensor.layout else tensor.viewed(layout))
    return Expression(recipe.rewritten.form, tuple(map(holding, new)), right._scalars), recipe


@lru_cache(maxsize=1024)
def _arithmetic(form: Form, given: frozenset[DType | None]) -> tuple[frozenset[DType], bool]:
    """The floating types that have as many digits as any product in the statement may need, and
    whether it has integers that ordinary values wrap round."""
    types = {arithmetic_type(as_dtype(t)) for t in (*given, *_casts(form)) if t is not None}
    widest = real_type(promote(types))
    inexact = (dtype for dtype in given if dtype is not None and kind_of(dtype) in "fc")
    wide = frozenset(dtype for dtype in inexact if real_type(arithmetic_type(dtype)) == widest)
    return wide, any(dtype.kind in "iu" and dtype != np.int64 for dtype in types)


def _casts(form: Form) -> list[DType]:
    own = [as_dtype(form.names[0])] if form.kind == "cast" else []
    return [*own, *(dtype for part in form.parts for dtype in _casts(part))]


def _first_equal(values: Sequence[object]) -> tuple[int, ...]:
    first: dict[object, int] = {}
    return tuple(first.setdefault(value, n) for n, value in enumerate(values))


def _pairs_up(one: Form, other: Form) -> bool:
    both_operands = one.kind == other.kind == "operand"
    return (
        both_operands and sorted(set(one.names)) == sorted(one.names) == sorted(other.names) != []
    )


def _scale(right: Expression, left: Names, values: Array) -> float:
    # What was left out counts once as it stands, and once exchanged.
    scale = 2 * values.screening_error / (tolerance(values.dtype) or 1)
    arrays, scalars = right._arrays, right._scalars
    for form in right._form.parts if right._form.kind == "sum" else (right._form,):
        form = form.parts[0] if form.kind == "minus" else form
        own_arrays, own_scalars = leaf_count(form, "operand"), leaf_count(form, "scalar")
        term = holding(convert.emptied(values._contents()))
        term._evaluate(left, Expression(form, arrays[:own_arrays], scalars[:own_scalars]))
        arrays, scalars = arrays[own_arrays:], scalars[own_scalars:]
        scale += whole(term).norm()
    return scale
