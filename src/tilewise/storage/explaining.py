"""``explain``, for a statement on any storage."""

from collections.abc import Sequence
from typing import Any

from tilewise.compute.scope import overridden
from tilewise.dtypes import DType
from tilewise.notation.form import INNER, Form, Names
from tilewise.notation.pointer import formula
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.explain import Explanation
from tilewise.runtime.rehearsal import Rehearsal
from tilewise.runtime.tensor import Tensor
from tilewise.storage.base import Storage
from tilewise.storage.nested.storage import NEW_NESTED
from tilewise.tensors import convert


def explained(
    form: Form,
    left: Names,
    operands: Sequence[Tensor | Storage],
    scalars: Sequence[Any],
    target: Tensor | Storage | None = None,
    dtype: DType | None = None,
) -> Explanation:
    is_live = any(
        isinstance(x, Storage) and x.structure.follows_values for x in (target, *operands)
    )
    if is_live and target is not None:
        target = (
            convert.converted(target)
            if isinstance(target, Tensor)
            else target.copied(convert.converted)
        )
    into = target or (NEW_NESTED if INNER in left else None)
    with overridden({"rehearsal": (rehearsal := Rehearsal(is_live)), "recorder": None}):
        evaluate(form, left, operands, scalars, into, dtype, screened=True)
    return rehearsal.explanation(formula(form, left))
