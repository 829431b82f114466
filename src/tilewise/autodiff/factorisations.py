"""The derivatives of factorisations and systems, written with arrays so that they have their own.

Where two values are equal to rounding, the rotation between their vectors counts as gauge, and is
left out. A truncation is differentiated exactly, with the part that it discarded.
"""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

from tilewise import linalg
from tilewise.api.numpy_like import namespace as xp
from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression
from tilewise.arrays.live import view_on
from tilewise.autodiff.guard import no_derivative
from tilewise.autodiff.matrices import Matrix
from tilewise.compute.scope import overridden
from tilewise.linalg._fermions import as_operator, signed
from tilewise.linalg._kinds import right_side_of
from tilewise.linalg._matrix import Matrix as Split
from tilewise.runtime.tensor import Tensor, allocate_like
from tilewise.structure.layout import Layout, packed_layout
from tilewise.structure.views import Transposed
from tilewise.tensors.stores import overwrite

_Given: TypeAlias = dict[str, Any]
_Found: TypeAlias = dict[str, Array]
_where: Any = np.where


def _svd(a: Matrix, given: _Given, results: list[Array], gradients: list[Any]) -> _Found:
    if not given["compute_uv"]:
        given.update(compute_uv=True, full_matrices=False)
        results = list(linalg.svd(**given))
        gradients = [None, gradients[0], None]
    if given["method"] != "exact":
        raise no_derivative("a randomized svd")
    s, by_s, count = results[1], gradients[1], results[1].shape[-1]
    u, by_u = _leading(Matrix(results[0], a.batch, a.rows), gradients[0], count)
    v, by_v = _leading(Matrix(results[2], a.batch, 1).H, gradients[2], count)
    terms = [] if by_s is None else [u.times(by_s) @ v.H]
    if by_u is None and by_v is None:
        return {"a": terms[0].array}
    by_u, by_v = by_u or 0 * u, by_v or 0 * v
    left, right, limit = u.H @ by_u, v.H @ by_v, _rounding(a, s)
    row, column = a.along(s, "r"), a.along(s, "c")
    turn_u, turn_v = (x.elements - x.H.elements for x in (left, right))
    core = (turn_u + turn_v) * _over(2 * (column - row), limit)
    core = left.of(core + (turn_u - turn_v) * _over(2 * (column + row), limit))
    # What leaves the span of the vectors, first as if all other values were zero.
    out_u, out_v = by_u - u @ left, by_v - v @ right
    x, y = (z.of(z.elements * _over(column, limit)) for z in (out_u, out_v))
    if given["max_rank"] is not None or given["max_discarded"] is not None:
        all_u, all_s, all_vh = linalg.svd(a.array, False, **a.sides)
        every_u, every_v = Matrix(all_u, a.batch, a.rows), Matrix(all_vh, a.batch, 1).H
        p, q, other = every_u.H @ out_u, every_v.H @ out_v, a.along(all_s, "r")
        weight = other * _over(column - other, limit) * _over(column + other, limit)
        ratio = other * _over(column, limit)
        more_x = every_u @ p.of((p.elements * ratio + q.elements) * weight)
        more_y = every_v @ q.of((q.elements * ratio + p.elements) * weight)
        x, y = x + more_x - u @ (u.H @ more_x), y + more_y - v @ (v.H @ more_y)
    return {"a": _total([*terms, (u @ core + x) @ v.H, u @ y.H])}


def _eigh(a: Matrix, given: _Given, results: list[Array], gradients: list[Any]) -> _Found:
    if given["b"] is not None:
        raise no_derivative("eigh of a pair of matrices")
    if given.pop("eigvals_only"):
        results, gradients = (
            list(linalg.eigh(**given)),
            [*gradients, None],
        )
    w, v = results[0], Matrix(results[1], a.batch, a.rows)
    terms = [] if gradients[0] is None else [v.times(gradients[0])]
    if gradients[1] is not None:
        by_v, limit = Matrix(gradients[1], a.batch, a.rows), _rounding(a, w)
        inside, column = v.H @ by_v, a.along(w, "c")
        turn = inside.elements - inside.H.elements
        terms.append(v @ inside.of(turn * _over(2 * (column - a.along(w, "r")), limit)))
        if w.shape[-1] < a.shape[0]:
            reading = {name: given[name] for name in ("lower", "check_hermitian")}
            all_w, all_v = linalg.eigh(a.array, **a.sides, **reading)
            every, limit = Matrix(all_v, a.batch, a.rows), _rounding(a, all_w)
            out = every.H @ (by_v - v @ inside)
            more = every @ out.of(out.elements * _over(column - a.along(all_w, "r"), limit))
            terms.append(more - v @ (v.H @ more))
    return {"a": _hermitian(reduce(operator.add, terms) @ v.H, given)}


def _qr(name: str, a: Matrix, given: _Given, results: list[Array], gradients: list[Any]) -> _Found:
    if len(results) == 1:
        mode = "full" if _is_plain(given) or given["mode"] == "full" else "economic"
        results = list(getattr(linalg, name)(**given | {"mode": mode}))
        gradients = [None, *gradients] if name == "qr" else [*gradients, None]
    count = min(a.shape)
    first, second = Matrix(results[0], a.batch, a.rows), Matrix(results[1], a.batch, 1).T
    (basis, by_q), (triangle, by_r) = [(first, gradients[0]), (second, gradients[1])][
        :: 1 if name == "qr" else -1
    ]
    a = a if name == "qr" else a.T
    q, by_q = _leading(basis, by_q, count)
    r, by_r = (x and x.T for x in _leading(triangle, by_r, count, is_free=False))
    by_q, by_r = by_q or 0 * q, by_r or 0 * r
    # R = Qᴴ·A, and Q follows from the columns in which the rows of R begin.
    inside = q.H @ by_q
    whole = inside + r @ by_r.H
    turn = (whole - whole.H).lower(0.5)
    lateness = r.of(_where(r.elements != 0, r.shape[1] - r.positions("c"), 0))
    start = lateness.elements.max([f"c{n}" for n in range(r.columns)])
    pivots = r.of((lateness.elements == start) & (lateness.elements > 0))
    pivots = r.of(pivots.elements.astype(r.array.dtype))
    solved = (r @ pivots.H).solve((by_q + q @ (turn - inside)).H, lower=False)
    gradient = q @ by_r + solved.H @ pivots
    return {"a": (gradient if name == "qr" else gradient.T).stored()}


def _cholesky(a: Matrix, given: _Given, results: list[Array], gradients: list[Any]) -> _Found:
    low, by_low = (Matrix(x[0], a.batch, a.rows) for x in (results, gradients))
    low, by_low = (low, by_low) if given["lower"] else (low.H, by_low.H)
    half = low.H.solve((low.H @ by_low).lower(0.5), lower=False)
    return {"a": _hermitian(low.H.solve(half.H, lower=False), given)}


def _inv(a: Matrix, given: _Given, results: list[Array], gradients: list[Any]) -> _Found:
    y, by_y = (Matrix(x[0], a.batch, a.columns) for x in (results, gradients))
    return {"a": (-1 * (y.H @ by_y @ y.H)).array}


def _solve(a: Matrix, given: _Given, results: list[Array], gradients: list[Any]) -> _Found:
    asked: Any = given["trans" if "trans" in given else "transposed"]
    turn = "NTC".index(asked) if isinstance(asked, str) else int(asked)
    system = (a, a.T, a.H)[turn]
    x, by_x = (Matrix(z[0], a.batch, system.columns) for z in (results, gradients))
    is_triangular, is_unit = "trans" in given, bool(given.get("unit_diagonal"))
    if is_triangular:
        kept = {"lower": given["lower"] == bool(turn), "unit_diagonal": is_unit, **system.H.sides}
        found = linalg.solve_triangular(system.H.stored(), by_x.array, **kept)
        by_b = Matrix(found, a.batch, system.rows)
    else:
        by_b = system.H.solve(by_x)
    by_a = -1 * (by_b @ x.H)
    by_a = (by_a, by_a.T, by_a.H)[turn]
    if is_triangular:
        by_a = by_a.lower(1 - is_unit) if given["lower"] else by_a.T.lower(1 - is_unit).T
    return {"a": by_a.stored(), "b": _unbroadcast(by_b.array, given["b"].shape)}


def _determinant(a: Matrix, given: _Given, results: list[Array], gradients: list[Any]) -> _Found:
    weights = [] if gradients[0] is None else [gradients[0] * results[0].conj()]
    if len(results) == 2:  # the phase, and the logarithm of the size
        weights = [(x - x.conj()) / 2 for x in weights] + [
            x for x in gradients[1:] if x is not None
        ]
    inverse = Matrix(linalg.inv(a.array, **a.sides), a.batch, a.columns).H
    weight = reduce(operator.add, weights)[[f"b{n}" for n in range(a.batch)]]
    return {"a": inverse.of(inverse.elements * weight).array}


def _is_plain(given: _Given) -> bool:
    return given["rows"] is None and given["columns"] is None and given["a"].rule is None


def _total(terms: list[Matrix]) -> Array:
    return terms[0].of(reduce(operator.add, [x.elements for x in terms])).array


def _rounding(a: Matrix, values: Array) -> Expression:
    """The gap under which two values count as equal."""
    eps = float(np.finfo(values.dtype).eps) ** 0.8
    largest = linalg.vector_norm(values, axis=-1, ord=np.inf)
    return (eps * largest)._indexed(tuple(f"b{n}" for n in range(a.batch)))  # type: ignore[no-any-return]


def _over(x: Expression, limit: Expression) -> Expression:
    """``1 / x``, or 0 if that is rounding. No branch is infinite, or the next order would be."""
    is_gap = abs(x) > limit
    return _where(is_gap, 1 / _where(is_gap, x, 1), 0)  # type: ignore[no-any-return]


def _leading(x: Matrix, gradient: Array | None, count: int, is_free: bool = True) -> Any:
    """The first columns and their gradient. Others only complete a basis, if they are free."""
    by_x = (
        None if gradient is None else Matrix(gradient, x.batch, x.rows, x.is_turned, x.is_conjugate)
    )
    axis = x.batch if x.is_turned else x.array.ndim - 1
    if x.array.shape[axis] <= count:
        return x, by_x

    def cut(whole: Matrix, columns: slice) -> Matrix:
        part = whole.array[(*[slice(None)] * axis, columns)]
        return Matrix(part, x.batch, x.rows, x.is_turned, x.is_conjugate)

    if is_free and by_x is not None and xp.any(cut(by_x, slice(count, None)).array):
        raise no_derivative("a vector that only completes the basis of a full svd or qr")
    return cut(x, slice(count)), by_x and cut(by_x, slice(count))


def _hermitian(x: Matrix, given: _Given) -> Array:
    """The gradient by a Hermitian matrix, or by the one triangle that stood for it."""
    if given["check_hermitian"]:
        return x.of(0.5 * (x.elements + x.H.elements)).array
    both = x + x.H
    return (both.lower(0.5) if given["lower"] else both.T.lower(0.5).T).stored()


def _unbroadcast(x: Array, shape: tuple[int, ...]) -> Array:
    if x.shape == shape:
        return x
    x = xp.sum(x, tuple(range(x.ndim - len(shape))))
    return xp.sum(x, tuple(n for n, extent in enumerate(shape) if extent == 1), keepdims=True)


def _with_rule(values: Tensor, layout: Layout) -> Tensor:
    overwrite(result := allocate_like(values, layout, values.dtype), values)
    return result


def _of_arrays(
    name: str,
    pull: Callable[..., _Found],
    given: _Given,
    results: list[Array],
    gradients: list[Any],
) -> _Found:
    """A function of fermionic arrays is that of their elements, with signs before and after."""
    sides = given["rows"], given["columns"]
    is_graded = given.pop("graded") and given["a"]._structure.is_graded

    def with_signs(arrays: _Given) -> _Given:
        if not is_graded:
            return arrays
        splits = [Split.of(arrays["a"], "a", *sides)]
        splits = [splits[0].transposed()] if given.get("transposed") else splits
        splits += [right_side_of(splits[0], arrays["b"], False)] if name == "solve" else []
        turned = zip("ab", signed(name, splits), strict=False)
        return arrays | {key: holding(x.tensor) for key, x in turned}

    given = with_signs(given)
    split = Split.of(given["a"], "a", *sides)
    order = (*split.outer, *split.order)
    a = Matrix(view_on(given["a"], Transposed(order)), len(split.outer), split.split)
    if is_graded and name == "inv":
        with overridden({"graded": True}):
            results, gradients = ([as_operator(x[0], a.columns)] for x in (results, gradients))
    found = pull(a, given, results, gradients)
    found["a"] = view_on(found["a"], Transposed(tuple(np.argsort(order).tolist())))
    if is_graded:
        layouts = {key: packed_layout(given[key]._contents().layout) for key in found}
        found = {key: holding(_with_rule(x._contents(), layouts[key])) for key, x in found.items()}
    return with_signs(found)


_OF_MATRICES: dict[str, Callable[..., _Found]] = {
    "svd": _svd,
    "eigh": _eigh,
    "qr": partial(_qr, "qr"),
    "lq": partial(_qr, "lq"),
    "cholesky": _cholesky,
    "inv": _inv,
    **dict.fromkeys(("solve", "solve_triangular"), _solve),
    **dict.fromkeys(("det", "slogdet"), _determinant),
}
PULLBACKS = {name: partial(_of_arrays, name, pull) for name, pull in _OF_MATRICES.items()}
