"""Charged axes, conservation rules and their inheritance, against dense NumPy."""

import itertools

import numpy as np
import pytest

import tilewise as tw

GROUPS = {"U1": (0,), "Z2": (2,), "Z3": (3,), "U1xZ2": (0, 2), "Z2xZ2xZ2": (2, 2, 2)}


def random_axis(rng, group):
    count = rng.integers(1, 5)
    charges = rng.integers(-1, 2, (count, len(GROUPS[group])))
    return tw.Axis(rng.integers(0, 4, count), charges=charges, group=group)


def allowed(axes, rule):
    """For each element, whether its tile obeys the rule."""
    moduli = GROUPS[next(a.group for a, s in zip(axes, rule.signs, strict=True) if s)]
    result = np.zeros([axis.extent for axis in axes], bool)
    bounds = [np.cumsum((0, *axis.sizes)) for axis in axes]
    for tile in itertools.product(*(range(len(axis)) for axis in axes)):
        excess = np.zeros(len(moduli), int) - rule.total
        for axis, sign, n in zip(axes, rule.signs, tile, strict=True):
            excess += sign * np.array(axis.charges[n]) if sign else 0
        where = tuple(slice(b[n], b[n + 1]) for b, n in zip(bounds, tile, strict=True))
        result[where] = not any(q % m if m else q for q, m in zip(excess, moduli, strict=True))
    return result


def ruled(axes, signs, total=0, seed=0, **options):
    shape = [axis.extent for axis in axes]
    return tw.random(shape, seed, tiles=axes, rule=tw.Rule(signs, total), **options)


def assert_obeys_its_rule(array):
    assert array.rule is not None
    assert not array.to_numpy()[~allowed(array.axes, array.rule)].any()


@pytest.mark.parametrize("group", GROUPS)
def test_only_allowed_tiles_are_stored(group):
    rng = np.random.default_rng(1)
    for rank in (1, 2, 3, 4, 5):
        axes = [random_axis(rng, group) for _ in range(rank)]
        signs = [1, *rng.integers(-1, 2, rank - 1)]
        array = ruled(axes, signs, rng.integers(-1, 2, len(GROUPS[group])), device="reference")
        where = allowed(axes, array.rule)
        expected = np.random.default_rng(0).random(array.shape) * where
        np.testing.assert_array_equal(array.to_numpy(), expected)
        assert array.nbytes == 8 * where.sum()
        with tw.options(device="reference"):
            again = tw.asarray(expected, tiles=axes, rule=array.rule)
            sampled = tw.from_function(
                lambda *at, x=expected: x[at] + 1, array.shape, tiles=axes, rule=array.rule
            )
        assert (again.rule, again.nbytes) == (array.rule, array.nbytes)
        np.testing.assert_array_equal(again.to_numpy(), expected)
        np.testing.assert_array_equal(sampled.to_numpy(), expected + where)


@pytest.mark.parametrize("group", GROUPS)
def test_results_inherit_a_rule_that_they_obey(group, device):
    rng = np.random.default_rng(2)
    width = len(GROUPS[group])
    left, site, right = (
        tw.Axis(rng.integers(1, 4, 4), charges=rng.integers(-1, 2, (4, width)), group=group)
        for _ in range(3)
    )
    with tw.options(device=device):
        A = ruled((left, site, right), (1, 1, -1), dtype="complex128")
        B = ruled((right, site, left), (1, 1, -1), [1] * width, seed=1, dtype="complex128")
    a, b = A.to_numpy(), B.to_numpy()
    for names, expression, expected in [
        ("a,s,t,c", A["a,s,b"] * B["b,t,c"], np.einsum("asb,btc->astc", a, b)),
        ("b,c", A["a,s,b"].conj() * A["a,s,c"], np.einsum("asb,asc->bc", a.conj(), a)),
        ("b,s,a", 2 * A["a,s,b"] - A["a,s,b"].conj(), (2 * a - a.conj()).T),
        ("s,t", A["a,s,b"] * B["b,t,a"], np.einsum("asb,bta->st", a, b)),
        ("a,s,b", A["a,s,b"] * A["a,s,b"], a * a),
    ]:
        result = tw.Array()
        result[names] = expression
        np.testing.assert_allclose(result.to_numpy(), expected, atol=1e-12)
        assert_obeys_its_rule(result)
    for other in (A.copy(), A.astype("complex64"), A.blocks[1:, :, :2], tw.einsum("asb->sba", A)):
        assert_obeys_its_rule(other)


def test_no_rule_is_claimed_that_does_not_hold():
    axis = tw.Axis((1, 2, 2), charges=(-1, 0, 1))
    A, B = ruled((axis, axis), (1, -1)), ruled((axis, axis), (1, -1), total=1)
    other = ruled((tw.Axis((1, 2, 2), charges=(1, 0, 0)),) * 2, (1, -1))
    with pytest.raises(tw.InvalidError, match='"k" of operands 1 and 2 has other sectors'):
        tw.einsum("ik,kj", A, other)
    dense, other = tw.random((5, 5)), tw.asarray(other, tiles=other.tiles)
    for expression in (A["i,j"] + B["i,j"], A["i,k"] * dense["k,j"], A["i,k"] * other["k,j"]):
        result = tw.Array()
        result["i,j"] = expression
        assert result.rule is None
    product = tw.einsum("ik,kj->ij", B, B)
    assert product.rule == tw.Rule((1, -1), 2)
    A["i,j"] = B["i,j"]
    assert A.rule == B.rule


def test_a_sector_is_one_product():
    axis = tw.Axis([3] * 12, charges=[0, 1, 2] * 4, group="Z3")
    A = ruled((axis,) * 4, (1, 1, -1, -1))
    assert "3 pairs into 3 blocks" in tw.explain("ijcd,cdab->ijab", A, A)


def test_named_spaces_are_views():
    orbitals = tw.Axis((2, 1, 3, 4), spaces={"occ": range(0, 2), "vir": slice(2, None)})
    x = np.arange(100.0).reshape(10, 10)
    F = tw.asarray(x, tiles=(orbitals, orbitals))
    np.testing.assert_array_equal(F.blocks["occ", "vir"].to_numpy(), x[:3, 3:])
    assert F.blocks["vir"].axes[0].spaces == {"vir": range(0, 2)}
    F.blocks["vir", "occ"]["a,i"] = F.blocks["occ", "vir"]["i,a"]
    x[3:, :3] = x[:3, 3:].T
    np.testing.assert_array_equal(F.to_numpy(), x)
    assert tw.einsum("pq,qr->pr", F, F).axes[0].spaces == orbitals.spaces
    with pytest.raises(tw.InvalidError, match="no space 'core'"):
        F.blocks["core"]


SPIN = tw.Axis((1, 1), charges=(1, -1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tw.Axis((1, 1), charges=(0.5, -0.5)), "half-integer"),
        (lambda: tw.Axis((1, 1), charges=(1,)), "needs 2 charges"),
        (lambda: tw.Axis((1, 1), charges=(0, 1), group="SU2"), "a group is"),
        (lambda: tw.Axis((1, 1), charges=(0, 1), group="U1xZ2"), "has 2 parts"),
        (lambda: tw.Axis((1, 1), spaces={"occ": range(3)}), "run of tile numbers"),
        (lambda: tw.Rule((2, 1)), "for each axis"),
        (lambda: tw.zeros((2, 2), rule=tw.Rule((1, -1))), "no charges"),
        (lambda: tw.zeros((2, 2), tiles=SPIN, rule=tw.Rule((1,))), "1 signs for 2 axes"),
        (lambda: tw.zeros((2, 2), tiles=SPIN, rule=tw.Rule((1, 1), (1, 1))), "not a charge of U1"),
        (lambda: tw.asarray([[1, 0], [1, 1]], tiles=SPIN, rule=tw.Rule((1, -1))), r"tile \(1, 0\)"),
        (lambda: tw.asarray([[1, np.nan], [0, 1]], tiles=SPIN, rule=tw.Rule((1, -1))), "forbids"),
    ],
)
def test_bad_declarations_are_refused(make, message):
    with pytest.raises(tw.InvalidError, match=message):
        make()
