"""Hands the compiled planner a recipe as words, with the kernels that it asks for."""

import ctypes
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from inspect import getsource
from typing import Generic, NamedTuple, TypeVar

from tilewise.compute.cpu.native import translate
from tilewise.compute.cpu.native.calls import as_words
from tilewise.compute.cpu.native.jit import loaded, object_code
from tilewise.compute.cpu.quick import (
    any_blocks,
    boxes,
    cells,
    formulas,
    listing,
    matrices,
    pairs,
    planner,
    products,
    results,
    sectors,
    signs,
    words,
)
from tilewise.compute.cpu.workspaces import Workspace, Workspaces
from tilewise.dtypes import DType
from tilewise.tables.program import Instruction, copy_program
from tilewise.tables.recipe import Elementwise, Formula, Pair, Recipe, Signs

_HEAD = struct.Struct(f"{words.RECORDS + 1}q")
_FIRST = words.RECIPE_END + 1  # the handle of a recipe's first word after its head
_workspaces = Workspaces(words.WORKSPACE_WORDS)

T = TypeVar("T")


class Compiled(NamedTuple):
    """A formula, with the fields that ``boxes`` reads."""

    kernel: int
    owner: int
    scalar_bytes: int
    operations: int
    reads: tuple[int, ...]


ABSENT = Compiled(0, 0, 0, 0, ())


class PairKernels(NamedTuple):
    """The last fields of a product's step, as ``pairs`` names them."""

    copy: Compiled  # which gathers a factor
    negated_copy: Compiled
    one: int = 0
    kernels: tuple[int, ...] = (0,) * (pairs.GROUPED + 1 - pairs.EACH_PAIR)


class Limits(NamedTuple):
    terms: int  # of one product
    nbytes: int  # of one map
    lists_tables: bool  # in place of calls


@cache
def gathering_formulas(dtype: DType) -> tuple[Formula, Formula]:
    """Those that copy a factor as it is, and negated."""
    plain = copy_program(dtype, dtype)
    return Formula(plain, (0,), ()), Formula((*plain, Instruction("neg", dtype, (0,))), (0,), ())


class Encoder(ABC, Generic[T]):
    """For one recipe. Most kernels are prepared when some layout first needs them."""

    def __init__(self, recipe: Recipe, limits: Limits) -> None:
        self.recipe, self._limits, self._lock = recipe, limits, threading.Lock()
        self._formulas: list[dict[int, Compiled]] = [{} for _ in recipe.steps]
        for number, step in enumerate(recipe.steps):
            for mask in getattr(step, "likely", ()):
                self._add_kernel(number, mask)
        self._words = self._encoded()

    def plan(self, tables: Sequence[bytes], threads: int, merges: bool = True) -> T | None:
        """Given each leaf's table, and for signs each index's parities. None if it declines.

        A plan that ``merges`` blocks may copy its factors and its result.
        """
        space = _workspaces.take()
        head = self._planned(space, tables, threads, merges)
        found = None if head is None else self._read(space, head)
        _workspaces.give_back(space)
        return found

    @abstractmethod
    def _read(self, space: Workspace, head: tuple[int, ...]) -> T:
        """The plan, in memory of its own."""

    @abstractmethod
    def _compiled(self, step: Elementwise, formula: Formula) -> Compiled: ...

    @abstractmethod
    def _pair_kernels(self, number: int, step: Pair, is_wanted: bool = False) -> PairKernels:
        """The kernel for matrices may be missing until it ``is_wanted``."""

    def _planned(
        self, space: Workspace, tables: Sequence[bytes], threads: int, merges: bool
    ) -> tuple[int, ...] | None:
        """The head of the workspace after planning; None if the planner declines."""
        enter, (memory, address) = entry(), space
        while True:
            given = b"".join([self._words[merges], *tables])
            declined = enter(address, given, len(given) >> 3, threads)
            head = _HEAD.unpack_from(memory)
            if not declined:
                return head
            if head[words.WANTED_STEP] < 0:
                return None
            self._add_kernel(head[words.WANTED_STEP], head[words.WANTED_MASK])
            with self._lock:
                self._words = self._encoded()

    def _add_kernel(self, number: int, mask: int) -> None:
        if isinstance(step := self.recipe.steps[number], Pair):
            self._pair_kernels(number, step, is_wanted=True)
            return
        found = self._compiled(step, formula) if (formula := step.formula(mask)) else ABSENT
        with self._lock:
            self._formulas[number][mask] = found

    def _encoded(self) -> list[bytes]:
        """Without merging, and with."""
        recipe, out = self.recipe, _Writer()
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
        lists = out.listed(leaves), out.listed(steps), out.listed(range(recipe.rank))
        has_target = any(leaf.operand < 0 for leaf in recipe.leaves)
        result = recipe.steps[-1].dtype.itemsize, recipe.is_sparse, has_target
        return out.finished(len(recipe.names), *lists, *result, *self._limits)

    def _elementwise(self, out: "_Writer", number: int, step: Elementwise) -> int:
        is_last = number == len(self.recipe.steps) - 1
        kind = formulas.STORE if is_last else formulas.REDUCE if step.op else formulas.MAP
        known = [out.formula(mask, each) for mask, each in self._formulas[number].items()]
        lists = map(out.listed, (step.inputs, step.indices, step.kept, step.spanning, known))
        # A sum is not cut into pieces here, so one in a narrow type has to be short.
        is_wide = step.dtype.itemsize == (16 if step.dtype.kind == "c" else 8)
        most = 1 << 20 if is_wide else 1 << 16
        return out.fields(kind, number, step.dtype.itemsize, *lists, most, out.signs(step.signs))

    def _pair(self, out: "_Writer", number: int, step: Pair) -> int:
        copy, negated, one, kernels = self._pair_kernels(number, step)
        return out.fields(
            *(formulas.PAIR, number, step.dtype.itemsize, out.listed(step.inputs)),
            *map(out.listed, step.groups),
            *(step.ends, *[-1 if conj else 1 for conj in step.conj]),
            *(8 if step.dtype.kind == "c" else 2, out.formula(1, copy), one, *kernels),
            *(out.formula(1, negated), *map(out.signs, step.signs)),
        )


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

    def formula(self, mask: int, own: Compiled) -> int:
        return self.fields(mask, *own[:-1], self.listed(own.reads))

    def signs(self, signs: Signs | None) -> int:
        return self.fields(signs.negated, *signs.pairs) if signs else 0

    def finished(self, *head: int) -> list[bytes]:
        rest = as_words([self.fields(), *self.words])
        return [as_words([*head, merges]) + rest for merges in (0, 1)]


@cache
def entry() -> Callable[[int, bytes | int, int, int], int]:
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
        listing,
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
