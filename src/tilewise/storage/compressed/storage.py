"""What a sparse array holds, and how the statements that involve one are run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.array import Array, holding, sealed
from tilewise.arrays.expression import Expression
from tilewise.arrays.storage import Storage
from tilewise.compute.backend import Backend
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType
from tilewise.errors import InvalidError, within_limits
from tilewise.notation.form import Form, Names
from tilewise.notation.scope import Term
from tilewise.runtime.cache import plans
from tilewise.runtime.explain import Explanation
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor, allocate
from tilewise.runtime.wording import caller, formula
from tilewise.sparse.forms import names_of
from tilewise.sparse.replay import Replay, signature
from tilewise.sparse.statement import Statement, shape_of
from tilewise.sparse.terms import Leaf
from tilewise.storage.compressed import room, slices, tiled
from tilewise.storage.compressed import values as dense
from tilewise.storage.compressed.entries import Entries
from tilewise.storage.compressed.formats import Format
from tilewise.storage.compressed.points import Points, checked_shape
from tilewise.structure.axis import Tiling, as_shape
from tilewise.structure.layout import empty_layout
from tilewise.structure.lazy import cached_property
from tilewise.structure.rows import is_rising
from tilewise.structure.views import Selected, Transposed, View
from tilewise.tensors import convert

_REPLAY_BYTES = 4096  # of Python objects, about


@dataclass(frozen=True, eq=False)
class Compressed(Storage):
    """Never changed, so copies may share it. Its entries' indices are the numbers of the axes."""

    format: Format
    entries: Entries

    kind = "compressed"
    precedence = 30

    @staticmethod
    def of(format: Format, entries: Entries) -> "Compressed":
        return Compressed(format, format.arranged(entries))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.entries)

    @cached_property
    def tiling(self) -> Tiling:
        return tiled.tiling_for(self.shape)

    @property
    def dtype(self) -> DType:
        return self.entries.dtype

    @property
    def backend(self) -> Backend:
        return self.entries.backend

    @property
    def stored_tiles(self) -> int:
        return tiled.tile_places(self.by_rows.points, None)[0].stored_tiles

    @property
    def nbytes(self) -> int:
        return len(self.entries.points) * self.dtype.itemsize

    @property
    def by_rows(self) -> Entries:
        return self.entries.ordered(range(len(self.shape)))

    def expanded(self) -> Tensor:
        with within_limits("storing a sparse array in tiles"):
            return tiled.as_tiles(self.by_rows)

    def to_numpy(self) -> NDArray[Any]:
        with within_limits("to_numpy"):
            points, values = self.entries.points, convert.to_numpy(self.entries.values)
            if prod(self.shape) * self.dtype.itemsize > np.iinfo(np.intp).max:
                raise MemoryError
            array = np.zeros(self.shape, self.dtype)
            array.reshape(-1)[points.keys_over(self.entries.axes(range(array.ndim)))] = values
            return array

    def copied(self, copy: Callable[[Tensor], Tensor]) -> "Compressed":
        return Compressed(
            self.format, self.entries._replace(values=dense.whole(copy(self.entries.values)))
        )

    def enter(self, array: Array) -> None:
        from tilewise.sparse.array import SparseArray

        # An empty array takes its kind, too, from what is assigned to it.
        if type(array) is Array:
            array.__class__ = SparseArray
        array._storage, array._screening_error = self, 0.0

    def viewed(self, array: Array, view: View) -> Array | None:
        from tilewise.sparse.live import SparseView

        if isinstance(view, Selected) and view.picks == tuple(map(range, self.shape)):
            return array
        if isinstance(view, Selected) and all(isinstance(pick, int) for pick in view.picks):
            return holding(sealed(tiled.as_dense(slices.selected(self.entries, view.picks))))
        return SparseView(array, view) if isinstance(view, Selected | Transposed) else None

    def assign(self, target: Array, left: Names, right: Expression, dtype: DType | None) -> None:
        with _running(right._form, left):
            given, is_empty = _leaves(right), target._is_empty
            if not any(isinstance(leaf, Entries) for leaf in given):
                return self._fill(target, left, right)
            if not is_empty and target.device != given[0].backend.device:
                raise InvalidError(
                    f"operand 1 is on {given[0].backend.device}, but the target is on "
                    f"{target.device}; move one of them with to_device"
                )
            wanted = (dtype, None) if is_empty else (target.dtype, target.shape)
            key = (Replay, right._form, left, wanted, signature(given), *map(type, right._scalars))
            replay: Replay | None = plans.get(key)
            if replay is not None and target._storage is None:
                with _limited(replay.result_bytes):
                    return _repeat(replay, target, given, right._scalars)
            statement = Statement(right._form, left, given, right._scalars, *wanted)
            with _limited():
                term = statement.value()
                self._store(target, statement, term)
            if statement.terms.products and (replay := Replay.of(statement, term)):
                layouts = sum(leaf.layout.nbytes for leaf in given if isinstance(leaf, Tensor))
                plans.put(key, replay, _REPLAY_BYTES + layouts)

    def reduce(self, name: str, expression: Expression) -> Any:
        form = Form("reduce", (expression._form,), (name,))
        with _running(form, ()), _limited():
            return Statement(form, (), _leaves(expression), expression._scalars).reduced(name)

    def explain(self, expression: Expression, left: Names) -> Explanation:
        """Patterns of products depend on values, so this runs the sparse steps."""
        statement = Statement(expression._form, left, _leaves(expression), expression._scalars)
        with within_limits("this sparse statement"), _limited():
            term, steps = statement.value(), statement.terms.steps
        rest = None
        if statement.terms.entries(term) is None:
            rest = _expression(statement, term).explain(",".join(names_of(statement.indices)))
        lines = [
            f"  {kernel} [{','.join(statement.names[i] for i in indices)}]: "
            f"{count:,} entries, {flops:,} flops"
            for kernel, indices, count, flops in steps
        ]
        ending = f"then, in tiles:\n{rest}" if rest else f"result: sparse {statement.dtype}"
        text = Explanation("\n".join(["sparse steps:", *lines, ending]))
        moved = statement.dtype.itemsize * sum(step.entries for step in steps)
        text.kernels = (*(step.kernel for step in steps), *(rest.kernels if rest else ()))
        text.flops = sum(step.flops for step in steps) + (rest.flops if rest else 0)
        text.bytes, text.scratch = moved + (rest.bytes if rest else 0), rest.scratch if rest else 0
        return text

    def saved(self) -> tuple[dict[str, Any], dict[str, Array]]:
        entries = self.by_rows
        keys = dense.uploaded(get_backend("cpu"), entries.points.keys)
        facts = {
            "shape": self.shape,
            "format": self.format.name,
            "blocksize": self.format.blocksize,
        }
        return facts, {"keys": holding(keys), "values": holding(entries.values)}

    @classmethod
    def restored(cls, facts: Mapping[str, Any], arrays: Mapping[str, Array]) -> "Compressed":
        if set(arrays) != {"keys", "values"}:
            raise InvalidError("a saved sparse array needs its keys and its values")
        shape = checked_shape(as_shape(facts.get("shape")))
        format = Format.of(facts.get("format"), facts.get("blocksize"), shape)
        keys, values = arrays["keys"].to_numpy(), arrays["values"]._contents()
        is_vector = keys.dtype == np.int64 and keys.ndim == 1 and keys.shape == values.layout.shape
        if not is_vector or not is_rising(np.concatenate([[-1], keys, [prod(shape)]])):
            raise InvalidError(f"these keys are not the positions of values in shape {shape}")
        packed = convert.converted(dense.whole(values), sparse=False)
        return cls.of(format, Entries.of(Points(shape, keys), packed))

    def _store(self, target: Array, statement: Statement, term: Term) -> None:
        terms, own = statement.terms, target._storage
        entries, left = terms.entries(term), names_of(statement.indices)
        if entries is not None and (target._is_empty or isinstance(own, Compressed)):
            entries = entries._replace(indices=tuple(map(statement.indices.index, entries.indices)))
            format = own.format if isinstance(own, Compressed) else self.format
            Compressed.of(format.nearest(shape_of(entries)), entries).enter(target)
        elif isinstance(own, Compressed):
            own._fill(target, left, _expression(statement, term))
        elif target._is_empty and (fresh := statement.finished(term)):
            target._replace(fresh, 0.0)
        else:
            target._evaluate(left, _expression(statement, term), statement.dtype)

    def _fill(self, target: Array, left: Names, right: Expression) -> None:
        """Assign a tiled expression to the array that holds this."""
        tiles = holding(allocate(self.backend, empty_layout(self.tiling), self.dtype))
        tiles[",".join(left)] = right
        Compressed.of(self.format, tiled.from_tensor(tiles._contents())).enter(target)
        target._screening_error = tiles.screening_error


@contextmanager
def _running(form: Form, left: Names) -> Iterator[None]:
    """All the steps of one statement, which a profile then shows as one."""
    recorder = current().recorder
    entry = recorder.statement(formula(form, left), caller()) if recorder else nullcontext()
    with entry, within_limits("this sparse statement"):
        yield


def _limited(for_result: int = 0) -> AbstractContextManager[None]:
    limit = current().memory_limit
    return nullcontext() if limit is None else room.limited(limit, for_result)


def _leaves(right: Expression) -> list[Leaf]:
    return [
        array._storage.entries if isinstance(array._storage, Compressed) else array._contents()
        for array in right._arrays
    ]


def _repeat(replay: Replay, target: Array, given: list[Leaf], scalars: tuple[Any, ...]) -> None:
    tensors = replay.tensors(given)
    if replay.is_finished and target._is_empty:
        return target._replace(tensors[0], 0.0)
    numbers = tuple([scalars[slot] for slot in replay.scalars])
    right = Expression(replay.form, tuple(map(holding, tensors)), numbers)
    return target._evaluate(replay.left, right, replay.dtype)


def _expression(statement: Statement, term: Term) -> Expression:
    form, tensors, scalars = statement.terms.spelled(term)
    return Expression(form, tuple(map(holding, tensors)), tuple(scalars))
