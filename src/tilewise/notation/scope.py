"""Einstein's rule: decides where each name is summed, and gives each such use a number."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewise.errors import InvalidError, TooLargeError
from tilewise.notation.form import (
    BINDING,
    BROADCAST,
    SYMMETRISERS,
    Form,
    Names,
    mentioned,
    permuted_names,
    without_inner,
)
from tilewise.notation.pointer import TARGET, pointing
from tilewise.structure.axis import MAX_RANK
from tilewise.structure.blocks import UNUSED


@dataclass
class Numbering:
    """The indices of one statement, as a walk over its form from left to right meets them."""

    form: Form
    left: Names
    names: list[str] = field(default_factory=list)  # of every index, by number
    free: dict[str, int] = field(default_factory=dict)
    labels: list[tuple[int, ...]] = field(default_factory=list)  # of each operand's axes

    def outermost(self) -> "Scope":
        left = without_inner(self.left)
        for name, count in Counter(left).items():
            if count > 1:
                message = f'index "{name}" stands twice on the left side'
                raise self.refusal(message, {(TARGET, name)})
        if len(left) > MAX_RANK:
            raise TooLargeError(f"a result of rank {len(left)} is past the limit of {MAX_RANK}")
        return Scope(self, {name: self.free_index(name) for name in left}, frozenset())

    def free_index(self, name: str) -> int:
        if name not in self.free:
            self.free.update(self.new_indices((name,)))
        return self.free[name]

    def new_indices(self, names: Names) -> dict[str, int]:
        first = len(self.names)
        self.names.extend(names)
        return {name: first + n for n, name in enumerate(names)}

    def check_left(self) -> None:
        """Once an assignment has been walked: all that is free must be on its left side."""
        if stray := [name for name in self.free if name not in self.left]:
            places = self._places(stray)
            first = min(slot for slot, name in places if name == stray[0])
            raise self.refusal(
                f'index "{stray[0]}" is neither summed nor on the left side '
                f'"{",".join(self.left)}", but operand {first + 1} has it; '
                f'to sum it, write .sum("{stray[0]}")',
                places,
            )

    def check_sides(self, operation: str, sides: list[Collection[int]]) -> None:
        """Those of a dot, by their free indices."""
        left, right = ([name for name, i in self.free.items() if i in own] for own in sides)
        if left != right:
            raise self.refusal(
                f"{operation} needs the same free names on both sides, "
                f'not "{",".join(left)}" and "{",".join(right)}"',
                self._places({*left} ^ {*right}),
            )

    def refusal(self, message: str, places: Collection[tuple[int, str]]) -> InvalidError:
        return pointing(message, self.form, self.left, lambda *place: place in places)

    def _places(self, names: Collection[str]) -> set[tuple[int, str]]:
        """The operands in which these names are free."""
        wanted = {self.free[name]: name for name in names}
        return {(n, wanted[i]) for n, own in enumerate(self.labels) for i in own if i in wanted}


class Scope(NamedTuple):
    numbering: Numbering
    held: Mapping[str, int]  # the names that may not be summed here
    outside: frozenset[str]  # those that factors outside the bracket use

    def enter(self, form: Form) -> tuple["Scope", tuple[int, ...]]:
        """The scope of a form's parts, and the indices that the form itself sums."""
        numbering, held, outside = self
        kind, kept = form.kind, _kept(form)
        if kind in SYMMETRISERS:
            outside = frozenset()
        elif kind in ("sum", "function"):
            self._refuse_ambiguity(form)
        outside = outside.difference(kept, form.names if kind in BINDING else ())
        summed = form.names if kind in BINDING else ()
        if repeated := repeated_here(form):
            sums = repeated if self._divisors_sum else repeated_here(form, divisors=False)
            summed = tuple(name for name in sums if name not in held)
            kept = tuple(name for name in repeated if name not in sums)
            outside = outside.union(repeated) if kind == "product" else outside
        bound = numbering.new_indices(summed)
        new = {name: numbering.free_index(name) for name in kept if name not in held} | bound
        return Scope(numbering, {**held, **new} if new else held, outside), tuple(bound.values())

    def number(self, name: str) -> int:
        if name == BROADCAST:
            return UNUSED
        return self.held[name] if name in self.held else self.numbering.free_index(name)

    @property
    def _divisors_sum(self) -> bool:
        """With no left side to hold its names, ``r["i,a"] / e["a"]`` is still a matrix."""
        return self.numbering.form.kind != "reduce"

    def _refuse_ambiguity(self, form: Form) -> None:
        # A number beside a function's argument, such as an exponent, is no term.
        terms = [p for p in form.parts if form.kind == "sum" or p.kind not in ("scalar", "literal")]
        suspects = self.outside and self.outside & repeated(form, self._divisors_sum)
        for name in sorted(suspects):
            if any(name not in mentioned(term) for term in terms):
                raise pointing(
                    f'index "{name}" is ambiguous: one term of a bracketed sum or of a function '
                    "repeats it, another lacks it, and a factor outside the bracket uses it. "
                    f'Rename it if that term sums it, or write .keep("{name}") on that term if not',
                    self.numbering.form,
                    self.numbering.left,
                    lambda _, other: other == name,  # noqa: B023
                )


def _kept(form: Form) -> Names:
    """The names that a form holds free of its own accord."""
    if form.kind in SYMMETRISERS:
        return permuted_names(form)
    if form.kind == "mask":
        return without_inner(form.parts[1].names)
    return without_inner(form.names) if form.kind == "keep" else ()


def repeated_here(form: Form, divisors: bool = True) -> Names:
    """The names that two factors of this product carry, or two axes of this operand."""
    if form.kind == "operand":
        names = [name for name in form.names if name != BROADCAST]
    elif form.kind == "product":
        factors = (part for part in form.parts if divisors or part.kind != "inverse")
        names = [name for part in factors for name in mentioned(part) if name != BROADCAST]
    else:
        return ()
    if len(set(names)) == len(names):
        return ()
    return tuple(name for name, count in Counter(names).items() if count > 1)


def repeated(form: Form, divisors: bool) -> set[str]:
    """The names that a form would sum if it stood alone."""
    names = set(repeated_here(form, divisors)).union(*(repeated(p, divisors) for p in form.parts))
    return names.difference(_kept(form), form.names if form.kind in BINDING else ())
