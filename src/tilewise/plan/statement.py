"""Checks a statement's extents and types, and settles what its result will be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewise.dtypes import DType, arithmetic_type, casts_same_kind, promote
from tilewise.errors import InvalidError, clipped
from tilewise.ir.nodes import Node, Shape, cast, restrict
from tilewise.notation.form import BROADCAST, INNER, Names, operand_forms
from tilewise.notation.pointer import TARGET, pointing
from tilewise.notation.scope import Scoped, Term, operands, resolve
from tilewise.passes.conserve import inferred_rule
from tilewise.plan.algebra import Algebra
from tilewise.plan.request import Request
from tilewise.structure.axis import Axis, Tiling
from tilewise.structure.blocks import UNUSED
from tilewise.structure.rule import Rule


@dataclass(frozen=True, eq=False)
class Statement:
    """``target[shape] = value``, with the factors of every product in order."""

    request: Request
    value: Node  # of the target's type
    shape: Shape
    tiling: Tiling
    sparse: bool
    names: Names
    rule: Rule | None = None  # which the value is known to obey


def analyse(request: Request) -> Statement:
    _check_ranks(request)  # ahead of Einstein's rule, whose advice would be wrong
    scoped = resolve(request.form, request.left)
    check_extents(request, scoped)
    algebra = Algebra(request)
    if request.form.kind == "reduce":
        value = algebra.reduction(scoped.term, request.form.names[0], scoped.free)
        return Statement(request, restrict(value), {}, (), False, scoped.names)

    value = _typed_value(algebra, scoped.term, request.target_dtype)
    if request.target is None:
        sparse = value.sparse and bool(scoped.free)
        tiling = tuple(_inherited_axis(request, scoped, index, sparse) for index in scoped.free)
    else:
        sparse, tiling = request.target.sparse, request.target.tiling
    shape = {index: axis.extent for index, axis in zip(scoped.free, tiling, strict=True)}
    rule = inferred_rule(request, scoped, tiling) if sparse else None
    return Statement(request, restrict(value), shape, tiling, sparse, scoped.names, rule)


def _typed_value(algebra: Algebra, term: Term, wanted: DType | None) -> Node:
    monomial = algebra.monomial(term.parts[0] if term.kind == "astype" else term)
    # A lone number takes on the target's type, where its kind allows.
    adopted = [wanted] if term.kind == "scalar" and wanted is not None else []
    nominal = promote([monomial.nominal, *adopted])
    dtype = nominal if wanted is None else wanted
    if term.kind != "astype" and not casts_same_kind(nominal, dtype):
        lost = "its imaginary part" if nominal.kind == "c" else "information"
        raise InvalidError(
            f"the result is {nominal}, and would lose {lost} as {dtype} (NumPy's same_kind rule); "
            "convert it with astype, or assign it to a new tw.Array()"
        )
    return cast(monomial.closed(arithmetic_type(nominal)), dtype)


def _masks(term: Term) -> Iterator[Term]:
    for part in term.parts:
        yield from _masks(part)
    if term.kind == "mask":
        yield term.parts[1]


def _check_ranks(request: Request) -> None:
    given = enumerate(zip(operand_forms(request.form), request.operands, strict=True))
    users = [(place, form.names, spec[0].shape) for place, (form, spec) in given]
    if request.target is not None:
        users.append((TARGET, request.left, request.target.shape))
    for place, names, shape in users:
        if len(names) != len(shape) and INNER not in names:
            message = (
                f"{_user(place, names, shape)} needs {len(shape)} index names, not {len(names)}"
            )
            if len(names) == 1 and len(names[0]) == len(shape):
                message += f'; names stand between commas, as in "{",".join(names[0])}"'
            raise _fault(request, message, (place,))


def check_extents(request: Request, scoped: Scoped) -> None:
    users: list[tuple[int, Sequence[int], Sequence[int]]] = [
        (leaf.slot, leaf.labels, request.operands[leaf.slot][0].shape)
        for leaf in operands(scoped.term)
    ]
    if request.target is not None:
        users.append((TARGET, scoped.free, request.target.shape))

    def described(place: int, labels: Sequence[int], shape: Sequence[int]) -> str:
        return _user(place, [BROADCAST if i == UNUSED else scoped.names[i] for i in labels], shape)

    seen: dict[int, tuple[int, tuple[int, Sequence[int], Sequence[int]]]] = {}
    for user in users:
        place, labels, shape = user
        if len(labels) != len(shape):
            _check_ranks(request)
        for label, extent in zip(labels, shape, strict=True):
            first_extent, first = seen.setdefault(label, (extent, user))
            if extent != first_extent:
                name = scoped.names[label]
                message = (
                    f'index "{name}" has extent {first_extent} in {described(*first)}, '
                    f"but {extent} in {described(*user)}"
                )
                if place == TARGET:
                    message += "; a target keeps its shape, so assign to a new tw.Array()"
                raise _fault(request, message, (first[0], place), name)


def _user(place: int, names: Sequence[str], shape: Sequence[int]) -> str:
    role = "the target" if place == TARGET else f"operand {place + 1}"
    text = ",".join("1" if name == BROADCAST else name for name in names)
    return f'{role} ["{clipped(text)}"] of shape {shape}'


def _fault(
    request: Request, message: str, places: tuple[int, ...], name: str | None = None
) -> InvalidError:
    def at_fault(place: int, other: str) -> bool:
        return place in places and name in (None, other)

    return pointing(message, request.form, request.left, at_fault)


def _inherited_axis(request: Request, scoped: Scoped, index: int, sparse: bool) -> Axis:
    """The tiles of the first operand with this index; for a sparse result, masks and sparse
    operands come first, so that the result follows their zeros exactly."""
    leaves = list(operands(scoped.term))
    if sparse:
        leaves = [*_masks(scoped.term), *leaves]
        leaves.sort(key=lambda leaf: not request.operands[leaf.slot][0].sparse)
    for leaf in leaves:
        if index in leaf.labels:
            return request.operands[leaf.slot][0].tiling[leaf.labels.index(index)]
    name = scoped.names[index]
    message = f'index "{name}" is on the left side alone, so its extent is unknown'
    raise pointing(message, request.form, request.left, lambda *place: place == (TARGET, name))
