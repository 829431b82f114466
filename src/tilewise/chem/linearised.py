"""The derivatives of the CCSD equations at their solution."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, Method
from tilewise.chem.integrals import Integrals

Arrays: TypeAlias = Sequence[tw.Array]
# Takes arrays in any irrep and of any spin. What does not depend on them has been computed once.
LinearMap: TypeAlias = Callable[..., Arrays]


class Linearised:
    """The Lagrangian L = E + Σ z·residuals is a function of t, z and the Fock matrix's blocks f."""

    def __init__(self, method: Method, g: Integrals, t: Amplitudes) -> None:
        self.method, self.g, self.t, self.f = method, g, t, (g.foo, g.fov, g.fvv)
        self._ladder = tw.linear(g.half_ladder, g.half_ladder)

    def jacobian(self) -> LinearMap:
        """From a change of t, that of the residuals."""
        return _forward(lambda *t: self._equations(*t, *self.f)[1:], self.t)

    def drive(self) -> LinearMap:
        """From a change of f, that of the residuals."""
        return _forward(lambda *f: self._equations(*self.t, *f)[1:], self.f)

    def transposed_jacobian(self) -> LinearMap:
        return _backward(lambda *t: self._equations(*t, *self.f)[1:], self.t)[1]

    def slope_by_amplitudes(self) -> LinearMap:
        """From z, ∂L/∂t."""
        return partial(_backward(lambda *t: self._equations(*t, *self.f), self.t)[1], self._one)

    def slope_by_fock(self, z: Amplitudes) -> Arrays:
        return _backward(partial(self._equations, *self.t), self.f)[1](self._one, *z)

    def curvature(self, z: Amplitudes) -> LinearMap:
        """From changes of t and f, those of ∂L/∂t and ∂L/∂f. None stands for no change."""
        return _backward(
            lambda *x: _backward(self._equations, x)[1](self._one, *z), (*self.t, *self.f)
        )[1]

    @property
    def _one(self) -> tw.Array:
        return tw.ones((), device=self.t.t1.device)

    def _equations(self, *arrays: tw.Array) -> Arrays:
        """The energy and the residuals, from t and f."""
        *t, foo, fov, fvv = arrays
        g = replace(self.g, foo=foo, fov=fov, fvv=fvv, half_ladder=self._ladder)
        return self.method.energy(g, Amplitudes(*t)), *self.method.residuals(g, Amplitudes(*t))


def _backward(function: Callable[..., Arrays], at: Arrays) -> tuple[Arrays, LinearMap]:
    """The values, and the transpose of the derivative."""
    values, pull = tw.vjp(function, *at, confined=False)

    def transposed(*arrays: tw.Array) -> Arrays:
        if all(x is None or x.dtype.kind != "c" for x in arrays):
            return pull(arrays)
        real, imaginary = pull([x.real for x in arrays]), pull([x.imag for x in arrays])
        return [x + 1j * y for x, y in zip(real, imaginary, strict=True)]

    return values, transposed


def _forward(function: Callable[..., Arrays], at: Arrays) -> LinearMap:
    values, transposed = _backward(function, at)
    return _backward(transposed, values)[1]
