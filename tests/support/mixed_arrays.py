"""Random arrays of every kind, each beside NumPy's model of it. Views are modelled by views."""

import pickle
import random
from dataclasses import dataclass
from math import factorial, prod

import numpy as np

import tilewise as tw

PLAIN = ("dense", "sparse", "ruled", "shared")
SPECIAL = ("declared", "inherited", "diagonal", "generated", "compressed")
DERIVED = ("sliced", "transposed", "blocks", "stored")
# Element types in which arithmetic wraps round or overflows. Any of NumPy's codes may be listed,
# also after "large": such integers span their type, and a product of two floats fills float16.
EDGE_TYPES = ["i1", "f2", "?", "u1", "large i1", "large u1", "large i8", "large f2"]
LARGE_FLOAT = 250


@dataclass(eq=False)
class Held:
    array: tw.Array
    model: np.ndarray
    story: str
    read_only: bool = False
    declared: bool = False
    parent: "Held | None" = None
    lent: np.ndarray | None = None  # the memory that the array shares

    @property
    def root(self):
        return self if self.parent is None else self.parent.root

    def viewed(self, array, model, how):
        story = f"{self.story}{how}"
        if array is self.array:
            return self
        return Held(array, model, story, self.read_only, parent=self)


def allowed_by(rule, axes):
    """For each element, whether the rule allows it."""
    charged = [(n, axis) for n, axis in enumerate(axes) if rule.signs[n]]
    total = -np.sum(rule.total)
    for n, axis in charged:
        charges = np.repeat(np.ravel(axis.charges), axis.sizes).astype(int)
        total = total + rule.signs[n] * charges.reshape(-1, *[1] * (len(axes) - n - 1))
    order = int(charged[0][1].group[1:]) if charged and charged[0][1].group != "U1" else 0
    return np.broadcast_to((total % order if order else total) == 0, [a.extent for a in axes])


class Maker:
    """One seed's arrays favour a few kinds, extents and tilings, so that features meet.

    With ``edge``, one of ``EDGE_TYPES``, most arrays have that type.
    """

    def __init__(self, seed, device, folder, edge=None):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.device, self.folder, self.pool, self.usual = device, folder, [], {}
        rng = self.rng
        self.extents = [rng.choice([2, 3, 4, 5, 6, 9])] * 3 + [rng.choice([0, 1, 1, 2, 3, 4, 5])]
        self.kinds = [*rng.sample(PLAIN, 2), *rng.choices(SPECIAL, k=3)]
        self.kinds = self.kinds[1:3] if self.chance(0.5) else self.kinds
        self.derived = rng.choice([0, 0.15, 0.4])
        self.group = rng.choice(["U1", "U1", "Z2", "Z3"])
        self.types = ["f8", "f8", rng.choice(["f8", "c16", "i8", "f4", "c8"])]
        self.types = self.types[2:] if self.chance(0.2) else self.types
        self.wild = self.chance(0.15)
        self.largest = LARGE_FLOAT if edge else 60
        if edge:
            self.types = [edge, edge, rng.choice([edge, "f8", "f4", "i8", *EDGE_TYPES])]

    def chance(self, share):
        return self.rng.random() < share

    def axis(self, extent):
        cuts = sorted(self.rng.randint(0, extent) for _ in range(self.rng.choice([0, 1, 2, 2, 3])))
        sizes = np.diff([0, *cuts, extent]).tolist()
        charges = [self.rng.randint(0, 1 if self.group == "Z2" else 2) for _ in sizes]
        new = tw.Axis(sizes, charges=charges, group=self.group)
        return self.usual.setdefault(extent, new) if self.chance(0.85) else new

    def values(self, axes, sparse=False, tame=False):
        *large, code = self.rng.choice(self.types).split()
        shape, dtype = [axis.extent for axis in axes], np.dtype(code)
        top = 3 if not large else LARGE_FLOAT if dtype.kind == "f" else np.iinfo(dtype).max
        low, top = {"b": (0, 1), "u": (0, top)}.get(dtype.kind, (-top, top))
        x = np.array(self.numbers.integers(low, top, shape, endpoint=True), dtype)
        if dtype.kind == "c":
            x += 1j * self.numbers.integers(-3, 4, shape)
        if self.wild and not tame and x.size and dtype.kind in "fc" and self.chance(0.4):
            x.flat[self.rng.randrange(x.size)] = self.rng.choice([np.nan, np.inf, -np.inf])
        if sparse:
            kept = np.array(self.numbers.random([len(axis) for axis in axes]) < 0.6)
            for n, axis in enumerate(axes):
                kept = kept.repeat(axis.sizes, n)
            x[~kept] = 0
        return x

    def new(self, shape):
        return self.make([self.axis(extent) for extent in shape])

    def make(self, axes, depth=2):
        kinds = DERIVED if depth and axes and self.chance(self.derived) else self.kinds
        kind = self.rng.choice(kinds)
        held = getattr(self, f"_{kind}")(axes, depth - 1) or self._dense(axes, 0)
        if held not in self.pool:
            self.pool.append(held)
        return held

    def _held(self, kind, x, axes, **keywords):
        array = tw.asarray(x, tiles=axes, device=self.device, **keywords)
        return Held(array, x, f"{kind}<{x.dtype} {array.tiles} {keywords}>")

    def _rule(self, axes, groups=()):
        signs = [self.rng.choice([1, 1, -1, -1, 0]) for _ in axes]
        for group in groups:
            signs = [signs[group[0]] if n in group else sign for n, sign in enumerate(signs)]
        return tw.Rule(signs, self.rng.randint(0, 1)) if any(signs) else None

    def _dense(self, axes, _):
        return self._held("dense", self.values(axes), axes)

    def _sparse(self, axes, _):
        return self._held("sparse", self.values(axes, sparse=True), axes, sparse=True)

    def _ruled(self, axes, _):
        if rule := self._rule(axes):
            x = np.where(allowed_by(rule, axes), self.values(axes), False)
            return self._held("ruled", x, axes, rule=rule, sparse=self.chance(0.5))

    def _shared(self, axes, _):
        if self.device in ("cpu", "reference") and axes:
            x = self.values(axes)
            lent = np.zeros([2 * n for n in x.shape], x.dtype, order=self.rng.choice("CF"))
            lent = lent[tuple(slice(None, None, self.rng.choice([2, -2])) for _ in axes)]
            lent[...] = x
            array = tw.asarray(lent, tiles=axes, device=self.device, copy=False)
            return Held(array, x, f"shared<{x.dtype} {array.tiles}>", lent=lent)

    def _declared(self, axes, _):
        order, groups = self.rng.sample(range(len(axes)), len(axes)), []
        while order:
            one = order.pop()
            if alike := [n for n in order if axes[n] == axes[one]]:
                groups.append((one, *alike[: self.rng.choice([1, 1, 2])]))
                order = [n for n in order if n not in groups[-1]]
        if not groups:
            return None
        sparse, rule = self.chance(0.4), self._rule(axes, groups) if self.chance(0.3) else None
        x, keywords = self.values(axes, sparse, tame=True), {}
        if abs(x).max(initial=0) > 60:  # the sums below must not wrap round
            x = x // prod(factorial(len(group)) for group in groups)
        for group in groups:
            sign = 1 if x.dtype.kind in "bu" else self.rng.choice([1, -1])
            join = np.add if sign > 0 else np.subtract
            x = join(x, x.swapaxes(*group[:2]))
            if len(group) == 3:
                x = join(x, x.swapaxes(group[0], group[2]) + x.swapaxes(group[1], group[2]))
            keywords.setdefault("symmetric" if sign > 0 else "antisymmetric", []).append(group)
        x = np.where(allowed_by(rule, axes), x, False) if rule else x
        held = self._held("declared", x, axes, sparse=sparse, rule=rule, **keywords)
        held.declared = True
        return held

    def _inherited(self, axes, depth):
        if held := self._declared(axes, depth):
            if held.model.dtype == bool:
                return Held(~held.array, ~held.model, f"~{held.story}")
            return Held(-held.array, -held.model, f"-{held.story}")

    def _diagonal(self, axes, _):
        if len(axes) > 1 and len(set(axes)) == 1:
            d = self.values(axes[:1])
            x = np.zeros(d.shape * len(axes), d.dtype)
            x[(np.arange(len(d)),) * len(axes)] = d
            array = tw.diagonal_array(d, len(axes), tiles=axes[0], device=self.device)
            return Held(array, x, f"diagonal<{x.dtype} {array.tiles}>")

    def _generated(self, axes, depth):
        source = self.rng.choice([self._dense, self._sparse, self._ruled])(axes, depth)
        if source is None or not axes:
            return None
        x, like = source.model, source.array
        keywords = self.rng.choice([{}, {"slab_bytes": 64}, {"per_tile": True}, {"whole": 0}])
        more = {"pattern": like, "rule": like.rule} if like.sparse else {}
        array = tw.generated(
            lambda *box: x[box],
            x.shape,
            x.dtype,
            tiles=axes,
            device=self.device,
            **keywords,
            **more,
        )
        return Held(array, x.copy(), f"generated<{source.story} {keywords}>", read_only=True)

    def _compressed(self, axes, _):
        if axes:
            x = self.values(axes)
            x[self.numbers.random(x.shape) < 0.6] = 0
            format = self.rng.choice(["csr", "csc", "coo", "bsr"]) if x.ndim == 2 else "coo"
            size = [2 - n % 2 for n in x.shape] if format == "bsr" else None
            array = tw.sparse.asarray(x, format, self.device, blocksize=size)
            return Held(array, x, f"{format}<{x.dtype} {x.shape}>")

    def _wider(self, axes, depth):
        """With one more tile, of two elements, at the start of each axis."""
        wide = [
            tw.Axis((2, *axis.sizes), charges=(1, *np.ravel(axis.charges)), group=self.group)
            for axis in axes
        ]
        return self.make(wide, depth)

    def _sliced(self, axes, depth):
        parent = self._wider(axes, depth)
        key = (self.rng.choice([np.s_[2:], np.s_[1:-1], np.s_[:1:-1]]),) * len(axes)
        return parent.viewed(parent.array[key], parent.model[key], f"[{key[0]}…]")

    def _blocks(self, axes, depth):
        parent, key = self._wider(axes, depth), (np.s_[2:],) * len(axes)
        if any(sizes[0] != 2 for sizes in parent.array.tiles):
            return parent.viewed(parent.array[key], parent.model[key], "[2:…]")
        view = parent.array.blocks[(np.s_[1:],) * len(axes)]
        return parent.viewed(view, parent.model[key], ".blocks[1:…]")

    def _transposed(self, axes, depth):
        order = self.rng.sample(range(len(axes)), len(axes))
        parent = self.make([axes[order.index(n)] for n in range(len(axes))], depth)
        view = parent.array.transpose(order)
        return parent.viewed(view, parent.model.transpose(order), f".transpose{order}")

    def _stored(self, axes, depth):
        source = self.make(axes, depth)
        if "generated" in source.story:
            return source
        if tw.world().size == 1 and self.chance(0.8):
            array = pickle.loads(pickle.dumps(source.array))
        else:
            tw.save(self.folder / "a.h5", source.array)
            array = tw.load(self.folder / "a.h5", device=self.device)
        return Held(
            array, source.model.copy(), f"stored<{source.story}>", declared=source.root.declared
        )


def check_claims(array, values):
    """What the array says of its rule and its symmetry is true of its values."""
    assert array.shape == values.shape == tuple(map(sum, array.tiles))
    if array.rule is not None:
        assert not values[~allowed_by(array.rule, array.axes)].any(), f"{array.rule} is broken"
    values = values.astype(complex)
    size = np.abs(values[np.isfinite(values)]).max(initial=1)
    for sign, groups in ((1, array.symmetric), (-1, array.antisymmetric)):
        for one, *others in groups:
            for other in others:
                gap = values - sign * values.swapaxes(one, other)
                assert not (abs(gap) > 1e-4 * size).any(), (
                    f"axes {one}, {other} lack their symmetry"
                )
