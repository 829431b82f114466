"""Einstein's rule: decides where each name is summed, and gives each such use a number."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from tilewise.errors import InvalidError, TooLargeError
from tilewise.notation.form import BINDING, BROADCAST, INNER, Form, Kind, Names, mentioned
from tilewise.notation.pointer import TARGET, pointing
from tilewise.structure.axis import MAX_RANK
from tilewise.structure.blocks import UNUSED


class Term(NamedTuple):
    """A form with numbers for names. A product or an operand is summed over ``summed``."""

    kind: Kind
    parts: tuple["Term", ...] = ()
    summed: tuple[int, ...] = ()
    labels: tuple[int, ...] = ()  # of an operand's axes
    slot: int = 0  # an operand's or a scalar's place
    names: Names = ()  # the form's own


class Scoped(NamedTuple):
    term: Term
    free: tuple[int, ...]  # the left side's indices; in a reduction, those that it runs over
    names: Names  # of every index, by number


@lru_cache(maxsize=256)
def resolve(form: Form, left: Names) -> Scoped:
    """Apply the rule to the statement ``left = form``, or to a reduction."""
    for name, count in Counter(left).items():
        if count > 1:
            message = f'index "{name}" stands twice on the left side'
            raise _pointing_at(message, form, left, {(TARGET, name)})
    if len(left) > MAX_RANK:
        raise TooLargeError(f"a result of rank {len(left)} is past the limit of {MAX_RANK}")
    scope = _Scope(form, left)
    held = {name: scope.free_index(name) for name in left}
    if form.kind == "reduce":
        term = scope.reduction(form.parts[0], form.names[0])
    else:
        term = scope.visit(form, held, frozenset())
        if stray := [name for name in scope.free if name not in held]:
            places = scope.places(term, stray)
            first = min(slot for slot, name in places if name == stray[0])
            message = (
                f'index "{stray[0]}" is neither summed nor on the left side "{",".join(left)}", '
                f'but operand {first + 1} has it; to sum it, write .sum("{stray[0]}")'
            )
            raise _pointing_at(message, form, left, places)
    return Scoped(term, tuple(scope.free.values()), tuple(scope.names))


def operands(term: Term) -> Iterator[Term]:
    """Left to right."""
    if term.kind == "operand":
        yield term
    for part in term.parts:
        yield from operands(part)


@dataclass
class _Scope:
    form: Form
    left: Names
    names: list[str] = field(default_factory=list)
    free: dict[str, int] = field(default_factory=dict)
    slots: Counter[str] = field(default_factory=Counter)

    def free_index(self, name: str) -> int:
        if name not in self.free:
            self.free.update(self.new_indices((name,)))
        return self.free[name]

    def places(self, term: Term, names: Collection[str]) -> set[tuple[int, str]]:
        """The operands in which these names are free."""
        wanted = {self.free[name]: name for name in names}
        return {(x.slot, wanted[i]) for x in operands(term) for i in x.labels if i in wanted}

    def new_indices(self, names: Names) -> dict[str, int]:
        first = len(self.names)
        self.names.extend(names)
        return {name: first + n for n, name in enumerate(names)}

    def reduction(self, form: Form, operation: str) -> Term:
        if form.kind == "dot":
            sides = [self.visit(part, {}, frozenset()) for part in form.parts]
            used = ({index for x in operands(side) for index in x.labels} for side in sides)
            left, right = ([n for n, i in self.free.items() if i in own] for own in used)
            term = Term("dot", tuple(sides))
            if left != right:
                message = (
                    f"{operation} needs the same free names on both sides, "
                    f'not "{",".join(left)}" and "{",".join(right)}"'
                )
                raise _pointing_at(message, self.form, (), self.places(term, {*left} ^ {*right}))
        else:
            term = self.visit(form, {}, frozenset())
        if not self.free and operation != "sum":
            raise InvalidError(
                f"{operation} needs a free index, and this expression sums all of its own; "
                'use .sum() for its value, or hold names free with .keep("i,j")'
            )
        return term

    def visit(self, form: Form, held: Mapping[str, int], outside: frozenset[str]) -> Term:
        """``held`` are the names that may not be summed here; outer factors use ``outside``."""
        kind = form.kind
        if kind in ("keep", "mask"):
            names = form.names if kind == "keep" else form.parts[1].names
            held = {**held, **{n: self.free_index(n) for n in names if n not in held}}
            outside -= set(names)
        if kind in ("sum", "function"):
            self._refuse_ambiguity(form, outside)
        if kind in BINDING:
            bound = self.new_indices(form.names)
            outside -= set(form.names)
        else:
            bound = self.new_indices(tuple(n for n in repeated_here(form) if n not in held))
        held, summed = {**held, **bound} if bound else held, tuple(bound.values())

        if kind in ("operand", "scalar"):
            if INNER in form.names:
                raise InvalidError(
                    f'operand {self.slots[kind] + 1} is not nested, so its indices take no ";"'
                )
            labels = tuple(
                UNUSED if n == BROADCAST else held[n] if n in held else self.free_index(n)
                for n in form.names
            )
            self.slots[kind] += 1
            return Term(kind, (), summed, labels, self.slots[kind] - 1)
        if kind == "product":
            outside |= set(repeated_here(form))
        parts = tuple(self.visit(part, held, outside) for part in form.parts)
        return parts[0] if kind == "keep" else Term(kind, parts, summed, names=form.names)

    def _refuse_ambiguity(self, form: Form, outside: frozenset[str]) -> None:
        # A number beside a function's argument, such as an exponent, is no term.
        terms = [p for p in form.parts if form.kind == "sum" or p.kind not in ("scalar", "literal")]
        for name in sorted(outside & repeated(form)) if outside else ():
            if any(name not in mentioned(term) for term in terms):
                raise pointing(
                    f'index "{name}" is ambiguous: one term of a bracketed sum or of a function '
                    "repeats it, another lacks it, and a factor outside the bracket uses it. "
                    f'Rename it if that term sums it, or write .keep("{name}") on that term if not',
                    self.form,
                    self.left,
                    lambda _, other: other == name,  # noqa: B023
                )


def _pointing_at(
    message: str, form: Form, left: Names, places: Collection[tuple[int, str]]
) -> InvalidError:
    return pointing(message, form, left, lambda *place: place in places)


def repeated_here(form: Form) -> Names:
    """The names that two factors of this product carry, or two axes of this operand."""
    if form.kind == "operand":
        uses = Counter(name for name in form.names if name != BROADCAST)
    elif form.kind == "product":
        uses = Counter(name for part in form.parts for name in mentioned(part))
    else:
        return ()
    return tuple(name for name, count in uses.items() if count > 1)


def repeated(form: Form) -> set[str]:
    """The names that a form would sum if it stood alone."""
    names = set(repeated_here(form)).union(*map(repeated, form.parts))
    if form.kind == "mask":
        return names - set(form.parts[1].names)
    return names - set(form.names) if form.kind in ("keep", *BINDING) else names
