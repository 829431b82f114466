"""Every operation and conversion of a program, on the values where they tend to go wrong."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
import pytest

from tilewise.dtypes import TUNED, DType, arithmetic_type, kind_of, real_type
from tilewise.testing._cases import (
    mapping,
    tiled_operands,
)
from tilewise.testing._check import (
    Boxes,
    check,
)
from tilewise.testing._choice import Types
from tilewise.testing._data import (
    HALVES,
    SUPPORTED,
    Values,
    generator,
)
from tilewise.testing._formulas import (
    Formula,
    abs2,
    convert,
    zero_like,
)


def extremes(dtype: DType) -> Values:
    """The values of a type at which arithmetic and conversions tend to go wrong."""
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([0, 1, 2, 100, high // 3, high - 1, high, low, low + 1, low // 5], dtype)
    if dtype.kind == "c":
        info = np.finfo(dtype)
        huge, tiny = float(info.max) / 16, float(info.tiny) * 16
        values = [0, 1, 2j, -0.7 + 0.3j, 3 - 4j, huge * (1 + 1j), tiny * (3 - 4j), np.nan]
        return np.array(values, dtype)
    info = ml_dtypes.finfo(dtype)
    limits = [info.max, -info.max, info.tiny, info.smallest_subnormal, np.inf, -np.inf, np.nan]
    # Halfway between neighbours in float16 and in bfloat16, where rounding goes to the even one.
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 65520, 3 * 2.0**-25]
    with np.errstate(over="ignore"):
        return np.array([0, 1, -1, 0.1, -2.5, 3.5, 100.9, *map(float, limits), *ties]).astype(dtype)


def one_term_at_a_time(
    device: str, formula: Formula, terms: Sequence[Any], idle: Sequence[int], **how: Any
) -> None:
    """Check a sum of terms, which costs one compilation, on data where only one is ever active.

    ``terms`` holds, for each, the values of its inputs. Elsewhere an input has its ``idle`` value.
    """
    rng, length = generator(formula), sum(len(term[0]) for term in terms)
    out, *inputs = tiled_operands(rng, formula, [[length]], ["packed"])

    def edit(_: Boxes, *boxes: Boxes) -> None:
        start, slots = 0, iter(zip(boxes, idle, strict=True))
        for term in terms:
            for values, ((box,), rest) in zip(term, slots, strict=False):
                box[:] = rest
                box[start : start + len(values)] = values
            start += len(term[0])

    check(device, mapping(rng, formula, out, inputs), rng, edit=edit, **how)


@pytest.mark.parametrize("dtype", [t for t in SUPPORTED if t not in HALVES], ids=str)
def test_every_operation_on_extreme_values(device: str, dtype: DType) -> None:
    unary: list[Callable[[Any], Any]] = [lambda x: x + zero_like(x)]
    binary: list[Callable[[Any, Any], Any]] = [operator.add, operator.mul]
    if dtype.kind != "b":
        unary += [lambda x: -x, lambda x: abs(x).astype(dtype), lambda x: abs2(x).astype(dtype)]
        binary += [operator.sub]
    if dtype.kind == "c":
        unary += [lambda x: x.conj()]
    if dtype in TUNED:
        binary += [operator.truediv]

    def total(*inputs: Any) -> Any:
        rest = iter(inputs)
        parts = [f(next(rest)) for f in unary] + [f(next(rest), next(rest)) for f in binary]
        return reduce(operator.add, parts)

    values = extremes(dtype)
    pairs = np.array(list(product(values, values)), dtype).T
    terms = [[values]] * len(unary) + [pairs] * len(binary)
    idle = [0] * (len(unary) + 2 * len(binary) - 1) + [int(dtype in TUNED)]
    formula = Formula("operations", total, [dtype] * len(idle))
    one_term_at_a_time(device, formula, terms, idle, exact=False)


def convertible(source: DType, target: DType) -> Values:
    """Extreme values, less those whose conversion to an integer C leaves undefined."""
    values = extremes(source)
    if kind_of(source) in "fc" and target.kind in "iu":
        real = values.astype(np.complex128).real
        return values[(real >= float(np.iinfo(target).min)) & (real < float(np.iinfo(target).max))]
    return values


@pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
def test_conversion_from_every_type(device: str, types: Types, dtype: DType) -> None:
    def total(*inputs: Any) -> Any:
        parts = [x.astype(dtype).astype(arithmetic_type(dtype)) for x in inputs]
        return reduce(operator.add, parts).astype(dtype)

    sources = types.among(SUPPORTED)
    formula = Formula(f"to-{dtype}", total, sources)
    terms = [[convertible(source, dtype)] for source in sources]
    one_term_at_a_time(device, formula, terms, [0] * len(sources))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_half_value_widens_exactly(device: str, dtype: DType) -> None:
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    one_term_at_a_time(device, convert(dtype, "float32"), [[every]], [0])


@pytest.mark.parametrize("formula", [convert("float64", "float16")], ids=str)
def test_narrowing_to_float16_rounds_once(device: str, formula: Formula) -> None:
    """Just off a tie, which a first rounding to float32 would move the values onto."""
    ties = [1 + 2.0**-11, -1 - 3 * 2.0**-11, 65520, 2.0**-25, 3 * 2.0**-25]
    values = np.outer(ties, [1 - 2.0**-40, 1 + 2.0**-40]).ravel()
    one_term_at_a_time(device, formula, [[values]], [0])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_magnitude_of_an_infinite_complex_number(device: str, dtype: str) -> None:
    parts = np.array([np.inf, -np.inf, np.nan, 0, 1], real_type(np.dtype(dtype)))
    values = np.array(list(product(parts, parts))).view(dtype).ravel()
    one_term_at_a_time(device, Formula("abs", abs, [dtype]), [[values]], [0], exact=False)
