"""``torch.einsum`` on tilewise's kernels, with derivatives of every order.

Tensors are shared both ways, not copied, and the work follows PyTorch's current stream.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tilewise.api.asarray import asarray
from tilewise.api.creation import zeros
from tilewise.api.einsum import einsum as _einsum
from tilewise.arrays.array import Array
from tilewise.autodiff.transforms import vjp
from tilewise.errors import InvalidError
from tilewise.notation.einsum import Subscripts, einsum_form, split_arguments
from tilewise.notation.form import BROADCAST
from tilewise.runtime.options import options

__all__ = ["einsum"]

_Labels = tuple[int, ...]


def einsum(*arguments: Any) -> Tensor:
    """Contract PyTorch's tensors on tilewise's kernels, in place of `torch.einsum`.

    Autograd, forward mode and `torch.vmap` work through it, to any order.

    Args:
        *arguments: What `torch.einsum` takes: an equation and tensors, an equation and a list of
            them, or tensors and sublists in turn. Operands of different types are promoted.

    Returns:
        A new tensor on the operands' device.

    Examples:
        >>> import torch
        >>> from tilewise.torch import einsum
        >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
        >>> einsum("i,i->", x, x).backward()
        >>> x.grad.tolist()
        [2.0, 4.0]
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
    return _applied(_Map(kept, output), tensors)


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


@dataclass(frozen=True)
class _Map:
    """An einsum, or an adjoint of one. Either is linear in each operand."""

    terms: tuple[_Labels, ...]
    output: _Labels
    # Each adjoint exchanges the result for one operand, which had this shape.
    adjoints: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def __call__(self, arrays: Sequence[Array], out: Array | None = None) -> Array:
        if not self.adjoints:
            pairs = (item for pair in zip(arrays, self.terms, strict=True) for item in pair)
            return _einsum(*pairs, self.output, out=out)
        (n, shape), inner = self.adjoints[-1], replace(self, adjoints=self.adjoints[:-1])
        # The derivative is the same everywhere, and at an array with no tiles the value is free.
        tiles, like = [max(extent, 1) for extent in shape], arrays[n]
        nothing = zeros(shape, like.dtype, tiles=tiles, sparse=bool(shape), device=like.device)
        pull = vjp(lambda x: inner([*arrays[:n], x, *arrays[n + 1 :]]), nothing, confined=False)[1]
        gradient: Array = pull(arrays[n])[0]
        if out is not None:
            out[...] = gradient
        return gradient

    def shape(self, operands: Sequence[Tensor]) -> Sequence[int]:
        if self.adjoints:
            return self.adjoints[-1][1]
        pairs = zip(self.terms, operands, strict=True)
        extents = {label: n for term, x in pairs for label, n in zip(term, x.shape, strict=True)}
        return [extents[label] for label in self.output]

    def batched(self, size: int) -> "_Map":
        """With one more axis in front of every array."""
        batch = 1 + max((label for term in self.terms for label in term), default=0)
        terms = tuple((batch, *term) for term in self.terms)
        return _Map(terms, (batch, *self.output), tuple((n, (size, *x)) for n, x in self.adjoints))


def _applied(function: _Map, operands: Sequence[Tensor]) -> Tensor:
    result: Tensor = _Function.apply(function, *operands)
    return result


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(function: _Map, *operands: Tensor) -> Tensor:
        # As in PyTorch, a number on the host may stand beside tensors on a card.
        device = max(operands, key=lambda x: x.device.type != "cpu").device
        operands = tuple(x if x.ndim else x.to(device) for x in operands)
        result = operands[0].new_empty(function.shape(operands), device=device)
        with options(device="cpu", threshold=0, comm=None):
            function([_shared(x) for x in operands], _shared(result))
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.function, *operands = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        operands, function = ctx.saved_tensors, ctx.function

        def gradient(n: int) -> Tensor:
            adjoint = replace(function, adjoints=(*function.adjoints, (n, (*operands[n].shape,))))
            return _applied(adjoint, [*operands[:n], gradients[0], *operands[n + 1 :]])

        return None, *(gradient(n) if x else None for n, x in enumerate(ctx.needs_input_grad[1:]))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        operands = ctx.saved_tensors
        return sum(
            _applied(ctx.function, [*operands[:n], tangent, *operands[n + 1 :]])
            for n, tangent in enumerate(tangents[1:])
            if tangent is not None
        )

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], function: _Map, *operands: Any) -> Any:
        stacks = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(operands, in_dims[1:], strict=True)
        ]
        return _applied(function.batched(info.batch_size), stacks), 0


def _shared(x: Tensor) -> Any:
    return asarray(x.detach().resolve_conj().resolve_neg(), copy=None)
