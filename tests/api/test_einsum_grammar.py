"""``tw.einsum`` reads and refuses what ``numpy.einsum`` does."""

import numpy as np
import pytest

import tilewise as tw
from support.einsum_check import assert_matches, check_einsum, random_operands
from tilewise.testing._data import generator, pick, seeds

ACCEPTED = [
    # Implicit output: names that occur once, upper case first and then in alphabetical order.
    ("ij", (2, 3)),
    ("ji", (2, 3)),
    ("ik,kj", (2, 3), (3, 4)),
    ("kj,ik", (3, 4), (2, 3)),
    ("ba,Z", (2, 3), (4,)),
    ("aA,Bb", (2, 3), (4, 5)),
    ("i,i", (5,), (5,)),
    ("i,i,i", (5,), (5,), (5,)),
    ("iij", (3, 3, 2)),
    # Upper and lower case are different names.
    ("iI,Ij->ji", (2, 3), (3, 4)),
    ("zZ->Zz", (2, 3)),
    # Spaces
    (" i k , k j -> j i ", (2, 3), (3, 4)),
    ("... i , i -> ...", (2, 3), (3,)),
    ("ij-> ", (2, 3)),
    # Diagonals and traces
    ("ii", (4, 4)),
    ("ii->i", (4, 4)),
    ("iii->i", (3, 3, 3)),
    ("iji->ji", (3, 2, 3)),
    ("ijij->", (3, 2, 3, 2)),
    ("ijji->ji", (3, 2, 2, 3)),
    ("ii,ij->j", (3, 3), (3, 4)),
    ("iik,kjj->ij", (3, 3, 2), (2, 4, 4)),
    ("ii,jj->", (3, 3), (4, 4)),
    ("ii,ii->i", (3, 3), (3, 3)),
    # Lone sums
    ("i->", (7,)),
    ("ijk->j", (2, 3, 4)),
    ("ijk->ki", (2, 3, 4)),
    ("i,j->", (3,), (4,)),
    ("ij,kl->jl", (2, 3), (4, 5)),
    # A name in three operands
    ("ir,jr,kr->ijk", (2, 5), (3, 5), (4, 5)),
    ("ij,ij,ij->j", (2, 3), (2, 3), (2, 3)),
    ("ab,bc,cd,de,ea->", (2, 3), (3, 4), (4, 2), (2, 5), (5, 2)),
    # Ellipsis
    ("...", (2, 3)),
    ("...", ()),
    ("...->...", (2, 3)),
    ("i...", (2, 3, 4)),
    ("i...->...", (2, 3, 4)),
    ("i...->i", (3,)),
    ("i->...i", (3,)),
    ("j...i", (2, 3, 4)),
    ("i...i", (3, 2, 3)),
    ("...ii->...i", (2, 3, 3)),
    ("i...j->j...i", (2, 3, 4, 5)),
    ("...ik,...kj", (5, 2, 3), (5, 3, 4)),
    ("...ik,...kj->...ij", (2, 3), (6, 5, 3, 4)),
    ("...ik,...kj->i...j", (6, 1, 2, 3), (5, 3, 4)),
    ("ik,k...->i...", (2, 3), (3, 4, 5)),
    ("k...,...k", (3, 2), (4, 2, 3)),
    ("...,...", (3, 1), (4,)),
    ("...,...,...->...", (), (3,), (2, 1)),
    # An extent of one is broadcast.
    ("ij,ij->ij", (1, 3), (4, 1)),
    ("i,i->", (1,), (5,)),
    ("i,i,i->i", (1,), (5,), (1,)),
    ("ii,i->i", (1, 1), (4,)),
    ("ik,kj->ij", (2, 4), (1, 3)),
    ("ik,kj->ij", (1, 1), (1, 1)),
    ("i,i->i", (1,), (0,)),
    ("i,i->", (0,), (1,)),
    # Rank zero
    ("", ()),
    ("->", ()),
    (",", (), ()),
    (",,->", (), (), ()),
    ("i,,i", (3,), (), (3,)),
    ("ij,->ji", (2, 3), ()),
    # Extent zero
    ("ik,kj->ij", (2, 0), (0, 3)),
    ("ik,kj->ij", (2, 3), (3, 0)),
    ("ij->i", (3, 0)),
    ("ii", (0, 0)),
    ("i,j->j", (0,), (3,)),
    ("...i->...", (0, 3)),
]

REFUSED = [
    ("ij,jk", (2, 3)),
    ("ij", (2, 3), (3, 4)),
    ("ij,", (2, 3)),
    ("i", (2, 3)),
    ("ijk", (2, 3)),
    ("", (2,)),
    ("i", ()),
    ("ijk...", (2, 3)),
    ("ij->k", (2, 3)),
    ("ij->iI", (2, 3)),
    ("ij->iji", (2, 3)),
    ("ij->i,j", (2, 3)),
    ("ij->i->j", (2, 3)),
    ("ij-i", (2, 3)),
    ("ij>i", (2, 3)),
    ("ij- >i", (2, 3)),
    ("i1", (2, 3)),
    ("i_", (2, 3)),
    ("i%->i", (2, 3)),
    ("ij->i$", (2, 3)),
    ("i.", (2, 3)),
    ("i..", (2, 3)),
    ("i....", (2, 3)),
    (". ..i", (2, 3)),
    ("...i...", (2, 3, 4)),
    ("i...->..", (2, 3)),
    ("i...->...i...", (2, 3)),
    ("...->", (2, 3)),
    ("...i,i->", (1, 3), (3,)),
    ("ii", (2, 3)),
    ("ii->i", (1, 3)),
    ("i,i", (2,), (3,)),
    ("i,i", (0,), (3,)),
    ("i,i,i", (2,), (1,), (3,)),
    ("...,...", (2,), (3,)),
    ("ik,kj->ij", (2, 3), (4, 5)),
]

SUBLISTS = [
    ("ba", [1, 0]),
    ("aa", [0, 0]),
    ("aa->a", [0, 0], [0]),
    ("ab->", [0, 1], []),
    ("ab,bc", [0, 1], [1, 2]),
    ("ab,bc->ca", (7, 51), (51, 3), (3, 7)),
    # Implicit output follows the numbers, across the point where NumPy's letters change case.
    ("db,ca", [30, 25], [26, 0]),
    ("...a,a...", [..., 0], [0, ...]),
    ("a...->...a", [0, ...], [..., 0]),
    ("ab,b->a", np.array([4, 5]), [np.int8(5)], [np.int64(4)]),
]


def name(case):
    return " ".join(map(str, case))


@pytest.mark.parametrize("case", ACCEPTED, ids=name)
def test_accepted(device, case):
    subscripts, *shapes = case
    for storage in ("dense", "sparse", "mixed"):
        check_einsum(generator(case, storage), device, subscripts, shapes, storage=storage)


@pytest.mark.parametrize("case", REFUSED, ids=name)
def test_refused(device, case):
    subscripts, *shapes = case
    arrays, values = random_operands(generator(case), device, shapes)
    with pytest.raises(ValueError):
        np.einsum(subscripts, *values)
    with pytest.raises(tw.InvalidError):
        tw.einsum(subscripts, *arrays)


@pytest.mark.parametrize("case", SUBLISTS, ids=lambda case: case[0])
def test_integer_labels(device, case):
    subscripts, *labels = case
    count = subscripts.count(",") + 1
    arrays, values = random_operands(
        generator(subscripts), device, [(3,) * len(t) for t in labels[:count]]
    )

    def interleaved(operands):
        pairs = zip(operands, labels, strict=False)
        return [*(item for pair in pairs for item in pair), *labels[count:]]

    np.testing.assert_allclose(np.einsum(*interleaved(values)), np.einsum(subscripts, *values))
    assert_matches(tw.einsum(*interleaved(arrays)), subscripts, values)


@pytest.mark.parametrize(
    "rest",
    [
        (),
        ([0],),
        ([0, 1, 2],),
        ([0, -1],),
        ([0, 1.5],),
        ([0, "j,k"],),
        ([0, None],),
        ([..., 0, ...],),
        (5,),
        ([0, 1], [2]),
        ([0, 1], [0, 0]),
        ([0, ...], [0]),
    ],
    ids=str,
)
def test_bad_integer_labels(rest):
    x = np.ones((3, 3))
    with pytest.raises((TypeError, ValueError)):
        np.einsum(x, *rest)
    with pytest.raises(tw.InvalidError):
        tw.einsum(x, *rest)


@pytest.mark.parametrize(
    "arguments",
    [(), ("i",), ("",), (None, [1.0]), ("i", "abc"), ("i", None), ("ij", [[1], [2, 3]])],
    ids=str,
)
def test_missing_or_senseless_operands(arguments):
    with pytest.raises(tw.InvalidError):
        tw.einsum(*arguments)


def test_a_mismatch_names_the_index_and_both_extents():
    with pytest.raises(tw.InvalidError, match=r"(?s)(?=.*\bq\b)(?=.*\b17\b)(?=.*\b19\b)"):
        tw.einsum("pq,qr->pr", np.ones((2, 17)), np.ones((19, 5)))


def test_every_letter_at_once(device):
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
    shape = (2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 3) * 2
    subscripts = f"{letters[:26]},{letters[26:]}->{letters[12::13]}"
    check_einsum(generator("letters"), device, subscripts, [shape, shape])


@pytest.mark.parametrize("seed", seeds(2))
def test_random_text_is_read_as_numpy_reads_it(seed):
    rng = generator("text", seed)
    tokens = ["i", "i", "j", "j", "K", "K", ",", ",", "->", "->", "...", "...", " ", ".", "-", ">"]
    for _ in range(400):
        subscripts = "".join(pick(rng, tokens) for _ in range(rng.integers(7)))
        terms = subscripts.partition("->")[0].split(",")
        ranks = [sum(map(str.isalpha, term)) + ("..." in term) * rng.integers(3) for term in terms]
        values = [
            rng.standard_normal([pick(rng, (2, 2, 2, 1, 3)) for _ in range(r)]) for r in ranks
        ]
        with tw.options(device="reference"):
            try:
                np.einsum(subscripts, *values)
            except ValueError:
                with pytest.raises(tw.InvalidError):
                    tw.einsum(subscripts, *values)
                    pytest.fail(f"{subscripts!r} was accepted for {[x.shape for x in values]}")
            else:
                assert_matches(tw.einsum(subscripts, *values), subscripts, values)
