"""What ``tw.jit`` promises of arguments, results, the function's surroundings and its errors."""

import pickle
import threading
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw

RNG = np.random.default_rng(0)
X, Y, Z = RNG.normal(size=(3, 5, 5))


def counted(function, **keywords):
    """The jitted function, and a list that grows with each trace."""
    traces = []

    def traced(*args, **named):
        traces.append(1)
        return function(*args, **named)

    return tw.jit(traced, **keywords), traces


def same(found, expected):
    assert_allclose(found.to_numpy(), expected, rtol=1e-12, atol=1e-13)


def test_numbers_and_values_change_without_a_new_trace(device):
    fast, traces = counted(lambda a, b, x, n: (x / 2) * a @ b + b * n - a["i,j"].dot(b["i,j"]))
    with tw.options(device=device):
        for a, b, x, n in [(X, Y, 0.5, 2), (Z, X, -3.0, 7), (X, Z, 0.0, 0)]:
            same(fast(tw.asarray(a), tw.asarray(b), x, n), x / 2 * a @ b + b * n - np.vdot(a, b))
    assert len(traces) == 1


def test_every_call_gives_the_same_bits_in_memory_of_its_own():
    fast, A = tw.jit(lambda a: (a @ a + a.T @ a, a @ a + a.T @ a, a.copy())), tw.asarray(X)
    first, second = fast(A), fast(A)
    assert_array_equal(first[0].to_numpy(), second[0].to_numpy())
    for result in (first[0], first[2]):
        result[...] = 0
    same(first[1], X @ X + X.T @ X)
    same(second[0], X @ X + X.T @ X)
    same(A, X)


def test_reductions_come_back_as_the_numbers_that_they_are():
    A = tw.asarray(X.astype("f4") * 1e-30)
    norm, scaled, total = tw.jit(lambda a: (n := a["i,j"].norm(), a / n, a["i,j"].sum()))(A)
    assert (type(norm), type(total), scaled.dtype) == (float, float, np.float32)
    assert norm == A["i,j"].norm()


@dataclass(frozen=True)
class Model:
    weights: dict
    rate: float
    name: str = "a"


class Pair(NamedTuple):
    left: tw.Array
    right: list


def test_arrays_come_and_go_in_containers():
    fast, traces = counted(
        lambda m, p: Model({"w": m.weights["w"] * m.rate + p.left, "b": p.right[0]}, m.rate / 2)
    )
    A, B = tw.asarray(X), tw.asarray(Y)
    for rate in (1.0, 3.0):
        found = fast(Model({"w": A}, rate), Pair(tw.asarray(Z), [B]))
        same(found.weights["w"], X * rate + Z)
        assert found.weights["b"] is B and found.rate == rate / 2 and found.name == "a"
    assert len(traces) == 1


def test_other_arguments_are_compared_by_value():
    fast, traces = counted(lambda a, o, how: a[o, o].T * 2 if how == "T" else a[o, o] * 2)
    for o, how in [(slice(2), "T"), (slice(1, 4), "T"), (slice(2), "N"), (slice(2), "T")]:
        same(fast(tw.asarray(X), o, how=how), 2 * (X.T if how == "T" else X)[o, o])
    assert len(traces) == 3
    with pytest.raises(TypeError, match="cannot hash a bytearray"):
        fast(tw.asarray(X), slice(2), bytearray())


def test_static_numbers_can_steer_the_function():
    @tw.jit(static_argnames="n")
    def power(a, n):
        result = a
        for _ in range(n - 1):
            result = result @ a
        return result

    same(power(tw.asarray(X), 3), X @ X @ X)
    same(power(tw.asarray(X), n=2), X @ X)
    with pytest.raises(tw.InvalidError, match="no such parameter"):
        tw.jit(lambda a: a, static_argnames=["m"])


@pytest.mark.one_process("it hands an array to NumPy or pickle, which never gather one")
@pytest.mark.parametrize(
    "function",
    [
        lambda a, x: a if x > 0 else -a,
        lambda a, x: a if a["i,j"].norm() > 1 else -a,
        lambda a, x: a * float(a.sum()),
        lambda a, x: a.to_numpy(),
        lambda a, x: np.asarray(a),
    ],
)
def test_branching_on_a_traced_value_points_at_the_line(function):
    line = function.__code__.co_firstlineno
    with pytest.raises(tw.InvalidError, match=rf"test_jit.py:{line}: lambda a, x"):
        tw.jit(function)(tw.asarray(X), 1.0)
    assert type(vars(tw.Array)["_value"]).__name__ == "member_descriptor"


def test_a_closed_over_array_is_read_at_each_call():
    W = tw.asarray(Y)
    view = W[1:]
    fast, traces = counted(lambda a: (a @ W.copy(), 2 * view, tw.linalg.inv(W)))
    for values in (Y, Z):
        W[...] = values
        for found, expected in zip(
            fast(tw.asarray(X)), (X @ values, 2 * values[1:], np.linalg.inv(values)), strict=True
        ):
            same(found, expected)
    assert len(traces) == 1


def test_names_that_get_other_values_are_followed():
    class Holder:
        def apply(self, a):
            return a @ self.w * scale + host

    holder, scale, host = Holder(), 2.0, Z.copy()
    fast, traces = counted(holder.apply)
    for values in (Y, Z):
        holder.w = tw.asarray(values)
        same(fast(tw.asarray(X)), X @ values * 2 + Z)
    assert len(traces) == 1
    scale = 3.0
    same(fast(tw.asarray(X)), X @ Z * 3 + Z)
    host += 1
    same(fast(tw.asarray(X)), X @ Z * 3 + Z + 1)
    holder.w = tw.asarray(Y[:, :1])
    same(fast(tw.asarray(X)), X @ Y[:, :1] * 3 + Z + 1)


def test_writes_reach_arguments_views_and_closed_over_arrays(device):
    def step(a, rows, out):
        a["i,j"] += total["j,i"]
        rows[0] = a[1]
        total[:, :2] *= 2
        out["i"] = a["i,i"].keep("i")

    with tw.options(device=device):
        A, B, total, (a, b, t) = (
            tw.asarray(X),
            tw.asarray(Y),
            tw.asarray(Z),
            map(np.copy, (X, Y, Z)),
        )
    fast = tw.jit(step)
    for _ in range(2):
        fast(A, B[2:], out := tw.Array())
        a += t.T
        b[2] = a[1]
        t[:, :2] *= 2
        for pair in [(A, a), (B, b), (total, t), (out, a.diagonal())]:
            same(*pair)


def test_numpy_arguments_are_read_and_written():
    def double(a, b):
        b *= 2
        return tw.einsum("ij,jk", a[1:], b)

    fast, y = tw.jit(double), np.asfortranarray(Y)
    for times in (2, 4):
        same(fast(X * times, y), times**2 * X[1:] @ Y)
        assert_array_equal(y, times * Y)


def test_arguments_that_overlap_a_written_one_run_as_they_are():
    def shift(a, b):
        a += 1
        return b * 2

    fast, A = tw.jit(shift), tw.asarray(X)
    same(fast(A, A), 2 * (X + 1))
    same(fast(A[1:], tw.asarray(Y)[:-1]), 2 * Y[:-1])
    with pytest.warns(RuntimeWarning, match="shares memory"):
        found = fast(A[1:], A[:-1])
    same(found, 2 * (X + np.c_[[1, 3, 3, 3, 3]])[:-1])


def test_a_failure_leaves_the_arguments_as_they_were():
    def function(a):
        a += 1
        return tw.linalg.cholesky(a)

    fast, A = tw.jit(function), tw.asarray(-np.eye(3))
    fast(tw.asarray(np.eye(3)))
    with pytest.raises(tw.linalg.LinAlgError):
        fast(A)
    same(A, -np.eye(3))


def test_truncation_cuts_the_program_and_may_change_its_shapes():
    def project(a):
        U, s, Vh = found = tw.linalg.svd(a + a, max_discarded=1e-16)
        return (U * s) @ Vh / len(s), found.discarded

    fast, traces = counted(project)
    for rank in (2, 2, 3, 2, 3):
        a = RNG.normal(size=(5, rank)) @ RNG.normal(size=(rank, 5))
        found, discarded = fast(tw.asarray(a))
        same(found, 2 * a / rank)
        assert discarded < 1e-20
    assert len(traces) == 2


def test_unseeded_numbers_are_drawn_on_each_call():
    fast = tw.jit(lambda a: (a + tw.random(3), a + tw.random(3), tw.random.normal(size=3, seed=1)))
    first, second = fast(tw.zeros(3)), fast(tw.zeros(3))
    assert len({x.to_numpy().tobytes() for x in (*first[:2], *second[:2])}) == 4
    same(second[2], tw.random.normal(size=3, seed=1).to_numpy())


def test_an_array_that_the_function_stores_gets_its_values():
    cache, state = {}, {"w": tw.asarray(Y)}

    def lazily(a):
        if "w" not in cache:
            cache["w"] = tw.asarray(Y) * 2
        return a @ cache["w"]

    def update(a):
        state["w"] = state["w"] + a

    (fast, traces), update = counted(lazily), tw.jit(update)
    for times in (1, 2, 3):
        same(fast(tw.asarray(X * times)), 2 * times * X @ Y)
        update(tw.asarray(X))
        same(state["w"], Y + times * X)
    assert len(traces) == 2


def test_what_no_program_can_repeat_runs_as_it_is():
    def replace(arrays):
        arrays[0] = arrays[0] * 2

    arrays = [tw.asarray(X)]
    with pytest.warns(RuntimeWarning, match="changes a list"):
        tw.jit(replace)(arrays)
    same(arrays[0], 2 * X)
    with pytest.warns(RuntimeWarning, match="calls foreach with a function"):
        same(tw.jit(lambda a: tw.foreach(lambda tile: tile + 1, a))(tw.asarray(X)), X + 1)


def test_a_threshold_is_heeded():
    A = tw.asarray(np.diag([1, 1e-9]), tiles=1, sparse=True)
    with tw.options(threshold=1e-6):
        found = tw.jit(lambda a: a @ a)(A)
    assert found.stored_tiles == 1 and found.screening_error > 0


def test_repeated_and_unused_statements_are_left_out():
    def function(a, b):
        unused = a @ a  # noqa: F841
        return tw.exp(tw.einsum("ik,kj->ij", a, b)) * tw.sin(tw.einsum("rq,pr->pq", b, a))

    A, B = tw.asarray(X), tw.asarray(Y)
    same(tw.jit(function)(A, B), np.exp(X @ Y) * np.sin(X @ Y))
    found = tw.jit(function).explain(A, B)
    assert 2 * 5**3 <= found.flops < 2 * 2 * 5**3 and "return" in found


class Layer:
    def __init__(self, w):
        self.w = tw.asarray(w)

    @tw.jit
    def apply(self, a):
        return twice(a) @ self.w


@tw.jit
def twice(a):
    return 2 * a


def test_methods_nesting_and_pickling():
    for w in (Y, Z):
        same(Layer(w).apply(tw.asarray(X)), 2 * X @ w)
    assert Layer(Y).apply.explain(tw.asarray(X)).flops >= 250
    assert pickle.loads(pickle.dumps(twice)) is twice


def test_other_threads_work_plainly_during_a_trace():
    W, seen = tw.asarray(Y), []

    def function(a):
        other = threading.Thread(target=lambda: seen.append((W @ W).to_numpy()))
        other.start()
        other.join()
        return a @ W

    same(tw.jit(function)(tw.asarray(X)), X @ Y)
    assert_allclose(seen[0], Y @ Y)


def test_a_cancelled_program_stops_and_a_profile_sees_its_kernels():
    fast, A, token = tw.jit(lambda a: tw.exp(a @ a)), tw.asarray(X), tw.compute.CancelToken()
    fast(A)
    with tw.profile() as profile:
        fast(A)
    assert "a program of" in str(profile)
    token.cancel()
    with tw.options(cancel=token), pytest.raises(tw.CancelledError):
        fast(A)
