"""Copies of fermionic tensors with the signs of some exchanges of legs."""

from tilewise.notation.form import Form
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.graded import sign_table
from tilewise.runtime.tensor import Tensor
from tilewise.structure.signs import Exchanges, sign_layout
from tilewise.tensors.convert import identity


def with_signs(source: Tensor, pairs: Exchanges) -> Tensor:
    """The source itself if there are no pairs."""
    if not pairs:
        return source
    layout, operand = source.layout, identity(len(source.layout.shape))
    signs = sign_layout(layout.tiling, layout.tiles(), pairs)
    factors = [source, sign_table(source.backend, signs, source.dtype)]
    return evaluate(Form("product", (operand, operand)), operand.names, factors)[0]
