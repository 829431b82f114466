"""The array: a mutable handle on a tensor, written only by assignment to its indices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewise.api.numpy_like.methods import NumPyMethods
from tilewise.arrays.calls import InvalidTypeError, warn_the_caller, with_guarded_methods
from tilewise.arrays.expression import Expression, as_expression
from tilewise.arrays.storage import Storage, leading
from tilewise.dtypes import DType, as_dtype
from tilewise.errors import CancelledError, DeviceError, InvalidError
from tilewise.notation.form import INNER, SCALAR, Form, Names, operand_form, parse_names
from tilewise.runtime.evaluate import evaluate
from tilewise.runtime.options import as_threshold
from tilewise.runtime.tensor import Tensor
from tilewise.structure.axis import Axis, TileSpec, make_tiling
from tilewise.structure.distribution import Distribution
from tilewise.structure.rule import Rule
from tilewise.tensors import convert, local
from tilewise.tensors.scatter import backend_for, tile_index

if TYPE_CHECKING:
    from tilewise.arrays.blocks import BlockIndexer


@with_guarded_methods
class Array(NumPyMethods):
    """A tiled tensor, dense or block-sparse, on one device.

    ``Array()`` is empty, and takes its shape, tiling, type and device from what is first assigned
    to it. :func:`asarray`, :func:`zeros` and their kin make arrays with contents.
    """

    # Pickles name the class by its module, so that must be the one that will last.
    __module__ = "tilewise"
    __slots__ = ("__weakref__", "_screening_error", "_storage", "_tensor")

    def __init__(self, *_misplaced: object) -> None:
        if _misplaced:
            raise InvalidTypeError("Array() takes no arguments; see tw.asarray and tw.zeros")
        # At most one of these two is set.
        self._tensor: Tensor | None = None
        self._storage: Storage | None = None
        self._screening_error = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        if self._storage is not None:
            return tuple(axis.extent for axis in self.axes)
        return self._contents().layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return (self._storage or self._contents()).dtype

    @property
    def device(self) -> str:
        """Where the elements lie, as "cpu" or "cuda:1"; card 0 is "cuda"."""
        return (self._storage or self._contents()).backend.device

    @property
    def sparse(self) -> bool:
        """Whether tiles may be absent."""
        return (self._storage or self._contents().layout).sparse

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The tiles of each axis, with their spaces and charges."""
        return (self._storage or self._contents().layout).tiling

    @property
    def tiles(self) -> tuple[tuple[int, ...], ...]:
        """The sizes of the tiles along each axis."""
        return tuple(axis.sizes for axis in self.axes)

    @property
    def rule(self) -> Rule | None:
        """The conservation rule that the stored tiles are known to obey."""
        return (self._storage or self._contents().layout).rule

    @property
    def symmetric(self) -> tuple[tuple[int, ...], ...]:
        """The groups of axes that are stored as symmetric."""
        return self._groups(1)

    @property
    def antisymmetric(self) -> tuple[tuple[int, ...], ...]:
        """The groups of axes that are stored as antisymmetric."""
        return self._groups(-1)

    @property
    def stored_tiles(self) -> int:
        """The number of tiles held, over all ranks."""
        return (self._storage or self._contents().layout).stored_tiles

    @property
    def nbytes(self) -> int:
        """The size of the stored elements."""
        if self._storage is not None:
            return self._storage.nbytes
        return self._contents().layout.elements * self.dtype.itemsize

    @property
    def screening_error(self) -> float:
        """A bound on the norm of all that the last statement to write here left out."""
        return self._screening_error

    @property
    def blocks(self) -> BlockIndexer:
        """Views of whole tiles, to read or to assign: ``A.blocks[0:2, 1]``, as in Dask."""
        from tilewise.arrays.blocks import BlockIndexer

        return BlockIndexer(self)

    @overload
    def __getitem__(self, key: str) -> Expression: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, key: object) -> Array: ...

    def __getitem__(self, key: object) -> Expression | Array:
        """With index names, an expression; with NumPy's keys, part of the array."""
        return Expression(operand_form(key), (self,)) if isinstance(key, str) else self._read(key)

    def __setitem__(self, names: object, value: Any) -> None:
        if not isinstance(names, str):
            self._write(names, value)
            return
        left = parse_names(names)
        right = value if isinstance(value, Expression) else as_expression(value)
        if self._is_empty:
            right = self._from_zero(left, right)
        elif right._form is SCALAR and self._tensor and self.sparse and right._scalars[0] == 0:
            # Clearing a sparse array must not store every tile.
            right = right * holding(convert.emptied(self._contents()))[names]
        self._evaluate(left, right)

    def tile(self, index: tuple[int, ...] | int) -> NDArray[Any]:
        """A copy of one tile's values; zeros if it is absent."""
        return self.blocks[tile_index(index, self.axes)].to_numpy()

    def owner(self, index: tuple[int, ...] | int) -> int | None:
        """The rank that holds a tile; None if every rank does, or none."""
        return local.owner_of(self._contents(), tile_index(index, self.axes))

    def local_tiles(self) -> dict[tuple[int, ...], NDArray[Any]]:
        """A copy of each stored tile that this rank holds, by its index, unless it is empty."""
        return local.held_tiles(self._contents())

    def redistribute(self, distribution: Distribution) -> Array:
        """A copy whose tiles have other owners; "replicated" gives every rank all of them."""
        return self._copied(lambda t: convert.redistributed(t, local.home_for(distribution, t)))

    def to_numpy(self) -> NDArray[Any]:
        """A dense copy on the host."""
        if self._storage is not None:
            return self._storage.to_numpy()
        return convert.to_numpy(self._contents())

    def to_device(self, device: str) -> Array:
        """A copy on ``device``."""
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
        """A copy with other tiles; a sparse one stores those that are not zero."""
        tensor, tiling = self._contents(), make_tiling(tiles, self.shape, self.sparse)
        if self.sparse:
            return holding(convert.without_zeros(tensor, tiling))
        return holding(convert.converted(tensor, tiling=tiling))

    def truncate(self, threshold: float = 0.0) -> Array:
        """A sparse copy without the tiles that are zero, or whose norm is under ``threshold``."""
        limit = as_threshold(threshold)

        def truncated(tensor: Tensor) -> Tensor:
            return convert.without_zeros(tensor, tensor.layout.tiling, limit)

        # A unique tile has the norm of its images, so symmetry stays.
        if self._storage is not None and self._storage.groups:
            return self._copied(truncated)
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

    def __reduce__(self) -> tuple[Any, ...]:
        from tilewise.api.files.pickling import state_of

        return Array, (), state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from tilewise.api.files.pickling import from_state

        array = from_state(state)
        self._tensor = array._tensor
        if array._storage is not None:
            array._storage.enter(self)
        self._screening_error = array._screening_error

    def __repr__(self) -> str:
        from tilewise.api.display import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from tilewise.api.display import as_html

        return as_html(self)

    def _groups(self, sign: int) -> tuple[tuple[int, ...], ...]:
        groups = () if self._storage is None else self._storage.groups
        return tuple(group.axes for group in groups if group.sign == sign)

    def _real_item(self) -> Any:
        if self.dtype.kind == "c":
            raise InvalidError("this array is complex; convert it with complex()")
        return self.item()

    @property
    def _is_empty(self) -> bool:
        return self._storage is None and self._tensor is None

    def _contents(self) -> Tensor:
        """The array's tensor; of special storage, a read-only expansion."""
        tensor = self._tensor
        if tensor is not None:
            return tensor
        if self._storage is None:
            raise InvalidError("this array is empty: nothing has been assigned to it yet")
        return sealed(self._storage.expanded())

    def _indexed(self, names: Names) -> Expression:
        return Expression(Form("operand", (), names), (self,))

    def _copied(self, copy: Callable[[Tensor], Tensor]) -> Array:
        if self._storage is not None:
            return holding(self._storage.copied(copy))
        return holding(copy(self._contents()))

    def _evaluate(self, left: Names, right: Expression, dtype: DType | None = None) -> None:
        """``self[left] = right``, whatever the storage of the arrays."""
        operands: list[Any] = [array._tensor for array in right._arrays]
        if INNER in left:
            from tilewise.arrays.nested.statements import assign_nested

            assign_nested(self, left, right, dtype)
        elif self._storage is None and None not in operands:
            self._assign(right._form, left, operands, right._scalars, dtype)
        elif storage := leading((self, *right._arrays)):
            storage.assign(self, left, right, dtype)
        else:
            right._tensors(left)  # names the operand that is empty

    def _assign(
        self,
        form: Form,
        left: Names,
        operands: list[Tensor],
        scalars: tuple[Any, ...] = (),
        dtype: DType | None = None,
    ) -> None:
        target = self._tensor
        if self._storage is not None:
            right = Expression(form, tuple(map(holding, operands)), scalars)
            return self._evaluate(left, right, dtype)
        if target is not None and target.read_only:
            raise InvalidError(
                "the target is read-only, reaches some of its elements twice, or is a view of an "
                "array that does not store each of its elements"
            )
        try:
            result, error, _ = evaluate(form, left, operands, scalars, target, dtype, True)
        except (DeviceError, CancelledError, KeyboardInterrupt):
            if target is not None:
                self._written(self._screening_error)  # perhaps in part
            raise
        if result is target:
            self._written(error)
        else:
            self._replace(result, error)

    def _written(self, screening_error: float) -> None:
        """Note that the values changed in place."""
        self._screening_error = screening_error
        tensor = self._contents()
        tensor.norms = (tensor.base or tensor).checksums = None

    def _replace(self, result: Tensor, screening_error: float) -> None:
        if self._tensor is not None and self._tensor.shared:
            convert.write(self._tensor, result)
        else:
            self._tensor = result
        self._screening_error = screening_error

    def _from_zero(self, left: Names, right: Expression) -> Expression:
        """Drop the first term if it is this empty array, as in ``C["i"] += …``."""
        form = right._form
        is_update = form.kind == "sum" and form.parts[0] == Form("operand", (), left)
        if not is_update or right._arrays[0] is not self:
            return right
        first, *others = form.parts[1:]
        first = Form("neg", first.parts) if first.kind == "minus" else first
        return Expression(Form("sum", (first, *others)), right._arrays[1:], right._scalars)


def holding(contents: Tensor | Storage) -> Array:
    array = Array()
    if isinstance(contents, Tensor):
        array._tensor = contents
    else:
        contents.enter(array)
    return array


def sealed(tensor: Tensor) -> Tensor:
    """A view that refuses writes, for values that are not their array's own memory."""
    view = tensor.viewed(tensor.layout)
    view.read_only = True
    return view


def warn_if_imaginary_is_lost(source: DType, target: DType) -> None:
    if source.kind == "c" and target.kind not in "cb":
        message = f"casting {source} to {target} discards the imaginary part"
        warn_the_caller(message, np.exceptions.ComplexWarning)
