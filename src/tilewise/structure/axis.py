"""How axes are cut into tiles, and the spellings that users have for that."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from copy import copy
from functools import lru_cache
from itertools import islice
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tilewise.errors import InvalidError, TooLargeError, brief
from tilewise.structure.charges import (
    Charge,
    Graded,
    Moduli,
    as_charges,
    as_public,
    graded,
    group_name,
    reduced,
)
from tilewise.structure.lazy import cached_property
from tilewise.structure.rows import Ints, digest_of, offsets_of, sorted_union

MAX_RANK = 64
MAX_TILES_PER_AXIS = 2**26
MAX_EXTENT = 2**48

# Elements in a tile that the library chooses. Sparse tiles are small so as to follow the zeros.
_DENSE_TILE, _SPARSE_TILE = 2**20, 2**12
# It makes them larger where an axis would have more than this, since each takes memory.
_MOST_CHOSEN_TILES = 2**22


class Axis:
    """The tiles along one axis, with optional names and charges. Its ``len`` counts the tiles.

    Args:
        sizes: The size of each tile, in order. A size may be zero.
        spaces: Names for runs of tiles, such as ``{"occ": range(0, 2)}``. ``A.blocks["occ"]`` is
            then a view of those tiles.
        charges: An integer for each tile, or a tuple with one for each factor of the group.
        group: The group of the charges: ``"U1"``, which is the default, ``"Z2"``, ``"Z3"`` and so
            on, or a product such as ``"U1xZ2"``.
        fermionic: Whether tiles of odd charge hold fermions, whose exchange changes a sign. A
            product group takes a flag for each factor.

    Examples:
        >>> orbitals = tw.Axis((2, 3, 4), spaces={"occ": range(0, 1), "vir": range(1, 3)})
        >>> tw.zeros(tiles=(orbitals, orbitals)).blocks["occ", "vir"].shape
        (2, 7)
    """

    # Of a fused axis, the parts' signs relative to its own, if its charges do not tell them.
    _arrows: tuple[int, ...] = ()

    def __init__(
        self,
        sizes: Iterable[int],
        *,
        spaces: Mapping[str, range | slice | int] | None = None,
        charges: Iterable[int | Sequence[int]] | None = None,
        group: str | None = None,
        fermionic: bool | Sequence[bool] = False,
    ) -> None:
        given = _as_sizes(sizes)
        bounds = offsets_of(given.astype(np.int64))
        named = _as_spaces({} if spaces is None else spaces, len(given))
        cuts = bounds if given.all() else sorted_union(bounds)
        moduli, rows = as_charges(charges, group, len(given))
        self._set(
            bounds,
            cuts,
            named,
            graded(moduli, fermionic) if fermionic is not False else moduli,
            rows,
        )

    def _set(
        self, bounds: Ints, cuts: Ints, spaces: dict[str, range], moduli: Moduli, charges: Ints
    ) -> None:
        self._bounds, self._cuts, self._spaces = bounds, cuts, spaces
        self._moduli, self._charges = moduli, charges
        self.extent = int(bounds[-1])
        charged = [np.array(self._moduli), self._charges] if self._moduli else []
        charged += [np.array(moduli.flags)] if type(moduli) is Graded else []
        self._charge_digest = digest_of([self._bounds, *charged])
        self._digest = self._charge_digest + repr(self._spaces).encode()

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The size of each tile."""
        return tuple(np.diff(self._bounds).tolist())

    @cached_property
    def extent(self) -> int:
        """The number of elements along the axis."""
        return int(self._bounds[-1])

    @property
    def spaces(self) -> dict[str, range]:
        """The tile numbers of each named space."""
        return dict(self._spaces)

    @property
    def group(self) -> str | None:
        """The name of the group of the charges, or None if there are no charges."""
        return group_name(self._moduli) if self._moduli else None

    @property
    def fermionic(self) -> bool | tuple[bool, ...]:
        """False if no charge counts fermions; else True, or a product group's flags."""
        if type(self._moduli) is not Graded:
            return False
        return len(self._moduli) == 1 or self._moduli.flags

    @cached_property
    def charges(self) -> tuple[Charge, ...] | None:
        """The charge of each tile, which is a tuple if the group is a product."""
        return tuple(map(as_public, self._charges.tolist())) if self._moduli else None

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Axis) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        spaces = f", spaces={self._spaces}" if self._spaces else ""
        charges = f", charges={self.charges}, group={self.group!r}" if self._moduli else ""
        fermionic = f", fermionic={self.fermionic}" if self.fermionic else ""
        return f"Axis({self.sizes}{spaces}{charges}{fermionic})"


Tiling: TypeAlias = tuple[Axis, ...]
TileSpec: TypeAlias = int | Axis | Sequence[int | Sequence[int] | Axis] | None


def charged_axis(cuts: Ints, moduli: Moduli, charges: Ints) -> Axis:
    """Of tiles that hold elements and charges that are reduced, none of which is checked."""
    axis = Axis.__new__(Axis)
    axis._set(cuts, cuts, {}, moduli, charges)
    return axis


def with_arrows(axis: Axis, arrows: Sequence[int]) -> Axis:
    """A fused axis that remembers its parts' signs, relative to its own."""
    if not arrows:
        return axis
    marked = copy(axis)
    marked._arrows, marked._digest = tuple(arrows), axis._digest + repr([*arrows]).encode()
    return marked


def arrows_of(axis: Axis) -> tuple[int, ...]:
    return axis._arrows


# These are on every statement's way, so they are not written in Python.
# Where each tile starts, and then the extent; and the bounds of the tiles that hold elements.
bounds_of: Callable[[Axis], Ints] = operator.attrgetter("_bounds")
cuts_of: Callable[[Axis], Ints] = operator.attrgetter("_cuts")
# A row for each tile, and a column for each factor of the group.
charges_of: Callable[[Axis], Ints] = operator.attrgetter("_charges")
moduli_of: Callable[[Axis], Moduli] = operator.attrgetter("_moduli")
extent_of: Callable[[Axis], int] = operator.attrgetter("extent")
# Equal for equal axes alone.
signature_of: Callable[[Axis], bytes] = operator.attrgetter("_digest")


def held_charges(axis: Axis) -> Ints:
    """The charges of the tiles that hold elements."""
    if axis._cuts is axis._bounds:
        return axis._charges
    return axis._charges[np.diff(axis._bounds) > 0]


def same_charges(one: Axis, other: Axis) -> bool:
    """Whether two axes differ at most in their spaces."""
    return one._charge_digest == other._charge_digest


def charge_flips(one: Axis, other: Axis) -> set[int]:
    """Those of +1 and −1 that take each element's charge on one axis to that on the other."""
    if one._moduli != other._moduli or one.extent != other.extent:
        return set()
    starts = sorted_union(one._cuts, other._cuts)[:-1]
    mine, theirs = (x._charges[x._bounds.searchsorted(starts, "right") - 1] for x in (one, other))
    return {flip for flip in (1, -1) if np.array_equal(reduced(flip * mine, one._moduli), theirs)}


def sub_axis(axis: Axis, tiles: Sequence[int] | Ints, sizes: Ints | None = None) -> Axis:
    """The axis of some tiles, perhaps cut to other sizes; a space that stays a run is kept."""
    numbers = np.asarray(tiles, np.int64)
    spaces = {}
    for name, run in axis._spaces.items():
        found = np.flatnonzero((run.start <= numbers) & (numbers < run.stop)).tolist()
        if found and found[-1] - found[0] + 1 == len(found):
            spaces[name] = range(found[0], found[-1] + 1)
    return Axis(
        np.diff(axis._bounds)[numbers] if sizes is None else sizes,
        spaces=spaces,
        charges=axis._charges[numbers] if axis._moduli else None,
        group=axis.group,
        fermionic=axis.fermionic,
    )


def tiles_of_space(axis: Axis, name: str) -> range:
    if name not in axis._spaces:
        known = ", ".join(map(repr, axis._spaces)) or "none"
        raise InvalidError(f"this axis has no space {name!r}; it has {known}")
    return axis._spaces[name]


def _as_sizes(sizes: Any) -> Ints:
    try:
        if operator.length_hint(sizes) > MAX_TILES_PER_AXIS:
            raise OverflowError
        given = np.asarray(sizes if isinstance(sizes, np.ndarray) else list(sizes))
    except OverflowError:
        raise TooLargeError(f"an axis can have at most {MAX_TILES_PER_AXIS:,} tiles") from None
    except (TypeError, ValueError) as error:
        raise InvalidError(f"tile sizes must be a list of integers, not {brief(sizes)}") from error
    if given.ndim != 1 or (given.size and (given.dtype.kind not in "iu" or given.min() < 0)):
        raise InvalidError(f"tile sizes must be integers, none negative, not {brief(sizes)}")
    if given.sum(dtype=float) > MAX_EXTENT:
        raise TooLargeError(f"an axis can have at most {MAX_EXTENT:,} elements")
    return given


def _as_spaces(spaces: Any, tiles: int) -> dict[str, range]:
    if not isinstance(spaces, Mapping) or not all(isinstance(name, str) for name in spaces):
        raise InvalidError(f'spaces are given as in {{"occ": range(0, 2)}}, not as {spaces!r}')
    runs = {}
    for name, run in sorted(spaces.items()):
        if not isinstance(run, range | slice):
            number = as_integer(run, f"space {name!r}, unless a range of tile numbers,")
            run = range(number, number + 1)
        start = as_integer(0 if run.start is None else run.start, "a tile number")
        stop = as_integer(tiles if run.stop is None else run.stop, "a tile number")
        if run.step not in (None, 1) or not 0 <= start <= stop <= tiles:
            raise InvalidError(
                f"space {name!r} must be a run of tile numbers from 0 to {tiles}, not {run!r}"
            )
        runs[str(name)] = range(start, stop)
    return runs


def as_integer(value: Any, what: str) -> int:
    if type(value) is int:
        return value
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise InvalidError(f"{what} must be an integer, not {brief(value)}")


def as_shape(shape: Any) -> tuple[int, ...]:
    """Check a shape, given as one extent or several."""
    if type(shape) in (tuple, list) and len(shape) <= MAX_RANK:
        for extent in shape:
            if type(extent) is not int or not 0 <= extent <= MAX_EXTENT:
                break
        else:
            return tuple(shape)
    is_list = np.iterable(shape) and not isinstance(shape, str | bytes | Mapping | Set)
    given = islice(shape, MAX_RANK + 1) if is_list else [shape]
    extents = tuple(as_integer(extent, "an extent") for extent in given)
    if any(extent < 0 for extent in extents):
        raise InvalidError(f"shape {brief(extents)} has a negative extent")
    if len(extents) > MAX_RANK:
        raise TooLargeError(f"the rank of this shape is past the limit of {MAX_RANK}")
    if any(extent > MAX_EXTENT for extent in extents):
        raise TooLargeError(f"shape {brief(extents)} has an extent past {MAX_EXTENT:,}")
    return extents


def make_tiling(tiles: Any, shape: Sequence[int], sparse: bool = False) -> Tiling:
    """The tiling of ``shape`` that ``tiles`` describes; for None, the library's choice."""
    if tiles is None:
        return default_tiling(tuple(shape), sparse)
    if isinstance(tiles, str) or not np.iterable(tiles):
        tiles = [tiles] * len(shape)
    specs = list(tiles)
    if len(shape) == 1 and len(specs) > 1 and not any(map(np.iterable, specs)):
        specs = [specs]  # a vector's sizes need no second bracket
    if len(specs) != len(shape):
        raise InvalidError(f"tiles has {len(specs)} entries, but the array has {len(shape)} axes")
    return tuple(map(_make_axis, specs, shape, range(len(shape))))


@lru_cache(maxsize=1024)
def default_tiling(shape: tuple[int, ...], sparse: bool = False) -> Tiling:
    long_axes = max(1, sum(extent > 1 for extent in shape))
    edge = max(2, round((_SPARSE_TILE if sparse else _DENSE_TILE) ** (1 / long_axes)))
    edges = [max(edge, -(-extent // _MOST_CHOSEN_TILES)) for extent in shape]
    return tuple(map(_make_axis, edges, shape, range(len(shape))))


def tile_count(tiling: Tiling) -> int:
    return prod(len(axis) for axis in tiling)


def _make_axis(spec: Any, extent: int, position: int) -> Axis:
    if isinstance(spec, Axis) or (np.iterable(spec) and not isinstance(spec, str)):
        axis = spec if isinstance(spec, Axis) else Axis(spec)
        if axis.extent != extent:
            raise InvalidError(
                f"the tile sizes of axis {position} add up to {axis.extent}, "
                f"but its extent is {extent}"
            )
        return axis
    edge = as_integer(spec, "a tile edge")
    if edge < 1:
        raise InvalidError(f"a tile edge must be positive, not {edge}")
    if extent > edge * MAX_TILES_PER_AXIS:
        raise TooLargeError(
            f"edge {edge} cuts axis {position} into more than {MAX_TILES_PER_AXIS:,} tiles"
        )
    return _even_axis(extent, min(edge, max(extent, 1)))


@lru_cache(maxsize=256)
def _even_axis(extent: int, edge: int) -> Axis:
    if not extent:
        return Axis([0])  # as in Dask, one empty tile
    cuts = np.minimum(np.arange(0, extent + edge, edge, dtype=np.int64), extent)
    return charged_axis(cuts, *as_charges(None, None, len(cuts) - 1))


def tile_number(value: Any, axis: Axis) -> int:
    """Check the number of a tile; a negative one counts from the end."""
    number = as_integer(value, "a tile number")
    if not -len(axis) <= number < len(axis):
        raise InvalidError(f"tile {number} is out of range for an axis of {len(axis)} tiles")
    return number % len(axis)
