"""The array: a mutable handle on a tensor, written only by assignment to its indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.arrays.calls import InvalidTypeError, warn_the_caller, with_guarded_methods
from tilewise.arrays.expression import Expression, as_expression
from tilewise.arrays.methods import NumPyMethods
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import InvalidError
from tilewise.ir.request import Structure
from tilewise.notation.form import INNER, SCALAR, Form, Names, as_text, operand_form, parse_names
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.options import as_threshold
from tilewise.runtime.tensor import Tensor, is_torn, tensor_of
from tilewise.storage.base import Storage
from tilewise.storage.nested.storage import NEW_NESTED, Nested
from tilewise.storage.symmetric import lowering, symmetrising  # noqa: F401
from tilewise.storage.symmetric.rearrange import own_home, relabelled
from tilewise.storage.symmetric.storage import Symmetric
from tilewise.storage.torn import Torn
from tilewise.structure.axis import Axis, TileSpec, make_tiling
from tilewise.structure.distribution import Distribution
from tilewise.structure.permutations import Group, Signed
from tilewise.structure.rule import Rule, within_sectors
from tilewise.tensors import convert, local
from tilewise.tensors.scatter import backend_for, tile_index
from tilewise.tensors.stores import sealed

Held: TypeAlias = Tensor | Storage

_new = object.__new__
_ZERO = Form("literal", (SCALAR,), ("0",))


@with_guarded_methods
class Array(NumPyMethods):
    """A tiled tensor, dense or block-sparse, on one device.

    ``Array()`` is empty, and takes its shape, tiles, type and device from its first assignment.
    ``asarray``, ``zeros`` and the other constructors make arrays that have values. Indexing with
    names gives an ``Expression``. Indexing with numbers, and the operators, work as in NumPy.

    Examples:
        >>> A, C = tw.asarray([[1.0, 2.0], [3.0, 4.0]]), tw.Array()
        >>> C["i,j"] = A["i,k"] * A["k,j"]
        >>> C.tolist()
        [[7.0, 10.0], [15.0, 22.0]]
    """

    # Pickles name the class by its module, so that must be the one that will last.
    __module__ = "tilewise"
    __slots__ = ("__weakref__", "_is_scalar", "_screening_error", "_value")

    def __init__(self, *_misplaced: object) -> None:
        if _misplaced:
            raise InvalidTypeError("Array() takes no arguments; see tw.asarray and tw.zeros")
        self._value: Held | None = None  # only ``_store`` changes it
        self._screening_error = 0.0
        # A computed result of rank 0 stands for a number, as NumPy's scalars do.
        self._is_scalar = False

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self._structure.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._structure.shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return (self._value or self._held()).dtype

    @property
    def device(self) -> str:
        """Where the array lives, such as ``"cpu"`` or ``"cuda:1"``. Card 0 is ``"cuda"``."""
        return self._held().backend.device

    @property
    def sparse(self) -> bool:
        """Whether tiles may be absent."""
        return self._structure.sparse

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The tiles of each axis, with their spaces and charges."""
        return self._structure.tiling

    @property
    def tiles(self) -> tuple[tuple[int, ...], ...]:
        """The sizes of the tiles along each axis."""
        return tuple(axis.sizes for axis in self.axes)

    @property
    def rule(self) -> Rule | None:
        """The conservation rule that the stored tiles are known to obey."""
        return self._structure.rule

    @property
    def symmetric(self) -> tuple[tuple[int, ...], ...]:
        """The groups of axes that are stored as symmetric."""
        return self._group.exchanging(1)

    @property
    def antisymmetric(self) -> tuple[tuple[int, ...], ...]:
        """The groups of axes that are stored as antisymmetric."""
        return self._group.exchanging(-1)

    @property
    def symmetries(self) -> tuple[Signed, ...]:
        """Generators of the array's known permutational symmetry.

        Each is a pair ``(order, sign)`` with ``A.transpose(order) == sign * A``. Equal groups have
        equal generators.
        """
        return self._group.generators

    @property
    def stored_tiles(self) -> int:
        """The number of tiles held, over all ranks."""
        held = self._held()
        return held.layout.stored_tiles if isinstance(held, Tensor) else held.stored_tiles

    @property
    def nbytes(self) -> int:
        """The size of the stored elements in bytes, over all ranks."""
        tensor = tensor_of(self._held())
        return tensor.layout.elements * tensor.dtype.itemsize

    @property
    def screening_error(self) -> float:
        """A bound on the norm of all that the ``threshold`` left out of the last write."""
        return self._screening_error

    @overload
    def __getitem__(self, key: str | list[str] | tuple[str, ...]) -> Expression: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: object) -> Array: ...

    def __getitem__(self, key: object) -> Expression | Array:
        """With index names, an expression; with NumPy's keys, part of the array."""
        if isinstance(key, str):
            return Expression(operand_form(key), (self,))
        # No list of positions fits an array of rank 0, so an empty one lists its labels.
        if _has_labels(key) or (type(key) is list and not key and not self.shape):
            return self[as_text(key)]
        part: Array = self._read(key)
        return part

    def __setitem__(self, names: object, value: Any) -> None:
        if not isinstance(names, str):
            is_none = isinstance(names, list | tuple) and not names
            if not (_has_labels(names) or (is_none and isinstance(value, Expression))):
                self._write(names, value)
                return
            names = as_text(names)
        left = parse_names(names)
        right = value if isinstance(value, Expression) else as_expression(value)
        if self._is_empty:
            self._evaluate(left, self._from_zero(left, right))
            self._is_scalar = False
        elif right._form is SCALAR and self.sparse and INNER not in left and right._scalars[0] == 0:
            # Clearing a sparse array must not store every tile.
            self._evaluate(left, Expression(_ZERO, (), right._scalars))
        else:
            self._evaluate(left, right)

    def tile(self, index: tuple[int, ...] | int) -> NDArray[Any]:
        """Return a NumPy copy of one tile, which is zeros if the tile is absent.

        Args:
            index: The tile's number along each axis.

        Examples:
            >>> tw.asarray([1.0, 2.0, 3.0], tiles=2).tile(1)
            array([3.])
        """
        tile: Array = self.blocks[tile_index(index, self.axes)]
        return tile.to_numpy()

    def owner(self, index: tuple[int, ...] | int) -> int | None:
        """Return the rank that holds a tile, or None if every rank does or none does.

        Args:
            index: The tile's number along each axis.

        Examples:
            >>> tw.ones(4, tiles=2).owner(1) is None  # The array is not distributed.
            True
        """
        return local.owner_of(self._contents(), tile_index(index, self.axes))

    def local_tiles(self) -> dict[tuple[int, ...], NDArray[Any]]:
        """Return NumPy copies of the stored tiles that this rank holds, but for empty ones."""
        return local.held_tiles(self._contents())

    def redistribute(self, distribution: Distribution) -> Array:
        """Return a copy whose tiles have other owners.

        Args:
            distribution: The new owners, as in ``asarray``. ``"replicated"`` gives every rank all
                tiles.

        Examples:
            >>> tw.ones(4, tiles=2).redistribute("replicated").local_tiles()
            {(0,): array([1., 1.]), (1,): array([1., 1.])}
        """
        held = self._held()

        def moved(tensor: Tensor) -> Tensor:
            home = local.home_for(distribution, tensor)
            if home is not None and isinstance(held, Symmetric):
                home = own_home(home, self.axes, held.structure.arrangement)
            return convert.redistributed(tensor, home)

        return self._copied(moved)

    def to_numpy(self) -> NDArray[Any]:
        """Return a dense NumPy copy on the host."""
        held = self._held()
        return convert.to_numpy(held) if isinstance(held, Tensor) else held.to_numpy()

    def to_device(self, device: str, *, stream: None = None) -> Array:
        """Return a copy on a device.

        Args:
            device: The device, such as ``"cpu"`` or ``"cuda:1"``.
            stream: It is accepted for the array API's sake, and must be None.

        Examples:
            >>> tw.ones(2).to_device("cuda").device
            'cuda'
        """
        if stream is not None:
            raise InvalidError("to_device takes no stream; the copy follows all queued work")
        backend = backend_for(device)
        return self._copied(lambda tensor: convert.moved(tensor, backend))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Array:
        """A copy of another type, cast as ``numpy.ndarray.astype`` does.

        With ``copy=False``, an array that has the type already is returned itself.
        """
        wanted = as_dtype(dtype)
        if not copy and wanted == self.dtype:
            return self
        warn_if_imaginary_is_lost(self.dtype, wanted)
        return self._copied(lambda tensor: convert.converted(tensor, wanted))

    def copy(self) -> Array:
        """The same values, tiles and symmetry in memory of their own."""
        return self._copied(convert.converted)

    def retile(self, tiles: TileSpec) -> Array:
        """Return a copy with other tiles. A sparse array stores those that are not zero.

        Tiles that stay within sectors keep their charges and the rule. Symmetry is kept among axes
        that still have equal tiles.

        Args:
            tiles: The new tile sizes, as in ``asarray``.

        Examples:
            >>> tw.ones(5).retile(2).tiles
            ((2, 2, 1),)
        """
        tiling, rule = make_tiling(tiles, self.shape, self.sparse), self.rule
        if rule is not None:
            tiling, rule = within_sectors(tiling, self.axes, rule)
        if self._group and isinstance(held := self._held(), Symmetric):
            return holding(held.retiled(tiling, rule))
        if self.sparse:
            return holding(
                relabelled(convert.without_zeros(self._contents(), tiling), tiling, rule)
            )
        return holding(convert.converted(self._contents(), tiling=tiling))

    def truncate(self, threshold: float = 0.0) -> Array:
        """Return a sparse copy without the tiles that are zero or small.

        Args:
            threshold: A tile is dropped if its Frobenius norm is under this.

        Examples:
            >>> tw.asarray([1.0, 1e-9], tiles=1).truncate(1e-6).stored_tiles
            1
        """
        limit = as_threshold(threshold)

        def truncated(tensor: Tensor) -> Tensor:
            return convert.without_zeros(tensor, tensor.layout.tiling, limit)

        # A unique tile has the norm of its images, so symmetry stays.
        if self._group and isinstance(storage := self._held(), Symmetric):
            return holding(storage.by_tiles(truncated) if limit else storage.copied(truncated))
        return holding(truncated(self._contents()))

    def item(self) -> Any:
        """The only element, as a Python number."""
        if any(extent != 1 for extent in self.shape):
            raise InvalidError(f"an array of shape {self.shape} is not one number")
        return self.to_numpy().item()

    def __float__(self) -> float:
        return float(self._real_item())

    def __int__(self) -> int:
        if not math.isfinite(value := self._real_item()):
            raise InvalidError(f"{value} is no integer")
        return int(value)

    def __complex__(self) -> complex:
        return complex(self.item())

    def __bool__(self) -> bool:
        return bool(self.item())

    def __copy__(self) -> Array:
        return Array() if self._is_empty else self.copy()

    def __deepcopy__(self, memo: Any) -> Array:
        return self.__copy__()

    def __hash__(self) -> int:
        return hash(self.item()) if self._is_scalar else object.__hash__(self)

    @property
    def _group(self) -> Group:
        return Group(0) if (storage := self._storage) is None else storage.group

    def _real_item(self) -> Any:
        if self.dtype.kind == "c":
            raise InvalidError("this array is complex; convert it with complex()")
        return self.item()

    @property
    def _is_empty(self) -> bool:
        return self._value is None

    @property
    def _tensor(self) -> Tensor | None:
        return value if type(value := self._value) is Tensor else None

    @property
    def _storage(self) -> Storage | None:
        return None if type(value := self._value) is Tensor else value  # type: ignore[return-value]

    @property
    def _structure(self) -> Structure:
        return (self._value or self._held()).structure

    def _held(self) -> Held:
        if (value := self._value) is None:
            raise InvalidError("this array is empty: nothing has been assigned to it yet")
        return value

    def _contents(self) -> Tensor:
        """The array's tensor; of special storage, a read-only expansion."""
        held = self._value or self._held()
        return held if isinstance(held, Tensor) else sealed(held.expanded())

    def _indexed(self, names: Names) -> Expression:
        return Expression(Form("operand", (), names), (self,))

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Array:
        held = self._held()
        return holding(copy(held) if isinstance(held, Tensor) else held.copied(copy))

    def _evaluate(self, left: Names, right: Expression, dtype: DType | None = None) -> None:
        """``self[left] = right``; ``dtype`` is that of a target that is still empty."""
        target, operands = self._value, right._values(left)
        if target is None:
            like = NEW_NESTED if INNER in left else None
            self._store(*evaluate(right._form, left, operands, right._scalars, like, dtype, True))
            self._is_scalar = not left
            return
        if type(target) is Tensor and target.read_only:
            raise InvalidError(
                "the target is read-only, reaches some of its elements twice, or is a view of an "
                "array that does not store each of its elements; write to a .copy() of it"
            )
        try:
            result, error = evaluate(
                right._form, left, operands, right._scalars, target, None, True
            )
            self._store(None if result is target else result, error)
        except BaseException as failure:
            if is_torn(failure, tensor_of(target)):
                self._tear()
            raise

    def _store(self, value: Held | None, screening_error: float) -> None:
        """The one writer of arrays. With no value, the elements were changed where they lie."""
        old = self._value
        if value is None:
            pass
        elif type(old) is Tensor and old.shared and type(value) is Tensor:
            convert.write(old, value)
        else:
            self._value = value
        self._screening_error = screening_error

    def _tear(self) -> None:
        """Make the array refuse to be read, until all of it is assigned."""
        if not isinstance(held := self._held(), Torn):
            self._store(Torn(held), 0.0)

    def _from_zero(self, left: Names, right: Expression) -> Expression:
        """Drop the first term if it is this empty array, as in ``C["i"] += …``."""
        form = right._form
        is_update = form.kind == "sum" and form.parts[0] == Form("operand", (), left)
        if not is_update or right._arrays[0] is not self:
            return right
        first, *others = form.parts[1:]
        first = Form("neg", first.parts) if first.kind == "minus" else first
        return Expression(Form("sum", (first, *others)), right._arrays[1:], right._scalars)


def _has_labels(key: object) -> bool:
    return isinstance(key, list | tuple) and bool(key) and isinstance(key[0], str)


def holding(value: Held, screening_error: float = 0.0) -> Array:
    array = _new(Array)
    array._value, array._screening_error, array._is_scalar = value, screening_error, False
    return array


def result_of(
    form: Form | str,
    left: Names,
    operands: Sequence[Held],
    *scalars: Any,
    dtype: DType | None = None,
) -> Array:
    """A new array from a user's statement whose result is not nested."""
    array = _new(Array)
    value, array._screening_error = evaluate(form, left, operands, scalars, None, dtype, True)
    array._value, array._is_scalar = value, not value.structure.shape
    return array


def scalar_if_rank_0(array: Array) -> Array:
    """Mark a new result, which then behaves as NumPy's scalars do."""
    array._is_scalar = not array.shape
    return array


def nested_of(value: object) -> Nested | None:
    storage = value._storage if isinstance(value, Array) else None
    return storage if isinstance(storage, Nested) else None


def warn_if_imaginary_is_lost(source: DType, target: DType) -> None:
    if source.kind == "c" and target.kind not in "cb":
        message = f"casting {source} to {target} discards the imaginary part"
        warn_the_caller(message, np.exceptions.ComplexWarning)
