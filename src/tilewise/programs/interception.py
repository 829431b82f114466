"""Lets a trace see every read and write of an array, at no cost while no function is traced.

For as long as some thread traces, a few members of ``Array`` give way to ones that ask whether the
current thread does. Arrays that were there before are left as they are: the trace keeps what the
function writes to them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewise.arrays.array import Array
from tilewise.arrays.traced import open_traces
from tilewise.compute.scope import current, overridden
from tilewise.programs.hollow import cell_of
from tilewise.programs.trace import Trace

_SLOT = vars(Array)["_value"]
# Those that users reach with no public function in between.
_ENTRIES = ("_operate", "_read", "_write", "__matmul__", "__setitem__")

_lock = threading.Lock()
_replaced: dict[str, Any] = {}


@dataclass
class Outside:
    """An array that the function closes over."""

    array: Array
    register: int | None  # None if it was empty
    value: Any


def real_value(array: Array) -> Any:
    return _SLOT.__get__(array)


@contextmanager
def intercepted(trace: Trace) -> Iterator[None]:
    with _lock:
        if not open_traces:
            members: dict[str, Any] = {name: _entry(name) for name in _ENTRIES}
            members |= {"_value": property(_read, _write), "__repr__": _text(Array.__repr__)}
            for name, member in members.items():
                _replaced[name] = vars(Array).get(name)
                setattr(Array, name, member)
        open_traces.append(trace)
    try:
        with overridden({"trace": trace}):
            yield
    finally:
        trace.is_open = False
        with _lock:
            open_traces.remove(trace)
            for name, member in () if open_traces else _replaced.items():
                delattr(Array, name) if member is None else setattr(Array, name, member)


def _read(array: Array) -> Any:
    if (trace := current().trace) is None or id(array) in trace.own:
        return real_value(array)
    return _outside(trace, array).value


def _write(array: Array, value: Any) -> None:
    if (trace := current().trace) is None:
        _SLOT.__set__(array, value)
        return
    value = trace.adopted(value)
    try:
        old = real_value(array)
    except AttributeError:  # it is being made
        trace.own[id(array)], old = array, None
    if id(array) in trace.own:
        trace.change(partial(_SLOT.__set__, array, old))
        _SLOT.__set__(array, value)
    else:
        outside = _outside(trace, array)
        trace.change(partial(setattr, outside, "value", outside.value))
        outside.value = value


def _outside(trace: Trace, array: Array) -> Outside:
    if id(array) not in trace.outside:
        if (value := real_value(array)) is not None and (cell := cell_of(value)):
            cell.trace.refuse()
        trace.outside[id(array)] = Outside(array, *(trace.take(value) if value else (None, None)))
    outside: Outside = trace.outside[id(array)]
    return outside


def _entry(name: str) -> Callable[..., Any]:
    member = next(vars(kind)[name] for kind in Array.__mro__ if name in vars(kind))

    def function(array: Array, *args: Any, **keywords: Any) -> Any:
        return member.__get__(array, type(array))(*args, **keywords)

    def entry(*args: Any, **keywords: Any) -> Any:
        trace = current().trace
        return (
            function(*args, **keywords) if trace is None else trace.call(function, args, keywords)
        )

    function.__name__ = name
    return entry


def _text(plain: Callable[[Array], str]) -> Callable[[Array], str]:
    def text(array: Array) -> str:
        if current().trace is None or array._is_empty:
            return plain(array)
        return f"<a traced tilewise.Array {array.shape} {array.dtype}>"

    return text
