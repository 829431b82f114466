"""Names for a statement in a profile: its formula, and the line that ran it."""

import itertools
import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType

from tilewise.notation.form import BINDING, Form, Names

# Frames in these packages only pass a statement on.
_MACHINERY = (
    *("tilewise.arrays.", "tilewise.runtime.", "tilewise.compute.", "tilewise.sparse."),
    "contextlib.",
)
_JOINTS = {"sum": " + ", "product": " * ", "einsum": " * "}
_INVERSES = {"minus": " - ", "inverse": " / "}


def caller() -> str:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_MACHINERY):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@lru_cache(maxsize=1024)
def formula(form: Form, left: Names) -> str:
    """As in ``[i,j] = x1[i,k] * x2[k,j]``, with operands numbered as ``explain`` does."""
    return f"[{','.join(left)}] = {_text(form, itertools.count(1))}"


def _text(form: Form, numbers: Iterator[int]) -> str:
    kind, parts, names = form
    if kind == "operand":
        return f"x{next(numbers)}[{','.join(names)}]"
    if kind in ("scalar", "literal"):
        return str(names[0]) if names else "c"
    if kind in _JOINTS:
        text = ""
        for part in parts:
            joint = _INVERSES.get(part.kind, _JOINTS[kind])
            inner = part.parts[0] if part.kind in _INVERSES else part
            bare = inner.kind not in _JOINTS or (kind == "sum" and inner.kind != "sum")
            bare = bare or (inner.kind == kind and inner is part)
            text += joint + (_text(inner, numbers) if bare else f"({_text(inner, numbers)})")
        return text.removeprefix(_JOINTS[kind]).replace(" / ", "1 / ", text[1:2] == "/").strip()
    name = names[0] if kind in ("function", "reduce", "cast") else {"total": "sum"}.get(kind, kind)
    over = f" over {','.join(names)}" if kind in BINDING else ""
    return f"{name}({', '.join(_text(part, numbers) for part in parts)}{over})"
