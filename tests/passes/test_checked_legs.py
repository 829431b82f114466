"""A product of arrays with rules is refused if its summed legs fit no rule."""

import pytest
from numpy.testing import assert_allclose

import tilewise as tw

SPIN, BOND = tw.Axis((1, 1), charges=(1, -1)), tw.Axis((2, 2, 2), charges=(-1, 0, 1))


def site(signs, left=BOND, spin=SPIN):
    return tw.random(tiles=(left, spin, BOND), rule=tw.Rule(signs), seed=0)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: site((1, -1, -1)), '"s" of operands 1 and 2 has the wrong arrow'),
        (lambda: site((1, 1, -1), spin=tw.Axis((1, 1), charges=(-1, 1))), "opposite charges"),
        (lambda: site((1, 1, -1), tw.Axis((1, 3, 2), charges=(-1, 0, 1))), '"a" .* other sectors'),
        (lambda: site((1, 1, -1), tw.Axis((2, 2, 2), charges=(0, 1, 2))), '"a" .* other sectors'),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, tw.jit])
def test_legs_that_fit_no_rule_are_refused(device, other, message, wrap):
    A, B = site((1, 1, -1)), other()
    overlap = wrap(lambda a, b: (a["a,s,b"].conj() * b["a,s,c"]).evaluate("b,c"))
    with pytest.raises(tw.InvalidError, match=f"{message}.*tiles=A.tiles"):
        overlap(A, B)
    with pytest.raises(tw.InvalidError):
        (A["a,s,b"] * (2 * B["a,s,b"] - B["a,s,b"])).sum()
    expected = A.to_numpy().reshape(12, 6).T @ B.to_numpy().reshape(12, 6)
    assert_allclose(overlap(A, tw.asarray(B, tiles=B.tiles)).to_numpy(), expected)


def test_a_ring_must_fit_all_the_way_round():
    M, N = (tw.random(tiles=(BOND, BOND), rule=tw.Rule((1, s)), seed=0) for s in (-1, 1))
    tw.einsum("ab,bc,ca", M, N, N)
    with pytest.raises(tw.InvalidError, match="wrong arrow"):
        tw.einsum("ab,bc,ca", M, M, N)


@pytest.mark.parametrize(
    "other",
    [
        lambda: site((1, 1, -1)),
        lambda: site((-1, -1, 1)),
        lambda: site((1, -1, -1), spin=tw.Axis((1, 1), charges=(-1, 1))),
        lambda: site((1, 1, -1), tw.Axis((1, 1, 2, 2), charges=(-1, -1, 0, 1))),
    ],
)
def test_negated_rules_and_other_tiles_still_fit(device, other):
    A, B = site((1, 1, -1)), other()
    E = tw.einsum("asb,asc->bc", A, B)
    assert E.rule == tw.Rule((-1, 1))
    assert_allclose(E.to_numpy(), A.to_numpy().reshape(12, 6).T @ B.to_numpy().reshape(12, 6))


@pytest.mark.parametrize("end", [tw.Axis((2,), charges=(0,)), SPIN])
def test_splitting_gives_each_leg_its_arrow_back(end):
    A = tw.random(tiles=(SPIN, end, BOND), rule=tw.Rule((1, -1, -1)), seed=0)
    assert tw.split_axis(tw.fuse_axes(A, (0, 1)), 0, (SPIN, end)).rule == A.rule
