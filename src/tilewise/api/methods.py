"""Gives arrays and expressions those of their methods that are functions built on them."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from tilewise.api import display
from tilewise.api.asarray import asarray
from tilewise.api.files import pickling
from tilewise.api.numpy_like import (
    axes,
    elementwise,
    indexing,
    matrices,
    positions,
    products,
    protocols,
    reductions,
    repeating,
    scans,
    sets,
    sharing,
    sorting,
)
from tilewise.api.sparse import products as sparse_products
from tilewise.api.sparse.array import lend_members
from tilewise.arrays import functions
from tilewise.arrays.array import Array as Array
from tilewise.arrays.blocks import BlockIndexer
from tilewise.arrays.calls import guarded
from tilewise.arrays.expression import Expression as Expression
from tilewise.arrays.expression import index_names
from tilewise.errors import InvalidError
from tilewise.notation.form import Labels, operand_forms
from tilewise.structure.axis import Axis, charges_of, moduli_of
from tilewise.structure.charges import parities


def evaluate(self: Expression, names: Labels) -> Array:
    """Compute a new array, as an assignment of this expression to ``tw.Array()`` would.

    Args:
        names: The indices of the result, such as ``"i,j"``.

    Examples:
        >>> A = tw.ones((2, 3))
        >>> (A["i,k"] * A["j,k"]).evaluate("i,j").shape
        (2, 2)
    """
    result = Array()
    result._evaluate(index_names(names), self)
    return result


def twist(self: Expression, names: Labels) -> Expression:
    """Multiply by −1 wherever the charge along a fermionic leg is odd.

    Args:
        names: The indices of the legs to twist.

    Examples:
        >>> leg = tw.Axis((1, 1), charges=(0, 1), fermionic=True)
        >>> A = tw.ones((2, 2), tiles=leg, rule=tw.Rule((1, -1)))
        >>> A["i,j"].twist("i").evaluate("i,j").tolist()
        [[1.0, 0.0], [0.0, -1.0]]
    """
    legs: dict[str, tuple[Axis, Any]] = {}
    for form, array in zip(operand_forms(self._form), self._arrays, strict=True):
        for name, axis in zip(form.names, cast(Array, array).axes, strict=False):
            legs |= {name: (axis, array)} if axis.fermionic else {}
    result = self
    for name in self._own(index_names(names), "twist"):
        if name not in legs:
            raise InvalidError(f'index "{name}" is not a fermionic leg, so it has no twist')
        axis, array = legs[name]
        signs = np.repeat(1 - 2 * parities(charges_of(axis), moduli_of(axis)), axis.sizes)
        like = {"dtype": array.dtype, "device": array.device, "distribution": "replicated"}
        # A divisor, unlike a factor, never makes an index a summed one.
        result = result / asarray(signs, tiles=(axis,), **like)[name]
    return result


def _named(module: object, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


def _install(owner: type, methods: dict[str, Callable[..., Any]]) -> None:
    for name, method in methods.items():
        if not name.startswith("_"):
            method = guarded(method)
            method.__name__, method.__qualname__ = name, f"{owner.__name__}.{name}"
        setattr(owner, name, method)


_install(
    Array,
    {
        **_named(reductions, "sum prod min max any all mean var std"),
        **_named(positions, "argmin argmax"),
        **_named(scans, "cumsum cumprod"),
        **_named(elementwise, "clip round"),
        **_named(products, "dot matvec rmatvec"),
        **_named(matrices, "trace diagonal"),
        **_named(axes, "squeeze swapaxes ravel flatten take"),
        **_named(sorting, "argsort searchsorted"),
        "nonzero": sets.nonzero,
        "repeat": repeating.repeat,
        "sort": sorting.sort_method,
        "transpose": axes.transpose_method,
        "reshape": axes.reshape_method,
        "_operate": protocols.operate,
        "__matmul__": sparse_products.matmul,
        "_read": indexing.read,
        "_write": indexing.write,
        "_real": elementwise.real,
        "_imag": elementwise.imag,
        "_block_indexer": lambda array: BlockIndexer(array),
        "_cuda_interface": sharing.cuda_interface,
        "_array_ufunc": protocols.array_ufunc,
        "_array_function": protocols.array_function,
        "_repr_html_": display.as_html,
        "__array__": sharing.as_numpy,
        "__array_namespace__": protocols.array_namespace,
        "__dlpack__": sharing.as_capsule,
        "__dlpack_device__": sharing.dlpack_device,
        "__reduce__": pickling.reduced,
        "__repr__": display.as_text,
        "__setstate__": pickling.restore,
    },
)
_install(
    Expression,
    {"evaluate": evaluate, "twist": twist, "__array_function__": protocols.array_function},
)
Expression._applied = staticmethod(functions.applied)
lend_members()
