"""Random groups of signed permutations, and statements on them, against dense NumPy."""

import itertools

import numpy as np

import tilewise as tw

AXES = [
    tw.Axis((5,)),
    tw.Axis((2, 0, 1, 2)),
    tw.Axis((3, 2)),
    tw.Axis((2, 1, 2), charges=(0, 1, 1), group="Z2"),
]


def elements(generators, rank):
    """Every permutation of a group with its sign; None if some has both."""
    known = {tuple(range(rank)): 1}
    for order in (waiting := list(known)):
        for step, sign in generators:
            new, own = tuple(order[n] for n in step), known[order] * sign
            if new not in known:
                waiting.append(new)
            if known.setdefault(new, own) != own:
                return None
    return known


def summed_over(x, generators):
    return sum(sign * x.transpose(order) for order, sign in elements(generators, x.ndim).items())


def random_generators(rng, rank):
    while True:
        generators = []
        for _ in range(rng.integers(0, 4)):
            order, points = np.arange(rank), rng.permutation(rank)[: rng.integers(2, rank + 1)]
            order[points] = rng.permutation(points)
            generators.append((tuple(order.tolist()), int(rng.choice([1, -1]))))
        if elements(generators, rank):
            return generators


def random_array(rng, rank, axis, generators=None):
    generators = random_generators(rng, rank) if generators is None else generators
    x, rule = rng.integers(-3, 4, (5,) * rank).astype(float), None
    if axis.group and rng.random() < 0.7:
        rule, charges = tw.Rule((1,) * rank, int(rng.integers(2))), [0, 0, 1, 1, 1]
        x *= sum(np.ix_(*[charges] * rank)) % 2 == rule.total
    if is_sparse := rng.random() < 0.3:
        x[..., :3] = 0
    x = summed_over(x, generators)
    return tw.asarray(x, tiles=axis, sparse=is_sparse, rule=rule, symmetries=generators), x


def check(array, expected, what=""):
    """Its values, and all that it says of them."""
    np.testing.assert_allclose(array.to_numpy(), expected, atol=1e-9, err_msg=what)
    for order, sign in array.symmetries:
        np.testing.assert_allclose(expected.transpose(order), sign * expected, atol=1e-9)
    if array.rule is not None:
        tw.asarray(expected, tiles=array.axes, rule=array.rule)


def check_products(seed):
    rng = np.random.default_rng(seed)
    axes = [AXES[rng.integers(4)]] * 5 + [AXES[0]]
    ranks = rng.integers(2, 5, rng.integers(1, 4))
    operands = [random_array(rng, rank, axes[rng.integers(6)]) for rank in ranks]
    operands += operands[:1] * (rng.random() < 0.3)
    inputs = ["".join(rng.choice(list("abcde"), x.ndim, rng.random() < 0.1)) for _, x in operands]
    used = "".join(inputs)
    once = [n for n in "abcde" if used.count(n) == 1 or (n in used and rng.random() < 0.15)]
    subscripts = f"{','.join(inputs)}->{''.join(rng.permutation(once))}"
    expected = np.einsum(subscripts, *(x for _, x in operands), optimize=True)
    arrays = [array for array, _ in operands]
    check(tw.einsum(subscripts, *arrays), expected, subscripts)
    check(tw.einsum(subscripts, *arrays, out=tw.zeros(expected.shape)), expected, subscripts)


def check_one_group(seed):
    rng = np.random.default_rng(seed)
    rank, axis = int(rng.integers(2, 6)), AXES[rng.integers(4)]
    generators, names = random_generators(rng, rank), "abcde"[:rank]
    (A, a), (B, b) = (random_array(rng, rank, axis, generators) for _ in range(2))
    assert elements(A.symmetries, rank) == elements(generators, rank)
    own, order = ",".join(names), rng.permutation(rank).tolist()
    other = ",".join(names[n] for n in order)
    np.testing.assert_allclose(A[own].dot(B[own]), (a * b).sum())
    np.testing.assert_allclose(A[own].dot(B[other]), (a.transpose(order) * b).sum())
    np.testing.assert_allclose((A[own] - B[own]).norm(), np.linalg.norm(a - b))
    np.testing.assert_allclose((A[own] + 1).dot(B[own] + 2), ((a + 1) * (b + 2)).sum())
    assert (A[own].max(), A[own].abs_min()) == (a.max(), abs(a).min())
    e = np.arange(1.0, 6)
    E = tw.asarray(e, tiles=[axis])
    A[own] += 2 * B[own] / sum(E[name] for name in names)
    check(A, a := a + 2 * b / sum(np.ix_(*[e] * rank)))
    assert A.symmetries == B.symmetries
    A[own] = tw.asarray(b, tiles=axis)[own] - A[own]  # true of the values, though not provably
    check(A, a := b - a)
    assert A.symmetries == B.symmetries
    check(A.transpose(order), a.transpose(order))
    check(A.transpose(order) * B, a.transpose(order) * b)
    key = tuple([slice(1, 4), slice(1, 4), slice(None), 2][n] for n in rng.integers(4, size=rank))
    check(A[key], a[key], str(key))


def shuffled(x, hands, sign):
    """The sum over the ways to deal units, which are tuples of axes, out to hands."""
    units, total = [unit for hand in hands for unit in hand], 0
    ends = np.cumsum([0, *map(len, hands)])
    for order in itertools.permutations(range(len(units))):
        if all(sorted(order[m:n]) == list(order[m:n]) for m, n in itertools.pairwise(ends)):
            labels = list(range(x.ndim))
            for slot, n in zip(units, order, strict=True):
                for axis, label in zip(slot, units[n], strict=True):
                    labels[axis] = label
            is_odd = np.linalg.det(np.eye(len(units))[list(order)]) < 0
            total = total + (sign if is_odd else 1) * np.einsum(x, labels, list(range(x.ndim)))
    return total


def check_symmetrisers(seed):
    rng = np.random.default_rng(seed)
    rank, sign = int(rng.integers(2, 6)), int(rng.choice([1, -1]))
    names, axes = "abcde"[:rank], rng.permutation(rank).tolist()
    width = 2 if rank > 3 and rng.random() < 0.3 else 1
    units = [tuple(axes[n * width :][:width]) for n in range(rng.integers(2, rank // width + 1))]
    hands, generators = [[unit] for unit in units], None
    if rng.random() < 0.5 and len(units) > 2:
        hands, order = [units[:1], units[1:]], np.arange(rank)
        if rng.random() < 0.7:  # which the partial symmetriser can build on
            generators = []
            for one, other in itertools.pairwise(hands[1]):
                order = np.arange(rank)
                order[[*one, *other]] = [*other, *one]
                generators.append((tuple(order.tolist()), sign))
    X, x = random_array(rng, rank, AXES[rng.integers(4)], generators)
    spelled = [[f"({','.join(names[n] for n in unit)})" for unit in hand] for hand in hands]
    text = "/".join(map(",".join, spelled))
    value, R = X[",".join(names)], tw.Array()
    R[",".join(names)] = value.symmetrize(text) if sign > 0 else value.antisymmetrize(text)
    check(R, shuffled(x, hands, sign), text)
    if generators or len(hands) == len(units):
        order = np.arange(rank)
        order[[*units[0], *units[1]]] = [*units[1], *units[0]]
        assert elements(R.symmetries, rank)[tuple(order)] == sign
