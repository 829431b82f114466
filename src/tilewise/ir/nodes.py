"""The graph in which every statement is held, from its types to its tables.

Nodes are immutable. Indices are numbers, and each sum has numbers of its own, so a part can be
moved or renamed without capture. A graph starts out *typed*: its leaves are ``Input``, and it
has no extents. ``passes.order`` then *binds* it to layouts: leaves become ``Operand``,
products become pairs, and every node has a shape and a pattern.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, TypeAlias, TypeVar

import numpy as np

from tilewise.dtypes import DType, arithmetic_type, real_type
from tilewise.ir.coefficient import Coefficient
from tilewise.ir.functions import FUNCTIONS, Zeros
from tilewise.ir.interning import Interned
from tilewise.structure.blocks import UNUSED, Blocks
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import Pattern, intersection, union
from tilewise.structure.products import product_pattern
from tilewise.tables.elementwise import ReduceOp

Shape: TypeAlias = dict[int, int]  # index: extent
# Hands of units, which are indices that move together. P(a/bc) has two hands, and P(abc) three.
Deal: TypeAlias = tuple[tuple[tuple[int, ...], ...], ...]
_Name = TypeVar("_Name")

# Plain recursion is safe in a tree of this height.
SHORT_TREE = 40


@dataclass(frozen=True, eq=False)
class Node(metaclass=Interned):
    dtype: DType  # in which it is computed; only inputs and casts can be 16-bit floats
    args: tuple["Node", ...]
    height: int = field(init=False, repr=False)
    is_bound: bool = field(init=False, repr=False)

    holds_layouts: ClassVar[bool] = False

    def __post_init__(self) -> None:
        height, is_bound = 0, self.holds_layouts
        for arg in self.args:
            height, is_bound = max(height, 1 + arg.height), is_bound or arg.is_bound
        vars(self).update(height=height, is_bound=is_bound)

    @cached_property
    def carried(self) -> tuple[int, ...]:
        """The indices of its own axes, or of its arguments' values."""
        return tuple(dict.fromkeys(index for arg in self.args for index in arg.free))

    @property
    def free(self) -> tuple[int, ...]:
        """The indices of its value."""
        return self.carried

    @cached_property
    def shape(self) -> Shape:
        """The extent of each free index."""
        self._work_upwards("shape")
        return self._shape()

    @cached_property
    def pattern(self) -> Pattern:
        """Where the value may differ from zero, over exactly the free indices."""
        self._work_upwards("pattern")
        return self._pattern().arranged(self.shape)

    @cached_property
    def sparse(self) -> bool:
        """Whether a new array that takes this value is a sparse one."""
        self._work_upwards("sparse")
        return self._sparse()

    def with_args(self, args: Sequence["Node"]) -> "Node":
        unchanged = len(args) == len(self.args) and all(map(lambda a, b: a is b, args, self.args))
        return self if unchanged else replace(self, args=tuple(args))

    def walk(self) -> Iterator["Node"]:
        """Each node before its arguments, and those from left to right."""
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            waiting += reversed(node.args)

    def inputs(self) -> Iterator["Input"]:
        return (node for node in self.walk() if isinstance(node, Input))

    def operands(self) -> Iterator["Operand"]:
        return (node for node in self.walk() if isinstance(node, Operand))

    def with_inputs(self, change: Callable[["Input"], "Node"]) -> "Node":
        if isinstance(self, Input):
            return change(self)
        return self.with_args([arg.with_inputs(change) for arg in self.args])

    def renamed(self, new: Mapping[int, int]) -> "Node":
        """A typed graph with other indices; one that is renamed is no longer summed."""
        return self.with_args([arg.renamed(new) for arg in self.args])

    def _work_upwards(self, name: str) -> None:
        """Settle a cached property in the tall trees below, so that it need not recurse far."""
        if self.height > SHORT_TREE:
            nodes = [self]
            for node in nodes:
                nodes += (a for a in node.args if a.height >= SHORT_TREE and name not in vars(a))
            for node in nodes[:0:-1]:
                getattr(node, name)

    def _shape(self) -> Shape:
        return {index: extent for arg in self.args for index, extent in arg.shape.items()}

    def _pattern(self) -> Pattern:
        return Pattern.full(self.shape)

    def _sparse(self) -> bool:
        return any(arg.sparse for arg in self.args)


@dataclass(frozen=True, eq=False)
class Input(Node):
    """An array of the statement, with an index on each axis."""

    slot: int
    labels: tuple[int, ...]
    is_exact: bool = False  # it stands for the target's own values, which are never screened

    @cached_property
    def carried(self) -> tuple[int, ...]:
        return tuple(label for label in dict.fromkeys(self.labels) if label != UNUSED)

    def renamed(self, new: Mapping[int, int]) -> Node:
        return replace(self, labels=tuple(new.get(label, label) for label in self.labels))


@dataclass(frozen=True, eq=False)
class Operand(Node):
    """Stored values: an array of the statement, its target, or scratch."""

    slot: int
    blocks: Blocks
    is_sparse: bool = False
    labels: tuple[int, ...] = ()  # of the array's own axes
    is_exact: bool = False
    memory: int | None = None  # equal for the statement's arrays that start at one address

    holds_layouts = True

    @cached_property
    def carried(self) -> tuple[int, ...]:
        return self.blocks.pattern.indices

    def _shape(self) -> Shape:
        return self.blocks.pattern.shape

    def _pattern(self) -> Pattern:
        return self.blocks.pattern

    def _sparse(self) -> bool:
        return self.is_sparse


@dataclass(frozen=True, eq=False)
class Scalar(Node):
    coefficient: Coefficient


@dataclass(frozen=True, eq=False)
class Known(Scalar):
    """A number whose value the plan was made for. If that is 0, it counts as absent."""

    value: float

    def _pattern(self) -> Pattern:
        return super()._pattern().take(np.array([self.value != 0]))

    def _sparse(self) -> bool:
        return self.value == 0


@dataclass(frozen=True, eq=False)
class Apply(Node):
    """An elementwise operation; ``add`` and ``mul`` take any number of arguments, left to right."""

    op: Literal["add", "mul", "recip", "neg", "conj", "cast", "abs", "abs2", "call"]

    def _pattern(self) -> Pattern:
        if self.op == "recip":
            return Pattern.full(self.shape)
        if self.op == "add":
            return union([arg.pattern for arg in self.args], self.shape)
        return intersection(arg.pattern for arg in self.args)

    def _sparse(self) -> bool:
        if self.op == "add":
            return all(arg.sparse for arg in self.args)
        return self.op != "recip" and super()._sparse()


@dataclass(frozen=True, eq=False)
class Call(Apply):
    """A function of the table, to which absent tiles are zeros."""

    name: str
    zeros: Zeros

    def _pattern(self) -> Pattern:
        unions = (union([self.args[n].pattern for n in group], self.shape) for group in self.zeros)
        return intersection([Pattern.full(self.shape), *unions])

    def _sparse(self) -> bool:
        groups = ([self.args[n] for n in group] for group in self.zeros)
        return any(all(a.sparse for a in args) and any(a.shape for a in args) for args in groups)


@dataclass(frozen=True, eq=False)
class Mask(Node):
    """Its first argument in the tiles that its second, an input, stores; zero elsewhere."""

    @property
    def guide(self) -> Input:
        assert isinstance(self.args[1], Input)
        return self.args[1]


@dataclass(frozen=True, eq=False)
class Symmetrised(Node):
    """The sum of its argument over the ways to deal each group of indices out to its hands."""

    deals: tuple[Deal, ...]
    sign: int  # of an exchange of two units

    @property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """The indices that take each other's places."""
        return tuple(own for deal in self.deals for own in zip(*sum(deal, ()), strict=True))

    def renamed(self, new: Mapping[int, int]) -> "Symmetrised":
        deals = tuple(renamed_deal(deal, lambda i: new.get(i, i)) for deal in self.deals)
        return replace(self, args=(self.args[0].renamed(new),), deals=deals)


def renamed_deal(deal: Iterable[Iterable[Iterable[_Name]]], new: Callable[[_Name], int]) -> Deal:
    return tuple(tuple(tuple(map(new, unit)) for unit in hand) for hand in deal)


@dataclass(frozen=True, eq=False)
class Masked(Node):
    """Its argument inside a region, and zero elsewhere."""

    region: Pattern
    guide: Node | None = None  # the operand whose pattern the region was when it was bound

    holds_layouts = True

    @cached_property
    def carried(self) -> tuple[int, ...]:
        return tuple(self.shape)

    def _shape(self) -> Shape:
        return super()._shape() | self.region.shape

    def _pattern(self) -> Pattern:
        return intersection([self.args[0].pattern, self.region])

    def _sparse(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Summing(Node):
    summed: tuple[int, ...]  # the indices that end here

    @cached_property
    def free(self) -> tuple[int, ...]:
        return tuple(index for index in self.carried if index not in self.summed)

    def renamed(self, new: Mapping[int, int]) -> Node:
        args = tuple(arg.renamed(new) for arg in self.args)
        summed = tuple(index for index in self.summed if index not in new)
        if isinstance(self, Contract):
            return contract(args, summed)
        return replace(self, args=args, summed=summed)

    def _shape(self) -> Shape:
        return {index: n for index, n in super()._shape().items() if index not in self.summed}


@dataclass(frozen=True, eq=False)
class Contract(Summing):
    """The sum of a product of any number of factors, whose order is still open."""


@dataclass(frozen=True, eq=False)
class Fold(Summing):
    """A reduction other than a sum, to which absent tiles are zeros.

    "largest" is the greatest of values that are not negative, and 0 if there are none.
    """

    op: Literal["prod", "min", "max", "largest"]


@dataclass(frozen=True, eq=False)
class Total(Summing):
    """A reduction of its argument's stored values."""

    op: ReduceOp = "sum"

    def _pattern(self) -> Pattern:
        return self.args[0].pattern.project(self.shape)[0]


@dataclass(frozen=True, eq=False)
class Product(Summing):
    """A contraction of two arguments, each of which carries every summed index."""

    regions: tuple[Pattern, ...] = ()  # the result is needed only inside all of these
    pairs: Pattern | None = None  # over free and summed indices: the work that survived screening

    def _pattern(self) -> Pattern:
        if self.pairs is not None:
            return self.pairs.project(self.shape)[0]
        left, right = (arg.pattern for arg in self.args)
        return intersection([product_pattern(left, right, self.summed), *self.regions])


def cast(node: Node, dtype: DType) -> Node:
    return node if node.dtype == dtype else Apply(dtype, (node,), "cast")


def apply(op: Literal["recip", "neg", "conj", "abs", "abs2"], node: Node) -> Node:
    if op == "abs" and node.dtype.kind in "bu":
        return node
    return Apply(real_type(node.dtype) if op in ("abs", "abs2") else node.dtype, (node,), op)


def combine(op: Literal["add", "mul"], args: Sequence[Node]) -> Node:
    return args[0] if len(args) == 1 else Apply(args[0].dtype, tuple(args), op)


def call(name: str, dtype: DType, args: Sequence[Node], zeros: Zeros = ()) -> Node:
    """``zeros`` adds to what the table knows of where the function vanishes."""
    return Call(arithmetic_type(dtype), tuple(args), "call", name, FUNCTIONS[name].zeros + zeros)


def contract(factors: Sequence[Node], summed: Sequence[int] = ()) -> Node:
    if not summed:
        return combine("mul", factors)
    return Contract(factors[0].dtype, tuple(factors), tuple(summed))


def signed_sum(terms: Iterable[tuple[int, Node]]) -> Node:
    return combine("add", [term if sign > 0 else apply("neg", term) for sign, term in terms])


def masked(node: Node, guide: Input) -> Node:
    return Mask(node.dtype, (node, guide))


def one(dtype: DType) -> Node:
    return Scalar(dtype, (), Coefficient(dtype))


def zero(dtype: DType) -> Node:
    return Known(dtype, (), Coefficient(dtype), 0)


def is_op(node: Node, op: str) -> bool:
    return isinstance(node, Apply) and node.op == op


def is_product(node: Node) -> bool:
    return isinstance(node, Contract) or is_op(node, "mul")


def summed_at(node: Node) -> tuple[int, ...]:
    return node.summed if isinstance(node, Summing) else ()


def is_multilinear(node: Node) -> bool:
    """Whether a typed node is linear in each argument, and so is zero wherever one of them is."""
    return is_product(node) or isinstance(node, Mask) or is_op(node, "neg") or is_op(node, "conj")


def vanishes_with(node: Node) -> bool:
    """Whether a typed node is zero wherever any one of its arguments is."""
    if isinstance(node, Call):
        return len(node.args) == 1 and (0,) in node.zeros
    if isinstance(node, Fold):
        return node.op == "largest"
    return is_multilinear(node) or any(is_op(node, op) for op in ("cast", "abs", "abs2"))


def uncast(node: Node) -> Node:
    while is_op(node, "cast"):
        node = node.args[0]
    return node


def copy_as(node: Node, dtype: DType) -> Node:
    """The value in another type, as the root of a statement needs it."""
    return node if node.dtype == dtype and node.args else cast(widened(node), dtype)


def widened(node: Node) -> Node:
    """In the type in which its own is computed."""
    return cast(node, arithmetic_type(node.dtype))


def is_zero(node: Node) -> bool:
    return isinstance(core := uncast(node), Known) and core.value == 0
