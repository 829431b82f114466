"""A statement with all that its plan depends on: no values, norms or addresses."""

from typing import ClassVar, NamedTuple, TypeAlias

from tilewise.dtypes import DType
from tilewise.ir.interning import Interned
from tilewise.ir.program import Lowered
from tilewise.ir.statement import Statement
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import Layout
from tilewise.structure.lazy import cached_property
from tilewise.structure.rule import Rule, is_graded

# How an operand's memory lies to the target's: apart, the same elements in the same places, or
# any other overlap.
APART, SAME, OVERLAPS = 0, 1, 2


class Packing(metaclass=Interned):
    """How a special storage holds its values: a frozen dataclass that stands where a layout would.

    Equal packings are one object, so they key plans as cheaply as layouts do.
    """

    # Among the packings of a statement, the kind with the highest is lowered first.
    precedence: ClassVar[int]
    # Whether the structure of results follows from values, so that explaining has to run.
    follows_values: ClassVar[bool] = False
    is_bound: ClassVar[bool] = False

    layout: Layout  # of the one tensor that the storage holds

    def lower(self, request: "Request") -> Lowered:
        """A program for the request in which no statement has a packing of this class."""
        raise NotImplementedError

    def cover(self) -> Layout:
        """A plain layout with every tile that may be other than zero."""
        return self.layout

    @property
    def tiling(self) -> Tiling:
        return self.layout.tiling

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.extent for axis in self.tiling)

    @property
    def sparse(self) -> bool:
        return True

    @property
    def rule(self) -> Rule | None:
        return None

    @cached_property
    def is_graded(self) -> bool:
        return is_graded(self.rule, self.tiling)

    @property
    def inner_rank(self) -> int | None:
        """The rank of the elements, if they are arrays."""
        return None

    @property
    def nbytes(self) -> int:
        """What the description itself keeps alive."""
        return self.layout.nbytes


Structure: TypeAlias = Layout | Packing


def cover_of(structure: Structure) -> Layout:
    return structure if isinstance(structure, Layout) else structure.cover()


class Spec(NamedTuple):
    """What a plan knows of an operand."""

    structure: Structure
    dtype: DType
    alias: int = APART
    memory: int | None = None  # equal for operands that start at one address
    is_spread: bool = False

    @property
    def layout(self) -> Layout:
        """Once all storage is lowered."""
        assert isinstance(self.structure, Layout)
        return self.structure


class Request(NamedTuple):
    statement: Statement
    operands: tuple[Spec, ...]
    target: Structure | None = None  # None if the result chooses its own
    target_exists: bool = False  # if not, it only gives the result's tiling and kind
    screened: bool = False  # whether a threshold applies
    memory_limit: int | None = None
    # Scalars are applied where they stand, since folded into one α they gave 0, infinity or NaN.
    literal: bool = False

    @property
    def target_layout(self) -> Layout | None:
        """Once all storage is lowered."""
        assert not isinstance(self.target, Packing)
        return self.target

    @property
    def nbytes(self) -> int:
        """What it keeps alive."""
        return sum(structure.nbytes for structure in {spec.structure for spec in self.operands})

    def extents(self) -> dict[int, int]:
        """Of every index that is not only inner."""
        extents: dict[int, int] = {}
        if self.target is not None:
            extents.update(zip(self.statement.free, self.target.shape, strict=False))
        for leaf in self.statement.value.inputs():
            extents.update(zip(leaf.labels, self.operands[leaf.slot].structure.shape, strict=False))
        return extents
