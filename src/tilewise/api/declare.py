"""What constructors are told of an array's symmetry, and the tiles that it leaves to store."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import comb, inf, prod
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewise.arrays.array import Array, holding
from tilewise.compute.backend import Backend
from tilewise.compute.scope import current
from tilewise.dtypes import DType
from tilewise.errors import InvalidError
from tilewise.notation.form import SCALAR, Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.measure import measure
from tilewise.runtime.tensor import Home, Tensor, allocate, check_room, mask_of
from tilewise.storage.symmetric.check import (
    as_group,
    asymmetry,
    check_sign,
    check_unique,
    lacking,
    tolerance,
    within_tiles,
)
from tilewise.storage.symmetric.moves import moved_tiles
from tilewise.storage.symmetric.rearrange import Arranged, averaged, own_home, owned, rearranged
from tilewise.storage.symmetric.storage import Symmetric
from tilewise.structure.axis import Tiling, charges_of
from tilewise.structure.bundles import Arrangement
from tilewise.structure.cache import Cache
from tilewise.structure.layout import Layout, empty_layout, full_layout, sparse_layout, tile_numbers
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import intersection
from tilewise.structure.permutations import Group
from tilewise.structure.rule import Rule, allowed_pattern, checked_rule, obeying
from tilewise.tensors import convert
from tilewise.tensors.reductions import norm_of

AxisGroups: TypeAlias = Sequence[Sequence[int]] | Sequence[int]
Generators: TypeAlias = Sequence[tuple[Sequence[int], int]]

# Of a norm. The forbidden parts of integrals from quantum-chemistry programs reach 1e-9.
_TOLERANCE = 1e-8

_MOST_FILLED = 1 << 20  # elements that NumPy fills sooner than a statement is planned
_allowed: Cache[Layout] = Cache(least_bytes=8 << 20, most_bytes=256 << 20, spared=32)


class Symmetry(NamedTuple):
    """The keywords that every constructor takes, as the user gave them."""

    rule: Rule | None = None
    symmetric: AxisGroups = ()
    antisymmetric: AxisGroups = ()
    symmetries: Generators = ()
    tolerance: float | None = None

    @property
    def has_groups(self) -> bool:
        return any(type(given) is not tuple or given for given in self[1:4])

    def __bool__(self) -> bool:
        return self.rule is not None or self.has_groups or self.tolerance is not None

    def for_tiles(self, home: Home | None) -> Home | None:
        """The ranks that the library's own tiles should suit. Permuted axes need equal tiles."""
        return None if self.has_groups else home

    def least_elements(self, shape: Sequence[int]) -> int:
        """A lower bound on what an array without other zeros stores, known before its tiles."""
        if self.rule is not None or not self.has_groups:
            return 0 if self.rule is not None else prod(shape)
        # No symmetry leaves fewer than that of all axes of one extent, with signs.
        return prod(comb(extent, count) for extent, count in Counter(shape).items())


@dataclass(frozen=True)
class Declared:
    tiling: Tiling
    sparse: bool
    rule: Rule | None = None
    group: Group = field(default_factory=lambda: Group(0))
    tolerance: float | None = None

    @staticmethod
    def of(tiling: Tiling, sparse: bool, given: Symmetry) -> "Declared":
        if not given:
            return Declared(tiling, sparse)
        rule = None if given.rule is None else checked_rule(given.rule, tiling)
        group = as_group(tiling, rule, given.symmetries, given.symmetric, given.antisymmetric)
        share = given.tolerance
        is_number = isinstance(share, Real) and not isinstance(share, bool)
        if share is not None and not (is_number and 0 <= share < inf):
            raise InvalidError(f"tolerance must be a finite number, not negative, not {share!r}")
        return Declared(tiling, sparse, rule, group, share)

    def __bool__(self) -> bool:
        return self.rule is not None or bool(self.group)

    @cached_property
    def allowed(self) -> Layout:
        """Every tile that the rule allows."""
        if self.rule is None:
            return full_layout(self.tiling, self.sparse)
        layout = _allowed.get(key := (self.rule, self.tiling))
        if layout is None:
            layout = sparse_layout(self.tiling, allowed_pattern(self.rule, self.tiling), self.rule)
            _allowed.put(key, layout, layout.nbytes)
        return layout

    @cached_property
    def stored(self) -> Layout:
        """The unique tiles among those."""
        if not self.group:
            return self.allowed
        columns = self._arrangement.columns
        parts = [replace(x.all_unique_tiles(), indices=axes) for axes, x in columns if x]
        parts = [self.allowed.blocks.pattern, *parts] if self.rule else parts
        shape = {n: axis.extent for n, axis in enumerate(self.tiling)}
        return sparse_layout(self.tiling, intersection(parts).arranged(shape), self.rule)

    def full(self, value: Any, backend: Backend, home: Home | None) -> Array:
        """With one number in all that is stored."""
        is_empty = self.sparse and value == 0
        own, layout = None, empty_layout(self.tiling, self.rule) if is_empty else self.stored
        if self.group:
            check_sign(value.dtype, self.group)
            if value != 0 and self.group.is_signed and prod(layout.shape):
                raise InvalidError(lacking(min(self.group.generators, key=lambda x: x[1])))
            own, layout = moved_tiles(layout, Arrangement.of(self.tiling), self._arrangement)
            check_room(layout.elements, value.dtype, backend, home)
            home = home and own_home(home, self.tiling, own)
        tensor = allocate(backend, layout, value.dtype, home)
        options = current()
        is_live = options.trace is None and options.rehearsal is None
        if is_live and backend.on_host and home is None and layout.elements <= _MOST_FILLED:
            tensor.buffer.memory.view(value.dtype).fill(value)
        elif layout.elements:
            itself = convert.identity(len(layout.shape))
            evaluate(Form("mask", (SCALAR, itself)), itself.names, [tensor], [value], tensor)
        return holding(
            tensor if own is None else Symmetric.of(Arranged(tensor, own), self.rule, True)
        )

    def from_stored(self, tensor: Tensor) -> Array:
        """The array whose unique tiles these are."""
        tensor = tensor if tensor.layout.rule == self.rule else self._ruled(tensor)
        if not self.group:
            return holding(tensor)
        check_sign(tensor.dtype, self.group)
        check_unique(tensor.layout, self.group)
        elements, share = within_tiles(tensor.layout, self.group), self._share(tensor.dtype)
        if failure := asymmetry(tensor, elements, norm_of(tensor), share, unique=True):
            raise InvalidError(failure)
        return self._packed(tensor, rearranged(Arranged.plain(tensor), self._arrangement))

    def from_whole(self, values: Array) -> Array:
        """The array with all of these values, which nothing else refers to."""
        if self.rule is not None:
            values = holding(self._ruled(values._contents()))
        if not self.group:
            return values
        tensor, generators = values._contents(), self.group.generators
        check_sign(tensor.dtype, self.group)
        norm, share = norm_of(tensor), self._share(tensor.dtype)
        if not asymmetry(tensor, generators, norm, min(share, tolerance(tensor.dtype))):
            return self._packed(tensor, rearranged(Arranged.plain(tensor), self._arrangement))
        if failure := asymmetry(tensor, generators, norm, share):
            raise InvalidError(failure)
        return self.averaged(tensor)

    def averaged(self, tensor: Tensor) -> Array:
        """The signed mean, over the group, of a tensor of the allowed tiles."""
        if not self.group:
            return holding(tensor)
        return self._packed(tensor, averaged(Arranged.plain(tensor), self.group))

    @cached_property
    def _arrangement(self) -> Arrangement:
        return Arrangement.packing(self.tiling, self.group)

    def _packed(self, source: Tensor, values: Arranged) -> Array:
        if (
            source.home
            and (home := own_home(source.home, self.tiling, values.arrangement)) != source.home
        ):
            values = values._replace(tensor=convert.redistributed(owned(values).tensor, home))
        return holding(Symmetric.of(values, self.rule, declared=True))

    def _share(self, dtype: DType) -> float:
        if not (rounding := tolerance(dtype)):
            return 0.0
        return max(rounding, _TOLERANCE) if self.tolerance is None else self.tolerance

    def _ruled(self, tensor: Tensor) -> Tensor:
        """Without the forbidden tiles, which may hold no more than rounding."""
        assert self.rule is not None
        tiles, allowed = obeying(self.rule, self.tiling, tensor.layout.blocks.pattern)
        if not allowed.all():
            stray = convert.converted(tensor, sparse=True, keep=tiles.take(~allowed))
            limit = self._share(tensor.dtype) * norm_of(tensor)
            size = norm_of(stray)
            if size and not size <= limit < float("inf"):
                raise InvalidError(
                    f"the rule forbids tile {_largest_tile(stray)}, which is not zero; all that it "
                    f"forbids has the norm {size:.3g}, and the tolerance allows {limit:.3g}"
                )
        form = convert.identity(len(self.tiling))
        region = sparse_layout(self.tiling, tiles.take(allowed), self.rule)
        mask = mask_of(tensor.backend, region)
        masked = form._replace(kind="mask", parts=(form, form), names=())
        like = empty_layout(self.tiling, self.rule)
        return evaluate(masked, form.names, [tensor, mask], (), like, tensor.dtype)[0]


def with_total(rule: Rule, values: Array) -> Rule:
    """With the total charge of the tile that has the largest value, or 0 if there is none."""
    rule, tensor = checked_rule(Rule(rule.signs), values.axes), values._contents()
    if not tensor.layout.elements or not norm_of(tensor):
        return rule
    tiles = zip(rule.signs, values.axes, _largest_tile(tensor), strict=True)
    total = np.add.reduce([sign * charges_of(axis)[n] for sign, axis, n in tiles if sign])
    return Rule(rule.signs, total.tolist())


def _largest_tile(tensor: Tensor) -> tuple[int, ...]:
    numbers = tile_numbers(tensor.layout.tiles(), tensor.layout.tiling)
    return tuple(numbers[measure(tensor, "abs_max").argmax()].tolist())
