"""An expression as a tree in which Einstein's rule has been applied, for storages to rewrite.

Every index has a number of its own, so a part can be moved, cut out or renamed without capture.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from tilewise.arrays.array import Array
from tilewise.arrays.expression import Expression
from tilewise.errors import InvalidError
from tilewise.notation.form import BINDING, BROADCAST, Form, Kind, Names
from tilewise.notation.scope import Term, resolve
from tilewise.structure.blocks import UNUSED
from tilewise.structure.lazy import cached_property

# Each of these is linear in every part but a mask's second, and zero where such a part is.
LINEAR = ("product", "einsum", "total", "neg", "conj", "mask")
# The reductions that zeros do not change.
IGNORE_ZEROS = ("sum", "dot", "inner", "norm", "squared_norm", "abs_max")

_resolve = lru_cache(maxsize=1024)(resolve)


@dataclass(frozen=True, eq=False)
class Tree:
    kind: Kind
    parts: tuple["Tree", ...] = ()
    summed: tuple[int, ...] = ()  # the indices that end here
    labels: tuple[int, ...] = ()  # of an operand's axes
    value: Any = None  # an operand's array, a scalar, or the form's names if they are no indices

    @cached_property
    def carried(self) -> tuple[int, ...]:
        """The indices of its own axes or of its parts' values, with repeats."""
        own = (label for label in self.labels if label != UNUSED)
        return (*own, *(index for part in self.parts for index in part.free))

    @cached_property
    def free(self) -> tuple[int, ...]:
        return tuple(index for index in dict.fromkeys(self.carried) if index not in self.summed)

    def operands(self) -> Iterator["Tree"]:
        if self.kind == "operand":
            yield self
        for part in self.parts:
            yield from part.operands()

    def with_parts(self, parts: Iterable["Tree"]) -> "Tree":
        return replace(self, parts=tuple(parts))

    def with_arrays(self, array_for: Callable[["Tree"], Array]) -> "Tree":
        if self.kind == "operand":
            return replace(self, value=array_for(self))
        return self.with_parts(part.with_arrays(array_for) for part in self.parts)

    def renamed(self, new: Mapping[int, int]) -> "Tree":
        """An index that is renamed is no longer summed."""
        return replace(
            self,
            parts=tuple(part.renamed(new) for part in self.parts),
            summed=tuple(index for index in self.summed if index not in new),
            labels=tuple(new.get(label, label) for label in self.labels),
        )


class Parsed(NamedTuple):
    tree: Tree
    free: tuple[int, ...]  # the left side's indices, or those that a reduction runs over
    names: Names  # by number, all different

    def named(self, indices: Iterable[int]) -> Names:
        return tuple(BROADCAST if index == UNUSED else self.names[index] for index in indices)

    def expression(self, tree: Tree) -> Expression:
        """A tree over these indices, written so that Einstein's rule reads it back as it is."""
        arrays: list[Array] = []
        scalars: list[Any] = []
        return Expression(self._form(tree, arrays, scalars), tuple(arrays), tuple(scalars))

    # No recursive closure, whose cycle would keep the arrays alive until a garbage collection.
    def _form(self, tree: Tree, arrays: list[Array], scalars: list[Any]) -> Form:
        if tree.kind == "scalar":
            scalars.append(tree.value)
            return Form("scalar")
        if tree.kind == "operand":
            arrays.append(tree.value)
            return self._summing(tree, Form("operand", (), self.named(tree.labels)))
        parts = tuple(self._form(part, arrays, scalars) for part in tree.parts)
        if tree.kind == "mask":
            parts = (parts[0], Form("operand", (), self.named(tree.parts[1].labels)))
        if tree.kind == "product":
            return self._summing(tree, Form("product", parts))
        names = self.named(tree.summed) if tree.kind in BINDING else tree.value or ()
        return Form(tree.kind, parts, names)

    def _summing(self, tree: Tree, form: Form) -> Form:
        repeated = [index for index, uses in Counter(tree.carried).items() if uses > 1]
        if held := [index for index in repeated if index not in tree.summed]:
            form = Form("keep", (form,), self.named(held))
        lone = [index for index in tree.summed if index not in repeated]
        return Form("total", (form,), self.named(lone)) if lone else form

    def extents(self, uses: Iterable[tuple[str, Sequence[int], Sequence[int]]]) -> dict[int, int]:
        """The extent of each index, given the role, indices and shape of all that use it."""
        seen: dict[int, tuple[int, str]] = {}
        for role, labels, shape in uses:
            user = f'{role} ["{",".join(self.named(labels))}"] of shape {tuple(shape)}'
            if len(labels) != len(shape):
                raise InvalidError(f"{user} needs {len(shape)} index names, not {len(labels)}")
            for label, extent in zip(labels, shape, strict=True):
                first, first_user = seen.setdefault(label, (extent, user))
                if extent != first:
                    raise InvalidError(
                        f'index "{self.names[label]}" has extent {first} in {first_user}, '
                        f"but {extent} in {user}"
                    )
        return {label: extent for label, (extent, _) in seen.items()}

    def checked_extents(self, target: Array | None) -> dict[int, int]:
        """:meth:`extents` of the operands and the target, before a rewrite can hide a misfit."""
        leaves = enumerate(self.tree.operands(), 1)
        uses = [(f"operand {n}", leaf.labels, leaf.value.shape) for n, leaf in leaves]
        if target is not None and not target._is_empty:
            uses.append(("the target", self.free, target.shape))
        return self.extents(uses)


def parse(expression: Expression, left: Names = (), reduction: str | None = None) -> Parsed:
    form = expression._form
    scoped = _resolve(form if reduction is None else Form("reduce", (form,), (reduction,)), left)
    uses, names = Counter[str](), []
    for name in scoped.names:
        names.append(f"{name}#{uses[name] + 1}" if uses[name] else name)
        uses[name] += 1
    return Parsed(_tree(scoped.term, expression), scoped.free, tuple(names))


def _tree(term: Term, expression: Expression) -> Tree:
    values = {"operand": expression._arrays, "scalar": expression._scalars}.get(term.kind)
    value = term.names if values is None else values[term.slot]
    parts = tuple(_tree(part, expression) for part in term.parts)
    return Tree(term.kind, parts, term.summed, term.labels, value)


def operand(array: Array, labels: Iterable[int]) -> Tree:
    return Tree("operand", labels=tuple(labels), value=array)
