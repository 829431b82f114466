"""What constructors are told of an array's symmetry, and the tiles that it leaves to store."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import factorial, prod
from typing import NamedTuple, TypeAlias

from tilewise.arrays.array import Array, holding
from tilewise.errors import InvalidError
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.measure import measure
from tilewise.runtime.tensor import Tensor, allocate_like, mask_of
from tilewise.storage.symmetric.check import (
    among_unique,
    asymmetry,
    check_sign,
    check_unique,
    mean,
    tolerance,
    unique_part,
)
from tilewise.storage.symmetric.storage import Symmetric
from tilewise.structure.axis import Tiling
from tilewise.structure.cache import Cache
from tilewise.structure.layout import Layout, empty_layout, full_layout, sparse_layout, tile_numbers
from tilewise.structure.lazy import cached_property
from tilewise.structure.permutations import MAX_PERMUTATIONS, Groups, as_groups, unique_pattern
from tilewise.structure.rule import Rule, allowed_pattern, checked_rule, obeying
from tilewise.tensors import convert
from tilewise.tensors.reductions import norm_of

AxisGroups: TypeAlias = Sequence[Sequence[int]] | Sequence[int]

_allowed: Cache[Layout] = Cache(least_bytes=8 << 20, most_bytes=256 << 20, spared=32)


class Symmetry(NamedTuple):
    """The keywords that every constructor takes, as the user gave them."""

    rule: Rule | None = None
    symmetric: AxisGroups = ()
    antisymmetric: AxisGroups = ()

    @property
    def has_groups(self) -> bool:
        return any(type(given) is not tuple or given for given in self[1:])

    def __bool__(self) -> bool:
        return self.rule is not None or self.has_groups

    def least_elements(self, shape: Sequence[int]) -> int:
        """A lower bound on what an array without other zeros stores, known before its tiles."""
        images = min(factorial(len(shape)), MAX_PERMUTATIONS) if self.has_groups else 1
        return 0 if self.rule is not None else prod(shape) // images


@dataclass(frozen=True)
class Declared:
    tiling: Tiling
    sparse: bool
    rule: Rule | None = None
    groups: Groups = ()

    @staticmethod
    def of(tiling: Tiling, sparse: bool, given: Symmetry) -> "Declared":
        if not given:
            return Declared(tiling, sparse)
        rule = None if given.rule is None else checked_rule(given.rule, tiling)
        groups = as_groups(given.symmetric, given.antisymmetric, tiling)
        for axes, _ in groups:
            if rule and len({rule.signs[axis] for axis in axes}) > 1:
                raise InvalidError(f"axes {axes} are one group, so they need one sign in the rule")
        return Declared(tiling, sparse, rule, groups)

    def __bool__(self) -> bool:
        return self.rule is not None or bool(self.groups)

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
        if not self.groups:
            return self.allowed
        if self.rule is None:
            return sparse_layout(self.tiling, unique_pattern(self.tiling, self.groups))
        tiles, is_unique = among_unique(self.allowed, self.groups)
        return sparse_layout(self.tiling, tiles.take(is_unique), self.rule)

    @property
    def zero(self) -> Layout:
        """Of an array of zeros."""
        return empty_layout(self.tiling, self.rule) if self.sparse else self.stored

    def from_stored(self, tensor: Tensor) -> Array:
        """The array whose unique tiles these are."""
        tensor = tensor if tensor.layout.rule == self.rule else self._ruled(tensor)
        if not self.groups:
            return holding(tensor)
        check_sign(tensor.dtype, self.groups)
        check_unique(tensor.layout, self.groups)
        if failure := asymmetry(tensor, self.groups, norm_of(tensor), unique=True):
            raise InvalidError(failure)
        return holding(Symmetric(tensor, self.groups))

    def from_whole(self, values: Array) -> Array:
        """The array with all of these values, which nothing else refers to."""
        if self.rule is not None:
            values = holding(self._ruled(values._contents()))
        if not self.groups:
            return values
        tensor = values._contents()
        check_sign(tensor.dtype, self.groups)
        if failure := asymmetry(tensor, self.groups, norm_of(tensor)):
            raise InvalidError(failure)
        return holding(Symmetric(unique_part(tensor, self.groups), self.groups))

    def averaged(self, tensor: Tensor) -> Array:
        """The signed mean, over each group's permutations, of a tensor of the allowed tiles."""
        if not self.groups:
            return holding(tensor)
        names = convert.identity(len(self.tiling)).names
        unique = allocate_like(tensor, empty_layout(self.tiling, self.rule), tensor.dtype)
        form, scalars = mean(len(names), self.groups)
        return holding(evaluate(form, names, [tensor], scalars, Symmetric(unique, self.groups))[0])

    def _ruled(self, tensor: Tensor) -> Tensor:
        """Without the forbidden tiles, which may hold no more than rounding."""
        assert self.rule is not None
        tiles, allowed = obeying(self.rule, self.tiling, tensor.layout.blocks.pattern)
        if not allowed.all():
            stray = convert.converted(tensor, sparse=True, keep=tiles.take(~allowed))
            limit = tolerance(tensor.dtype) * norm_of(tensor)
            size = norm_of(stray)
            if size and not size <= limit < float("inf"):
                raise InvalidError(
                    f"the rule forbids tile {_largest_tile(stray)}, which is not zero; all that it "
                    f"forbids has the norm {size:.3g}"
                )
        form = convert.identity(len(self.tiling))
        region = sparse_layout(self.tiling, tiles.take(allowed))
        mask = mask_of(tensor.backend, region)
        masked = form._replace(kind="mask", parts=(form, form), names=())
        like = empty_layout(self.tiling, self.rule)
        return evaluate(masked, form.names, [tensor, mask], (), like, tensor.dtype)[0]


def _largest_tile(tensor: Tensor) -> tuple[int, ...]:
    numbers = tile_numbers(tensor.layout.tiles(), tensor.layout.tiling)
    return tuple(numbers[measure(tensor, "abs_max").argmax()].tolist())
