"""Takes over NumPy's ufuncs and functions. What is not here is refused, never run on a copy."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, wraps
from typing import Any

import numpy as np

from tilewise.api.einsum import einsum
from tilewise.api.numpy_like import namespace, reductions
from tilewise.api.numpy_like.axes import broadcast_to, transpose
from tilewise.api.numpy_like.elementwise import elementwise
from tilewise.api.numpy_like.operands import as_array, as_arrays, with_unit_axes
from tilewise.api.numpy_like.scans import accumulate
from tilewise.arrays.array import Array
from tilewise.arrays.calls import InvalidTypeError, guarded
from tilewise.arrays.expression import Expression, is_number
from tilewise.arrays.functions import SUPPORTED
from tilewise.tensors import foreign

_NOT_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "matmul": namespace.matmul,
    "divmod": namespace.divmod,
}
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "minimum": reductions.min,
    "maximum": reductions.max,
    "logical_and": reductions.all,
    "logical_or": reductions.any,
}
# Keywords that ask for what happens anyway.
_IDLE = {"casting": "same_kind", "subok": True, "where": True, "dtype": None, "out": None}


def operate(a: Array, name: str, *operands: Any, **options: Any) -> Any:
    """One of Python's operators; what is not an array is left to its own."""
    if not all(map(_is_operand, operands)):
        return NotImplemented
    if name in _NOT_ELEMENTWISE:
        return _NOT_ELEMENTWISE[name](*operands, **options)
    return elementwise(name, *operands, **options)


def _is_operand(x: Any) -> bool:
    if isinstance(x, Array | list | tuple) or is_number(x):
        return True
    return hasattr(x, "__dlpack__") or foreign.is_on_gpu(x) or foreign.is_scipy_sparse(x)


def array_ufunc(
    a: Array, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
) -> Any:
    name = ufunc.__name__
    if not all(isinstance(x, Expression) or _is_operand(x) for x in inputs):
        return NotImplemented
    if len(options.get("out", ())) == 1:
        options["out"] = options["out"][0]
    function: Callable[..., Any] | None = None
    if getattr(np, name, None) is not ufunc:
        raise _refusal(f"the ufunc {name}, which is not NumPy's own")
    if method == "__call__" and name in _NOT_ELEMENTWISE:
        function = _NOT_ELEMENTWISE[name]
    elif method in ("__call__", "outer") and name in SUPPORTED:
        if method == "outer":
            x, y = as_arrays(inputs)
            inputs = with_unit_axes(x, range(x.ndim, x.ndim + y.ndim)), y
        function, inputs = elementwise, (name, *inputs)
    elif method == "reduce" and name in _REDUCTIONS:
        function, options = _REDUCTIONS[name], {"axis": 0, **options}
    elif method == "accumulate" and name in _REDUCTIONS:
        dtype = bool if name.startswith("logical") else options.pop("dtype", None)
        function, inputs = accumulate, (name, *inputs, options.pop("axis", 0), dtype)
    label = f"numpy.{name}" if method == "__call__" else f"numpy.{name}.{method}"
    if function is None:
        raise _refusal(label)
    return _call(label, function, inputs, options)


def array_function(
    a: object, function: Any, types: Sequence[type], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    label = f"{function.__module__}.{function.__name__}"
    if function in _functions():
        return _call(label, _functions()[function], args, options)
    if all(issubclass(kind, Array | Expression | np.ndarray) for kind in types):
        raise _refusal(label)
    return NotImplemented


def _refusal(what: str) -> InvalidTypeError:
    other = "see tw.linalg, or " if what.startswith("numpy.linalg") else ""
    return InvalidTypeError(f"tilewise does not have {what}; {other}call it on A.to_numpy()")


def _call(
    label: str, function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    needed = {key: x for key, x in options.items() if not _is_idle(key, x)}
    return _guarded(function, label)(*args, **needed)


@cache
def _guarded(function: Callable[..., Any], label: str) -> Callable[..., Any]:
    call = guarded(function)
    call.__name__ = call.__qualname__ = label
    return call


def _is_idle(key: str, value: Any) -> bool:
    return key in _IDLE and type(value) is type(_IDLE[key]) and value == _IDLE[key]


def _described(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """A function that reads only shapes and types, called on stand-ins that hold one element."""

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Array | Expression):
            return x
        return np.broadcast_to(np.zeros((), as_array(x).dtype), as_array(x).shape)

    return function(*map(stand_in, args), **{key: stand_in(x) for key, x in options.items()})


@wraps(einsum)
def _einsum(*arguments: Any, **options: Any) -> Any:
    result = einsum(*arguments, **options)
    return result if options.get("out") is None else options["out"]


@cache
def _functions() -> dict[Any, Callable[..., Any]]:
    own = {name: x for name, x in vars(namespace).items() if not name.startswith("_")}
    own |= {
        "amin": reductions.min,
        "amax": reductions.max,
        "around": namespace.round,
        "astype": lambda x, dtype, copy=True: as_array(x).astype(dtype, copy=copy),
        "broadcast_to": broadcast_to,
        "copy": lambda a: a.copy(),
        "einsum": _einsum,
        "empty_like": namespace.zeros_like,
        "matrix_transpose": lambda x: x.mT,
        "transpose": transpose,
    }
    for name in ("shape", "ndim", "size", "result_type", "iscomplexobj", "isrealobj"):
        own[name] = partial(_described, getattr(np, name))
    table = {getattr(np, name): x for name, x in own.items() if hasattr(np, name)}
    return table | {np.linalg.norm: reductions.norm}
