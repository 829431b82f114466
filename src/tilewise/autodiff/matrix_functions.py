"""The derivatives of functions of a matrix. They have no gauge, and are exact at equal values."""

from functools import partial
from typing import Any

import numpy as np

from tilewise import linalg
from tilewise.api.asarray import asarray
from tilewise.arrays.array import Array
from tilewise.autodiff.guard import no_derivative
from tilewise.autodiff.matrices import Found, Given, Matrix, Pull, over, rounding, total, where
from tilewise.compute.scope import overridden


def _inv(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
    y, by_y = (Matrix(x[0], a.batch, a.columns) for x in (results, gradients))
    return {"a": (-1 * (y.H @ by_y @ y.H)).array}


def _analytic(
    name: str, a: Matrix, given: Given, results: list[Array], gradients: list[Any]
) -> Found:
    """The function of ``[[A, E], [0, A]]`` has its derivative along ``E`` in the corner."""
    if results[0].dtype.kind == "c" and a.array.dtype.kind != "c":
        raise no_derivative("sqrtm of a matrix with a negative eigenvalue")
    by_y, batch = Matrix(gradients[0], a.batch, a.rows), a.names("b")
    # A corner of another size than the diagonal would be lost to rounding, or swamp it.
    with overridden({"tape": None}):
        sizes = [abs(x.elements).max(a.names("rc")).evaluate(batch)[batch] for x in (a, by_y)]
        scale = where((sizes[0] > 0) & (sizes[1] > 0), sizes[0] / sizes[1], 1).evaluate(batch)
    dtype, device = scale.dtype, a.array.device
    unit, corner = (
        asarray(np.eye(2, k=k, dtype=dtype), device=device, distribution="replicated")["p,q"]
        for k in (0, 1)
    )
    names = [*batch, "p", *a.names("r"), "q", *a.names("c")]
    doubled = (unit * a.elements + corner * scale[batch] * by_y.H.elements).evaluate(names)
    found = getattr(linalg, name)(doubled, **Matrix(doubled, a.batch, a.rows + 1).sides)
    return {"a": a.of(corner * found[names] / scale[batch]).H.stored()}


def by_pseudo_inverse(a: Matrix, y: Matrix, by_y: Matrix, is_cut: bool) -> Matrix:
    """At constant rank. It ``is_cut`` if values above rounding may have been left out."""
    if not is_cut:
        left, right = by_y.H @ y @ y.H, y.H @ y @ by_y.H
        inside = y.H @ by_y @ y.H + a @ (y @ left) + right @ y @ a
        return left + right - inside
    u, s, v = _singular(a)
    counts = (seen := v.H @ y @ u).diagonal().real * s > 0.5
    f = where(counts, 1 / where(counts, s, 1), 0)
    rise = (a.along(f, "c") - a.along(f, "r")) * over(
        a.along(s, "c") - a.along(s, "r"), rounding(a, s)
    )
    both = a.along(f, "r") * a.along(f, "c")
    return _of_values(u, s, v, f, seen.of(where(both > 0, -both, rise)), by_y.H)


def _pinv(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
    y, by_y = (Matrix(x[0], a.batch, a.columns) for x in (results, gradients))
    return {"a": by_pseudo_inverse(a, y, by_y, bool(given["atol"] or given["rtol"])).stored()}


def _polar(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
    is_left = given["side"] == "left"
    w, terms = Matrix(results[0], a.batch, a.rows), []
    by_w = [] if gradients[0] is None else [Matrix(gradients[0], a.batch, a.rows)]
    if gradients[1] is not None:
        by_p = Matrix(gradients[1], a.batch, a.rows if is_left else a.columns)
        terms.append(by_p @ w if is_left else w @ by_p)
        by_w.append(by_p.H @ a if is_left else a @ by_p.H)
    u, s, v = _singular(a)
    ones = (s == s).astype(s.dtype)
    return {"a": total([*terms, _of_values(u, s, v, ones, None, total(by_w))]).array}


def _null_space(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
    if (given["rcond"] or 0) > np.finfo(a.array.dtype).eps ** 0.5:
        raise no_derivative("null_space with so large an rcond")
    basis, by_basis = (Matrix(x[0], a.batch, a.columns) for x in (results, gradients))
    y = Matrix(linalg.pinv(a.array, rtol=given["rcond"], **a.sides), a.batch, a.columns)
    return {"a": (-1 * (y.H @ by_basis @ basis.H)).array}


def _singular(a: Matrix) -> tuple[Matrix, Array, Matrix]:
    u, s, vh = linalg.svd(a.array, False, **a.sides)
    return Matrix(u, a.batch, a.rows), s, Matrix(vh, a.batch, 1).H


def _of_values(
    u: Matrix, s: Array, v: Matrix, f: Array, slopes: Matrix | None, by_y: Matrix
) -> Matrix:
    """For ``U·f(s)·Vᴴ``, from the values of ``f`` and its divided differences."""
    limit, left, right = rounding(u, s), by_y @ v, u.H @ by_y
    inside = u.H @ left
    ratios = (u.along(f, "r") * over(u.along(s, "r"), limit)).evaluate(inside.names("br"))
    row, column = u.along(ratios, "r"), u.along(ratios, "c")
    turns = (u.along(f, "r") + u.along(f, "c")) * over(u.along(s, "r") + u.along(s, "c"), limit)
    core = (inside.elements - inside.H.elements) * turns / 2 - inside.elements * (row + column)
    if slopes is not None:
        core = core + (inside.elements + inside.H.elements) * slopes.elements / 2
    left = left.of(left.elements * column) + u @ inside.of(core)
    return left @ v.H + u @ right.of(right.elements * row)


PULLS: dict[str, Pull] = {
    "inv": _inv,
    "expm": partial(_analytic, "expm"),
    "sqrtm": partial(_analytic, "sqrtm"),
    "pinv": _pinv,
    "polar": _polar,
    "null_space": _null_space,
}
