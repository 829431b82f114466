"""Reductions of an expression to a Python number."""

import math
from collections.abc import Sequence
from typing import Any

from tilewise.compute.scope import current
from tilewise.notation.form import SCALAR, Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.measure import LEAST_SAFE_SQUARE
from tilewise.runtime.tensor import Value, is_differentiated
from tilewise.tensors.convert import identity


def reduce(name: str, form: Form, operands: Sequence[Value], scalars: Sequence[Any] = ()) -> Any:
    if is_differentiated(*operands):
        return current().tape.reduce(name, form, operands, scalars)
    if (trace := current().trace) is not None:
        return trace.reduce(name, form, operands, scalars)
    value = number_in(evaluate(Form("reduce", (form,), (name,)), (), operands, scalars)[0])
    return _root(value, form, operands, scalars) if name == "norm" else value


def number_in(total: Value) -> Any:
    return total.backend.download(total.buffer).view(total.dtype).item()


def norm_of(value: Value) -> float:
    """Of one that is not nested."""
    rank = len(value.structure.shape)
    return float(abs(reduce("norm" if rank else "sum", identity(rank), [value])))


def _root(square: float, form: Form, operands: Sequence[Value], scalars: Sequence[Any]) -> float:
    """The norm, measured again on scaled values if the squares left the range of floats."""
    if LEAST_SAFE_SQUARE <= square < math.inf or math.isnan(square):
        return math.sqrt(square)
    largest = reduce("largest", form, operands, scalars)
    if not 0 < largest < math.inf:
        return float(largest)
    scaled = Form("product", (form, Form("inverse", (SCALAR,))))
    return float(largest * math.sqrt(reduce("squared_norm", scaled, operands, [*scalars, largest])))
