"""Gives the planner a recipe with this machine's kernels, and takes its calls."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.cpu.contract import indirect
from tilewise.compute.cpu.contract.micro import shape_for
from tilewise.compute.cpu.contract.pairs import Variant, multiply_pairs
from tilewise.compute.cpu.contract.small import any_layout_product
from tilewise.compute.cpu.elementwise.map import any_layout_map
from tilewise.compute.cpu.elementwise.reduce import any_layout_fold
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.calls import Call, as_words, decoded, list_runner
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.pool import Header, each_task, the_pool
from tilewise.compute.cpu.quick import matrices, planner
from tilewise.compute.cpu.quick.encoding import (
    ABSENT,
    Compiled,
    Encoder,
    Limits,
    PairKernels,
    entry,
    gathering_formulas,
)
from tilewise.compute.cpu.workspaces import Workspace
from tilewise.compute.host import address_of
from tilewise.dtypes import DType
from tilewise.tables.program import operation_count
from tilewise.tables.recipe import Elementwise, Formula, Pair, Recipe

# Multiplications in one product, and the bytes of one map in units of the machine's small ones.
# Past these the general planner's choice of kernels repays it, which for blocks costs far more.
_DENSE_LIMITS, _SPARSE_LIMITS = (1 << 22, 1), (1 << 27, 12)
_grouped: dict[tuple[Machine, DType], int] = {}  # those kernels that some layout has needed


class Calls(NamedTuple):
    """A planned statement. Its addresses are the arena, the result and then the operands."""

    memory: Any  # which holds the records and all that they point to
    address: int
    scratch: int
    threads: int
    table: bytes | None  # of the result's layout; None if the target keeps its own
    elements: int
    scalars: list[Any]  # each a number's bytes, or the planner's recipe for one
    report: bytes  # after each step: calls, words of records, flops and bytes so far

    def run(self, addresses: Sequence[int], scalars: bytes) -> None:
        if self.threads > 1 and self.threads > the_pool().threads:
            the_pool().grow(self.threads)
        list_runner()(self.address, as_words(addresses), scalars, None)  # type: ignore[arg-type]

    @property
    def flops(self) -> int:
        return memoryview(self.report).cast("q")[-2]

    def listed(self) -> list[Call]:
        return list(decoded(self.memory))

    def steps(self) -> list[tuple["Calls", int, int]]:
        """Each step on its own, with its flops and bytes."""
        totals, found = np.frombuffer(bytes(32) + self.report, np.int64).reshape(-1, 4), []
        head = self.memory[: planner.LIST_HEAD]
        for before, (calls, count, flops, nbytes) in zip(
            totals, np.diff(totals, axis=0).tolist(), strict=False
        ):
            own = np.concatenate([head, self.memory[len(head) + before[1] :][:count]])
            own[1] = calls
            found.append(
                (self._replace(memory=(own, self.memory), address=address_of(own)), flops, nbytes)
            )
        return found


def _with_kernel(kernel: int, owner: int, formula: Formula) -> Compiled:
    nbytes = sum([scalar.dtype.itemsize for scalar in formula.scalars])
    return Compiled(kernel, owner, nbytes, operation_count(formula.program), formula.reads)


class Planner(Encoder[Calls]):
    def __init__(self, machine: Machine, recipe: Recipe) -> None:
        self._machine, self._has_blocks = machine, any(leaf.is_sparse for leaf in recipe.leaves)
        # The scalars of calls. A product's are listed under its step's number.
        self._owners: dict[int, Sequence[Any]] = {
            n: [_one_and_minus_one(step.dtype)]
            for n, step in enumerate(recipe.steps)
            if isinstance(step, Pair)
        }
        terms, share = _SPARSE_LIMITS if self._has_blocks else _DENSE_LIMITS
        super().__init__(recipe, Limits(terms, share * machine.small_bytes, lists_tables=False))

    def _read(self, space: Workspace, head: tuple[int, ...]) -> Calls:
        memory, address = space
        _, _, scratch, most, in_place, elements, size, *lists, _ = head
        table, used, report = [memory[n + 1 : n + 1 + memory[n]] for n in lists]
        scalars = [scalar for owner in used for scalar in self._owners[owner]]
        calls = np.empty(size, np.int64)
        start = address_of(calls)
        entry()(address, start, 0, the_pool().address)
        result = None if in_place else table.tobytes()
        return Calls(calls, start, scratch, most, result, elements, scalars, report.tobytes())

    def _compiled(self, step: Elementwise, formula: Formula) -> Compiled:
        if step.op:
            kernel = any_layout_fold(self._machine, step.op, formula.program, False)[0]
        else:
            kernel = any_layout_map(self._machine, formula.program)
        self._owners[owner := id(formula.scalars)] = formula.scalars
        return _with_kernel(kernel, owner, formula)

    def _pair_kernels(self, number: int, step: Pair, is_wanted: bool = False) -> PairKernels:
        key = self._machine, step.dtype
        if is_wanted:
            _grouped[key] = _grouped_kernel(*key)
        copy, negated, kernels = _of_pairs(*key, self._has_blocks, any(step.signs))
        return PairKernels(copy, negated, number, (*kernels, _grouped.get(key, 0)))


@cache
def _of_pairs(
    machine: Machine, dtype: DType, has_blocks: bool, has_signs: bool
) -> tuple[Compiled, Compiled, tuple[int, ...]]:
    """The formulas that gather a factor as it is and negated, and the kernels with their sizes."""
    shape, kernel, lister = any_layout_product(machine, dtype)
    copy, negated = (
        _with_kernel(any_layout_map(machine, own.program), 0, own) if is_needed else ABSENT
        for own, is_needed in zip(gathering_formulas(dtype), (has_blocks, has_signs), strict=True)
    )
    deepest = min(indirect.PANEL_BYTES // (shape.columns * shape.dtype.itemsize), indirect.LISTED)
    sizes = (shape.lanes, shape.rows, shape.columns, deepest)
    return copy, negated, (compiled(_each_pair), kernel, lister, *sizes)


def _grouped_kernel(machine: Machine, dtype: DType) -> int:
    variant = Variant(shape_for(machine, dtype), dtype, "vectors")._replace(
        factors=(matrices.KNOWN_OF_FACTORS, matrices.KNOWN_OF_FACTORS),
        jobs=(*matrices.KNOWN_OF_JOBS, ("c_column", dtype.itemsize)),
    )
    return compiled(multiply_pairs, variant)


@cache
def _one_and_minus_one(dtype: DType) -> bytes:
    return np.array([1, -1]).astype(dtype).tobytes()


class _Pairs(NamedTuple):
    kernel: Address
    plan_bytes: Field
    plans: Address
    jobs: Address  # each the bytes from ``plans`` to its first plan and past its last, and a task


def _each_pair() -> Function:
    """Runs one task of ``contract.indirect`` for each plan of a job.

    A plan's last word says where among the scalars its factor is.
    """
    f = KernelFunction(2, ())
    listed, fields = f.read(_Pairs, f.header.plan), len(Header._fields) + 2
    frame, counter = f.stack(8 * fields), f.stack(8)
    for field in range(fields):
        frame[field] = f.args[0][field]
    with each_task(f, f.counter, f.header.tasks) as job:
        first, last, task = (listed.jobs[job * 3 + n] for n in range(3))
        frame[Header._fields.index("tasks")] = task + 1
        with f.loop(first, last, listed.plan_bytes) as plan:
            frame[Header._fields.index("plan")], counter[0] = listed.plans + plan, task
            factor = (listed.plans + plan + listed.plan_bytes)[-1]
            frame[Header._fields.index("scalars")] = f.header.scalars + factor
            f.call(listed.kernel, frame, counter, f.thread)
    return f
