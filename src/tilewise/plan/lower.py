"""From a statement's tree to its steps: what is stored, in what order, and where."""

from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar, NamedTuple

from tilewise.dtypes import FLOAT32, is_half
from tilewise.errors import TooLargeError
from tilewise.ir.nodes import (
    SHORT_TREE,
    Node,
    Operand,
    Product,
    Shape,
    Total,
    apply,
    combine,
    is_op,
)
from tilewise.ir.request import APART, SAME
from tilewise.ir.unwinding import Recursion, unwound
from tilewise.passes.common import Triangle, reads_twice, repeats, triangle
from tilewise.plan.fuse import load_of, map_steps, reduce_step
from tilewise.plan.product import Multiplication, schedule_product
from tilewise.plan.slices import (
    MAX_SLICES,
    Slicing,
    Window,
    crop,
    sample,
    slice_count,
    split_sums,
    summed_shape,
    windows,
)
from tilewise.plan.statement import Bound
from tilewise.plan.steps import TARGET, Plan, Schedule
from tilewise.plan.terms import Scaled, split_products, without_term
from tilewise.structure.blocks import UNUSED, Blocks
from tilewise.structure.layout import Layout, check_size
from tilewise.structure.pattern import Pattern, common_cuts
from tilewise.structure.products import Groups


def lower(statement: Bound, slicing: Slicing, lowering: "Lowering | None" = None) -> Plan:
    if slicing and slice_count(statement, slicing) > MAX_SLICES:
        raise TooLargeError(
            f"to fit memory_limit, this statement would have to be cut into over {MAX_SLICES:,} "
            "slices; raise that limit, or assign part of the expression to an array"
        )
    value, lowering = statement.value, lowering or Lowering(statement)
    lowering.is_sliced, result = bool(slicing), _result(statement, lowering)
    if isinstance(value, Total) and value.op != "sum" and not statement.shape:
        parts = lowering.partial_results(value, slicing, len(statement.names))
        lowering.store(parts, result.out, [])
    else:
        for window in windows(statement.shape, slicing):
            _store_part(lowering, split_sums(crop(value, window), slicing), result, window)
    return _finished(lowering, result)


def lower_sample(statement: Bound, slicing: Slicing, lowering: "Lowering | None" = None) -> Plan:
    """The steps of one slice alone. They are never run, but show the least that all would need."""
    lowering, window = lowering or Lowering(statement), sample(statement, slicing)
    lowering.is_sliced, result = True, _result(statement, lowering)
    _store_part(lowering, crop(statement.value, window), result, window)
    return _finished(lowering, result)


class _Result(NamedTuple):
    layout: Layout
    in_place: bool
    out: Operand


def _result(statement: Bound, lowering: "Lowering") -> _Result:
    target, value = statement.request.target_layout, statement.value
    in_place = _fits_in_place(statement, layout := statement.layout)
    layout = target if in_place and target is not None else lowering.placed(layout)
    blocks = layout.blocks.labelled(tuple(statement.shape))
    return _Result(layout, in_place, Operand(value.dtype, (), TARGET, blocks))


def _store_part(lowering: "Lowering", part: Node, result: _Result, window: Window) -> None:
    held = [o for o in part.operands() if result.in_place and is_target(lowering.statement, o)]
    part = lowering.with_common_parts_stored(part)
    lowering.store(part, crop(result.out, window), held)


def _finished(lowering: "Lowering", result: _Result) -> Plan:
    schedule, value = lowering.schedule, lowering.statement.value
    if not result.in_place and lowering.holds_all:
        schedule.borrow_result(result.layout.elements * value.dtype.itemsize)
    return Plan(
        tuple(schedule.steps),
        result.layout,
        value.dtype,
        result.in_place,
        schedule.first_scratch,
        schedule.arena(),
        lowering.statement.names,
    )


def is_target(statement: Bound, node: Node) -> bool:
    """Whether each element of this operand is the very one that the statement writes."""
    return (
        isinstance(node, Operand)
        and statement.request.operands[node.slot - 1].alias == SAME
        and node.labels == tuple(statement.shape)
    )


def _fits_in_place(statement: Bound, layout: Layout) -> bool:
    """Whether the target keeps its pattern, and no write can come before a read that it spoils."""
    request = statement.request
    if (target := request.target_layout) is None or not request.target_exists:
        return False
    if statement.sparse and not layout.same_pattern(target):
        return False

    def overlaps(operand: Operand) -> bool:
        return request.operands[operand.slot - 1].alias != APART

    rest, products = split_products(statement.value, statement.shape, request.literal)
    if any(overlaps(operand) for _, product in products for operand in product.operands()):
        return False
    # The elementwise part is written first, and whatever it sums is in scratch by then.
    read = [operand for operand in (rest.operands() if rest else ()) if overlaps(operand)]
    return not read or (not isinstance(rest, Total) and all(is_target(statement, o) for o in read))


@dataclass
class Lowering:
    """The five methods that place data and make tables are what a plan for many ranks replaces."""

    statement: Bound
    holds_all: ClassVar[bool] = True  # of the result, rather than one rank's share

    def __post_init__(self) -> None:
        self.schedule = Schedule(first_scratch=1 + len(self.statement.request.operands))
        self.literal, self.is_sliced = self.statement.request.literal, False

    def placed(self, layout: Layout) -> Layout:
        """Of a new result."""
        return layout

    def scratch(self, node: Node, pattern: Pattern) -> Operand:
        return self.schedule.scratch(node.dtype, Blocks.packed(pattern))

    def write(self, node: Node | None, out: Operand, region: Pattern) -> None:
        self.schedule.steps.extend(map_steps(node, out, region))

    def total(self, total: Total, out: Operand) -> None:
        """Reduce an elementwise tree that one kernel can take."""
        step = reduce_step(total, out)
        if step is None:
            step = reduce_step(replace(total, args=(self.stored(total.args[0]),)), out)
        assert step is not None
        self.schedule.steps.append(step)

    def multiply(self, job: Multiplication) -> None:
        schedule_product(job, self.schedule)

    def store(self, node: Node, out: Operand, held: list[Operand]) -> None:
        """Write ``node`` to all that ``out`` stores; operands in ``held`` are ``out`` itself."""
        if node.height > SHORT_TREE:
            node = unwound(self._shortened(node))
        if not held and (direct := self._rounded_product(node, out)):
            self._multiply(direct, out, accumulate=False)
            return
        rest, products = split_products(node, out.shape, self.literal)
        products = [scaled for scaled in products if len(scaled.product.pattern)]
        if rest is None:
            self._zero_outside(products[0].product.pattern if products else None, out)
        elif isinstance(rest, Total) and len(rest.shape) == len(out.shape):
            self._reduce(rest, out)
        else:
            self._map(rest, out, held)
        for position, scaled in enumerate(products):
            self._multiply(scaled, out, accumulate=rest is not None or position > 0)

    def stored(self, node: Node) -> Operand:
        """``node`` as an operand, evaluated into scratch if it is not one."""
        if isinstance(node, Operand):
            return node
        pattern = node.pattern.arranged(memory_order(node)).coarsened()
        check_size(pattern)
        out = self.scratch(node, pattern)
        if len(pattern):
            self.store(node, out, [])
        return out

    def with_common_parts_stored(self, root: Node) -> Node:
        """The same value, reading from scratch each part that would else be computed twice."""
        if self.is_sliced or not reads_twice(root):  # slices have no room to spare
            return root
        found, stored = repeats(root), dict[Node, Operand]()

        def visit(node: Node, is_first: bool = False) -> Node:
            if node in found and not is_first:
                first, indices = found[node]
                if first not in stored:
                    stored[first] = self.stored(visit(first, is_first=True))
                return _relabelled(stored[first], indices)
            node = node.with_args([visit(arg) for arg in node.args])
            half = triangle(node) if isinstance(node, Product) else None
            return node if half is None else self._mirrored(half)

        return visit(root)

    def _mirrored(self, triangle: Triangle) -> Node:
        half = self.stored(triangle.half)
        above = half.pattern.join(triangle.mirrored)[0].arranged(half.shape)
        image: Node = _relabelled(
            replace(half, blocks=half.blocks.locate(above)), triangle.exchange
        )
        return combine("add", [half, apply("conj", image) if triangle.conjugates else image])

    def partial_results(self, total: Total, slicing: Slicing, new_index: int) -> Node:
        """A reduction to one number, as that of a vector with the result of each of its slices."""
        parts = [crop(total, window) for window in windows(summed_shape(total), slicing)]
        if len(parts) == 1:
            return split_sums(total, slicing)
        vector = Blocks.packed(Pattern.full({new_index: len(parts)}))
        results = self.schedule.scratch(total.dtype, vector)
        for n, part in enumerate(parts):
            element = vector.cropped({new_index: (n, n + 1)}).labelled([UNUSED])
            inner = split_sums(part.args[0], slicing)
            self.store(part.with_args([inner]), replace(results, blocks=element), [])
        return Total(total.dtype, (results,), (new_index,), total.op)

    def _shortened(self, node: Node) -> Recursion[Node]:
        """A tall tree, with products evaluated into scratch from the bottom up."""
        if node.height < SHORT_TREE:
            return node
        args = yield [self._shortened(arg) for arg in node.args]
        for number, arg in enumerate(args):
            if arg.height >= SHORT_TREE and (isinstance(arg, Product | Total) or is_op(arg, "mul")):
                args[number] = self.stored(arg)
        return node.with_args(args)

    def _map(self, node: Node, out: Operand, held: list[Operand]) -> None:
        change, kept = without_term(node, lambda term: term in held)
        if kept == 1 and change is None:
            return
        # An update leaves alone the tiles to which nothing is added.
        region = change.pattern if kept == 1 and change is not None else out.pattern
        if len(region) and len(out.pattern):
            self.write(self._fusable(node), out, region)

    def _reduce(self, total: Total, out: Operand) -> None:
        self._zero_outside(total.pattern, out)
        if len(total.pattern):
            self.total(replace(total, args=(self._fusable(total.args[0]),)), out)

    def _rounded_product(self, node: Node, out: Operand) -> Scaled | None:
        """The dense product of 16-bit floats that ``node`` only rounds, if one kernel does both."""
        if not (self.statement.rounds_sums and is_half(node.dtype) and is_op(node, "cast")):
            return None
        rest, products = split_products(node.args[0], out.shape, self.literal)
        if (
            rest is not None
            or len(products) != 1
            or (product := products[0].product).pairs is not None
        ):
            return None
        narrow = [x.args[0] for x in product.args if is_op(x, "cast")]
        fits = product.dtype == FLOAT32 and [x.dtype for x in narrow] == [node.dtype] * 2
        whole = (
            len(x.pattern) == 1 and x.pattern.elements == prod(x.shape.values())
            for x in (*narrow, product, out)
        )
        return products[0] if fits and all(whole) else None

    def _multiply(self, scaled: Scaled, out: Operand, accumulate: bool) -> None:
        factors = scaled.product.args
        conj_a, conj_b = (is_op(factor, "conj") for factor in factors)
        plain = [factor.args[0] if is_op(factor, "conj") else factor for factor in factors]
        narrow = [factor.args[0] for factor in plain if is_op(factor, "cast")]
        # Kernels widen 16-bit floats as they read them, but only as far as float32.
        if (
            len(narrow) == 2
            and narrow[0].dtype == narrow[1].dtype
            and scaled.product.dtype == FLOAT32
        ):
            plain = narrow if is_half(narrow[0].dtype) else plain
        a, b = map(self.stored, plain)
        job = Multiplication(scaled.product, a, b, out, (conj_a, conj_b), scaled.alpha, accumulate)
        self.multiply(job)

    def _zero_outside(self, written: Pattern | None, out: Operand) -> None:
        region = out.pattern
        if written is not None:
            if written.elements == region.elements:
                return
            region = region.regrid(common_cuts([region, written]))[0]
            region = region.take(written.find(region) < 0).coarsened()
        if len(region):
            self.write(None, out, region)

    def _fusable(self, node: Node) -> Node:
        """An elementwise tree that one kernel can take, with all else evaluated into scratch."""
        if isinstance(node, Total | Product):
            return self.stored(node)
        if is_op(node, "add") and len(split_products(node, node.shape, self.literal)[1]) > 1:
            return self.stored(node)
        if is_op(node, "call"):
            parts = list(map(self._fusable, node.args))
            while sum(loads := list(map(load_of, parts))) > 1:
                heaviest = loads.index(max(loads))
                parts[heaviest] = self.stored(parts[heaviest])
            return node.with_args(parts)
        args: list[Node] = []
        for given in node.args:
            arg = self._fusable(given)
            if args and sum(map(load_of, [*args, arg])) > 1:
                args = [self.stored(combine("add" if is_op(node, "add") else "mul", args))]
                arg = self.stored(arg) if load_of(args[0]) + load_of(arg) > 1 else arg
            args.append(arg)
        return node.with_args(args)


def _relabelled(operand: Operand, new: dict[int, int]) -> Operand:
    labels = [new.get(index, index) for index in operand.shape]
    return replace(operand, blocks=operand.blocks.labelled(labels))


def memory_order(node: Node) -> Shape:
    """An order of a scratch tensor's indices in which it is cheap to write."""
    shape = node.shape
    if isinstance(node, Operand):
        weight = abs(node.blocks.strides).sum(axis=0).tolist()
        return {i: shape[i] for _, i in sorted(zip(weight, shape, strict=True), reverse=True)}
    orders = [memory_order(arg) for arg in node.args]
    if isinstance(node, Product):
        groups = Groups.of(tuple(orders[0]), tuple(orders[1]), node.summed)
        return {index: shape[index] for index in groups.batch + groups.m + groups.n}
    orders = [*sorted(orders, key=len, reverse=True), shape]
    return {index: shape[index] for order in orders for index in order if index in shape}
