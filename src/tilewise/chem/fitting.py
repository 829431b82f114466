"""Density-fitted integrals, <pq|rs> = Σ_L B[L,p,r] B[L,q,s].

B is symmetric, but its rule is not. So one of two factors is always read transposed, which gives
their product the arrows of <pq|rs>.

No block with three or four virtual indices is stored. Their slices are made where they are used.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import combinations_with_replacement, product

import numpy as np

import tilewise as tw
from tilewise.chem.hamiltonian import Floats, Hamiltonian, Indices, pair_numbers
from tilewise.chem.orbitals import Space, rotated
from tilewise.chem.point_group import fitting_basis
from tilewise.chem.ranks import from_first_rank, spread_from_first_rank
from tilewise.chem.sectors import WITH_SPIN, axis_of, labelled_axis, rule_of, runs, sampled

# The elements in a slice. Small ones repeat fewer integrals, and cost more to launch.
_HOST_SLICES = 10**5, 1 << 22
_GPU_SLICES = 1 << 22, 1 << 25
_ENOUGH_PARTS = 6
_FITTING_EDGE = 256


def most_elements(device: str) -> int:
    return _slices(device)[1]


def _slices(device: str) -> tuple[int, int]:
    return _HOST_SLICES if tw.compute.get_backend(device).on_host else _GPU_SLICES


class FittedIntegrals:
    def __init__(self, hamiltonian: Hamiltonian, irreps: Indices, o: Space, v: Space) -> None:
        def adapt() -> tuple[Floats, Indices]:
            if not irreps.any() and np.less(*hamiltonian.two_electron.shape):
                return hamiltonian.two_electron, np.zeros(len(hamiltonian.two_electron), np.int64)
            basis, labels = fitting_basis(hamiltonian, irreps)
            return basis @ hamiltonian.two_electron, labels

        adapted, labels = spread_from_first_rank(adapt)
        functions = axis_of(labels, _FITTING_EDGE, v.group)
        numbers, pairs = pair_numbers(hamiltonian), hamiltonian.two_electron.shape[1]

        def block(p: Space, q: Space) -> tw.Array:
            def values(function: Indices, first: Indices, second: Indices) -> Floats:
                pq = numbers[p.source[first], q.source[second]]  # -1 if their spins differ
                return np.asarray(adapted.take(function * pairs + pq, mode="clip") * (pq >= 0))

            axes = functions, p.source_axis, q.source_axis
            return rotated(sampled(values, axes, (1, 1, -1)), p, q)

        self._o, self._v = o, v
        self.factors = {(p, q): block(p, q) for p, q in product((o, v), repeat=2)}

    def ladder(self) -> Callable[[tw.Array], tw.Array]:
        return _Ladder(self.factors[self._v, self._v], self._v)

    def three_virtual(self, closed: bool) -> tw.Array:
        """<ka|cd>, or <ka||cd>, as an operand that a statement generates slab by slab."""
        o, v = self._o, self._v
        vo, vv, axes = self.factors[v, o], self.factors[v, v], (o.axis, v.axis, v.axis, v.axis)

        def slab(k: slice, a: slice, *_: slice) -> tw.Array:
            direct, both = tw.Array(), tw.Array()
            direct["k,a,c,d"] = vo[..., k]["L,c,k"] * vv[:, a]["L,a,d"]
            if closed:
                return direct
            both["k,a,c,d"] = direct["k,a,c,d"] - direct["k,a,d,c"]
            return both

        return tw.generated(
            slab,
            [axis.extent for axis in axes],
            float,
            tiles=axes,
            rule=rule_of(axes, (1, 1, -1, -1), 0),
            whole=(2, 3),
            slab_bytes=8 * most_elements(vv.device) * len(np.unique(v.labels)),
        )

    def block(self, p: Space, q: Space, r: Space, s: Space) -> tw.Array:
        """<pq|rs>."""
        block = tw.Array()
        block["p,q,r,s"] = self.factors[r, p]["L,r,p"] * self.factors[q, s]["L,q,s"]
        return block


class _Ladder:
    """``Integrals.half_ladder``. The virtuals are cut into *parts*, each with some of every label.

    Making (ac|bd) costs more than using it, so only an eighth is made: the slices with parts a ≥ c,
    d ≥ b and (a, c) ≥ (d, b). Each serves for four products, and the mirror image gives the rest.
    """

    def __init__(self, vv: tw.Array, v: Space) -> None:
        (least, most), blocks = _slices(vv.device), np.diff(runs(v.labels))
        elements = len(v) ** 4 / len(blocks)
        fast = min(round((elements / len(blocks) / least) ** 0.25), _ENOUGH_PARTS)
        count = from_first_rank(
            lambda: min(max(fast, math.ceil((elements / most) ** 0.25)), (blocks.max() + 1) // 2)
        )
        pairs, odd = np.divmod(blocks[:, None], 2)  # even lengths align the rows of the matrices
        sizes = 2 * (pairs // count + (np.arange(count) < pairs % count))
        sizes[:, -1:] += odd
        block, part = np.nonzero(sizes)
        self._axis = labelled_axis(
            sizes[block, part].tolist(), v.labels[runs(v.labels)[block]].tolist(), v.group
        )
        self._parts = [np.flatnonzero(part == n).tolist() for n in range(count)]
        cut = vv.retile((vv.axes[0], self._axis, self._axis))
        self._factors = {
            (a, c): cut.blocks[:, self._parts[a], self._parts[c]].copy()
            for c, a in combinations_with_replacement(range(count), 2)
        }

    def __call__(self, tau: tw.Array) -> tw.Array:
        parts, cut = self._parts, tau.retile((*tau.axes[:2], self._axis, self._axis))
        pairs = list(product(range(len(parts)), repeat=2))
        taus = {(c, d): cut.blocks[..., parts[c], parts[d]].copy() for c, d in pairs}
        halves = defaultdict[tuple[int, int], tw.Array](tw.Array)
        for (d, b), (a, c) in combinations_with_replacement(self._factors, 2):
            weight, direct, crossed = 0.5 if (a, c) == (d, b) else 1.0, tw.Array(), tw.Array()
            direct["a,b,c,d"] = weight * self._factors[a, c]["L,a,c"] * self._factors[d, b]["L,d,b"]
            halves[a, b]["i,j,a,b"] += taus[c, d]["i,j,c,d"] * direct["a,b,c,d"]
            if a != c and b != d:
                halves[c, d]["i,j,c,d"] += taus[a, b]["i,j,a,b"] * direct["a,b,c,d"]
            if a != c or b != d:
                if self._axis.group == WITH_SPIN:  # c and a exchange their arrows
                    axes = [direct.axes[n] for n in (2, 1, 0, 3)]
                    shape, rule = [axis.extent for axis in axes], rule_of(axes, (1, 1, -1, -1), 0)
                    crossed = tw.zeros(shape, tiles=axes, rule=rule)
                crossed["c,b,a,d"] = direct["a,b,c,d"]
            if a != c:
                halves[c, b]["i,j,c,b"] += taus[a, d]["i,j,a,d"] * crossed["c,b,a,d"]
            if b != d:
                halves[a, d]["i,j,a,d"] += taus[c, b]["i,j,c,b"] * crossed["c,b,a,d"]
        del taus
        cut["i,j,a,b"] *= 0
        while halves:
            (a, b), half = halves.popitem()
            cut.blocks[..., parts[a], parts[b]]["i,j,a,b"] += half["i,j,a,b"]
        return cut.retile(tau.axes)
