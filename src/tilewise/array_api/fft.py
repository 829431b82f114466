"""Fourier transforms, as the standard and ``numpy.fft`` have them, by NumPy or CuPy.

The results are dense. An array that is spread over ranks is gathered, within ``memory_limit``.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray
from tilewise.api.numpy_like.operands import Axes, as_array, as_real, chosen_axes
from tilewise.api.numpy_like.repeating import roll
from tilewise.api.shaping.native import by_library, spread_like
from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded
from tilewise.errors import InvalidError
from tilewise.structure.axis import as_shape

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]


def _transformed(name: str, x: Any, *arguments: Any) -> Array:
    a = as_array(x)
    found = by_library(
        name, lambda library, values: getattr(library.fft, name)(values, *arguments), a
    )
    return spread_like(found, a)


def _named(name: str, function: Callable[..., Array]) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"``numpy.fft.{name}``."
    return guarded(function)


def _along_one(name: str) -> Callable[..., Array]:
    def transform(
        x: Any, /, n: int | None = None, axis: int = -1, norm: str | None = None
    ) -> Array:
        return _transformed(name, x, n, axis, norm)

    return _named(name, transform)


def _along_several(name: str, default: Sequence[int] | None = None) -> Callable[..., Array]:
    def transform(
        x: Any,
        /,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = default,
        norm: str | None = None,
    ) -> Array:
        last = axes if s is None or axes is not None else tuple(range(-np.size(s), 0))
        return _transformed(name, x, s, last, norm)

    return _named(name, transform)


fft, ifft, rfft, irfft = map(_along_one, ("fft", "ifft", "rfft", "irfft"))
hfft, ihfft = _along_one("hfft"), _along_one("ihfft")
fftn, ifftn, rfftn, irfftn = map(_along_several, ("fftn", "ifftn", "rfftn", "irfftn"))
fft2, ifft2, rfft2, irfft2 = (
    _along_several(name, (-2, -1)) for name in ("fft2", "ifft2", "rfft2", "irfft2")
)


@guarded
def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """The frequencies of ``fft`` for ``n`` samples that lie ``d`` apart."""
    return asarray(np.fft.fftfreq(*_sampling(n, d)), dtype, device=device, copy=None)


@guarded
def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: str | None = None
) -> Array:
    """The frequencies of ``rfft`` for ``n`` samples that lie ``d`` apart."""
    return asarray(np.fft.rfftfreq(*_sampling(n, d)), dtype, device=device, copy=None)


def _sampling(n: int, d: float) -> tuple[int, float]:
    (count,), spacing = as_shape([n]), as_real(d, "the spacing")
    if not count * spacing:
        raise InvalidError("neither the number of samples nor their spacing can be 0")
    return count, spacing


@guarded
def fftshift(x: Any, /, axes: Axes = None) -> Array:
    """A copy with the frequency 0 in the middle of some axes; by default of all."""
    return _shifted(as_array(x), axes, 1)


@guarded
def ifftshift(x: Any, /, axes: Axes = None) -> Array:
    """The inverse of ``fftshift``."""
    return _shifted(as_array(x), axes, -1)


def _shifted(a: Array, axes: Axes, sign: int) -> Array:
    numbers = chosen_axes(axes, a.ndim)
    return roll(a, [sign * (a.shape[n] // 2) for n in numbers], numbers)
