"""Checks the ranks and extents of a statement's arrays, whatever their storage."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilewise.errors import InvalidError, clipped
from tilewise.ir.nodes import Symmetrised
from tilewise.ir.request import Packing, Structure
from tilewise.ir.statement import Statement
from tilewise.notation.form import BROADCAST, INNER, Form, Names, operand_forms
from tilewise.notation.pointer import TARGET, pointing


class _User(NamedTuple):
    place: int
    names: Names
    structure: Structure

    def __str__(self) -> str:
        role = "the target" if self.place == TARGET else f"operand {self.place + 1}"
        text = ",".join("1" if name == BROADCAST else name for name in self.names)
        text = clipped(text.replace(f",{INNER}", INNER).replace(f"{INNER},", INNER))
        return f'{role} ["{text}"]'

    @property
    def inner_rank(self) -> int | None:
        return self.structure.inner_rank if isinstance(self.structure, Packing) else None


class Arrays:
    """Those of ``left = form``; ``target`` is None if the result takes its shape from the form."""

    def __init__(
        self, form: Form, left: Names, operands: Sequence[Structure], target: Structure | None
    ) -> None:
        self.form, self.left, self.has_target = form, left, target is not None
        given = enumerate(zip(operand_forms(form), operands, strict=True))
        self.users = [_User(place, own.names, structure) for place, (own, structure) in given]
        self.users += [] if target is None else [_User(TARGET, left, target)]

    def check_ranks(self) -> None:
        """This comes before Einstein's rule, whose advice would be wrong."""
        for user in self.users:
            if message := _rank_fault(user):
                raise self._refusal(f"{user} {message}", (user.place,))

    def check_extents(self, statement: Statement) -> None:
        """A nested array's inner extents differ among its elements, and are its own concern."""
        labels = {leaf.slot: leaf.labels for leaf in statement.value.inputs()}
        labels[TARGET] = statement.free
        seen: dict[int, tuple[int, _User]] = {}
        for user in self.users:
            for index, extent in zip(labels[user.place], user.structure.shape, strict=False):
                if seen.setdefault(index, (extent, user))[0] != extent:
                    raise self._misfit(statement.names[index], *seen[index], extent, user)
        for node in statement.value.walk():
            for group in node.groups if isinstance(node, Symmetrised) else ():
                first, *others = [index for index in group if index in seen] or group[:1]
                for other in (other for other in others if seen[other][0] != seen[first][0]):
                    raise self._misfit(statement.names[first], *seen[first], *seen[other])
        for index in () if self.has_target else statement.free:
            if index not in statement.value.free:
                name = statement.names[index]
                message = f'index "{name}" is on the left side alone, so its extent is unknown'
                raise self._refusal(message, (TARGET,), name)
        if statement.reduces and self.form.names[0] in ("min", "max", "abs_min", "abs_max"):
            free = statement.value.args[0].free
            if not prod(seen[index][0] for index in free if index in seen):
                raise InvalidError(f"an expression with no elements has no {self.form.names[0]}")

    def _misfit(
        self, name: str, extent: int, first: _User, other: int, user: _User
    ) -> InvalidError:
        message = (
            f'index "{name}" has extent {extent} in {first} of shape {first.structure.shape}, '
            f"but {other} in {user} of shape {user.structure.shape}"
        )
        if user.place == TARGET:
            message += "; a target keeps its shape, so assign to a new tw.Array()"
        return self._refusal(message, (first.place, user.place), name)

    def _refusal(
        self, message: str, places: Sequence[int], name: str | None = None
    ) -> InvalidError:
        def at_fault(place: int, other: str) -> bool:
            return place in places and name in (None, other)

        return pointing(message, self.form, self.left, at_fault)


def _rank_fault(user: _User) -> str | None:
    names, shape, inner = user.names, user.structure.shape, user.inner_rank
    if inner is not None:
        if INNER in names and (names.index(INNER), len(names)) == (
            len(shape),
            len(shape) + 1 + inner,
        ):
            return None
        return f'is nested, and needs {len(shape)} index names, a ";" and {inner} more'
    if INNER in names:
        return 'is not nested, so its indices take no ";"'
    if len(names) == len(shape):
        return None
    message = f"of shape {shape} needs {len(shape)} index names, not {len(names)}"
    if len(names) == 1 and len(names[0]) == len(shape):
        message += f'; names stand between commas, as in "{",".join(names[0])}"'
    return message
