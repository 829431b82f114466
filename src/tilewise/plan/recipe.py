"""From a statement to its recipe, which serves operands of any extents and patterns."""

from collections.abc import Callable, Sequence
from functools import partial

from tilewise.ir.nodes import Masked, Node, Operand, Product, Scalar, Total, is_op
from tilewise.ir.request import APART, SAME
from tilewise.passes.common import reads_twice, repeats
from tilewise.plan.fuse import PresentFormula
from tilewise.plan.lower import memory_order
from tilewise.plan.statement import Bound
from tilewise.structure.blocks import Blocks
from tilewise.structure.pattern import Pattern
from tilewise.structure.products import Groups
from tilewise.tables.recipe import MOST_INDICES, Elementwise, Formula, Leaf, Pair, Recipe

MOST_LEAVES = 16
_MOST_SCALARS = 32


def recipe_of(bound: Bound, with_target: bool) -> Recipe | None:
    """``bound`` may be on stand-ins, since only the order of its products is taken from extents.

    None for what only the general planner does: masked sums, diagonals, broadcast axes, repeated
    parts, and writing over what is read in another order.
    """
    root, free, specs = bound.value, tuple(bound.shape), bound.request.operands
    nodes, operands = list(root.walk()), _inputs(root)
    indices = dict.fromkeys([*free, *(index for operand in operands for index in operand.labels)])
    if (
        len(operands) > MOST_LEAVES
        or len(indices) > MOST_INDICES
        or sum(isinstance(node, Scalar) for node in nodes) > _MOST_SCALARS
        or any(map(_limits_work, nodes))
        or any(operand.labels != tuple(operand.shape) for operand in operands)
        or not (with_target or set(indices) == set[int]().union(*(x.labels for x in operands)))
        or (reads_twice(root) and repeats(root))
    ):
        return None
    cook = _Cook({index: n for n, index in enumerate(indices)}, operands, with_target)
    last = cook.elementwise(root, free, fills=not bound.sparse)
    aliases = {x: alias for x in root.operands() if (alias := specs[x.slot - 1].alias) != APART}
    # What earlier steps read of the target is in scratch by the time that the last one writes.
    read_last = (x for x in aliases if cook.tensors[x] in last.inputs)
    if any(aliases[x] != SAME or x.labels != free for x in read_last):
        return None
    if isinstance(root, Product) and len(root.shape) == len(free) and not aliases:
        cook.steps[-1] = cook.steps[-1]._replace(ends=True)  # type: ignore[call-arg]
    leaves = [Leaf(x.slot - 1, x.dtype, cook.numbered(x.labels), x.sparse) for x in operands]
    leaves += [Leaf(-1, root.dtype, cook.numbered(free), bound.sparse)] * with_target
    names = tuple(bound.names[index] for index in indices)
    return Recipe(tuple(leaves), (*cook.steps, last), names, len(free), bound.sparse)


def _inputs(node: Node) -> list[Operand]:
    """Those that are read, and then the guides of masks, of which only the patterns count."""
    guides = (x.guide for x in node.walk() if isinstance(x, Masked))
    return [*node.operands(), *(x for x in guides if isinstance(x, Operand))]


def _present(node: Node, operands: set[Operand]) -> PresentFormula:
    masks = (x for x in node.walk() if isinstance(x, Masked) and x.guide in operands)
    return PresentFormula({*operands, *masks})


def _limits_work(node: Node) -> bool:
    """Whether a mask, or a sparse elementwise factor, spares most of a sum."""
    if isinstance(node, Masked):
        has_sums = any(isinstance(x, Product | Total) for x in node.walk())
        return has_sums or not isinstance(node.guide, Operand)
    if not is_op(node, "mul") or not any(isinstance(arg, Product) for arg in node.args):
        return False
    return any(isinstance(arg, Operand) and arg.sparse and len(arg.shape) > 1 for arg in node.args)


class _Cook:
    def __init__(
        self, numbers: dict[int, int], operands: Sequence[Operand], with_target: bool
    ) -> None:
        self.numbers, self.first_step = numbers, len(operands) + with_target
        self.tensors: dict[Node, int] = {operand: n for n, operand in enumerate(operands)}
        self.steps: list[Elementwise | Pair] = []

    def numbered(self, indices: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.numbers.__getitem__, indices))

    def stored(self, node: Node) -> Operand:
        if isinstance(node, Operand):
            return node
        order = tuple(memory_order(node))
        step: Elementwise | Pair
        if isinstance(node, Product):
            conj_a, conj_b = (is_op(arg, "conj") for arg in node.args)
            a, b = (self.stored(x.args[0] if is_op(x, "conj") else x) for x in node.args)
            groups = tuple(
                map(self.numbered, Groups.of(tuple(a.shape), tuple(b.shape), node.summed))
            )
            step = Pair(node.dtype, (self.tensors[a], self.tensors[b]), groups, (conj_a, conj_b))
        elif isinstance(node, Total):
            step = self.elementwise(node.args[0], (*order, *node.summed))
            step = step._replace(op=node.op, kept=self.numbered(order))
        else:
            step = self.elementwise(node, order)
        self.steps.append(step)
        blocks = Blocks.packed(Pattern.full({index: node.shape[index] for index in order}))
        made = Operand(node.dtype, (), -1, blocks, any(x.sparse for x in _inputs(node)))
        self.tensors[made] = self.first_step + len(self.steps) - 1
        return made

    def elementwise(self, node: Node, indices: Sequence[int], fills: bool = False) -> Elementwise:
        """One that ``fills`` writes zeros where its value is absent."""
        node = self._fusable(node)
        inputs = list(dict.fromkeys(_inputs(node)))
        formula: Callable[[int], Formula | None] = partial(_formula, node, inputs, fills)
        spanning = [x for x in inputs if x.sparse and len(x.shape) == len(indices)]
        if fills or not _present(node, set(inputs) - set(spanning)).is_absent(node):
            spanning = []
        tensors = (tuple(map(self.tensors.__getitem__, own)) for own in (inputs, spanning))
        return Elementwise(
            node.dtype, next(tensors), self.numbered(indices), formula, next(tensors)
        )

    def _fusable(self, node: Node) -> Node:
        if isinstance(node, Total | Product):
            return self.stored(node)
        return node.with_args(list(map(self._fusable, node.args)))


def _formula(node: Node, inputs: Sequence[Operand], fills: bool, present: int) -> Formula | None:
    formula = _present(node, {x for n, x in enumerate(inputs) if present >> n & 1})
    if formula.is_absent(node) and not fills:
        return None
    formula.finish(node, node.dtype)
    return Formula(
        formula.program, tuple(map(inputs.index, formula.inputs)), tuple(formula.scalars)
    )
