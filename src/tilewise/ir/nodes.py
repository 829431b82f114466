"""The planner's expression tree. Each node knows its indices, its type and its pattern."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np

from tilewise.dtypes import DType, real_type
from tilewise.ir.coefficient import Coefficient
from tilewise.ir.functions import Zeros
from tilewise.ir.unwinding import Recursion, unwound
from tilewise.structure.blocks import Blocks
from tilewise.structure.lazy import cached_property
from tilewise.structure.pattern import Pattern, intersection, union
from tilewise.structure.products import product_pattern
from tilewise.tables.elementwise import ReduceOp

Shape: TypeAlias = dict[int, int]  # index: extent

# Plain recursion is safe in a tree of this height.
SHORT_TREE = 40


@dataclass(frozen=True, eq=False)
class Node:
    dtype: DType
    args: tuple["Node", ...]
    height: int = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["height"] = 1 + max([arg.height for arg in self.args]) if self.args else 0

    @cached_property
    def shape(self) -> Shape:
        """The free indices."""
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

    def operands(self) -> Iterator["Operand"]:
        """Left to right."""
        waiting = [self]
        while waiting:
            if isinstance(node := waiting.pop(), Operand):
                yield node
            waiting += reversed(node.args)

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
class Operand(Node):
    """Stored values: an array of the statement, its target, or scratch."""

    slot: int
    blocks: Blocks
    is_sparse: bool = False
    labels: tuple[int, ...] = ()  # of the array's own axes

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
class Masked(Node):
    """Its argument inside a region, and zero elsewhere."""

    region: Pattern

    def _shape(self) -> Shape:
        return super()._shape() | self.region.shape

    def _pattern(self) -> Pattern:
        return intersection([self.args[0].pattern, self.region])

    def _sparse(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class _Summing(Node):
    summed: tuple[int, ...]

    def _shape(self) -> Shape:
        return {index: n for index, n in super()._shape().items() if index not in self.summed}


@dataclass(frozen=True, eq=False)
class Total(_Summing):
    """A reduction of its argument's stored values."""

    op: ReduceOp = "sum"

    def _pattern(self) -> Pattern:
        return self.args[0].pattern.project(self.shape)[0]


@dataclass(frozen=True, eq=False)
class Product(_Summing):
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
    if (op == "conj" and node.dtype.kind != "c") or (op == "abs" and node.dtype.kind in "bu"):
        return node
    return Apply(real_type(node.dtype) if op in ("abs", "abs2") else node.dtype, (node,), op)


def combine(op: Literal["add", "mul"], args: Sequence[Node]) -> Node:
    return args[0] if len(args) == 1 else Apply(args[0].dtype, tuple(args), op)


def one(dtype: DType) -> Node:
    return Scalar(dtype, (), Coefficient(dtype))


def zero(dtype: DType) -> Node:
    return Known(dtype, (), Coefficient(dtype), 0)


def is_op(node: Node, op: str) -> bool:
    return isinstance(node, Apply) and node.op == op


def restrict(node: Node) -> Node:
    """Tell each contraction where it is needed: inside masks, and where sparse factors are."""
    return unwound(_restricted(node, ()))


def _restricted(node: Node, regions: tuple[Pattern, ...]) -> Recursion[Node]:
    if not node.args:
        return node
    if isinstance(node, Masked):
        regions = (*regions, node.region)
    if isinstance(node, Product) and regions:
        regions = _shadows(regions, node)
        node = replace(node, regions=regions)
    multiplies = isinstance(node, Product) or is_op(node, "mul")
    if multiplies and any(arg.args for arg in node.args):
        stored = (arg.pattern for arg in node.args if isinstance(arg, Operand) and arg.sparse)
        regions = (*regions, *stored)
    return node.with_args((yield [_restricted(arg, regions) for arg in node.args]))


def _shadows(regions: Sequence[Pattern], node: Node) -> tuple[Pattern, ...]:
    shadows = (r.project(i for i in r.indices if i in node.shape)[0].coarsened() for r in regions)
    partial = [shadow for shadow in shadows if not shadow.is_full]
    # Those over the same indices become one, or a long chain would hand down one for each factor.
    alike: dict[frozenset[int], list[Pattern]] = {}
    for shadow in partial:
        alike.setdefault(frozenset(shadow.indices), []).append(shadow)
    return tuple(map(intersection, alike.values()))
