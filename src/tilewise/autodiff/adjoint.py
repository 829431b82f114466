"""The statements that take the gradient of a statement's result to those of its operands.

A gradient is ``∂L/∂Re + i·∂L/∂Im``, so each step multiplies by the conjugate of a slope.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from tilewise.autodiff.slopes import PULLBACKS, SLOPES, Term
from tilewise.dtypes import BOOL, DType, arithmetic_type, kind_of
from tilewise.ir.coefficient import Coefficient, Factor
from tilewise.ir.nodes import (
    Apply,
    Call,
    Fold,
    Input,
    Known,
    Mask,
    Node,
    Scalar,
    Summing,
    Symmetrised,
    apply,
    cast,
    contract,
    copy_as,
    is_op,
    is_product,
    masked,
    signed_sum,
    uncast,
    widened,
)
from tilewise.ir.statement import Statement
from tilewise.passes.symmetrisers import dealings
from tilewise.structure.blocks import UNUSED


class Operand(NamedTuple):
    """What differentiation needs to know of one."""

    varies: bool
    is_sparse: bool
    is_confined: bool = False  # whether its gradient is wanted only where it stores values
    is_sampled: bool = False  # whether that is so little that nothing larger may be computed
    is_ruled: bool = False  # whether a product is confined well enough by the rules of its factors


class Guide(NamedTuple):
    """An array with the pattern of an operand."""

    slot: int


class Delta(NamedTuple):
    """The unit matrix on one axis of an operand."""

    slot: int
    axis: int
    dtype: DType


class Extent(NamedTuple):
    slot: int
    axis: int


class Step(NamedTuple):
    statement: Statement
    # An integer counts the operands, the result's gradient, and then what the steps keep.
    reads: tuple[int | Guide | Delta, ...]
    gradient_of: int | None  # None if it is kept for later steps


@dataclass(frozen=True)
class Adjoint:
    steps: tuple[Step, ...]
    numbers: tuple[complex | Extent, ...]  # which follow the statement's own
    needs: frozenset[int]  # the operands whose values it reads


def is_inexact(dtype: DType) -> bool:
    return kind_of(dtype) in "fc"


@lru_cache(maxsize=4096)
def adjoint(statement: Statement, operands: tuple[Operand, ...], numbers: int) -> Adjoint:
    writer, value = _Writer(statement, operands, numbers), statement.value
    if writer.varying(value):
        writer.pull(value, writer.gradient, statement.free)
    reads = {x for step in writer.steps for x in step.reads if type(x) is int and x < len(operands)}
    return Adjoint(tuple(writer.steps), tuple(writer.numbers), frozenset(reads))


def conjugated(node: Node) -> Node:
    """Pushed down to the leaves, real ones too, since it also turns a conservation rule round."""
    if isinstance(node, Scalar):
        factors = tuple(x._replace(conj=not x.conj) for x in node.coefficient.factors)
        return replace(node, coefficient=node.coefficient._replace(factors=factors))
    if is_op(node, "conj"):
        return node.args[0]
    if isinstance(node, Mask):
        return node.with_args([conjugated(node.args[0]), node.guide])
    if is_product(node) or any(is_op(node, op) for op in ("add", "neg", "recip")):
        return node.with_args(list(map(conjugated, node.args)))
    return apply("conj", node)


def compacted(node: Node) -> tuple[Node, list[int]]:
    """With a slot for each of its inputs, from the left; and the slots that those had."""
    slots: list[int] = []

    def numbered(leaf: Input) -> Input:
        slots.append(leaf.slot)
        return Input(leaf.dtype, (), len(slots) - 1, leaf.labels)

    return node.with_inputs(numbered), slots


def _factors(node: Node) -> Iterator[Node]:
    if is_op(node, "mul"):
        for arg in node.args:
            yield from _factors(arg)
    else:
        yield node


def _is_squared_norm(node: Node) -> bool:
    if not isinstance(node, Summing) or len(node.args) > 1:
        return False
    return is_op(node.args[0], "abs2") or getattr(node.args[0], "name", "") == "abs2"


def _is_product(node: Node) -> bool:
    is_linear = is_product(node) or any(is_op(node, op) for op in ("conj", "neg", "cast"))
    return not node.free or not node.args or (is_linear and all(map(_is_product, node.args)))


def _has_sums(node: Node) -> bool:
    return any(isinstance(part, Summing | Symmetrised) for part in node.walk())


class _Writer:
    def __init__(self, statement: Statement, operands: Sequence[Operand], numbers: int) -> None:
        self.operands, self.first_number = operands, numbers
        self.names = list(statement.names)
        self.steps: list[Step] = []
        self.numbers: list[complex | Extent] = []
        self.extents = {
            label: Extent(leaf.slot, axis)
            for leaf in statement.value.inputs()
            for axis, label in enumerate(leaf.labels)
        }
        dtype = arithmetic_type(statement.value.dtype)
        self.gradient = Input(dtype, (), len(operands), statement.free)
        # What each slot of the graphs that are being built reads.
        self._reads: list[int | Guide | Delta] = list(range(len(operands) + 1))
        self._kept: dict[Node, Node] = {}

    def varying(self, node: Node) -> list[Input]:
        """The leaves by which a node has a derivative."""
        if not is_inexact(node.dtype):
            return []
        if isinstance(node, Input):
            return [node] if self.operands[node.slot].varies else []
        return [leaf for n in self._followed(node) for leaf in self.varying(node.args[n])]

    def pull(self, node: Node, g: Node, indices: Collection[int]) -> None:
        """``g`` has these indices, or is constant along some. Those that the node lacks end."""
        g = self._summed(g, [index for index in indices if index not in node.free])
        if isinstance(node, Input):
            self._finish(node, g)
            return
        leaves, core = self.varying(node), node
        while any(is_op(core, op) for op in ("neg", "conj", "cast")):
            core = core.args[0]
        is_sampled = any(self.operands[leaf.slot].is_sampled for leaf in leaves)
        is_shared = len(leaves) > 1 and not is_sampled
        if core is node and _has_sums(g) and (is_shared or _has_sums(node)):
            g = self._keep(g)
        for n in self._followed(node):
            if self.varying(node.args[n]):
                self.pull(node.args[n], self._through(node, n, g), node.carried)

    def _followed(self, node: Node) -> list[int]:
        if isinstance(node, Mask) or not node.args:
            return [0] if node.args else []
        if not isinstance(node, Call):
            return list(range(len(node.args)))
        if node.name == "sign" and node.dtype.kind != "c":
            return []
        return [n for n, rule in enumerate((SLOPES | PULLBACKS)[node.name]) if rule]

    def _through(self, node: Node, n: int, g: Node) -> Node:
        """The gradient of an argument, before any sum."""
        if is_product(node):
            others = (conjugated(self._flat(x)) for m, x in enumerate(node.args) if m != n)
            return contract([*_factors(g), *others])
        if isinstance(node, Mask):
            return masked(g, node.guide) if self.operands[node.guide.slot].is_sparse else g
        if isinstance(node, Symmetrised):
            g = g if isinstance(g, Input) else self._keep(g)
            return signed_sum(
                (sign, g.renamed({new: old for old, new in renaming.items()}))
                for sign, renaming in dealings(node.deals, node.sign)
            )
        if isinstance(node, Fold):
            return self._through_fold(node, self._term(g)).node
        assert isinstance(node, Apply)
        match node.op:
            case "add":
                return g
            case "neg":
                return apply("neg", g)
            case "conj":
                return conjugated(g)
            case "cast":
                dtype = arithmetic_type(node.args[0].dtype)
                if g.dtype.kind == "c" and dtype.kind != "c":
                    g = self._term(g).real().node
                return cast(g, dtype)
        name, flat = node.name if isinstance(node, Call) else node.op, self._flat(node)
        terms = [self._term(x) for x in (flat, *flat.args)]
        if name == "sqrt" and _is_squared_norm(uncast(node.args[0])):
            # A norm has the gradient 0 at 0, as in PyTorch.
            terms[0] = terms[0].or_one()
        if name in SLOPES:
            slope = SLOPES[name][n](*terms).node  # type: ignore[misc]
            return contract([*_factors(g), *_factors(conjugated(slope))])
        return PULLBACKS[name][n](self._term(g), *terms).node  # type: ignore[misc]

    def _through_fold(self, node: Fold, g: Term) -> Term:
        x = self._term(self._flat(node.args[0]))

        def total(part: Term) -> Term:
            return self._term(self._keep(self._summed(part.node, node.summed)))

        if node.op != "prod":
            # Equal extremes share the gradient.
            is_extreme = x.equal(self._term(self._keep(node)))
            return (g / total(is_extreme.to(x))).only(is_extreme)
        is_zero = x.equal(0)
        rest = self._term(self._keep(node.with_args([x.or_one().node]))) / x.or_one()
        count = total(is_zero.to(x)) - is_zero.to(x)
        # One other zero is written as itself, since it has a derivative.
        other_zero = (total(x.only(is_zero)) - x.only(is_zero)).only(count.equal(1))
        return g * self._term(conjugated((rest * other_zero.only(count.not_equal(0), 1)).node))

    def _finish(self, leaf: Input, g: Node) -> None:
        free: list[int] = []
        for axis, label in enumerate(leaf.labels):
            if label == UNUSED or label in free:
                self.names.append(f"axis{axis}")
                new = len(self.names) - 1
                if label != UNUSED:  # it read a diagonal
                    delta = self._input(Delta(leaf.slot, axis, g.dtype), g.dtype, (label, new))
                    g = contract([g, delta])
                label = new
            free.append(label)
        own = self.operands[leaf.slot]
        if own.is_confined and not (own.is_ruled and {*free} <= {*g.free} and _is_product(g)):
            dtype = leaf.dtype if own.is_sampled else BOOL
            g = masked(g, self._input(Guide(leaf.slot), dtype, tuple(free)))
        self._add(g, tuple(free), leaf.slot)

    def _summed(self, g: Node, indices: Sequence[int]) -> Node:
        if not indices:
            return g
        if isinstance(g, Mask) and not set(indices) & set(g.guide.labels):
            return masked(self._summed(g.args[0], indices), g.guide)
        counts = [self._number(self.extents[i], g.dtype) for i in indices if i not in g.free]
        return contract([*_factors(g), *counts], [index for index in indices if index in g.free])

    def _flat(self, node: Node) -> Node:
        """With its sums computed beforehand: they are done once, and capture no index."""
        if isinstance(node, Summing | Symmetrised):
            return self._keep(node)
        return node.with_args(list(map(self._flat, node.args)))

    def _keep(self, node: Node) -> Node:
        if not any(node.inputs()):
            return node
        if node not in self._kept:
            register = len(self.operands) + 1 + len(self._kept)
            self._add(node, node.free, None)
            self._kept[node] = self._input(register, node.dtype, node.free)
        return self._kept[node]

    def _add(self, node: Node, free: tuple[int, ...], gradient_of: int | None) -> None:
        value, slots = compacted(copy_as(node, node.dtype))
        statement = Statement(value, free, tuple(self.names))
        self.steps.append(Step(statement, tuple(self._reads[n] for n in slots), gradient_of))

    def _input(self, read: int | Guide | Delta, dtype: DType, labels: tuple[int, ...]) -> Input:
        self._reads.append(read)
        return Input(dtype, (), len(self._reads) - 1, labels)

    def _number(self, number: complex | Extent, dtype: DType) -> Scalar:
        self.numbers.append(number)
        factor = Factor(self.first_number + len(self.numbers) - 1)
        return Scalar(dtype, (), Coefficient(dtype, (factor,)))

    def _term(self, node: Node) -> Term:
        return Term(
            widened(node), lambda x, dtype: self._number(x, dtype) if x else self._zero(dtype)
        )

    def _zero(self, dtype: DType) -> Node:
        return Known(dtype, (), self._number(0, dtype).coefficient, 0)
