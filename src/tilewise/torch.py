"""``torch.einsum`` on tilewise's kernels, with derivatives of every order.

Tensors are shared both ways, not copied, and the work follows PyTorch's current stream.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.api.asarray import asarray
from tilewise.api.einsum import einsum as _einsum
from tilewise.errors import InvalidError
from tilewise.notation.einsum import Subscripts, einsum_form, split_arguments
from tilewise.notation.form import BROADCAST
from tilewise.runtime.options import options

__all__ = ["einsum"]

_Labels = tuple[int, ...]


def einsum(*arguments: Any) -> Tensor:
    """Takes what ``torch.einsum`` takes: an equation and tensors, or a list of them, or sublists.

    Operands of different types are promoted.
    """
    if len(arguments) == 2 and isinstance(arguments[0], str) and not torch.is_tensor(arguments[1]):
        arguments = (
            (arguments[0], *arguments[1]) if isinstance(arguments[1], Sequence) else arguments
        )
    subscripts, operands = split_arguments(arguments)
    for number, operand in enumerate(operands, 1):
        if not isinstance(operand, Tensor) or operand.layout != torch.strided:
            raise InvalidError(f"operand {number} is not a strided torch.Tensor")
        if operand.device.type not in ("cpu", "cuda"):
            raise InvalidError(f"operand {number} is on {operand.device}, not on cpu or cuda")
    terms, output = _labels(subscripts, tuple(tuple(x.shape) for x in operands))
    # With broadcast axes dropped and one type, every derivative is again such a product.
    dtype = _common_type(operands)
    carriers = Counter(label for term in terms for label in set(term) if label >= 0)
    sums_alone = any(count == 1 and label not in output for label, count in carriers.items())
    if sums_alone and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.int64  # PyTorch takes such an index away with its sum, which widens
    tensors = [
        x.squeeze([n for n, label in enumerate(term) if label < 0]).to(dtype)
        for x, term in zip(operands, terms, strict=True)
    ]
    kept = tuple(tuple(label for label in term if label >= 0) for term in terms)
    return _product(kept, output, tensors)


def _labels(
    subscripts: Subscripts, shapes: tuple[tuple[int, ...], ...]
) -> tuple[list[_Labels], _Labels]:
    """A number for each index of the operands and the result; -1 for an axis that is broadcast."""
    terms, output = subscripts
    # Unlike NumPy, PyTorch sums over an ellipsis that the output lacks.
    widened = output if output is None or "..." in output else ("...", *output)
    form, left = einsum_form((terms, widened), shapes)
    if output is not None and widened != output:
        left = output
    names = list(dict.fromkeys(name for part in form.parts for name in part.names))
    labels = [tuple(-1 if n == BROADCAST else names.index(n) for n in p.names) for p in form.parts]
    return labels, tuple(map(names.index, left))


def _common_type(operands: Sequence[Tensor]) -> torch.dtype:
    dtype, device = operands[0].dtype, operands[0].device.type
    for operand in operands:
        dtype = torch.promote_types(dtype, operand.dtype)
    lowers = (
        torch.is_autocast_enabled(device) and dtype.is_floating_point and dtype != torch.float64
    )
    return torch.get_autocast_dtype(device) if lowers and len(operands) > 1 else dtype


def _product(terms: Sequence[_Labels], output: _Labels, operands: Sequence[Tensor]) -> Tensor:
    result: Tensor = _Product.apply(tuple(terms), output, *operands)
    return result


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(terms: Sequence[_Labels], output: _Labels, *operands: Tensor) -> Tensor:
        extents = {
            label: extent
            for term, x in zip(terms, operands, strict=True)
            for label, extent in zip(term, x.shape, strict=True)
        }
        # As in PyTorch, a number on the host may stand beside tensors on a card.
        device = max(operands, key=lambda x: x.device.type != "cpu").device
        operands = tuple(x if x.ndim else x.to(device) for x in operands)
        result = operands[0].new_empty([extents[label] for label in output], device=device)
        with options(device="cpu", threshold=0, comm=None):
            arrays = [_shared(x) for x in operands]
            pairs = (item for pair in zip(arrays, terms, strict=True) for item in pair)
            _einsum(*pairs, output, out=_shared(result))
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.terms, ctx.output, *operands = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        operands, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        own = (
            _gradient(ctx.terms, ctx.output, operands, n, gradients[0]) if is_needed else None
            for n, is_needed in enumerate(needed)
        )
        return None, None, *own

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        operands = ctx.saved_tensors
        return sum(
            _product(ctx.terms, ctx.output, [*operands[:n], tangent, *operands[n + 1 :]])
            for n, tangent in enumerate(tangents[2:])
            if tangent is not None
        )

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[Any], terms: Sequence[_Labels], output: _Labels, *operands: Any
    ) -> tuple[Tensor, int]:
        batch = 1 + max((label for term in terms for label in term), default=0)
        batched = [
            term if axis is None else (*term[:axis], batch, *term[axis:])
            for term, axis in zip(terms, in_dims[2:], strict=True)
        ]
        return _product(batched, (batch, *output), operands), 0


def _shared(x: Tensor) -> Any:
    return asarray(x.detach().resolve_conj().resolve_neg(), copy=None)


def _gradient(
    terms: Sequence[_Labels], output: _Labels, operands: Sequence[Tensor], n: int, gradient: Tensor
) -> Tensor:
    """The result's gradient times the other operands, under the indices of operand ``n``."""
    others = [m for m in range(len(terms)) if m != n]
    factor_terms = [output, *(terms[m] for m in others)]
    known = {label for term in factor_terms for label in term}
    extents = dict(zip(terms[n], operands[n].shape, strict=True))
    reached = tuple(label for label in extents if label in known)
    result = _product(factor_terms, reached, [gradient, *(operands[m].conj() for m in others)])
    # An index that this operand alone has was summed, so its gradient is the same all along it.
    result = result.reshape([extents[label] if label in known else 1 for label in extents])
    result = result.expand(list(extents.values()))
    if len(extents) == len(terms[n]):
        return result
    # A repeated index read a diagonal, which is the only part that has a gradient.
    positions = {
        label: torch.arange(extent, device=result.device).view(-1, *[1] * (len(extents) - 1 - axis))
        for axis, (label, extent) in enumerate(extents.items())
    }
    diagonal = tuple(positions[label] for label in terms[n])
    return result.new_zeros(operands[n].shape).index_put(diagonal, result)
