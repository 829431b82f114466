"""The derivatives of factorisations and systems, written with arrays so that they have their own.

Where two values are equal to rounding, the rotation between their vectors counts as gauge, and is
left out. A truncation is differentiated exactly, with the part that it discarded.
"""

import operator
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewise import linalg
from tilewise.api.numpy_like import namespace as xp
from tilewise.arrays.array import Array, holding
from tilewise.arrays.calls import guarded
from tilewise.arrays.live import view_on
from tilewise.autodiff.guard import no_derivative
from tilewise.autodiff.matrices import Found, Given, Matrix, Pull, over, rounding, total, where
from tilewise.autodiff.matrix_functions import PULLS, by_pseudo_inverse
from tilewise.compute.scope import overridden
from tilewise.linalg._fermions import as_operator, signed
from tilewise.linalg._kinds import right_side_of
from tilewise.linalg._matrix import Matrix as Split
from tilewise.runtime.tensor import Tensor, allocate_like
from tilewise.structure.layout import Layout, packed_layout
from tilewise.structure.views import Transposed
from tilewise.tensors.stores import overwrite


def _svd(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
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
    left, right, limit = u.H @ by_u, v.H @ by_v, rounding(a, s)
    row, column = a.along(s, "r"), a.along(s, "c")
    turn_u, turn_v = (x.elements - x.H.elements for x in (left, right))
    core = (turn_u + turn_v) * over(2 * (column - row), limit)
    core = left.of(core + (turn_u - turn_v) * over(2 * (column + row), limit))
    # What leaves the span of the vectors, first as if all other values were zero.
    out_u, out_v = by_u - u @ left, by_v - v @ right
    x, y = (z.of(z.elements * over(column, limit)) for z in (out_u, out_v))
    if given["max_rank"] is not None or given["max_discarded"] is not None:
        all_u, all_s, all_vh = linalg.svd(a.array, False, **a.sides)
        every_u, every_v = Matrix(all_u, a.batch, a.rows), Matrix(all_vh, a.batch, 1).H
        p, q, other = every_u.H @ out_u, every_v.H @ out_v, a.along(all_s, "r")
        weight = other * over(column - other, limit) * over(column + other, limit)
        ratio = other * over(column, limit)
        more_x = every_u @ p.of((p.elements * ratio + q.elements) * weight)
        more_y = every_v @ q.of((q.elements * ratio + p.elements) * weight)
        x, y = x + more_x - u @ (u.H @ more_x), y + more_y - v @ (v.H @ more_y)
    return {"a": total([*terms, (u @ core + x) @ v.H, u @ y.H]).array}


def _eigh(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
    if given["b"] is not None and given["type"] != 1:
        raise no_derivative(f"eigh of type {given['type']}")
    if given.pop("eigvals_only"):
        results, gradients = list(linalg.eigh(**given)), [*gradients, None]
    w, v = results[0], Matrix(results[1], a.batch, a.rows)
    terms, of_metric = [] if gradients[0] is None else [v.times(gradients[0])], []
    if gradients[1] is not None:
        by_v, limit = Matrix(gradients[1], a.batch, a.rows), rounding(a, w)
        inside, column = v.H @ by_v, a.along(w, "c")
        turn = inside.elements - inside.H.elements
        terms.append(v @ inside.of(turn * over(2 * (column - a.along(w, "r")), limit)))
        of_metric = [] if given["b"] is None else [0.5 * (v @ inside)]
        if w.shape[-1] < a.shape[0]:
            reading = {name: given[name] for name in ("a", "b", "rows", "columns", "lower")}
            all_w, all_v = linalg.eigh(**reading, check_hermitian=given["check_hermitian"])
            every, limit = Matrix(all_v, a.batch, a.rows), rounding(a, all_w)
            dual = v if given["b"] is None else _metric(given) @ v
            out = every.H @ (by_v - dual @ inside)
            more = every @ out.of(out.elements * over(column - a.along(all_w, "r"), limit))
            terms.append(more - v @ (dual.H @ more))
    found = {"a": _hermitian((change := total(terms)) @ v.H, given)}
    if given["b"] is not None:
        found["b"] = _hermitian(-1 * total([change.times(w), *of_metric]) @ v.H, given)
    return found


def _metric(given: Given) -> Matrix:
    b = _as_matrix(given["b"], given)[0]
    if given["check_hermitian"]:
        return b
    half = (b if given["lower"] else b.H).lower(0.5)
    return half + half.H


def _eig(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
    """The left vectors are the right ones of the adjoint. The phase of each is gauge."""
    if given["b"] is not None:
        raise no_derivative("eig of a pair of matrices")
    sides = [side for side in ("left", "right") if given[side]]
    if not sides:
        with_vectors: Given = given | {"right": True}
        sides, results = ["right"], linalg.eig(**with_vectors)
    terms, by_w = [], gradients[0]
    for number, side in enumerate(sides, 1):
        v, by_v = Matrix(results[number], a.batch, a.rows), [*gradients, None][number]
        w, by_w = (x if x is None or side == "right" else x.conj() for x in (results[0], by_w))
        parts = [] if by_w is None else [v.times(by_w.conj()).H]
        if by_v is not None:
            inside = v.H @ Matrix(by_v, a.batch, a.rows)
            turn = inside - (v.H @ v).times(inside.diagonal().real)
            gaps = (a.along(w, "c") - a.along(w, "r")).conj()
            parts.append(turn.of(turn.elements * over(gaps, rounding(a, w))) @ v.H)
        if parts:
            term = v.H.solve(total(parts))
            terms.append(term if side == "right" else term.H)
        by_w = None
    return {"a": total(terms).stored()}


def _qr(name: str, a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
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
    lateness = r.of(where(r.elements != 0, r.shape[1] - r.positions("c"), 0))
    start = lateness.elements.max([f"c{n}" for n in range(r.columns)])
    pivots = r.of((lateness.elements == start) & (lateness.elements > 0))
    pivots = r.of(pivots.elements.astype(r.array.dtype))
    solved = (r @ pivots.H).solve((by_q + q @ (turn - inside)).H, lower=False)
    gradient = q @ by_r + solved.H @ pivots
    return {"a": (gradient if name == "qr" else gradient.T).stored()}


def _cholesky(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
    low, by_low = (Matrix(x[0], a.batch, a.rows) for x in (results, gradients))
    low, by_low = (low, by_low) if given["lower"] else (low.H, by_low.H)
    half = low.H.solve((low.H @ by_low).lower(0.5), lower=False)
    return {"a": _hermitian(low.H.solve(half.H, lower=False), given)}


def _solve(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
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


def _lstsq(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
    by_x, by_squares, by_s = gradients
    x = Matrix(results[0], a.batch, a.columns)
    shape = *a.array.shape[: a.batch + a.rows], *x.array.shape[a.batch + a.columns :]
    b = Matrix(xp.broadcast_to(given["b"], shape), a.batch, a.rows)
    by_x, by_a, by_b = [] if by_x is None else [Matrix(by_x, a.batch, a.columns)], [], []
    if by_squares is not None and by_squares.size:
        weights = 2 * by_squares[[*x.names("b"), *x.names("c")]]
        by_b.append(rest := b.of((b - a @ x).elements * weights))
        by_a.append(-1 * (rest @ x.H))
        by_x.append(-1 * (a.H @ rest))
    if by_x:
        y = Matrix(linalg.pinv(a.array, rtol=given["cond"], **a.sides), a.batch, a.columns)
        by_a.append(by_pseudo_inverse(a, y, total(by_x) @ b.H, bool(given["cond"])))
        by_b.append(y.H @ total(by_x))
    if by_s is not None:
        sides = {name: given[name] for name in ("rows", "columns")}
        u, _, vh = linalg.svd(given["a"], False, **sides)
        by_a.append(Matrix(u, a.batch, a.rows).times(by_s) @ Matrix(vh, a.batch, 1))
    found = {"a": total(by_a).stored()} if by_a else {}
    return found | ({"b": _unbroadcast(total(by_b).array, given["b"].shape)} if by_b else {})


def _determinant(a: Matrix, given: Given, results: list[Array], gradients: list[Any]) -> Found:
    weights = [] if gradients[0] is None else [gradients[0] * results[0].conj()]
    if len(results) == 2:  # the phase, and the logarithm of the size
        weights = [(x - x.conj()) / 2 for x in weights] + [
            x for x in gradients[1:] if x is not None
        ]
    inverse = Matrix(linalg.inv(a.array, **a.sides), a.batch, a.columns).H
    weight = reduce(operator.add, weights)[[f"b{n}" for n in range(a.batch)]]
    return {"a": inverse.of(inverse.elements * weight).array}


def _is_plain(given: Given) -> bool:
    return given["rows"] is None and given["columns"] is None and given["a"].rule is None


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

    if is_free and by_x is not None:
        with overridden({"tape": None}):
            _refuse_if_used(xp.any(cut(by_x, slice(count, None)).array))
    return cut(x, slice(count)), by_x and cut(by_x, slice(count))


@guarded  # so that under ``tw.jit`` it is a step of each replay
def _refuse_if_used(is_used: Array) -> None:
    if is_used:
        raise no_derivative("a vector that only completes the basis of a full svd or qr")


def _hermitian(x: Matrix, given: Given) -> Array:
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


def _as_matrix(array: Array, given: Given) -> tuple[Matrix, Transposed]:
    """As the call split it; and the view that gives a gradient the array's order of axes."""
    split = Split.of(array, "a", given["rows"], given["columns"])
    order = (*split.outer, *split.order)
    matrix = Matrix(view_on(array, Transposed(order)), len(split.outer), split.split)
    return matrix, Transposed(tuple(np.argsort(order).tolist()))


def _of_arrays(
    name: str,
    pull: Pull,
    given: Given,
    results: list[Array],
    gradients: list[Any],
) -> Found:
    """A function of fermionic arrays is that of their elements, with signs before and after."""
    sides = given["rows"], given["columns"]
    is_graded = given.pop("graded") and given["a"]._structure.is_graded

    def with_signs(arrays: Given) -> Given:
        if not is_graded:
            return arrays
        splits = [Split.of(arrays["a"], "a", *sides)]
        splits = [splits[0].transposed()] if given.get("transposed") else splits
        splits += [right_side_of(splits[0], arrays["b"], False)] if name == "solve" else []
        if name == "eigh" and arrays.get("b") is not None:
            splits.append(Split.of(arrays["b"], "b", *sides))
        turned = zip("ab", signed(name, splits), strict=False)
        return arrays | {key: holding(x.tensor) for key, x in turned}

    given = with_signs(given)
    a, back = _as_matrix(given["a"], given)
    if is_graded and name in ("inv", "pinv", "expm", "sqrtm"):
        rows = a.columns if name.endswith("inv") else a.rows
        with overridden({"graded": True}):
            results, gradients = ([as_operator(x[0], rows)] for x in (results, gradients))
    found = pull(a, given, results, gradients)
    found |= {key: view_on(x, back) for key, x in found.items() if key == "a" or name == "eigh"}
    if is_graded:
        layouts = {key: packed_layout(given[key]._contents().layout) for key in found}
        found = {key: holding(_with_rule(x._contents(), layouts[key])) for key, x in found.items()}
    return with_signs(found)


_OF_MATRICES: dict[str, Pull] = {
    "svd": _svd,
    "eigh": _eigh,
    "qr": partial(_qr, "qr"),
    "lq": partial(_qr, "lq"),
    "cholesky": _cholesky,
    "eig": _eig,
    "lstsq": _lstsq,
    **PULLS,
    **dict.fromkeys(("solve", "solve_triangular"), _solve),
    **dict.fromkeys(("det", "slogdet"), _determinant),
}
PULLBACKS = {name: partial(_of_arrays, name, pull) for name, pull in _OF_MATRICES.items()}
