"""Random statements on arrays with charges, with their exact values."""

import operator
from functools import reduce

import numpy as np

import tilewise as tw


class Case:
    """A sum of one or two products on axes with charges, in some of many kinds of layout."""

    def __init__(self, seed, kinds=("dense", "ruled", "ruled", "any"), terms=None):
        self.rng = rng = np.random.default_rng(seed)
        self.dtype = rng.choice(["f8", "f8", "c16", "f4", "i8", "c8"])
        most, self.kind = rng.choice([2, 4, 14]), rng.choice(kinds)
        self.axes = {name: self.axis(most if name in "ijk" else 2) for name in "ijklmn"}
        self.left = "".join(rng.permutation(list("ijlm"))[: rng.integers(0, 5)])
        terms = [self.term() for _ in range(terms or rng.choice([1, 1, 2]))]
        self.expression = reduce(operator.sub, (term for term, _ in terms))
        self.expected = reduce(operator.sub, (value for _, value in terms))

    def axis(self, most):
        sizes = self.rng.integers(1, most + 1, self.rng.integers(1, 5))
        return tw.Axis(sizes, charges=self.rng.integers(-1, 2, len(sizes)))

    def array(self, names, arrows=None):
        """With ``arrows``, each leg points against the last one of its name."""
        rng, order = self.rng, self.rng.permutation(len(names))
        is_view, arrows = rng.random() < 0.3, {} if arrows is None else arrows
        stored = [names[n] for n in order] if is_view else names
        axes = [self.axes[name] for name in stored]
        arrows |= {name: -arrows.get(name, int(rng.choice([-1, 1]))) for name in names}
        kind = rng.choice(["dense", "ruled", "tiles"]) if self.kind == "any" else self.kind
        shape, rule = [axis.extent for axis in axes], None
        x = rng.integers(-3, 4, shape) + (
            1j * rng.integers(-3, 4, shape) if "c" in self.dtype else 0
        )
        if kind == "ruled" and names:
            rule = tw.Rule([arrows[name] for name in stored])
            x = x * tw.ones(shape, "i8", tiles=axes, rule=rule).to_numpy()
        elif kind == "tiles":
            kept = np.array(rng.random([len(axis) for axis in axes]) < 0.7)
            x = x * reduce(lambda k, n: k.repeat(axes[n].sizes, n), range(len(axes)), kept)
        x = np.asarray(x, self.dtype)
        array = tw.asarray(x, tiles=axes, rule=rule, sparse=kind == "tiles" and bool(names))
        return array.transpose(np.argsort(order)) if is_view else array

    def term(self):
        rng, count = self.rng, self.rng.choice([1, 2, 2, 2, 3])
        names = [""] * count
        for name in self.left + "kn"[: rng.integers(0, 3) if count > 1 else 0]:
            copies = 1 + (count > 1 and (name not in self.left or rng.random() < 0.1))
            for n in rng.permutation(count)[:copies]:
                names[n] += name
        names = ["".join(rng.permutation(list(own))) for own in names]
        arrows = {} if rng.random() < 0.5 else None
        arrays, conj = [self.array(own, arrows) for own in names], rng.random(count) < 0.3
        parts = [array[",".join(own)] for array, own in zip(arrays, names, strict=True)]
        product = reduce(
            operator.mul, (x.conj() if c else x for x, c in zip(parts, conj, strict=True))
        )
        values = (
            x.to_numpy().conj() if c else x.to_numpy() for x, c in zip(arrays, conj, strict=True)
        )
        value = np.einsum(f"{','.join(names)}->{self.left}", *values, optimize=True)
        return (2 * product, 2 * value) if rng.random() < 0.3 else (product, value)


def moved_to(device, expression):
    arrays = tuple(x.to_device(device) for x in expression._arrays)
    return tw.Expression(expression._form, arrays, expression._scalars)


def refusal(expression, names):
    try:
        expression.evaluate(names)
    except tw.InvalidError as error:
        return str(error)
    return None


def environment(rng, bond, dtype, device):
    """Two blocks of a chain applied to its sites: the product, its indices and its value.

    The factors' axes are at times in another order.
    """
    channel, spin = tw.Axis([1] * 4, charges=[0, 0, 1, -1]), tw.Axis([1, 1], charges=[0, 1])
    link = tw.Axis(rng.integers(1, bond + 1, 3), charges=range(3))
    axes = dict.fromkeys("abcd", link) | dict.fromkeys("pqst", spin) | {"v": channel}

    def factor(names, signs):
        order = np.arange(len(names)) if rng.random() < 0.6 else rng.permutation(len(names))
        tiles, rule = [axes[names[n]] for n in order], tw.Rule([signs[n] for n in order])
        allowed = tw.ones(tiles=tiles, rule=rule, dtype=dtype, device=device).to_numpy()
        x = allowed * (rng.integers(-2, 3, (*allowed.shape, 2)) @ [1, 1j if "c" in dtype else 0])
        array = tw.asarray(x.astype(dtype), tiles=tiles, rule=rule, device=device)
        return array[",".join(names[n] for n in order)], x.transpose(np.argsort(order))

    L, left = factor("vcpas", (-1, -1, -1, 1, 1))
    theta, middle = factor("astb", (1, 1, 1, -1))
    R, right = factor("vtbqd", (-1, -1, 1, 1, -1))
    names, values = rng.choice(["cpqd", "cpqd", "dqpc", "pcdq"]), (left.conj(), middle, right)
    expected = np.einsum(f"vcpas,astb,vtbqd->{names}", *values, optimize=("greedy", 10**9))
    return L.conj() * theta * R, ",".join(names), expected
