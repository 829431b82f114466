"""``tw.random.uniform`` and ``tw.random.normal``, as functions of the numbers of ``tw.random``."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api import creation
from tilewise.api.asarray import on_host
from tilewise.api.declare import AxisGroups, Declared, Generators, Symmetry
from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.arrays.expression import Expression
from tilewise.arrays.functions import applied
from tilewise.compute.scope import overridden
from tilewise.dtypes import COMPLEX128, DType, as_dtype, kind_of
from tilewise.errors import InvalidError
from tilewise.structure.axis import TileSpec
from tilewise.structure.distribution import Distribution
from tilewise.structure.rule import Rule
from tilewise.tensors import convert


def uniform(
    low: float = 0.0,
    high: float = 1.0,
    size: creation.Shape | None = None,
    *,
    seed: int | None = None,
    dtype: DTypeLike | None = None,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
) -> Array:
    """As ``numpy.random.uniform``, with the further keywords of ``tw.random``.

    In float64 the numbers are those of ``numpy.random.default_rng(seed).uniform``, but for
    rounding. Both parts of a complex number lie between the bounds.
    """
    wanted, low, high = as_dtype(dtype), _number(low, "low"), _number(high, "high")
    if not np.isfinite(float(high) - low):
        raise InvalidError(f"the range from {low} to {high} is too wide for a float")
    start = low * (1 + 1j if wanted.kind == "c" else 1)
    numbers = creation.random(
        () if size is None and tiles is None else size,
        seed,
        wanted,
        tiles=tiles,
        sparse=sparse,
        device=device,
        distribution=distribution,
        rule=rule,
    )
    return _mapped(
        lambda u: start + (high - low) * u, numbers, wanted, symmetric, antisymmetric, symmetries
    )


def normal(
    loc: complex = 0.0,
    scale: float = 1.0,
    size: creation.Shape | None = None,
    *,
    seed: int | None = None,
    dtype: DTypeLike | None = None,
    tiles: TileSpec = None,
    sparse: bool = False,
    device: str | None = None,
    distribution: Distribution = None,
    rule: Rule | None = None,
    symmetric: AxisGroups = (),
    antisymmetric: AxisGroups = (),
    symmetries: Generators = (),
) -> Array:
    """As ``numpy.random.normal``, with the further keywords of ``tw.random``.

    The two parts of a complex number share the variance.
    """
    wanted = as_dtype(dtype)
    scale = _number(scale, "scale")
    loc = _number(loc, "loc", "biufc" if wanted.kind == "c" else "biuf")
    if kind_of(wanted) not in "fc":
        raise InvalidError(f"random makes floats or complex numbers, not {wanted}")
    if scale < 0:
        raise InvalidError(f"a scale cannot be negative, as {scale} is")

    def box_muller(u: Expression) -> Expression:
        radius, angle = applied("sqrt", -applied("log1p", -u.real)), 2 * pi * u.imag
        turn = applied("exp", 1j * angle) if wanted.kind == "c" else sqrt(2) * applied("cos", angle)
        return applied("add", loc, scale * radius * turn)

    numbers = creation.random(
        () if size is None and tiles is None else size,
        seed,
        COMPLEX128,
        tiles=tiles,
        sparse=sparse,
        device=device,
        distribution=distribution,
        rule=rule,
    )
    return _mapped(box_muller, numbers, wanted, symmetric, antisymmetric, symmetries)


def _number(value: Any, name: str, kinds: str = "biuf") -> Any:
    """As Python's own, so that it neither wraps round nor widens the arithmetic."""
    given = on_host(value)
    if given.ndim:
        raise InvalidError(f"{name} must be one number, not {value!r}; the shape is size=")
    if kind_of(given.dtype) not in kinds or not np.isfinite(given):
        raise InvalidError(f"{name} must be a finite real number, not {value!r}")
    return given.item()


def _mapped(
    formula: Callable[[Expression], Expression],
    numbers: Array,
    dtype: DType,
    symmetric: AxisGroups,
    antisymmetric: AxisGroups,
    symmetries: Generators,
) -> Array:
    symmetry = Symmetry(numbers.rule, symmetric, antisymmetric, symmetries)
    declared, result = Declared.of(numbers.axes, numbers.sparse, symmetry), Array()
    names = convert.identity(numbers.ndim).names
    with overridden({"threshold": 0.0, "graded": False}):
        u = numbers._indexed(names)
        result._evaluate(names, formula(u).mask(u), dtype)
    return declared.averaged(result._contents())


class _Random(Protocol):
    uniform: Callable[..., Array]
    normal: Callable[..., Array]

    def __call__(
        self,
        shape: creation.Shape | None = None,
        seed: int | None = None,
        dtype: DTypeLike | None = None,
        *,
        tiles: TileSpec = None,
        sparse: bool = False,
        device: str | None = None,
        distribution: Distribution = None,
        rule: Rule | None = None,
        symmetric: AxisGroups = (),
        antisymmetric: AxisGroups = (),
        symmetries: Generators = (),
    ) -> Array: ...


# One name serves as the constructor and as NumPy's module.
random = cast(_Random, creation.random)
random.uniform, random.normal = guarded(uniform), guarded(normal)
for _function in (random.uniform, random.normal):
    _function.__module__, _function.__qualname__ = "tilewise", f"random.{_function.__name__}"
