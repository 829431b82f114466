"""Random sums of products under permutation operators, as generated equations have them."""

import random
from itertools import permutations

SPACES = {"o": "ijklmn", "v": "abcdef"}


def space_of(index):
    return "o" if index in SPACES["o"] else "v"


def random_term(rng, kinds, free):
    """Subscripts, and which arrays they are of. Indices may stand any number of times."""
    while True:
        chosen = rng.choices(range(len(kinds)), k=rng.choice([1, 2, 2, 2, 3, 3, 4]))
        pool = {
            space: [x for x in free if space_of(x) == space] + list(own[3 : rng.choice([4, 5])])
            for space, own in SPACES.items()
        }
        factors = ["".join(rng.choice(pool[space]) for space in kinds[n]) for n in chosen]
        is_plain = all(len(set(own)) == len(own) for own in factors)
        if set(free) <= set("".join(factors)) and (is_plain or rng.random() < 0.1):
            return f"{','.join(factors)}->{free}", chosen


def random_equations(seed):
    """A function of ``einsum``, a number and arrays; and the spaces of those arrays' axes."""
    rng = random.Random(seed)
    given = [*rng.sample(["ov", "ov", "oo", "vv", "oovv", "ovov", "v", "oov", ""], 3), "ov"]
    kinds, sums = list(given), []
    for _ in range(3):
        free, terms = rng.choice(["ia", "ijab", "ijab", "iajb", "ijk", "ab", ""]), []
        orders = ["".join(x) for x in permutations(free)]
        orders = [x for x in orders if list(map(space_of, x)) == list(map(space_of, free))]
        operators = [
            [(x, rng.choice([1, -1, 0.5])) for x in rng.sample(orders, rng.randint(1, len(orders)))]
            for _ in range(2)
        ]
        for _ in range(rng.randint(1, 7)):
            text, chosen = random_term(rng, kinds, free)
            for _ in range(rng.choice([1, 1, 2, 3])):
                terms.append(
                    (
                        text,
                        list(chosen),
                        rng.choice([1, -1, 0.25, 3, None]),
                        rng.choice(operators),
                        rng.random() < 0.2,
                    )
                )
                # Another term that differs in one factor, so that there is something to take out.
                n = rng.randrange(len(chosen))
                chosen[n] = rng.choice(
                    [m for m, kind in enumerate(kinds) if kind == kinds[chosen[n]]]
                )
        sums.append((free, terms))
        kinds.append("".join(map(space_of, free)))

    def function(einsum, x, *arrays):
        arrays = list(arrays)
        for free, terms in sums:
            total = None
            for text, chosen, weight, operator, conj in terms:
                first, *others = (arrays[n] for n in chosen)
                term = (x if weight is None else weight) * einsum(
                    text, first.conj() if conj else first, *others
                )
                for order, sign in operator:
                    image = sign * einsum(f"{free}->{order}", term)
                    total = image if total is None else total + image
            arrays.append(total / 4)
        return arrays[-2:]

    return function, given
