"""An array described for people: a line of text, and for notebooks its pattern of tiles."""

from __future__ import annotations

from html import escape
from math import prod

import numpy as np

from tilewise.api.raster import shadow
from tilewise.arrays.array import Array
from tilewise.structure.axis import Axis, moduli_of
from tilewise.structure.charges import described
from tilewise.structure.permutations import moved_by

# A host array with no more elements than this shows them.
_SHOWN_ELEMENTS = 64
_SHOWN_ITEMS = 8
_PIXELS, _CELLS = 192, 64


def as_text(array: Array) -> str:
    if array._is_empty:
        return "tilewise.Array()"
    facts = ", ".join(text for _, text in _facts(array))
    head = f"<tilewise.Array {array.shape} {array.dtype} on {array.device}, {facts}"
    tensor = array._tensor
    # Showing values must not wait for a GPU, nor call on other ranks.
    at_hand = tensor is not None and tensor.backend.on_host and tensor.spread is None
    if not at_hand or not 0 < prod(array.shape) <= _SHOWN_ELEMENTS:
        return f"{head}>"
    return f"{head}:\n{np.array2string(array.to_numpy())}>"


def as_html(array: Array) -> str:
    if array._is_empty:
        return "<code>tilewise.Array()</code>"
    rows = [("shape", str(array.shape)), ("type", str(array.dtype)), ("device", array.device)]
    rows += _facts(array)
    rows += [(f"axis {number}", _axis_text(axis)) for number, axis in enumerate(array.axes)]
    cells = "".join(
        f'<tr><th>{escape(name)}</th><td style="text-align:left">{escape(text)}</td></tr>'
        for name, text in rows
    )
    return (
        '<div style="display:flex;gap:1.5em;align-items:center">'
        f"<table>{cells}</table>{_picture(array)}</div>"
    )


def _facts(array: Array) -> list[tuple[str, str]]:
    grid = "x".join(str(len(axis)) for axis in array.axes) or "1"
    tiles = f"{array.stored_tiles:,} of {grid}" if array.sparse else f"dense, {grid}"
    facts = [("tiles", f"{tiles} tiles"), ("size", _size_text(array.nbytes))]
    for name in ("symmetric", "antisymmetric"):
        if groups := getattr(array, name):
            facts.append((name, f"{name} in {' and '.join(map(str, groups))}"))
    if others := [x for x in array.symmetries if len(moved_by(x[0])) > 2]:
        facts.append(("symmetries", " and ".join(f"{sign:+} under {x}" for x, sign in others)))
    if array._storage is not None and not array._storage.group:
        facts.append(("storage", array._storage.kind))
    if array.rule is not None:
        facts.append(("rule", str(array.rule)))
    if array._tensor is not None and array._tensor.comm is not None:
        facts.append(("ranks", f"over {array._tensor.comm.size} ranks"))
    return facts


def _size_text(nbytes: int) -> str:
    power = min(max(0, nbytes.bit_length() - 1) // 10, 5)
    return f"{nbytes / 1024**power:.1f} {' KMGTP'[power]}iB" if power else f"{nbytes} bytes"


def _axis_text(axis: Axis) -> str:
    def listed(items: tuple[object, ...]) -> str:
        return ", ".join([*map(str, items[:_SHOWN_ITEMS]), *["…"][: len(items) > _SHOWN_ITEMS]])

    parts = [f"tiles {listed(axis.sizes)}"]
    parts += [f"{name}: tiles {run.start} to {run.stop - 1}" for name, run in axis.spaces.items()]
    if axis.charges is not None:
        parts.append(f"{described(moduli_of(axis))} charges {listed(axis.charges)}")
    return "; ".join(parts)


def _picture(array: Array) -> str:
    """The stored tiles, seen along all axes but the first two."""
    layout = array._contents().layout if array._storage is None else array._storage.outline()
    if layout is None or not layout.shape or 0 in layout.shape:
        return ""
    pattern = layout.blocks.pattern
    picture = shadow(layout.tiling, pattern, np.ones(len(pattern)), (0, 1), _CELLS)
    ys, xs = (edges * (_PIXELS / edges[-1]) for edges in (picture.rows, picture.columns))
    squares = "".join(
        f"M{xs[j]:.1f} {ys[i]:.1f}H{xs[j + 1]:.1f}V{ys[i + 1]:.1f}H{xs[j]:.1f}z"
        for i, j in np.argwhere(~np.isnan(picture.values))
    )
    return (
        f'<svg width="{_PIXELS}" height="{_PIXELS}" role="img" aria-label="stored tiles">'
        '<rect width="100%" height="100%" fill="#8882"/>'
        f'<path d="{squares}" fill="#3b7dd8" stroke="#fff" stroke-width="0.5"/></svg>'
    )
