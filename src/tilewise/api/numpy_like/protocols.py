"""Takes over NumPy's ufuncs and functions. What is not here is refused, never run on a copy."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, wraps
from importlib import import_module
from typing import Any

import numpy as np

from tilewise.api import creation
from tilewise.api.asarray import asarray
from tilewise.api.einsum import einsum
from tilewise.api.numpy_like import namespace, reductions
from tilewise.api.numpy_like.elementwise import elementwise
from tilewise.api.numpy_like.operands import as_arrays, with_unit_axes
from tilewise.api.numpy_like.scans import accumulate
from tilewise.arrays.array import Array
from tilewise.arrays.calls import InvalidTypeError, guarded
from tilewise.arrays.expression import Expression, is_number
from tilewise.arrays.functions import SUPPORTED
from tilewise.errors import InvalidError
from tilewise.tensors import foreign

_NOT_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "matmul": namespace.matmul,
    "divmod": namespace.divmod,
    "vecdot": namespace.vecdot,
}
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "add": reductions.sum,
    "multiply": reductions.prod,
    "minimum": reductions.min,
    "maximum": reductions.max,
    "logical_and": reductions.all,
    "logical_or": reductions.any,
}
# Where the functions of each of NumPy's modules are. Those above this package load when called.
_HOMES = {
    "numpy": namespace.__name__,
    "numpy.lib.stride_tricks": namespace.__name__,
    "numpy.linalg": "tilewise.array_api.linalg",
    "numpy.fft": "tilewise.array_api.fft",
}
# Keywords that ask for what happens anyway.
_IDLE = {"casting": "same_kind", "subok": True, "where": True, "dtype": None, "out": None}
_IDLE |= {"order": "C"}
# Ours for each of NumPy's functions that has been called.
_known: dict[object, Callable[..., Any]] = {}


def operate(a: Array, name: str, *operands: Any, **options: Any) -> Any:
    """One of Python's operators; what is not an array is left to its own."""
    if not all(map(_is_operand, operands)):
        return NotImplemented
    if name in _NOT_ELEMENTWISE:
        return _NOT_ELEMENTWISE[name](*operands, **options)
    return elementwise(name, *operands, **options)


def _is_operand(x: Any) -> bool:
    if isinstance(x, (Array, float, list, tuple)) or is_number(x):
        return True
    return hasattr(x, "__dlpack__") or foreign.is_on_gpu(x) or foreign.is_scipy_sparse(x)


def array_namespace(a: Array, /, *, api_version: str | None = None) -> Any:
    if api_version not in (None, "2021.12", "2022.12", "2023.12", "2024.12"):
        raise InvalidError(f"tilewise has the array API up to 2024.12, not {api_version!r}")
    return import_module("tilewise.array_api")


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
    a: Any, function: Any, types: Sequence[type], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    # Dask's and xarray's arrays may hold ours, so their own functions must get the call.
    for kind in types:
        if not (hasattr(kind, "__dlpack__") or issubclass(kind, Expression)):
            return NotImplemented
    if (known := _known.get(function)) and _IDLE.keys().isdisjoint(options):
        return known(*args, **options)
    module, name = function.__module__, function.__name__
    if isinstance(options.get("dtype"), list):  # Dask tries this, and expects a TypeError
        raise _refusal("structured element types")
    if module == "numpy" and name in _MADE_LIKE:
        made, defaults = _MADE_LIKE[name]
        device = options.get("device") or a.device
        return _call(f"numpy.{name}", made, args, {**defaults, **options, "device": device})
    if (ours := _ours(module, name)) is None:
        raise _refusal(f"{module}.{name}")
    _known[function] = _guarded(ours, f"{module}.{name}")
    return _call(f"{module}.{name}", ours, args, options)


@cache
def _ours(module: str, name: str) -> Callable[..., Any] | None:
    if module == "numpy" and name in _RENAMED:
        return _RENAMED[name]
    return getattr(import_module(_HOMES[module]), name, None) if module in _HOMES else None


def _refusal(what: str) -> InvalidTypeError:
    return InvalidTypeError(f"tilewise does not have {what}; call it on A.to_numpy()")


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


def _array(*arguments: Any, ndmin: int = 0, **options: Any) -> Array:
    made = asarray(*arguments, **options)
    return with_unit_axes(made, range(ndmin - made.ndim))


@wraps(einsum)
def _einsum(*arguments: Any, **options: Any) -> Any:
    result = einsum(*arguments, **options)
    return result if options.get("out") is None else options["out"]


_RENAMED: dict[str, Callable[..., Any]] = {
    "amin": reductions.min,
    "amax": reductions.max,
    "around": namespace.round,
    "einsum": _einsum,
}
# What NumPy hands over when it is given ``like=``, with the keywords that make it NumPy's.
_MADE_LIKE: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    **{name: (getattr(creation, name), {}) for name in ("eye", "full", "ones", "zeros")},
    **{name: (getattr(namespace, name), {}) for name in ("arange", "empty", "identity", "tri")},
    **dict.fromkeys(("asarray", "asanyarray", "ascontiguousarray"), (asarray, {"copy": None})),
    "array": (_array, {}),
}
