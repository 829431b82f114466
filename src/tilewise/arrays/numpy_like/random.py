"""``tw.random.uniform`` and ``tw.random.normal``, as functions of the numbers of ``tw.random``."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any, Protocol, cast

from numpy.typing import DTypeLike

from tilewise.arrays import convert, creation
from tilewise.arrays.array import Array
from tilewise.arrays.expression import Expression, as_expression, is_number
from tilewise.arrays.functions import applied
from tilewise.arrays.symmetry.declare import Declared
from tilewise.dtypes import COMPLEX128, DType, as_dtype, kind_of
from tilewise.errors import InvalidError
from tilewise.runtime.options import options


def uniform(
    low: float = 0.0,
    high: float = 1.0,
    size: creation.Shape = (),
    *,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    **placement: Any,
) -> Array:
    """Uniform numbers from ``low`` up to ``high``, in each part if they are complex.

    In float64 they are those of ``numpy.random.default_rng(seed).uniform``, but for rounding.
    The other keywords are those of ``tw.random``.
    """
    wanted = as_dtype(dtype)
    _check_numbers(low=low, high=high)
    start = as_expression(low) * (1 + 1j if wanted.kind == "c" else 1)
    return _drawn(lambda u: start + (high - low) * u, size, seed, wanted, wanted, placement)


def normal(
    loc: complex = 0.0,
    scale: float = 1.0,
    size: creation.Shape = (),
    *,
    seed: int = 0,
    dtype: DTypeLike | None = None,
    **placement: Any,
) -> Array:
    """Normal numbers, which depend on the seed and the element's position alone.

    The parts of a complex one share the variance. The other keywords are those of ``tw.random``.
    """
    wanted = as_dtype(dtype)
    _check_numbers(loc=loc, scale=scale)
    if scale < 0:
        raise InvalidError(f"a scale cannot be negative, as {scale} is")

    def box_muller(u: Expression) -> Expression:
        radius, angle = applied("sqrt", -applied("log1p", -u.real)), 2 * pi * u.imag
        turn = applied("exp", 1j * angle) if wanted.kind == "c" else sqrt(2) * applied("cos", angle)
        return loc + scale * radius * turn

    return _drawn(box_muller, size, seed, COMPLEX128, wanted, placement)


def _check_numbers(**given: Any) -> None:
    for name, value in given.items():
        if not is_number(value):
            raise InvalidError(f"{name} must be one number, not {value!r}; the shape is size=")


def _drawn(
    formula: Callable[[Expression], Expression],
    size: creation.Shape,
    seed: int,
    source: DType,
    dtype: DType,
    placement: dict[str, Any],
) -> Array:
    if kind_of(dtype) not in "fc":
        raise InvalidError(f"random makes floats or complex numbers, not {dtype}")
    groups: Any = {key: placement.pop(key) for key in {"symmetric", "antisymmetric"} & {*placement}}
    numbers, result = creation.random(size, seed, source, **placement), Array()
    names = convert.identity(numbers.ndim).names
    with options(threshold=0):
        u = numbers._indexed(names)
        result._evaluate(names, formula(u).mask(u), dtype)
    symmetry: Any = {"rule": numbers.rule, **groups}
    return Declared.of(result.axes, result.sparse, symmetry).averaged(result._contents())


class _Random(Protocol):
    uniform: Callable[..., Array]
    normal: Callable[..., Array]

    def __call__(
        self, shape: creation.Shape, seed: int = 0, dtype: DTypeLike | None = None, **placement: Any
    ) -> Array: ...


# One name serves as the constructor and as NumPy's module.
random = cast(_Random, creation.random)
random.uniform, random.normal = uniform, normal
