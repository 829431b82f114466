"""Tensors with a given pattern, and writes that keep it, so that they can go through views."""

from collections.abc import Iterable

import numpy as np

from tilewise.notation.form import SCALAR, Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.tensor import Home, Tensor, allocate_like
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import Layout, Window, sparse_layout
from tilewise.structure.pattern import common_cuts
from tilewise.structure.views import View, window_of
from tilewise.tensors import convert


def through(tensor: Tensor, view: View, window: Window | None = None) -> Tensor:
    result = tensor.viewed(*(window or window_of(tensor.layout, view)))
    if view.repeats:
        result.read_only = result.repeats = True
    return result


def home_of(tensors: Iterable[Tensor], tiling: Tiling) -> Home | None:
    """Where a result of these goes: with the first that is spread."""
    return next((tensor.spread.home_for(tiling) for tensor in tensors if tensor.spread), None)


def conformed(source: Tensor, layout: Layout) -> Tensor:
    """With exactly the tiles of a packed layout: ``source`` itself if it has them, else a copy."""
    if source.layout.tiling == layout.tiling and source.layout.same_pattern(layout):
        return source
    result = allocate_like(source, layout, source.dtype)
    overwrite(result, source)
    return result


def overwrite(target: Tensor, source: Tensor) -> None:
    """``target = source`` in the tiles that the target stores, which all stay stored."""
    if not target.layout.sparse or target.layout.same_pattern(source.layout):
        convert.write(target, source)
        return
    stored, given = target.layout.blocks.pattern, source.layout.blocks.pattern
    stored = stored.regrid(common_cuts([stored, given]))[0]
    lacking = sparse_layout(target.layout.tiling, stored.take(given.find(stored) < 0))
    operand = convert.identity(len(stored.indices))
    # Zero is added only where tiles are cut differently, so -0.0 stays as it is elsewhere.
    form = Form("sum", (Form("mask", (operand, operand)), Form("mask", (SCALAR, operand))))
    operands = [source, target, target.viewed(lacking)]
    evaluate(form, operand.names, operands, [np.zeros((), target.dtype)[()]], target)


def sealed(tensor: Tensor) -> Tensor:
    """A view that refuses writes, for values that are not their array's own memory."""
    view = tensor.viewed(tensor.layout)
    view.read_only = True
    return view
