"""The canonical polyadic decomposition, by alternating least squares."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

import tilewise as tw
from tilewise.api.numpy_like.operands import unscreened
from tilewise.arrays.calls import guarded
from tilewise.solvers._outcome import ConvergenceError, bound, count
from tilewise.solvers._ranks import decided
from tilewise.solvers._vector import Vector, finite, inexact, names, whole

# While the rank grows, one is given up when a sweep gains under this share of what is lacking.
_LEAST_PROGRESS = 1e-3
# Every sweep diagonalises square matrices of this side on the host.
_MAX_RANK = 16384


@dataclass(frozen=True)
class CPResult:
    """What ``cp_als`` found: ``T[i,j,…] ≈ Σ weights[r]·factors[0][i,r]·factors[1][j,r]·…``.

    Attributes:
        weights: The weight of each product, from the largest down.
        factors: A matrix for each axis, whose columns have norm 1.
        error: The norm of the difference, relative to that of ``T``.
        iterations: The number of sweeps.
        converged: Whether the tolerance, or the error that was asked for, was met.

    Examples:
        >>> tw.solvers.cp_als(tw.ones((2, 2)), 1).to_array().to_numpy().round(6).tolist()
        [[1.0, 1.0], [1.0, 1.0]]
    """

    weights: tw.Array
    factors: tuple[tw.Array, ...]
    error: float
    iterations: int
    converged: bool

    @property
    def rank(self) -> int:
        """The number of products."""
        return self.weights.shape[0]

    def to_array(self) -> tw.Array:
        """Return the sum of the products as one array."""
        array = tw.Array()
        array[names(len(self.factors))] = self.weights["r"] * _product(self.factors)
        return array


@overload
def cp_als(tensor: tw.Array, rank: int | None = None, **settings: Any) -> CPResult: ...
@overload
def cp_als(
    tensor: tuple[tw.Array, ...], rank: int | None = None, **settings: Any
) -> tuple[CPResult, ...]: ...
@guarded  # type: ignore[misc]
def cp_als(
    tensor: tw.Array | tuple[tw.Array, ...],
    rank: int | None = None,
    *,
    error: float | None = None,
    max_rank: int | None = None,
    tolerance: float = 1e-8,
    max_iterations: int = 1000,
    seed: int = 0,
    strict: bool = True,
) -> CPResult | tuple[CPResult, ...]:
    """Write a tensor as a sum of outer products, by alternating least squares.

    Args:
        tensor: An array, or a tuple of arrays that each get a result of their own.
        rank: The number of products. Give either this or ``error``.
        error: The relative error to reach by raising the rank.
        max_rank: The highest rank to try with ``error``.
        tolerance: A rank has converged when a sweep changes the relative error by no more than
            this.
        max_iterations: The most sweeps at one rank.
        seed: The seed of the random factors with which it starts.
        strict: Whether a failure to converge raises ``ConvergenceError``, or only sets
            ``converged``.

    Examples:
        >>> tw.solvers.cp_als(tw.ones((2, 2)), error=1e-6).rank
        1
    """
    if (rank is None) == (error is None) or (rank is not None and max_rank is not None):
        raise tw.InvalidError("cp_als takes either a rank, or an error and perhaps a max_rank")
    tensors, results = Vector.of(tensor, "the tensor"), []
    change, sweeps = bound(tolerance, "tolerance"), count(max_iterations, "max_iterations")
    for array in tensors.parts:
        fit = _Fit(array, count(seed, "seed", 0))
        if error is None:
            fit.grow(count(rank, "rank"))
            converged = fit.iterate(sweeps, change, None)
        else:
            # Any tensor is a sum of this many products: one for each fibre of its longest axis.
            enough = math.prod(sorted(array.shape)[:-1])
            last = enough if max_rank is None else count(max_rank, "max_rank")
            goal, converged = bound(error, "error"), False
            while not converged and fit.rank < last:
                fit.grow(min(last, fit.rank + 1 + fit.rank // 4))
                converged = fit.iterate(sweeps, change, goal)
        results.append(fit.result(converged))

    outcome = results[0] if tensors.container is None else tuple(results)
    for result in results:
        if strict and not result.converged:
            raise ConvergenceError(
                f"cp_als did not converge in {result.iterations} sweeps: at rank {result.rank} "
                f"the relative error is {result.error:.3g}, and "
                + ("still changing" if error is None else f"{error:.3g} was asked for"),
                outcome,
            )
    return outcome


def _product(factors: tuple[tw.Array, ...] | list[tw.Array]) -> tw.Expression:
    return reduce(mul, (factor[f"i{axis},r"] for axis, factor in enumerate(factors)))


def _normalised(matrices: list[NDArray[Any]], norm: float) -> tuple[Any, list[NDArray[Any]]]:
    """Falling weights, and the factors with columns of norm 1 in that order."""
    lengths = np.array([np.linalg.norm(matrix, axis=0) for matrix in matrices])
    weights = norm * lengths.prod(axis=0)
    order = np.argsort(-weights, kind="stable")
    divisors = np.where(lengths > 0, lengths, 1)
    return weights[order], [(m / d)[:, order] for m, d in zip(matrices, divisors, strict=True)]


class _Fit:
    """Factors whose product approaches the tensor over its norm."""

    def __init__(self, tensor: tw.Array, seed: int) -> None:
        if tensor.ndim < 2 or not all(tensor.shape):
            raise tw.InvalidError(
                f"cp_als needs two or more axes, none empty, not shape {tensor.shape}"
            )
        self._tensor, self._dtype = tensor, inexact(tensor.dtype)
        self._epsilon = float(np.finfo(self._dtype).eps)
        self._norm = finite(whole(tensor).norm(), "the tensor")
        self._random = np.random.default_rng(seed)
        self._factors: list[tw.Array] = []
        self._grams: list[NDArray[Any]] = []
        self.rank, self._sweeps, self._error = 0, 0, 1.0 if self._norm else 0.0

    def grow(self, rank: int) -> None:
        """Add random columns to the factors."""
        if rank > _MAX_RANK:
            raise tw.TooLargeError(f"cp_als takes a rank of at most {_MAX_RANK:,}, not {rank:,}")
        columns = []
        for axis, extent in enumerate(self._tensor.shape):
            new = self._random.standard_normal((extent, rank - self.rank)) / math.sqrt(extent)
            columns.append(np.hstack([self._factors[axis].to_numpy(), new]) if self.rank else new)
        self._factors = [self._placed(matrix, axis) for axis, matrix in enumerate(columns)]
        self._grams, self.rank = [matrix.T @ matrix.conj() for matrix in columns], rank

    def iterate(self, sweeps: int, tolerance: float, goal: float | None) -> bool:
        """Sweep until the error settles or meets the goal; with a goal, only that is success."""
        if not self._norm:
            return True
        before = math.inf
        for _ in range(sweeps):
            with unscreened():
                self._sweep()
            if goal is not None and self._error <= goal:
                return True
            slow = 0.0 if goal is None else _LEAST_PROGRESS * (self._error - goal)
            if abs(before - self._error) <= (slow or max(tolerance, self._epsilon)):
                return goal is None
            before = self._error
        return False

    def result(self, converged: bool) -> CPResult:
        matrices = [factor.to_numpy() for factor in self._factors]
        weights, matrices = decided(self._tensor, _normalised, matrices, self._norm)
        factors = tuple(self._placed(matrix, axis) for axis, matrix in enumerate(matrices))
        on_device = tw.asarray(
            weights, tiles=self.rank, device=self._tensor.device, distribution="replicated"
        )
        return CPResult(on_device, factors, self._error, self._sweeps, converged)

    def _sweep(self) -> None:
        tensor, factors, grams = whole(self._tensor), self._factors, self._grams
        for axis, factor in enumerate(factors):
            others = [n for n in range(len(factors)) if n != axis]
            projected, gram = tw.Array(), tw.Array()
            conjugates = (factors[n][f"i{n},r"].conj() for n in others)
            projected[f"i{axis},r"] = reduce(mul, conjugates, tensor) / self._norm
            product = reduce(mul, (grams[n] for n in others))
            inverse = self._placed(decided(self._tensor, self._inverse, product))
            factor["i,s"] = projected["i,r"] * inverse["r,s"]
            gram["r,s"] = factor["i,r"] * factor["i,s"].conj()
            grams[axis] = gram.to_numpy()
        # ‖T - X‖² = ‖T‖² - 2·Re⟨T, X⟩ + ‖X‖² costs nothing, but cancels when the fit is good.
        terms = reduce(mul, grams)
        square = 1 - 2 * projected["i,r"].inner(factor["i,r"]).real + float(terms.sum().real)
        least = self._epsilon ** (1 / 3) * max(1.0, float(abs(terms).max()))
        square, least = decided(self._tensor, lambda: (square, least))
        if square > least:
            self._error = math.sqrt(square)
        else:
            self._error = (tensor / self._norm - _product(factors)).norm()
        self._sweeps += 1

    def _inverse(self, gram: NDArray[Any]) -> NDArray[Any]:
        """A pseudo-inverse that does not depend on how long the columns are."""
        lengths = np.sqrt(gram.diagonal().real)
        scale = np.where(lengths > 0, lengths, 1) * np.where(lengths > 0, lengths, 1)[:, None]
        cutoff = len(gram) * self._epsilon
        return np.asarray(np.linalg.pinv(gram / scale, cutoff, hermitian=True) / scale)

    def _placed(self, matrix: NDArray[Any], axis: int | None = None) -> tw.Array:
        rows = (len(matrix),) if axis is None else self._tensor.tiles[axis]
        tiles = (rows, (matrix.shape[1],))
        return tw.asarray(
            matrix, self._dtype, tiles=tiles, device=self._tensor.device, distribution="replicated"
        )
