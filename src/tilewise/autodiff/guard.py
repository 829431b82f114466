"""Refuses any reading of differentiated values that a tape would not see.

For as long as some thread has a tape open, the memory of tensors is behind a check.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewise.arrays.traced import open_tapes
from tilewise.compute.scope import current, overridden
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Packed, Tensor

# What these give is text, or is constant in pieces.
_HAVE_NO_SLOPE = frozenset(
    [
        "__bool__",
        "__format__",
        "__int__",
        "__repr__",
        "__str__",
        "as_html",
        "as_text",
        "spy",
        "viewed",
        "argmax",
        "argmin",
        "argpartition",
        "argsort",
        "argwhere",
        "flatnonzero",
        "isin",
        "lexsort",
        "nanargmax",
        "nanargmin",
        "nonzero",
        "searchsorted",
    ]
)
_WATCHERS = ("tilewise.autodiff.guard", "tilewise.autodiff.tape")
_LIBRARY = ("tilewise.", "contextlib", "threading", "concurrent.")
_SLOTS: dict[Any, Any] = {kind: vars(kind)["buffer"] for kind in (Tensor, Packed)}
_lock = threading.Lock()


@contextmanager
def watching(tape: Any) -> Iterator[None]:
    with _lock:
        for kind, slot in () if open_tapes else _SLOTS.items():
            kind.buffer = _checked(slot)
        open_tapes.append(tape)
    try:
        with overridden({"tape": tape}):
            yield
    finally:
        with _lock:
            open_tapes.remove(tape)
            for kind, slot in () if open_tapes else _SLOTS.items():
                kind.buffer = slot


def no_derivative(what: str) -> InvalidError:
    return InvalidError(
        f"{what} has no derivative, and its argument is being differentiated. Keep the values in "
        "tilewise arrays (tw.sqrt(x), not math.sqrt(x)), or pass tw.stop_gradient(x) to treat "
        "them as constant"
    )


def _checked(slot: Any) -> property:
    def read(value: Any) -> Any:
        if (value.base or value).variables:
            options = current()
            # Under ``tw.jit`` there is no memory, and the trace refuses whoever wants it.
            if options.tape is not None and options.trace is None and options.tape.watches(value):
                refuse()
            elif options.tape is None:
                _refuse_other_threads((value.base or value).variables)
        return slot.__get__(value)

    return property(read, slot.__set__)


def _refuse_other_threads(variables: dict[int, Any]) -> None:
    """A new thread starts with no options, and so with no tape. The library's own may do that."""
    threads = {tape.thread for tape in tuple(open_tapes) if tape.serial in variables}
    if not threads or threading.get_ident() in threads:
        return
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARY):
        frame = frame.f_back
    if frame:
        raise no_derivative("work in another thread")


def refuse() -> None:
    """Raise an error that names the public function, unless what that gives has no slope."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in _WATCHERS:
        frame = frame.f_back
    name = "this"
    while frame and frame.f_globals.get("__name__", "").startswith(_LIBRARY):
        if (own := frame.f_code.co_name) in _HAVE_NO_SLOPE:
            return
        if frame.f_code.co_qualname == "Nested.__init__":  # whose memory is behind this check too
            return
        if frame.f_globals["__name__"].startswith("tilewise.autodiff"):
            break
        if own not in ("call", "inner") and (own.endswith("__") or own[0].isalpha()):
            name = own.strip("_")
        frame = frame.f_back
    raise no_derivative({"as_numpy": "numpy.asarray", "as_capsule": "DLPack"}.get(name, name))
