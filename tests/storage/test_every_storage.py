"""What must hold whatever the storage: types, screening, explanations and interrupted writes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from tilewise.compute import CancelToken

KINDS = {
    "dense": lambda x: tw.asarray(x, tiles=2),
    "tiles": lambda x: tw.asarray(x, tiles=2, sparse=True),
    "diagonal": lambda x: tw.diagonal_array(np.diag(x), tiles=2),
    "symmetric": lambda x: tw.asarray(x, tiles=2, symmetric=(0, 1)),
    "compressed": tw.sparse.asarray,
    "generated": lambda x: tw.generated(lambda *box: x[box], x.shape, x.dtype, tiles=2),
}
WRITABLE = [kind for kind in KINDS if kind != "generated"]


@pytest.mark.parametrize("kind", KINDS)
def test_sums_of_narrow_values_neither_wrap_nor_overflow(kind):
    make = KINDS[kind]
    assert make(np.eye(6, dtype="i1") * 100)["i,i"].sum() == 600
    H = make(np.eye(6, dtype="f2") * 200)
    assert (H["i,j"] * H["i,j"]).sum() == 240_000
    assert (2 * make(np.eye(6, dtype=bool))["i,i"]).sum() == 12


def test_a_product_has_numpys_type_for_its_brackets():
    f, n = np.ones(3, "f4"), np.ones(3, "i1")
    for text in ["f * (0.5 * n)", "f * 0.5 * n", "(f * n) * 0.5", "n / n * f", "n * (n / f)"]:
        found = eval(text, {"f": tw.asarray(f)["i"], "n": tw.asarray(n)["i"]}).evaluate("i")
        assert found.dtype == eval(text).dtype, text


@pytest.mark.parametrize("other", KINDS)
@pytest.mark.parametrize("kind", WRITABLE)
@pytest.mark.parametrize("through_view", [False, True])
def test_a_threshold_never_erases_the_targets_own_values(kind, other, through_view):
    small = np.eye(4) * 1e-5
    Y, Z = KINDS[kind](small), KINDS[other](np.zeros((4, 4)))
    target = Y.T if through_view else Y
    with tw.options(threshold=1e-3):
        target["i,j"] += Z["i,j"]
    assert_array_equal(Y.to_numpy(), small)


@pytest.mark.parametrize("kind", KINDS)
def test_explain_and_profile_show_the_users_formula(kind):
    x = np.diag([1.0, 2, 3, 4])
    A, B, C = KINDS[kind](x), tw.ones((4, 4)), tw.zeros((4, 4))
    expression = (A["i,k"] * B["k,j"]).symmetrize("i,j")
    formula = 'result["i,j"] = (x1["i,k"] * x2["k,j"]).symmetrize("i,j")'
    plan = expression.explain("i,j")
    assert plan.splitlines()[0] == formula and plan.flops and "storage lowered" in plan.stages
    assert tw.explain("ik,kj->ij", A, B, out=C).flops and not C.to_numpy().any()
    with tw.profile() as profile:
        C["i,j"] = expression
    assert [statement.text for statement in profile.statements] == [formula]


def test_explaining_calls_no_function_and_allocates_no_result():
    G = tw.generated(lambda *_: pytest.fail("it was called"), (10**5, 10**5), tiles=10**4)
    plan = G["i,k"].sum("k").explain("i")
    assert plan.flops >= 10**10 - 10**6


@pytest.mark.parametrize("kind", KINDS)
def test_a_divisor_causes_no_sum_in_a_reduction(kind):
    r, e = np.diag([1.0, -2, 3, 4]), np.array([1.0, 2, 4, 8])
    step = KINDS[kind](r)["i,a"] / tw.asarray(e)["a"]
    assert_allclose([step.norm(), abs(step).sum()], [np.linalg.norm(r / e), abs(r / e).sum()])
    assert_allclose(step.evaluate("i").to_numpy(), (r / e).sum(1))


def test_results_of_rank_0_behave_as_numbers():
    A = tw.asarray([1.0, 1.0, 4.0])
    for number in (A.sum(), A[2] + 2, A @ A / 3, tw.einsum("i->", A), A["i"].sum("i").evaluate("")):
        before = number
        number += 1
        assert (float(before), float(number)) == (6, 7) and before in {6}
    assert len(set(A)) == 2
    box = alias = tw.zeros(())
    box += 1
    assert float(alias) == 1


@pytest.mark.parametrize("copy", ["A.diagonal()", "A[0, 0]", "tw.diagonal(A)"])
def test_a_write_to_what_numpy_would_not_copy_is_refused(copy):
    with pytest.raises(tw.InvalidError, match="read-only"):
        eval(copy, {"A": tw.ones((2, 2)), "tw": tw})[...] = 0


class Countdown(CancelToken):
    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def check(self):
        self.steps -= 1
        if self.steps < 0:
            raise tw.CancelledError("stopped")


@pytest.mark.one_process("ranks finish a statement that they have begun to write")
@pytest.mark.parametrize("kind", ["dense", "tiles", "symmetric", "view"])
def test_a_stopped_statement_leaves_its_target_whole_as_it_was_or_unreadable(kind):
    x, outcomes = np.ones((4, 4)), set()
    with tw.options(device="reference"):
        A, B = tw.asarray(x), tw.asarray(2 * x)
        for steps in range(8):
            whole = KINDS.get(kind, KINDS["dense"])(x)
            C = whole.T if kind == "view" else whole
            try:
                with tw.options(cancel=Countdown(steps)):
                    C["i,j"] += A["i,k"] * A["j,k"] + B["i,k"] * B["j,k"]
            except tw.CancelledError:
                pass
            try:
                outcomes.add(*np.unique(whole.to_numpy()))
            except tw.InvalidError as error:
                assert "half written" in str(error)
                outcomes.add("unreadable")
                for read in (whole.sum, whole.copy, C["i,j"].norm, lambda: whole[0].to_numpy()):  # noqa: B023
                    with pytest.raises(tw.InvalidError, match="half written"):
                        read()
                whole[...] = A
                assert_array_equal(C.to_numpy(), x)
    # A symmetric target gets the packed sum of the products in a single pass.
    assert outcomes == ({1, 21} if kind == "symmetric" else {1, "unreadable", 21})


WITHOUT_ARGUMENTS = """all any argmax argmin argsort conj conjugate copy cumprod cumsum diagonal
flatten item max mean min nonzero prod ravel round sort squeeze std sum tolist trace transpose
var"""
METHODS = {
    **dict.fromkeys(WITHOUT_ARGUMENTS.split(), ()),
    **dict.fromkeys(["T", "mT", "real", "imag", "shape", "ndim", "size", "dtype", "itemsize"]),
    **{"astype": ("c8",), "clip": (0.5, 2), "dot": (np.ones(4),), "fill": (3,), "repeat": (2, 0)},
    **{"reshape": (2, 8), "swapaxes": (0, 1), "take": ([3, 0], 1), "searchsorted": (1,)},
}
# Those that NumPy lacks, with what they give for a matrix x.
OWN_METHODS = {
    "matvec": ((np.ones(4),), lambda x: x.sum(1)),
    "rmatvec": ((np.ones(4),), lambda x: x.sum(0)),
    "norm": ((), np.linalg.norm),
    "retile": ((3,), np.copy),
    "redistribute": (("replicated",), np.copy),
    "to_device": (("reference",), np.copy),
    "to_numpy": ((), np.copy),
    "truncate": ((1e-9,), None),
    "tile": (((0, 0),), None),
    "owner": (((0, 0),), None),
    "local_tiles": ((), None),
}


def used(array, name, arguments):
    found = getattr(array, name) if arguments is None else getattr(array, name)(*arguments)
    return array if found is None else found


def as_numpy(found):
    if isinstance(found, tuple):
        return [as_numpy(part) for part in found]
    return found.to_numpy() if isinstance(found, tw.Array) else found


@pytest.mark.parametrize("kind", [*KINDS, "view", "nested"])
def test_every_method_gives_numpys_value_or_refuses_with_a_reason(kind):
    x = np.diag([1.0, -2, 3, 4])
    make = {
        "view": lambda x: tw.asarray(np.pad(x, 1), tiles=2)[1:-1, 1:-1],
        "nested": lambda x: tw.nested({(0, 0): x, (1, 1): x[:2]}),
        **KINDS,
    }[kind]
    names = [name for name in dir(tw.Array) if name[0] != "_" and hasattr(tw.ones((1, 1)), name)]
    refused = set()
    for name in names:
        arguments, oracle = OWN_METHODS.get(name) or (METHODS.get(name), None)
        assert (arguments is not None) == callable(getattr(tw.Array, name)), f"list {name} here"
        with tw.options(device="reference"):
            A = make(x)
            try:
                found = as_numpy(used(A, name, arguments))
            except tw.Error as error:
                assert len(str(error).split()) > 3, name
                refused.add(name)
                continue
        if kind != "nested" and (oracle or name in METHODS):
            expected = oracle(x) if oracle else used(x.copy(), name, arguments)
            assert found == expected if name == "dtype" else np.allclose(found, expected), name
    # NumPy refuses the first two for a matrix, and the others write to the array or to its tiles.
    assert kind == "nested" or refused <= {
        "item",
        "searchsorted",
        "fill",
        "sort",
        "truncate",
        "tile",
    }
