"""Repeats a statement whose sparse steps are all products with dense operands, without planning it.

That is the inner loop of an iterative solver, and on a card planning takes longer than the kernel.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from tilewise.dtypes import DType
from tilewise.notation.form import Form, Names
from tilewise.notation.scope import Term
from tilewise.runtime.tensor import Tensor
from tilewise.sparse.forms import names_of, walk
from tilewise.sparse.statement import Statement
from tilewise.sparse.terms import Leaf
from tilewise.storage.compressed.entries import Entries


class _Product(NamedTuple):
    """Operands are numbered as in the statement, and the results of products follow them."""

    matrix: int
    indices: tuple[int, ...]
    factor: int
    shared: Sequence[int]
    kept: Sequence[int]


class Replay(NamedTuple):
    products: list[_Product]
    # What the tiled planner does with them.
    form: Form
    left: Names
    operands: list[int]
    scalars: list[int]
    dtype: DType
    is_finished: bool  # whether the one operand is already the result
    result_bytes: int

    @staticmethod
    def of(statement: Statement, term: Term) -> "Replay | None":
        """From a statement that has been worked out to this term; None if it did anything else."""
        terms = statement.terms
        known: list[Leaf] = [*statement.given, *(product.result for product in terms.products)]
        numbers = {_identity(leaf): number for number, leaf in enumerate(known)}
        leaves = [terms.leaves[part.slot] for part in walk(term) if part.kind == "operand"]
        scalars = [part.slot for part in walk(term) if part.kind == "scalar"]
        if any(isinstance(leaf, Entries) or _identity(leaf) not in numbers for leaf in leaves):
            return None
        products = []
        for entries, factor, shared, kept, _ in terms.products:
            matrix, source = numbers.get(_identity(entries)), numbers.get(_identity(factor))
            if matrix is None or source is None:
                return None
            products.append(_Product(matrix, entries.indices, source, shared, kept))
        if any(slot >= statement.scalar_count for slot in scalars):
            return None
        return Replay(
            products,
            terms.spelled(term)[0],
            names_of(statement.indices),
            [numbers[_identity(leaf)] for leaf in leaves],
            scalars,
            statement.dtype,
            statement.finished(term) is not None,
            terms.result_bytes,
        )

    def tensors(self, given: Sequence[Leaf]) -> list[Tensor]:
        """Run the products, and return the operands of ``form``."""
        known: list[Any] = list(given)
        for matrix, indices, factor, shared, kept in self.products:
            entries = Entries(known[matrix].points, indices, known[matrix].values)
            known.append(entries.times_dense(known[factor], shared, kept))
        return [known[number] for number in self.operands]


def signature(given: Sequence[Leaf]) -> Hashable:
    """All that the planning of products reads of the operands, and which of them are the same."""
    identities = [_identity(leaf) for leaf in given]
    facts = [
        (x.layout, x.dtype, x.backend, x.spread is None)
        if isinstance(x, Tensor)
        else (x.points.shape, len(x.points), x.indices, x.values.dtype, x.values.backend)
        for x in given
    ]
    return *facts, *map(identities.index, identities)


def _identity(leaf: Leaf) -> Hashable:
    return id(leaf) if isinstance(leaf, Tensor) else (id(leaf.points), id(leaf.values))
