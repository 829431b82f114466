"""Checks that a function which each rank calls for its own share is the same on all ranks.

Usually its code, and the numbers and arrays that it refers to, show that. If they differ, or
include objects that cannot be compared, each call is repeated on the next rank.
"""

import builtins
import dis
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tilewise.comm.alike import checksum, is_close, largest
from tilewise.errors import InvalidError

if TYPE_CHECKING:
    from tilewise.comm.communicator import Communicator

_Function = Callable[..., Any]
_LITERALS = (type(None), type(...), int, float, complex, str, bytes, range, slice, np.dtype)
_PURE_MODULES = ("builtins", "math", "cmath", "_operator", "numpy", "numpy.linalg")
# What those modules have that reads more than its arguments.
_IMPURE = frozenset(
    [
        "__import__",
        "empty",
        "empty_like",
        "eval",
        "exec",
        "fromfile",
        "genfromtxt",
        "getattr",
        "globals",
        "hash",
        "id",
        "input",
        "load",
        "loadtxt",
        "memmap",
        "open",
        "vars",
    ]
)


class _OpaqueError(Exception):
    """The function refers to something whose behaviour its contents do not settle."""


@contextmanager
def cross_checked(
    comm: "Communicator | None",
    function: _Function,
    as_array: Callable[[Any], NDArray[Any]],
    subject: str,
) -> Iterator[_Function]:
    """Gives the function to call on arrays of positions; the block's end checks those calls."""
    if comm is None or _is_plainly_same(comm, function, subject):
        yield function
        return
    calls, scale = [], 0.0

    def recorded(*positions: NDArray[Any]) -> NDArray[Any]:
        nonlocal scale
        kept = [(_compact(position), position.shape) for position in positions]
        values = as_array(function(*positions))
        calls.append((kept, checksum([values])))
        scale = max(scale, largest([values]))
        return values

    def again(call: Any) -> NDArray[Any]:
        return as_array(function(*(np.broadcast_to(x.astype(np.int64), s) for x, s in call[0])))

    yield recorded
    others, scale = comm.shift(calls, 1, subject), max(comm.gather(scale, subject))
    with comm.together(subject) as ballot:
        doubts = [call for call in others if checksum([again(call)]) != call[1]]
        ballot.wish = len(doubts)
    for turn in range(ballot.wish):
        with comm.together(subject):
            answers = [(call, again(call)) for call in doubts[turn : turn + 1]]
        answers = comm.shift(answers, -1, subject)
        with comm.together(subject):
            if not all(is_close(again(call), values, scale) for call, values in answers):
                raise InvalidError(
                    f"ranks {comm.rank} and {(comm.rank + 1) % comm.size} get different values "
                    f"from the function in {subject}. Give all the same function and data, or "
                    "each rank its own tiles with local=True"
                )


def _is_plainly_same(comm: "Communicator", function: _Function, subject: str) -> bool:
    with comm.together(subject) as ballot:
        try:
            ballot.version = zlib.crc32(repr(_contents(function, (), {})).encode())
        except (_OpaqueError, RecursionError):
            ballot.wish = 1
    return ballot.alike and not ballot.wish


def _compact(positions: NDArray[Any]) -> NDArray[Any]:
    """A copy without the repeats of broadcasting, in the narrowest type."""
    once = positions[tuple(slice(None if step else 1) for step in positions.strides)]
    return once.astype(np.min_scalar_type(once.max(initial=0)))


def _contents(value: Any, names: tuple[str, ...], seen: dict[Any, Any]) -> Any:
    """All that a value holds, fit for ``repr``. Of a module, only the ``names`` count."""
    if isinstance(value, (*_LITERALS, np.generic)):
        return repr(value)
    if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
        return checksum([value])
    if (key := (id(value), isinstance(value, ModuleType) and names)) in seen:
        return seen[key][0]
    seen[key] = len(seen), value  # kept alive, so that its id stays its own
    parts: Any
    if isinstance(value, list | tuple):
        parts = value
    elif type(value) is dict:
        parts = [*value, *value.values()]
    elif isinstance(value, partial):
        parts = value.func, value.args, value.keywords
    elif isinstance(value, CodeType):
        if any(step.opname == "IMPORT_NAME" for step in dis.get_instructions(value)):
            raise _OpaqueError
        parts = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, ModuleType):
        # A name that is not there yet may still be loaded on demand, as ``numpy.random`` is.
        parts = [getattr(value, name) for name in names if name in dir(value)]
    elif _is_standard(value):
        if value.__name__ in _IMPURE:
            raise _OpaqueError
        parts = value.__module__, value.__name__
    elif isinstance(value, FunctionType):
        names, scope = _names_in(value.__code__), vars(builtins) | value.__globals__
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # a variable that has no value yet
            raise _OpaqueError from None
        used = [scope[name] for name in _names_in(value.__code__, "LOAD_GLOBAL") if name in scope]
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), cells, used
    else:
        raise _OpaqueError
    return [_contents(part, names, seen) for part in parts]


def _is_standard(value: Any) -> bool:
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", "")
    return module in _PURE_MODULES and getattr(sys.modules[module], name, None) is value


def _names_in(code: CodeType, operation: str = "LOAD_") -> tuple[str, ...]:
    steps = dis.get_instructions(code)
    own = [s.argval for s in steps if s.opcode in dis.hasname and s.opname.startswith(operation)]
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return (*own, *(name for part in inner for name in _names_in(part, operation)))
