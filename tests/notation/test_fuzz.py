"""Whatever is written as indices gives NumPy's result or a ``tw.Error``, and nothing else."""

import itertools
import random
import re
import string
from collections import Counter
from fractions import Fraction
from functools import reduce
from operator import mul

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise as tw
from support.scale import SCALE

NAMES = ["i", "j", "k", "α", "名", "_0", "i0", "int"]
NOISE = [*",,,; \t\n\0.-><'\"1*\u00a0\u0301\u200b\ud800，😀", "...", "->", "", "ij", "i" * 300]
ODD = [
    *(None, True, -1, 1.5, 2j, 2**63, 10**5000, np.int8(1), np.float32(1), Fraction(1, 2)),
    *(b"i", "i", "", ..., slice(None), (), [[0]], {}, object(), range(2), np.ones(2)),
    *(np.array([0, 1]), np.array("i"), np.void(b"i"), np.timedelta64(1, "s"), np.str_("i")),
]


@pytest.fixture(autouse=True)
def on_the_reference():
    with tw.options(device="reference"):
        yield


def values_of(rng, shape):
    return np.random.default_rng(rng.getrandbits(32)).integers(1, 5, shape).astype(float)


def spelled(rng, names):
    text = rng.choice([",", ", ", " ,\t"]).join(names)
    if rng.random() < 0.06:
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(NOISE) + text[at + rng.randrange(2) :]
    return text


def names_in(text):
    names = [name.strip() for name in text.split(",")] if text.strip() else []
    if not all(map(str.isidentifier, names)):
        raise ValueError(text)
    return names


def by_einsteins_rule(left, terms):
    """A sum of products of ``(text, values)``, all of extent 2; ValueError if it is refused."""
    left, total, seen = names_in(left), 0, set()
    for term in terms:
        factors = [(names_in(text), values) for text, values in term]
        uses = Counter(name for names, _ in factors for name in names)
        if any(count == 1 and name not in left for name, count in uses.items()):
            raise ValueError("a name is neither summed nor on the left")
        seen |= set(uses)
        number = list(dict.fromkeys([*left, *uses])).index
        given = [x for names, values in factors for x in (values, list(map(number, names)))]
        kept = list(map(number, left))
        total = total + np.einsum(*given, np.ones((2,) * len(left)), kept, kept)
    if not seen.issuperset(left):
        raise ValueError("an extent is unknown")
    return total


@pytest.mark.parametrize("seed", range(SCALE))
def test_sums_of_products(seed):
    rng, accepted = random.Random(seed), 0
    for _ in range(300):
        pool = rng.sample(NAMES, 3)

        def operand():
            names = rng.choices(pool, k=rng.randrange(4))  # noqa: B023
            return spelled(rng, names), values_of(rng, (2,) * (len(names) + (rng.random() < 0.02)))

        terms = [[operand() for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 2))]
        left, result = spelled(rng, rng.sample(pool, rng.randrange(4))), tw.Array()
        if ";" in left:
            continue  # a nested result
        try:
            result[left] = sum(reduce(mul, (tw.asarray(x)[t] for t, x in term)) for term in terms)
        except tw.Error:
            with pytest.raises(ValueError):
                by_einsteins_rule(left, terms)
        else:
            accepted += 1
            assert_allclose(result.to_numpy(), by_einsteins_rule(left, terms), strict=True)
    assert accepted > 20


def random_expression(rng, leaf, depth):
    """Any operation on any names, sensible or not."""
    if not depth or rng.random() < 0.15:
        return leaf()
    x, names = (
        random_expression(rng, leaf, depth - 1),
        ",".join(rng.sample("ijk", rng.randrange(3))),
    )

    def other():
        if rng.random() < 0.8:
            return random_expression(rng, leaf, depth - 1)
        return rng.choice([0, 2, -1, 0.5, 1j, True, rng.choice(ODD)])

    options = [
        *[lambda: x * other(), lambda: x + other(), lambda: x - other()] * 3,
        *(lambda: x / (abs(x) + 1).keep(names), lambda: -x, x.conj, lambda: x.real),
        *(lambda: x.sum(names), lambda: x.keep(names), lambda: x.keep(rng.choice(ODD))),
        *(lambda: x.max(names), lambda: x.min(names), lambda: x.prod(names)),
        *(lambda: np.maximum(x, other()), lambda: tw.where(x > 1, other(), x), lambda: x**2),
        *(lambda: x < other(), lambda: x.astype(rng.choice(["i8", "c16", "?", "x", 3]))),
    ]
    return rng.choice(options)()


def outcome(seed, sparse):
    rng = random.Random(seed)

    def leaf():
        names = rng.choices("ijk", k=rng.randrange(4))
        values = values_of(rng, (3,) * len(names)).astype(rng.choice(["f8", "f8", "i8", "c16"]))
        values *= values_of(rng, values.shape) > 2
        tiles = [rng.choice([1, 1, 2]) for _ in names]
        return tw.asarray(values, tiles=tiles, sparse=sparse)[",".join(names)]

    try:
        expression, result = random_expression(rng, leaf, 3), tw.Array()
        if rng.random() < 0.4:
            return getattr(expression, rng.choice(["sum", "norm", "max", "abs_min", "prod"]))()
        result = tw.zeros((3, 3, 3), "c16", tiles=2, sparse=sparse)
        result["i,j,k"] += expression
        return result.to_numpy()
    except tw.Error as error:
        return error.code


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("batch", range(SCALE))
def test_any_nesting_means_the_same_dense_and_sparse(batch):
    accepted = 0
    for seed in range(60 * batch, 60 * (batch + 1)):
        dense, sparse = outcome(seed, False), outcome(seed, True)
        if isinstance(dense, str):
            assert sparse == dense, seed
        elif np.isfinite(dense).all():
            accepted += 1
            assert_allclose(sparse, dense, atol=1e-9, err_msg=f"seed {seed}")
    assert accepted > 5


def random_einsum(rng):
    shapes = [rng.choices([2, 2, 2, 1], k=rng.randrange(4)) for _ in range(rng.randint(1, 3))]
    operands = [values_of(rng, shape) for shape in shapes]
    lists = [rng.choices([0, 1, 30, 51], k=len(shape)) for shape in shapes]
    lists += [rng.sample([0, 1, 30, 51], rng.randrange(3))] * rng.randrange(2)
    for labels in lists:
        if rng.random() < 0.3:
            labels[slice(*sorted(rng.choices(range(4), k=2)))] = [...]
    if rng.random() < 0.5:
        letters = {0: "A", 1: "B", 30: "e", 51: "z", ...: "..."}
        terms = ["".join(map(letters.get, labels)) for labels in lists]
        text = "->".join([",".join(terms[: len(shapes)]), *terms[len(shapes) :]])
        at, noise = rng.randrange(len(text) + 1), rng.choice(NOISE + NAMES) * (rng.random() < 0.4)
        # NumPy reads a C string, and so no further than a NUL.
        return [text[:at] + noise.replace("\0", "?") + text[at:], *operands]
    if rng.random() < 0.3:
        rng.choice(lists).append(rng.choice(ODD))
    elif rng.random() < 0.2:
        lists[-1] = rng.choice(ODD)
    return [*itertools.chain(*zip(operands, lists, strict=False)), *lists[len(shapes) :]]


def without_primes(text):
    """Other letters, in the same order, for NumPy's sake."""
    if not isinstance(text, str):
        return text
    label = re.compile("[A-Za-z](?: *')*")
    used = sorted({found.replace(" ", "") for found in label.findall(text)})
    return label.sub(lambda m: string.ascii_lowercase[used.index(m[0].replace(" ", ""))], text)


@pytest.mark.parametrize("seed", range(SCALE))
def test_einsum(seed):
    rng, accepted = random.Random(seed), 0
    for _ in range(400):
        arguments = random_einsum(rng)
        try:
            expected = np.einsum(without_primes(arguments[0]), *arguments[1:])
        except (ValueError, TypeError, OverflowError):
            expected = None
        try:
            result = tw.einsum(*arguments).to_numpy()
        except tw.Error:
            assert expected is None, arguments
        else:
            # Any iterable of integers will do as labels, where NumPy is more choosy.
            assert expected is not None or not isinstance(arguments[0], str), arguments
            if expected is not None:
                accepted += 1
                assert_allclose(result, expected, strict=True)
    assert accepted > 20


@pytest.mark.parametrize("keyword", ["out", "dtype", "order", "casting", "optimize"])
def test_odd_keywords_of_einsum(keyword):
    for value in ODD:
        try:
            result = tw.einsum("i,i->i", np.ones(2), np.ones(2), **{keyword: value})
        except tw.Error:
            continue
        assert result.to_numpy().tolist() == [1, 1]


@pytest.mark.parametrize(
    "use",
    [
        lambda A: A["i," * 10**6],
        lambda A: A["i," * 10**4 + "i"].norm(),
        lambda A: A["?" * 10**5],
        lambda A: A["i,j"] * 10**5000,
        lambda A: tw.einsum("i" * 10**5, A),
        lambda A: tw.einsum("," * 10**5, A),
        lambda A: tw.einsum(A, itertools.count()),
    ],
)
def test_huge_input_gets_a_short_message(use):
    A = tw.ones((2, 2))
    with pytest.raises(tw.Error) as caught:
        A["i,j"] = use(A)
    assert len(str(caught.value)) < 1000
