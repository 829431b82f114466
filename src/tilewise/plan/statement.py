"""Checks a statement's extents and types, and settles what its result will be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewise.dtypes import DType, arithmetic_type, casts_same_kind, promote
from tilewise.errors import InvalidError
from tilewise.notation.form import Names
from tilewise.notation.pointer import TARGET, pointing
from tilewise.notation.scope import Scoped, Term, operands, resolve
from tilewise.plan.algebra import Algebra
from tilewise.plan.conserve import inferred_rule
from tilewise.plan.nodes import Node, Shape, cast, restrict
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
            f"the result is {nominal}, and would lose {lost} as {dtype} (NumPy's same_kind rule)"
        )
    return cast(monomial.closed(arithmetic_type(nominal)), dtype)


def _masks(term: Term) -> Iterator[Term]:
    for part in term.parts:
        yield from _masks(part)
    if term.kind == "mask":
        yield term.parts[1]


def check_extents(request: Request, scoped: Scoped) -> None:
    users: list[tuple[int, Sequence[int], Sequence[int]]] = [
        (leaf.slot, leaf.labels, request.operands[leaf.slot][0].shape)
        for leaf in operands(scoped.term)
    ]
    if request.target is not None:
        users.append((TARGET, scoped.free, request.target.shape))

    def fault(message: str, places: tuple[int, ...], name: str | None = None) -> InvalidError:
        def at_fault(place: int, other: str) -> bool:
            return place in places and name in (None, other)

        return pointing(message, request.form, request.left, at_fault)

    seen: dict[int, tuple[int, str, int]] = {}
    for place, labels, shape in users:
        role = "the target" if place == TARGET else f"operand {place + 1}"
        names = ",".join("1" if label == UNUSED else scoped.names[label] for label in labels)
        user = f'{role} ["{names}"] of shape {shape}'
        if len(labels) != len(shape):
            raise fault(f"{user} needs {len(shape)} index names, not {len(labels)}", (place,))
        for label, extent in zip(labels, shape, strict=True):
            first_extent, first_user, first_place = seen.setdefault(label, (extent, user, place))
            if extent != first_extent:
                raise fault(
                    f'index "{scoped.names[label]}" has extent {first_extent} in {first_user}, '
                    f"but {extent} in {user}",
                    (first_place, place),
                    scoped.names[label],
                )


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
