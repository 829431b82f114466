"""``einsum`` and ``explain``: NumPy's notation, through the same planner as index expressions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray
from tilewise.arrays.array import Array, holding, result_of
from tilewise.arrays.expression import Expression
from tilewise.dtypes import DType, as_dtype, promote
from tilewise.errors import InvalidError, brief
from tilewise.notation.einsum import einsum_form, split_arguments
from tilewise.notation.form import Form, Names
from tilewise.notation.path import given_path
from tilewise.runtime.explain import Explanation
from tilewise.storage.explaining import explained
from tilewise.structure.axis import default_tiling
from tilewise.tensors import foreign
from tilewise.tensors.scatter import backend_for
from tilewise.tensors.stores import sealed

_ORDERS = frozenset("CFAKcfak")
_CASTING_RULES = frozenset(("no", "equiv", "safe", "same_kind", "unsafe"))


def einsum(
    *arguments: Any,
    out: Any = None,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    casting: str = "same_kind",
    optimize: Any = True,
) -> Array:
    """Evaluate a sum of products in the notation of ``numpy.einsum``.

    Args:
        *arguments: The subscripts and then the operands, or operands and lists of labels in turn.
        out: An array to write into: a tilewise array, or one whose memory ``asarray`` can share.
        dtype: The type of the result. Sums run in at least that precision.
        order: It is accepted for NumPy's sake, but the library picks the layout.
        casting: NumPy's rule for the conversions to ``dtype`` and to the type of ``out``.
        optimize: A path to follow, as NumPy, opt_einsum or cotengra gives it, or cotengra's tree.
            With a truth value or the name of a search, the library picks the order of the products.

    Examples:
        >>> A, v = tw.ones((2, 2)), tw.ones(2)
        >>> tw.einsum("ij,jk,k", A, A, v).tolist()
        [4.0, 4.0]
    """
    if order is not None and not (isinstance(order, str) and order in _ORDERS):
        raise InvalidError(f"order is one of 'C', 'F', 'A' and 'K', not {brief(order)}")
    if not (isinstance(casting, str) and casting in _CASTING_RULES):
        raise InvalidError(f"{brief(casting)} is not one of NumPy's casting rules")
    wanted = None if dtype is None else as_dtype(dtype)
    if out is None and casting == "same_kind" and optimize is True and len(arguments) > 2:
        text, *given = arguments
        values = [value for x in given if isinstance(x, Array) and (value := x._value)]
        if type(text) is str and len(values) == len(given):
            return result_of(text, (), values, dtype=wanted)
    if casting == "unsafe" and wanted is not None:
        arguments = tuple(_without_objects(x, wanted) for x in arguments)
    product, left = _parse(arguments, optimize)
    result = Array() if out is None else as_target(out)
    if casting != "same_kind":
        result._evaluate(left, _with_casts(product, wanted, result, casting))
    elif wanted is None or result._is_empty or result.dtype == wanted:
        result._evaluate(left, product, wanted)
    else:
        (typed := Array())._evaluate(left, product, wanted)
        result._evaluate(left, typed._indexed(left))
        result._store(None, result.screening_error + typed.screening_error)
    first, *others = product._form.parts
    if out is None and not others and not product._form.names and len(first.names) > len(left):
        # NumPy gives a view of a diagonal, so a write that would reach only a copy is refused.
        return holding(sealed(result._contents()), result.screening_error)
    return result


def explain(
    *arguments: Any, out: Any = None, dtype: DTypeLike | None = None, optimize: Any = True
) -> Explanation:
    """Describe how ``einsum`` would compute a result, without computing it.

    Args:
        *arguments: The subscripts and operands, as in ``einsum``.
        out: The array that would be written.
        dtype: The type of the result.
        optimize: A path to follow, as in ``einsum``.

    Returns:
        A text with the order of the work and its kernels, which has the figures as attributes.

    Examples:
        >>> tw.explain("ij,jk", tw.ones((2, 3)), tw.ones((3, 4))).flops
        48
    """
    product, left = _parse(arguments, optimize)
    target = None if out is None else as_target(out)._value
    wanted = None if dtype is None else as_dtype(dtype)
    return explained(product._form, left, product._values(left), (), target, wanted)


def _without_objects(argument: Any, dtype: DType) -> Any:
    holds_objects = isinstance(argument, np.ndarray) and argument.dtype.kind == "O"
    return foreign.host_array(argument.tolist()).astype(dtype) if holds_objects else argument


def _with_casts(product: Expression, wanted: DType | None, out: Array, casting: Any) -> Expression:
    """As in NumPy, the operands are converted to one type, and the result from that."""
    types = [array.dtype for array in product._arrays]
    written = [] if out._is_empty else [out.dtype]
    common = promote(types + written) if wanted is None else wanted
    for source, target in [*((t, common) for t in types), *((common, t) for t in written)]:
        if not np.can_cast(source, target, casting):
            raise InvalidError(f"the rule {casting!r} does not let {source} become {target}")
    parts = tuple(Form("cast", (part,), (common.name,)) for part in product._form.parts)
    converted = Expression(product._form._replace(parts=parts), product._arrays)
    return converted.astype(written[0]) if written else converted


def as_target(out: Any) -> Array:
    """``out=`` as an array that writes into the same memory."""
    if isinstance(out, Array):
        return out
    return asarray(out, device=None if foreign.is_on_gpu(out) else "cpu", copy=False)


def _parse(arguments: Sequence[Any], optimize: Any) -> tuple[Expression, Names]:
    subscripts, given = split_arguments(arguments)
    arrays = _as_arrays(given)
    form, left = einsum_form(subscripts, tuple([array.shape for array in arrays]))
    if path := given_path(optimize, len(arrays)):
        form = form._replace(path=path)
    return Expression(form, arrays), left


def _as_arrays(given: Sequence[Any]) -> tuple[Array, ...]:
    """Numbers and lists have no device of their own, so they join the arrays."""
    if all(isinstance(x, Array) for x in given):
        return tuple(given)
    can_share = all(type(x) is np.ndarray and foreign.can_share(x) for x in given)
    if can_share and (host := backend_for(None)).on_host:
        return tuple(holding(foreign.host_tensor(x, host, default_tiling(x.shape))) for x in given)
    arrays = {
        n: x if isinstance(x, Array) else asarray(x, copy=None)
        for n, x in enumerate(given)
        if getattr(x, "ndim", 0) or isinstance(x, Array)
    }
    device = next((array.device for array in arrays.values()), None)
    return tuple(
        arrays[n] if n in arrays else asarray(x, device=device, copy=None)
        for n, x in enumerate(given)
    )
