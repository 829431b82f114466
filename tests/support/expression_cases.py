"""Random index expressions, each built twice: for tilewise, and as plain NumPy arithmetic.

The generator decides which names are summed and draws them fresh, so its oracle does not depend on
how the library applies Einstein's rule.
"""

import itertools
from dataclasses import dataclass

import numpy as np

import tilewise as tw


def random_tiles(rng, extent):
    """Uneven tiles, some of them empty."""
    cuts = np.sort(rng.integers(0, extent + 1, rng.integers(0, 4)))
    return tuple(np.diff([0, *cuts, extent]).tolist())


def tile_slices(tiles):
    bounds = [np.cumsum([0, *sizes]) for sizes in tiles]
    for index in itertools.product(*(range(len(sizes)) for sizes in tiles)):
        yield index, tuple(slice(b[n], b[n + 1]) for b, n in zip(bounds, index, strict=True))


def random_values(rng, shape, dtype):
    """Small whole numbers, none zero, so that every type holds sums of products exactly."""
    values = rng.choice([-2, -1, 1, 2], shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-1, 2, shape)
    return np.asarray(values).astype(dtype)


def random_array(rng, shape, dtype, device, sparse=None, decay=False):
    """An array and its NumPy twin. With ``decay``, the tiles' norms span many decades."""
    values = random_values(rng, shape, dtype)
    tiles = tuple(random_tiles(rng, extent) for extent in shape)
    sparse = rng.random() < 0.6 if sparse is None else sparse
    absent = rng.choice([0, 0.3, 0.7]) if sparse else 0
    for _, where in tile_slices(tiles):
        values[where] *= (rng.random() >= absent) * (10 ** -rng.uniform(0, 5) if decay else 1)
    if not sparse and rng.random() < 0.3 and tw.compute.get_backend(device).on_host and shape:
        order = rng.permutation(len(shape))
        strided = np.flip(np.flip(values.transpose(order)).copy()).transpose(np.argsort(order))
        return tw.asarray(strided, tiles=tiles, device=device, copy=False), values
    return tw.asarray(values, tiles=tiles, sparse=sparse, device=device), values


@dataclass
class Pair:
    expression: object
    values: np.ndarray
    names: list

    def over(self, names):
        """The values with one axis for each of ``names``, of extent 1 where they lack it."""
        ordered = self.values.transpose([self.names.index(n) for n in names if n in self.names])
        return ordered[tuple(slice(None) if n in self.names else None for n in names)]


class Generator:
    def __init__(self, seed, dtypes, device, decay=False):
        self.rng = np.random.default_rng(seed)
        self.dtypes, self.device, self.decay = dtypes, device, decay
        self.extents = {}

    def new_names(self, count):
        names = [f"n{len(self.extents) + n}" for n in range(count)]
        for name in names:
            self.extents[name] = int(
                self.rng.choice([0, 1, 2, 3, 5], p=[0.02, 0.08, 0.2, 0.3, 0.4])
            )
        return names

    def array(self, names, sparse=None):
        dtype = self.dtypes[self.rng.integers(len(self.dtypes))]
        shape = tuple(self.extents[name] for name in names)
        return random_array(self.rng, shape, dtype, self.device, sparse, self.decay)

    def subset(self, names):
        return [name for name in names if self.rng.random() < 0.5]

    def expression(self, names, depth):
        """Free in exactly ``names``, however they are used around it."""
        kinds = [self.product, self.product, self.sum, self.unary, self.total, self.masked]
        build = kinds[self.rng.integers(len(kinds))] if depth else self.operand
        pair = build(list(self.rng.permutation(names)) if names else [], depth - 1)
        return Pair(pair.expression.keep(",".join(names)), pair.values, pair.names)

    def operand(self, names, depth):
        labels = list(names)
        if len(labels) < 4 and self.rng.random() < 0.15:
            diagonal = labels[:1] if labels and self.rng.random() < 0.5 else self.new_names(1) * 2
            labels = list(self.rng.permutation(labels + diagonal))
        array, values = self.array(labels)
        return Pair(
            array[",".join(labels)], self._einsum([Pair(None, values, labels)], names), names
        )

    def product(self, names, depth):
        carried = [[] for _ in range(self.rng.integers(2, 4))]
        for name in names:
            for factor in self.rng.permutation(len(carried))[: 1 + (self.rng.random() < 0.25)]:
                carried[factor].append(name)
        for name in self.new_names(self.rng.integers(0, 3 if len(names) < 4 else 2)):
            for factor in self.rng.permutation(len(carried))[: 2 + (self.rng.random() < 0.2)]:
                carried[factor].append(name)
        factors = [self.expression(own, self.rng.integers(depth + 1)) for own in carried]
        expression = factors[0].expression
        for factor in factors[1:]:
            expression = expression * factor.expression
        return Pair(expression, self._einsum(factors, names), names)

    def sum(self, names, depth):
        total = self.expression(names, depth)
        expression, values = total.expression, total.over(names)
        for _ in range(self.rng.integers(1, 3)):
            term = self.expression(names if self.rng.random() < 0.7 else self.subset(names), depth)
            if self.rng.random() < 0.5:
                expression, values = expression + term.expression, values + term.over(names)
            else:
                expression, values = expression - term.expression, values - term.over(names)
        return Pair(expression, np.asarray(values), names)

    def unary(self, names, depth):
        inner = self.expression(names, depth)
        e, v = inner.expression, inner.over(names)
        options = [(-e, -v), (e.conj(), v.conj()), (3 * e, 3 * v), (e + 1, v + 1), (e * 0, v * 0)]
        if v.dtype.kind != "i":
            own = self.subset(names)
            divisor, values = self.array(own, sparse=False)
            quotient = v / Pair(None, values, own).over(names)
            options += [(e / 4, v / 4), (e / divisor[",".join(own)], quotient)]
        if v.dtype.kind == "c":
            options.append(((2j * e).conj(), (2j * v).conj()))
        expression, values = options[self.rng.integers(len(options))]
        return Pair(expression, np.asarray(values), names)

    def total(self, names, depth):
        (summed,) = self.new_names(1)
        inner = self.expression([*names, summed], depth)
        return Pair(inner.expression.sum(summed), inner.over([*names, summed]).sum(axis=-1), names)

    def masked(self, names, depth):
        inner, own = self.expression(names, depth), self.subset(names)
        mask, values = self.array(own, sparse=True)
        stored = Pair(None, values != 0, own).over(names)
        expression = inner.expression.mask(mask[",".join(own)])
        return Pair(expression, np.asarray(inner.over(names) * stored), names)

    def _einsum(self, pairs, names):
        used = list(dict.fromkeys(name for pair in pairs for name in pair.names))
        operands = [x for p in pairs for x in (p.values, [used.index(n) for n in p.names])]
        return np.asarray(np.einsum(*operands, [used.index(name) for name in names]))
