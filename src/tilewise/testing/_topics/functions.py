"""The mathematical functions, comparisons and bit operations of a program, on awkward values."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pytest

from tilewise.dtypes import BOOL, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INTEGERS, DType
from tilewise.tables.program import BITWISE, COMPARISONS, MATH, SHIFTS
from tilewise.testing._data import Values
from tilewise.testing._formulas import Formula, constant, operate, where
from tilewise.testing._topics.arithmetic import extremes, one_term_at_a_time

# Their results are exact. The others may be a few units in the last place off.
_EXACT = ("floor", "ceil", "trunc", "rint", "fmod", "copysign", "nextafter")


def _each_in_turn(device: str, ops: Sequence[str], pairs: Sequence[Values], exact: bool) -> None:
    """Check operations on their own pairs of arguments, at the cost of one compilation."""
    dtype = pairs[0].dtype

    def chosen(number: Any, x: Any, y: Any) -> Any:
        result = x
        for n, op in enumerate(ops):
            applies = operate("equal", number, constant(n, number))
            # The others' arguments may lie outside this operation's domain.
            args = [where(applies, arg, constant(1, arg)) for arg in (x, y)[: MATH.get(op, 2)]]
            result = where(applies, operate(op, *args).astype(dtype), result)
        return result

    numbers = np.repeat(np.arange(len(ops)), [len(rows) for rows in pairs])
    formula = Formula("functions", chosen, [np.int32, dtype, dtype])
    one_term_at_a_time(device, formula, [[numbers, *np.concatenate(pairs).T]], [0] * 3, exact=exact)


def _pairs(dtype: DType, *sides: Any) -> Values:
    return np.array(list(product(*sides)), dtype)


def _floats(dtype: DType) -> Values:
    plain = [-0.0, 0.5, -0.5, 0.999, 1.001, 1.5, 2, -3, 27, 1e-9, -20.25, 80, -700, 1e5, 1e22]
    return np.concatenate([extremes(dtype), np.array(plain, dtype)])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_exact_functions_of_floats(device: str, dtype: DType) -> None:
    ops, values = (*_EXACT, *COMPARISONS), _floats(dtype)
    _each_in_turn(device, ops, [_pairs(dtype, values, values)] * len(ops), exact=True)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_transcendental_functions(device: str, dtype: DType) -> None:
    ops, values = [op for op in MATH if op not in _EXACT], _floats(dtype)
    pairs = [_pairs(dtype, values, values if MATH[op] == 2 else [0]) for op in ops]
    _each_in_turn(device, ops, pairs, exact=False)


@pytest.mark.parametrize("dtype", [BOOL, *INTEGERS], ids=str)
def test_operations_on_integers(device: str, dtype: DType) -> None:
    values = extremes(dtype)
    seconds: dict[str, Any] = dict.fromkeys(BITWISE, values)
    if dtype != BOOL:
        seconds |= dict.fromkeys(COMPARISONS, values)
        seconds |= dict.fromkeys(SHIFTS, (0, 1, 5, 8 * dtype.itemsize - 1))
    if dtype.kind == "i":
        seconds |= {"quotient": values[values != 0], "pow": values[values >= 0]}
    pairs = [_pairs(dtype, values, second) for second in seconds.values()]
    _each_in_turn(device, list(seconds), pairs, exact=True)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, *INTEGERS[3::4]], ids=str)
def test_constants(device: str, dtype: DType) -> None:
    numbers = [value.item() for value in extremes(dtype) if value == value]

    def chosen(position: Any, x: Any) -> Any:
        for n, number in enumerate(numbers):
            x = where(operate("equal", position, constant(n, position)), constant(number, x), x)
        return x

    positions = np.arange(len(numbers))
    formula = Formula("constants", chosen, [np.int32, dtype])
    one_term_at_a_time(device, formula, [[positions, positions]], [0, 0])


@pytest.mark.parametrize("dtype", [COMPLEX64, COMPLEX128], ids=str)
def test_parts_of_complex_numbers(device: str, dtype: DType) -> None:
    def swapped(z: Any) -> Any:
        z = z.conj()
        return where(z.real < z.imag, operate("complex", z.imag, z.real), z)

    one_term_at_a_time(device, Formula("parts", swapped, [dtype]), [[extremes(dtype)]], [0])
