"""What rewriting a form needs to know of its index names."""

from collections.abc import Mapping

from tilewise.notation.form import BINDING, Form
from tilewise.notation.scope import repeated_here


def renamed(form: Form, exchange: Mapping[str, str]) -> Form:
    names = form.names
    if form.kind in ("operand", "keep", *BINDING):
        names = tuple(exchange.get(name, name) for name in names)
    return form._replace(parts=tuple(renamed(part, exchange) for part in form.parts), names=names)


def held_within(form: Form, held: frozenset[str]) -> frozenset[str]:
    """The names that the parts of a form may not sum, if the form itself may not sum ``held``."""
    if form.kind in ("keep", *BINDING):
        return held.union(form.names)
    return held.union(form.parts[1].names if form.kind == "mask" else repeated_here(form))


def leaf_count(form: Form, kind: str) -> int:
    """How many of an expression's arrays, or of its scalars, belong to this part of it."""
    return 1 if form.kind == kind else sum(leaf_count(part, kind) for part in form.parts)
