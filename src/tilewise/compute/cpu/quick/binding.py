"""Gives the planner a recipe with this machine's kernels, and takes its calls."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from inspect import getsource
from typing import Any, NamedTuple

import numpy as np

from tilewise.compute.cpu.contract import indirect
from tilewise.compute.cpu.contract.micro import shape_for
from tilewise.compute.cpu.contract.pairs import Variant, multiply_pairs
from tilewise.compute.cpu.contract.small import any_layout_product
from tilewise.compute.cpu.elementwise.map import any_layout_map
from tilewise.compute.cpu.elementwise.reduce import any_layout_fold
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native import translate
from tilewise.compute.cpu.native.calls import Call, as_words, decoded, list_runner
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.jit import compiled, loaded, object_code
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.pool import Header, each_task, the_pool
from tilewise.compute.cpu.quick import (
    any_blocks,
    boxes,
    cells,
    formulas,
    matrices,
    pairs,
    planner,
    products,
    results,
    sectors,
    signs,
    words,
)
from tilewise.compute.host import address_of
from tilewise.dtypes import DType
from tilewise.tables.program import Instruction, copy_program, operation_count
from tilewise.tables.recipe import Elementwise, Formula, Pair, Recipe, Signs

# Multiplications in one product, and the bytes of one map in units of the machine's small ones.
# Past these the general planner's choice of kernels repays it, which for blocks costs far more.
_DENSE_LIMITS, _SPARSE_LIMITS = (1 << 22, 1), (1 << 27, 12)
# Terms of a sum, which is not cut into pieces here, by the bytes of its real part.
_MOST_SUMMED = {8: 1 << 20}
_MOST_SUMMED_NARROW = 1 << 16
_HEAD = struct.Struct(f"{words.REPORT + 1}q")
_FIRST = words.RECIPE_END + 1  # the handle of a recipe's first word after its head
_threads = threading.local()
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


class _Compiled(NamedTuple):
    """A formula, with the fields that ``boxes`` reads."""

    kernel: int
    owner: int
    scalar_bytes: int
    operations: int
    reads: tuple[int, ...]


_ABSENT = _Compiled(0, 0, 0, 0, ())


def _compiled(kernel: int, owner: int, formula: Formula) -> _Compiled:
    nbytes = sum([scalar.dtype.itemsize for scalar in formula.scalars])
    return _Compiled(kernel, owner, nbytes, operation_count(formula.program), formula.reads)


class Planner:
    """For one recipe. Most kernels are compiled when some layout first needs them."""

    def __init__(self, machine: Machine, recipe: Recipe) -> None:
        self._machine, self._recipe, self._lock = machine, recipe, threading.Lock()
        self._formulas: list[dict[int, _Compiled]] = [{} for _ in recipe.steps]
        self._owners: list[Sequence[Any]] = [()]  # the scalars of calls
        self._ones = {
            n: self._owner([_one_and_minus_one(step.dtype)])
            for n, step in enumerate(recipe.steps)
            if isinstance(step, Pair)
        }
        for number, step in enumerate(recipe.steps):
            for mask in getattr(step, "likely", ()):
                self._add_kernel(number, mask)
        self._words = self._encoded()

    def plan(self, tables: Sequence[bytes], threads: int, merges: bool = True) -> Calls | None:
        """Given each leaf's table, and for signs each index's parities. None if it declines.

        A plan that ``merges`` blocks may copy its factors and its result.
        """
        enter, (memory, address) = _entry(), _workspace()
        while True:
            given = b"".join([self._words[merges], *tables])
            declined = enter(address, given, len(given) >> 3, threads)
            step, mask, scratch, most, in_place, elements, size, *lists = _HEAD.unpack_from(memory)
            if not declined:
                break
            if step < 0:
                return None
            self._add_kernel(step, mask)
            with self._lock:
                self._words = self._encoded()
        table, used, report = [memory[n + 1 : n + 1 + memory[n]] for n in lists]
        scalars = [scalar for owner in used for scalar in self._owners[owner]]
        calls = np.empty(size, np.int64)
        start = address_of(calls)
        enter(address, start, 0, the_pool().address)
        result = None if in_place else table.tobytes()
        return Calls(calls, start, scratch, most, result, elements, scalars, report.tobytes())

    def _owner(self, scalars: Sequence[Any]) -> int:
        with self._lock:
            self._owners.append(scalars)
            return len(self._owners) - 1

    def _add_kernel(self, number: int, mask: int) -> None:
        step, machine, found = self._recipe.steps[number], self._machine, _ABSENT
        if isinstance(step, Pair):
            _grouped[machine, step.dtype] = _grouped_kernel(machine, step.dtype)
            return
        if formula := step.formula(mask):
            if step.op:
                kernel = any_layout_fold(machine, step.op, formula.program, False)[0]
            else:
                kernel = any_layout_map(machine, formula.program)
            found = _compiled(kernel, self._owner(formula.scalars), formula)
        with self._lock:
            self._formulas[number][mask] = found

    def _encoded(self) -> list[bytes]:
        """Without merging, and with."""
        recipe, out = self._recipe, _Writer()
        leaves = [
            out.fields(
                2 + leaf.operand, leaf.dtype.itemsize, out.listed(leaf.indices), leaf.is_sparse
            )
            for leaf in recipe.leaves
        ]
        steps = [
            self._pair(out, n, step) if isinstance(step, Pair) else self._elementwise(out, n, step)
            for n, step in enumerate(recipe.steps)
        ]
        has_blocks = any(leaf.is_sparse for leaf in recipe.leaves)
        terms, share = _SPARSE_LIMITS if has_blocks else _DENSE_LIMITS
        lists = out.listed(leaves), out.listed(steps), out.listed(range(recipe.rank))
        has_target = any(leaf.operand < 0 for leaf in recipe.leaves)
        result = recipe.steps[-1].dtype.itemsize, recipe.is_sparse, has_target
        head = len(recipe.names), *lists, *result, terms, share * self._machine.small_bytes
        return out.finished(*head)

    def _elementwise(self, out: "_Writer", number: int, step: Elementwise) -> int:
        is_last = number == len(self._recipe.steps) - 1
        kind = formulas.STORE if is_last else formulas.REDUCE if step.op else formulas.MAP
        known = [out.formula(mask, each) for mask, each in self._formulas[number].items()]
        lists = map(out.listed, (step.inputs, step.indices, step.kept, step.spanning, known))
        width = step.dtype.itemsize // (2 if step.dtype.kind == "c" else 1)
        most = _MOST_SUMMED.get(width, _MOST_SUMMED_NARROW)
        return out.fields(kind, number, step.dtype.itemsize, *lists, most, out.signs(step.signs))

    def _pair(self, out: "_Writer", number: int, step: Pair) -> int:
        has_blocks = any(leaf.is_sparse for leaf in self._recipe.leaves)
        copy, negated, kernels = _of_pairs(self._machine, step.dtype, has_blocks, any(step.signs))
        return out.fields(
            *(formulas.PAIR, number, step.dtype.itemsize, out.listed(step.inputs)),
            *map(out.listed, step.groups),
            *(step.ends, *[-1 if conj else 1 for conj in step.conj]),
            *(
                8 if step.dtype.kind == "c" else 2,
                out.formula(1, copy),
                self._ones[number],
                *kernels,
            ),
            _grouped.get((self._machine, step.dtype), 0),
            *(out.formula(1, negated), *map(out.signs, step.signs)),
        )


@cache
def _of_pairs(
    machine: Machine, dtype: DType, has_blocks: bool, has_signs: bool
) -> tuple[_Compiled, _Compiled, tuple[int, ...]]:
    """The formulas that gather a factor as it is and negated, and the kernels with their sizes."""
    shape, kernel, lister = any_layout_product(machine, dtype)
    plain = copy_program(dtype, dtype)
    copy, negated = (
        _compiled(any_layout_map(machine, program), 0, Formula(program, (0,), ()))
        if is_needed
        else _ABSENT
        for program, is_needed in [
            (plain, has_blocks),
            ((*plain, Instruction("neg", dtype, (0,))), has_signs),
        ]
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


class _Writer:
    """The words of a recipe, with handles as they will be in the workspace."""

    def __init__(self) -> None:
        self.words: list[int] = []

    def fields(self, *fields: int) -> int:
        self.words += fields
        return _FIRST + len(self.words) - len(fields)

    def listed(self, items: Sequence[int]) -> int:
        self.words += (len(items), *items)
        return _FIRST - 1 + len(self.words) - len(items)

    def formula(self, mask: int, own: _Compiled) -> int:
        return self.fields(mask, *own[:-1], self.listed(own.reads))

    def signs(self, signs: Signs | None) -> int:
        return self.fields(signs.negated, *signs.pairs) if signs else 0

    def finished(self, *head: int) -> list[bytes]:
        rest = as_words([self.fields(), *self.words])
        return [as_words([*head, merges]) + rest for merges in (0, 1)]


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


def _workspace() -> tuple[memoryview, int]:
    """This thread's. Most of its pages are never touched."""
    try:
        found: tuple[memoryview, int] = _threads.workspace
    except AttributeError:
        memory = np.empty(words.WORKSPACE_WORDS, np.int64)
        found = _threads.workspace = memory.data.cast("B").cast("q"), address_of(memory)
    return found


@cache
def _entry() -> Callable[[int, bytes | int, int, int], int]:
    modules = (
        words,
        cells,
        signs,
        results,
        boxes,
        formulas,
        sectors,
        pairs,
        any_blocks,
        matrices,
        products,
        planner,
    )
    source = "".join(map(getsource, (translate, *modules)))
    address = loaded(
        "quick",
        source,
        lambda name: object_code(translate.translated(modules, "enter", name), "quick"),
    )
    integer = ctypes.c_int64
    return ctypes.CFUNCTYPE(integer, integer, ctypes.c_void_p, integer, integer)(address)
