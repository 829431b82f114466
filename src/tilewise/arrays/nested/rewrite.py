"""From a statement on nested arrays to one on their tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewise.arrays.expression import Expression
from tilewise.arrays.nested.inference import Given, Inference
from tilewise.arrays.nested.shapes import Shapes, regridded
from tilewise.arrays.trees import Parsed, Tree, parse
from tilewise.errors import InvalidError, within_limits
from tilewise.notation.form import INNER, Form, Names
from tilewise.runtime.cache import plans
from tilewise.structure.axis import Axis, Tiling, default_tiling
from tilewise.structure.layout import Layout


class Rewritten(NamedTuple):
    form: Form
    left: Names
    operands: tuple[Given, ...]  # a nested one with its layout on the statement's axes
    shapes: Shapes | None  # of a nested result
    layout: Layout | None  # of the tensor that holds those
    tiling: Tiling  # for a new plain result


def rewritten(
    expression: Expression,
    operands: tuple[Given, ...],
    left: Names,
    target: Given | None = None,
    reduction: str | None = None,
) -> Rewritten:
    """For a reduction, ``left`` is empty, and the result is the tensor that it runs over."""
    key = (expression._form, operands, left, target, reduction)
    result: Rewritten | None = plans.get(key)
    if result is None:
        with within_limits("planning this statement"):
            result = _rewrite(expression, operands, left, target, reduction)
        layouts = [given.layout for given in (*operands, *result.operands)] + [result.layout]
        plans.put(key, result, 2 * sum(layout.nbytes for layout in layouts if layout))
    return result


def _rewrite(
    expression: Expression,
    operands: tuple[Given, ...],
    left: Names,
    target: Given | None,
    reduction: str | None,
) -> Rewritten:
    slots = iter(operands)
    if target is not None:
        _check_names(left, target, "the target")

    def flat(form: Form) -> Form:
        if form.kind == "operand":
            given = next(slots)
            _check_names(form.names, given, f"operand {operands.index(given) + 1}")
        return Form(form.kind, tuple(map(flat, form.parts)), _flat(form.names))

    described: Any = operands
    parsed = parse(
        Expression(flat(expression._form), described, expression._scalars), _flat(left), reduction
    )
    outer = parsed.free[: left.index(INNER) if INNER in left else len(left)]
    inference = _inference(parsed, outer, parsed.free[len(outer) : len(left)], target)
    tree, found = inference.visit(parsed.tree)
    inner = [index for index in parsed.free if index in inference.inner]
    if lacking := [index for index in inner if index not in tree.free]:
        # The right side is broadcast to the target's own extents.
        assert target is not None and target.shapes is not None
        own = target.shapes.pattern.project(map(parsed.free.index, (*outer, *lacking)))[0]
        found = found.join(replace(own, indices=(*outer, *lacking)))[0]
        tree = inference.masked(tree, found)
    free = (*(index for index in parsed.free if index not in inner), *inner)
    shapes = layout = None
    if INNER in left or (reduction and inner):
        shapes = Shapes.of(found.arranged(inference.shape(free)), len(free) - len(inner))
        layout = shapes.layout(tuple(inference.inner[index] for index in inner))

    def on_common_axes(leaf: Tree) -> Any:
        given: Given = leaf.value
        if given.shapes is None or given.layout is None:
            return given
        labels = leaf.labels[given.shapes.outer :]
        axes = (inference.inner.get(i) or Axis([inference.extents[i]]) for i in labels)
        return given._replace(layout=regridded(given.layout, tuple(axes)))

    plain: Any = parsed.expression(tree.with_arrays(on_common_axes))
    tiling = () if shapes else _plain_tiling(parsed, inference)
    return Rewritten(plain._form, parsed.named(free), plain._arrays, shapes, layout, tiling)


def _flat(names: Names) -> Names:
    return tuple(name for name in names if name != INNER)


def _check_names(names: Names, given: Given, role: str) -> None:
    written = ",".join(names).replace(f",{INNER}", INNER).replace(f"{INNER},", INNER)
    if given.shapes is None:
        if INNER in names:
            raise InvalidError(f'{role} ["{written}"] is not nested, so its indices take no ";"')
        return
    outer, inner = given.shapes.outer, given.shapes.inner
    if INNER not in names or (names.index(INNER), len(names)) != (outer, outer + 1 + inner):
        raise InvalidError(
            f'{role} ["{written}"] is nested, and needs {outer} index names, a ";" and {inner} more'
        )


def _inference(
    parsed: Parsed, left_outer: Sequence[int], left_inner: Sequence[int], target: Given | None
) -> Inference:
    """Only an index that is inner wherever it stands may have several extents."""
    uses, outer = [], set(left_outer)
    occurring: dict[int, set[int]] = {index: set() for index in left_inner}
    for number, leaf in enumerate(parsed.tree.operands(), 1):
        _, shape, _, shapes = leaf.value
        labels = leaf.labels[: shapes.outer] if shapes else leaf.labels
        uses.append((f"operand {number}", labels, shape))
        outer.update(labels if shapes else ())
        for axis, index in enumerate(leaf.labels[len(labels) :]):
            occurring.setdefault(index, set()).update(shapes.extents(axis).tolist())
    if target is not None:
        uses.append(("the target", tuple(left_outer), target.shape))
    extents = parsed.extents(uses)
    for index in (*left_outer, *left_inner):
        if index not in parsed.tree.free and target is None:
            raise InvalidError(
                f'index "{parsed.names[index]}" is on the left side alone, so its extent is unknown'
            )
        if index not in parsed.tree.free and index in left_inner and target and target.shapes:
            occurring[index].update(target.shapes.extents(left_inner.index(index)).tolist())
    for index, found in occurring.items():
        if index in extents or index in outer:
            found.add(extents.setdefault(index, min(found, default=0)))
            if len(found) > 1:
                raise InvalidError(
                    f'index "{parsed.names[index]}" is not inner everywhere, so it needs one '
                    f"extent, but has {min(found)} and {max(found)}"
                )
    inner = [index for index in occurring if index in left_inner or index not in outer]
    axes = {index: Axis(np.array(sorted(occurring[index]) or [0])) for index in inner}
    return Inference(parsed.names, extents, axes)


def _plain_tiling(parsed: Parsed, inference: Inference) -> Tiling:
    """A plain operand's tiles where there are some, since the nested ones' have edge 1."""
    axes = dict(
        zip(
            parsed.free,
            default_tiling(tuple(inference.extents[i] for i in parsed.free), True),
            strict=True,
        )
    )
    for leaf in reversed(list(parsed.tree.operands())):
        if leaf.value.shapes is None and leaf.value.layout is not None:
            axes.update(zip(leaf.labels, leaf.value.layout.tiling, strict=True))
    return tuple(axes[index] for index in parsed.free)
