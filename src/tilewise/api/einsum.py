"""``einsum`` and ``explain``: NumPy's notation, through the same planner as index expressions."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from tilewise.api.asarray import asarray
from tilewise.arrays.array import Array, holding
from tilewise.arrays.expression import Expression
from tilewise.arrays.storage import leading
from tilewise.dtypes import DType, as_dtype, promote
from tilewise.errors import InvalidError, brief
from tilewise.notation.einsum import einsum_form, split_arguments
from tilewise.notation.form import Form, Names
from tilewise.runtime.evaluate import evaluate_text, plan_only
from tilewise.runtime.explain import Explanation, describe
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import default_tiling
from tilewise.tensors import convert, foreign
from tilewise.tensors.scatter import backend_for

_ORDERS = frozenset("CFAKcfak")
_CASTING_RULES = frozenset(("no", "equiv", "safe", "same_kind", "unsafe"))
_shape_of = attrgetter("layout.shape")


def einsum(
    *arguments: Any,
    out: Any = None,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    casting: str = "same_kind",
    optimize: Any = True,
) -> Array:
    """Evaluate ``numpy.einsum``'s notation, in either of its forms.

    Parameters
    ----------
    out
        An array to write into: tilewise's, or one whose memory :func:`asarray` can share.
    dtype
        The result's type. Sums run in at least that.
    casting
        NumPy's rule for the conversions to ``dtype`` and to the type of ``out``.
    order, optimize
        Accepted for NumPy's sake; the library picks the layout and the order of the products.
    """
    if order is not None and not (isinstance(order, str) and order in _ORDERS):
        raise InvalidError(f"order is one of 'C', 'F', 'A' and 'K', not {brief(order)}")
    if not (isinstance(casting, str) and casting in _CASTING_RULES):
        raise InvalidError(f"{brief(casting)} is not one of NumPy's casting rules")
    if out is None and dtype is None and casting == "same_kind" and len(arguments) > 1:
        text, *given = arguments
        tensors = [x._tensor for x in given if isinstance(x, Array) and x._tensor]
        is_plain = type(text) is str and len(tensors) == len(given)
        if is_plain and (product := evaluate_text(text, tensors, _parse_text)):
            return holding(product)
    wanted = None if dtype is None else as_dtype(dtype)
    if casting == "unsafe" and wanted is not None:
        arguments = tuple(_without_objects(x, wanted) for x in arguments)
    form, left, operands = _parse(arguments)
    result = Array() if out is None else as_target(out)
    if casting != "same_kind":
        right = operands if isinstance(operands, Expression) else _expression(form, operands)
        result._evaluate(left, _with_casts(right, wanted, result, casting))
        return result
    if wanted is None or result._is_empty or result.dtype == wanted:
        if isinstance(operands, Expression):
            result._evaluate(left, operands, wanted)
        else:
            result._assign(form, left, operands, dtype=wanted)
        return result
    typed = einsum(*arguments, dtype=wanted)
    copy = convert.identity(len(left))
    result._assign(copy, copy.names, [typed._contents()])
    result._screening_error += typed.screening_error
    return result


def explain(*arguments: Any, out: Any = None, dtype: DTypeLike | None = None) -> Explanation:
    """How :func:`einsum` would work: the order, the kernels, the flops and the bytes."""
    form, left, operands = _parse(arguments)
    target = Array() if out is None else as_target(out)
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(operands, Expression) or target._storage is not None:
        if out is not None or dtype is not None:
            raise InvalidError("with special storage, explain takes neither out nor dtype")
        return cast(Expression, operands).explain(",".join(left))
    return describe(*plan_only(form, left, operands, (), target._tensor, wanted))


def _without_objects(argument: Any, dtype: DType) -> Any:
    holds_objects = isinstance(argument, np.ndarray) and argument.dtype.kind == "O"
    return foreign.host_array(argument.tolist()).astype(dtype) if holds_objects else argument


def _expression(form: Form, operands: Sequence[Tensor]) -> Expression:
    return Expression(form, tuple(map(holding, operands)))


def _with_casts(product: Expression, wanted: DType | None, out: Array, casting: Any) -> Expression:
    """As in NumPy, the operands are converted to one type, and the result from that."""
    types = [array.dtype for array in product._arrays]
    written = [] if out._is_empty else [out.dtype]
    common = promote(types + written) if wanted is None else wanted
    for source, target in [*((t, common) for t in types), *((common, t) for t in written)]:
        if not np.can_cast(source, target, casting):
            raise InvalidError(f"the rule {casting!r} does not let {source} become {target}")
    converted = product._substituted(lambda array, names: array._indexed(names).astype(common))
    return converted.astype(written[0]) if written else converted


def as_target(out: Any) -> Array:
    """``out=`` as an array that writes into the same memory."""
    if isinstance(out, Array):
        return out
    return asarray(out, device=None if foreign.is_on_gpu(out) else "cpu", copy=False)


def _parse(arguments: Sequence[Any]) -> tuple[Form, Names, list[Tensor] | Expression]:
    """The operands come as an expression if one has special storage."""
    subscripts, given = split_arguments(arguments)
    tensors = [x._tensor for x in given if isinstance(x, Array) and x._tensor]
    if len(tensors) < len(given):
        if leading(x for x in given if isinstance(x, Array)):
            arrays = _as_arrays(given)
            form, left = einsum_form(subscripts, tuple(array.shape for array in arrays))
            return form, left, Expression(form, arrays)
        tensors = _as_tensors(given)
    form, left = einsum_form(subscripts, tuple(map(_shape_of, tensors)))
    return form, left, tensors


def _parse_text(text: str, tensors: Sequence[Tensor]) -> tuple[Form, Names]:
    return einsum_form(split_arguments([text])[0], tuple(map(_shape_of, tensors)))


def _as_tensors(given: Sequence[Any]) -> list[Tensor]:
    backend = backend_for(None)
    if backend.on_host and all(type(x) is np.ndarray and foreign.can_share(x) for x in given):
        return [foreign.host_tensor(x, backend, default_tiling(x.shape)) for x in given]
    return [array._contents() for array in _as_arrays(given)]


def _as_arrays(given: Sequence[Any]) -> tuple[Array, ...]:
    """Numbers and lists have no device of their own, so they join the arrays."""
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
