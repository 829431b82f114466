"""A plan in words: the order of the work, the kernels chosen, and what they cost."""

from collections.abc import Sequence

from tilewise.compute.backend import Backend
from tilewise.dtypes import DType
from tilewise.ir.nodes import Operand
from tilewise.plan.distribute.transfer import Transfer, Wait
from tilewise.plan.steps import TARGET, Plan, Step
from tilewise.runtime.launches import choose_kernels
from tilewise.runtime.options import current
from tilewise.structure.layout import Layout
from tilewise.structure.owners import RANK_INDEX
from tilewise.tables import Contraction, GroupedContraction, Map
from tilewise.tables.program import program_text
from tilewise.tables.recipe import Elementwise, Pair, Recipe

_ALONE = "no traffic between ranks"


class Explanation(str):
    """The text of a plan, with its figures as attributes.

    For distributed arrays the steps are this rank's, ``scratch`` is the most that any rank needs,
    and the other figures are sums over all ranks.

    Attributes:
        kernels: The kernel of each step, in order.
        flops: The arithmetic operations. A complex multiply-add counts as eight.
        bytes: The bytes that the steps must read and write.
        scratch: The bytes of memory needed beyond the operands and the result.
        traffic: The bytes sent between ranks.
        stages: The statement as each pass leaves it, with every sum and conversion spelled out.
    """

    kernels: tuple[str, ...]
    flops: int
    bytes: int
    scratch: int
    traffic: int = 0
    stages: str = ""

    def __repr__(self) -> str:
        return str(self)


def describe(plan: Plan, backend: Backend) -> Explanation:
    tables = [step.table for step in plan.steps]
    choices = [placed.choice for placed in choose_kernels(backend, tables, current().settings)]
    flops = sum(step.table.flops for step in plan.steps)
    moved = sum(step.table.traffic for step in plan.steps)
    scratch = plan.arena + max((choice.launch.workspace for choice in choices), default=0)
    traffic, between, heading = 0, _ALONE, ["order:"]
    if (comm := getattr(backend, "comm", None)) is not None:
        sent = sum(step.table.sent for step in plan.steps if isinstance(step.table, Transfer))
        by_rank = comm.gather((flops, moved - sum(map(_on_the_wire, plan.steps)), sent, scratch))
        flops, moved, traffic, _ = map(sum, zip(*by_rank, strict=True))
        scratch = max(figures[-1] for figures in by_rank)
        between = f"{traffic:,} bytes of traffic between {comm.size} ranks"
        heading = [*(f"product: {name}" for name in plan.methods), f"order on rank {comm.rank}:"]
    lines = [_result_line(plan.layout, plan.dtype, backend), *heading]
    for number, (step, choice) in enumerate(zip(plan.steps, choices, strict=True), 1):
        detail = f" ({choice.launch.detail})" if choice.launch.detail else ""
        lines += [
            f"  {number}. {_equation(step, plan)}",
            f"     {_work(step)}; {step.table.flops:,} flops, {step.table.traffic:,} bytes",
            f"     kernel: {choice.kernel}{detail}",
            *(f"     not {name}: {reason}" for name, reason in choice.declined),
        ]
    kernels = tuple(choice.kernel for choice in choices)
    return _finished(lines, kernels, flops, moved, scratch, between, traffic)


def describe_recipe(
    recipe: Recipe, costs: Sequence[tuple[int, int]], layout: Layout, scratch: int, backend: Backend
) -> Explanation:
    """Given the flops and the bytes of each step that runs."""
    tensors = [(f"x{leaf.operand + 1}", leaf.indices) for leaf in recipe.leaves]
    lines, steps = (
        [_result_line(layout, recipe.steps[-1].dtype, backend), "order:"],
        recipe.steps[: len(costs)],
    )

    def name(number: int) -> str:
        return f"{tensors[number][0]}[{','.join(recipe.names[i] for i in tensors[number][1])}]"

    for number, (step, (flops, nbytes)) in enumerate(zip(steps, costs, strict=True), 1):
        inputs = list(map(name, step.inputs))
        if isinstance(step, Pair):
            indices, value = sum(step.groups[:3], ()), " * ".join(inputs)
        else:
            formula = step.formula((1 << len(inputs)) - 1)
            value = (
                program_text(formula.program, [inputs[n] for n in formula.reads])
                if formula
                else "0"
            )
            indices, value = (
                (step.kept, f"{step.op}({value})") if step.op else (step.indices, value)
            )
        tensors.append(
            ("result", tuple(range(recipe.rank)))
            if number == len(steps)
            else (f"t{number}", indices)
        )
        lines += [
            f"  {number}. {name(-1)} = {value}",
            f"     {flops:,} flops, {nbytes:,} bytes",
            f"     kernel: {kernel_name(step)} (any layout, planned natively)",
        ]
    flops, moved = map(sum, zip(*costs, strict=True))
    return _finished(lines, tuple(map(kernel_name, steps)), flops, moved, scratch, _ALONE, 0)


def kernel_name(step: Elementwise | Pair) -> str:
    return f"small {'contract' if isinstance(step, Pair) else 'reduce' if step.op else 'map'}"


def _result_line(layout: Layout, dtype: DType, backend: Backend) -> str:
    kind = f"sparse, {layout.stored_tiles:,} tiles" if layout.sparse else "dense"
    return f"result: {dtype} {layout.shape}, {kind}, on {backend.device}"


def _finished(
    lines: list[str],
    kernels: tuple[str, ...],
    flops: int,
    moved: int,
    scratch: int,
    between: str,
    traffic: int,
) -> Explanation:
    total = (
        f"total: {flops:,} flops, {moved:,} bytes moved, {scratch:,} bytes of scratch, {between}"
    )
    text = Explanation("\n".join([*lines, total]))
    text.kernels, text.flops, text.bytes = kernels, flops, moved
    text.scratch, text.traffic = scratch, traffic
    return text


def _on_the_wire(step: Step) -> int:
    table: object = step.table
    return table.traffic if isinstance(table, Transfer) else 0


def _equation(step: Step, plan: Plan) -> str:
    def name(operand: Operand) -> str:
        slot = operand.slot
        base = f"x{slot}" if slot < plan.first_scratch else f"t{slot - plan.first_scratch + 1}"
        names = (plan.names[i : i + 1] or ("slice",) for i in operand.shape if i != RANK_INDEX)
        indices = ",".join(name for (name,) in names)
        return f"{'result' if slot == TARGET else base}[{indices}]"

    table, inputs = step.table, [name(operand) for operand in step.inputs]
    if isinstance(table, Transfer | Wait):
        phase = "start" if isinstance(table, Transfer) else "end"
        return f"{name(step.out)} = {phase} of exchange({inputs[0]})"
    if isinstance(table, Contraction | GroupedContraction):
        return f"{name(step.out)} {'+=' if table.accumulate else '='} {' * '.join(inputs)}"
    value = program_text(table.program, inputs)
    return f"{name(step.out)} = {value if isinstance(table, Map) else f'{table.op}({value})'}"


def _work(step: Step) -> str:
    table = step.table
    if isinstance(table, Wait):
        return "wait"
    if isinstance(table, Transfer):
        return f"send {len(table.sends):,} messages and receive {len(table.receives):,}"
    if isinstance(table, Contraction):
        return "contract, batch={} m={} n={} k={}".format(*table.sizes)
    if isinstance(table, GroupedContraction):
        return f"contract, {len(table.pair_a):,} pairs into {len(table.first) - 1:,} blocks"
    verb = "map" if isinstance(table, Map) else "reduce"
    return f"{verb}, {table.elements:,} elements in {len(table.extents):,} blocks"
