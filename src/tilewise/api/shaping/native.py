"""NumPy or CuPy on an array's own memory, for what maps, reductions and products cannot express."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.api.numpy_like.sharing import root_of
from tilewise.api.shaping.arguments import BadIndexError, check_devices, refuse_fermions
from tilewise.arrays.array import Array, holding, nested_of, scalar_if_rank_0
from tilewise.arrays.traced import open_tapes
from tilewise.compute.backend import Backend, Buffer
from tilewise.compute.host import address_of
from tilewise.compute.selection import get_backend
from tilewise.dtypes import FLOAT32, DType, as_dtype, is_bfloat16
from tilewise.errors import BackendUnavailableError, Error, InvalidError, TooLargeError
from tilewise.runtime.fit import allowance
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor, allocate, is_differentiated
from tilewise.storage.compressed.values import is_packed
from tilewise.structure.axis import Axis, Tiling, default_tiling, make_tiling
from tilewise.structure.layout import Layout, dense_layout
from tilewise.tensors import convert
from tilewise.tensors.local import from_everyone
from tilewise.tensors.scatter import placed

# Takes the library, and its views of the operands.
Work: TypeAlias = Callable[..., Any]
TilingOf: TypeAlias = Callable[[tuple[int, ...]], Tiling]

_NUMPYS_OWN, _BYTE = frozenset(map(np.dtype, "?bhilqBHILQefdFD")), np.dtype(np.uint8)
_as_dtype = lru_cache(maxsize=64)(as_dtype)
_place = lru_cache(maxsize=256)(Layout.place_in_bytes)


def direct(a: Array) -> Tensor | None:
    """The array's tensor, if its device's library can work on that where it lies."""
    tensor = a._value if type(a) is Array or root_of(a)._storage is None else None
    if type(tensor) is not Tensor or tensor.spread is not None:
        return None
    layout = tensor.layout
    if layout.strided is None and (layout.sparse or layout.elements):
        return None
    if (open_tapes and is_differentiated(tensor)) or tensor.dtype not in _NUMPYS_OWN:
        return None
    return tensor if tensor.backend.on_host or _reaches(tensor) else None


def on_numpy(tensor: Tensor) -> NDArray[Any]:
    """A view of a ``direct`` tensor on the host."""
    layout, dtype = tensor.layout, tensor.dtype
    offset, strides = _place(layout, dtype.itemsize)
    return np.ndarray(layout.shape, dtype, tensor.buffer.memory, offset, strides)


def is_quicker_by_numpy(a: Array) -> bool:
    """For work that takes many statements. CuPy's would vary in its last bits, or miss a NaN."""
    return (tensor := direct(a)) is not None and tensor.backend.device == "cpu"


def packed_on_card(a: Array) -> Tensor | None:
    """For kernels that take a row-major array: its tensor, or else a copy, if it is ``direct``."""
    if (tensor := direct(a)) is None or tensor.backend.on_host:
        return None
    return tensor if is_packed(tensor.layout) else convert.converted(tensor, sparse=False)


def by_library(
    name: str, work: Work, *arrays: Array, tiling: TilingOf = default_tiling, on_host: bool = False
) -> Any:
    """``work(library, *views)``, which gives an array or several, as new dense arrays.

    An operand that is sparse, of a special kind or spread is first made whole on every rank, if
    ``memory_limit`` allows that, and so are the results. bfloat16 is worked on as float32.
    ``on_host`` is for work that CuPy lacks, or does with other bits each time.
    """
    if len(arrays) > 1:
        check_devices(arrays)
    tensors = [direct(a) or _whole(a, name) for a in arrays]
    device = worker = tensors[0].backend
    if not device.on_host and (on_host or not all(map(_reaches, tensors))):
        worker = get_backend("cpu")
        tensors = [placed(tensor, worker) for tensor in tensors]

    def run(library: Any, *views: Any) -> Any:
        found = work(library, *views)
        if isinstance(found, (tuple, list)):
            return [_kept(library, x, views, worker, tiling) for x in found]
        return _kept(library, found, views, worker, tiling)

    found = _called(name, run, tensors)
    if isinstance(found, list):
        return tuple(holding(placed(tensor, device)) for tensor in found)
    return scalar_if_rank_0(holding(placed(found, device)))


def sorting(work: Work) -> Work:
    """For work that sorts. CuPy would put a NaN first if its sign bit is set, as in ``inf * 0``."""

    def with_plain_nans(library: Any, *views: Any) -> Any:
        if library is not np:
            views = tuple(
                library.where(x == x, x, x.dtype.type(np.nan)) if x.dtype.kind == "f" else x
                for x in views
            )
        return work(library, *views)

    return with_plain_nans


def write_by_library(name: str, work: Work, target: Array, *arrays: Array) -> None:
    """``work(library, *views)``, which writes to the first; all must be ``direct``."""
    check_devices([target, *arrays])
    tensors = [a._contents() for a in (target, *arrays)]
    about_to_write(tensors[0])
    _called(name, work, tensors)
    target._store(None, 0.0)


def about_to_write(tensor: Tensor) -> None:
    """Before a write that is no statement."""
    if open_tapes and (tape := current().tape) is not None:
        tape.release_all(tensor)
    tensor.forget_measures()


def tiling_like(a: Array, *changed: int) -> TilingOf:
    """For a result of the same rank. The ``changed`` axes keep no more than the size of tiles."""
    return partial(_tiling_like, a.axes, changed)


@lru_cache(maxsize=256)
def _tiling_like(tiling: Tiling, changed: tuple[int, ...], shape: tuple[int, ...]) -> Tiling:
    def tiles_for(number: int, axis: Axis) -> Axis:
        if number not in changed:
            return axis
        if axis.extent == shape[number]:
            return Axis(axis.sizes)
        return make_tiling(max((1, *axis.sizes)), [shape[number]])[0]

    return tuple(tiles_for(*pair) for pair in enumerate(tiling))


def spread_like(result: Array, a: Array) -> Array:
    """A result that every rank has, on the ranks of ``a`` if that is spread."""
    spread = root_of(a)._held().spread
    if spread is None or not result.ndim:
        return result
    return holding(convert.redistributed(result._contents(), spread.home_for(result.axes)))


def adopted(values: NDArray[Any], backend: Backend, layout: Layout, dtype: DType) -> Tensor:
    """A NumPy array that nothing else refers to, as a tensor of a packed layout."""
    memory = values.ravel().view(_BYTE)
    return Tensor(backend, Buffer(memory, address_of(memory), memory.size), layout, dtype)


def check_gathering(a: Array, nbytes: int, name: str) -> None:
    """Refuse, on every rank alike, a whole copy that ``memory_limit`` has no room for."""
    held = root_of(a)._held()
    home = held.spread.home_for(()) if held.spread else None
    limit = min(from_everyone(home, allowance(held.backend, current().memory_limit)))
    if nbytes > limit:
        how = "gather this array on every rank" if home else "hold this array in one dense piece"
        raise TooLargeError(
            f"{name} must {how}, which takes {nbytes:,} bytes, and memory_limit allows {limit:,}"
        )


def _reaches(tensor: Tensor) -> bool:
    """The host stands in for a device that CuPy cannot address, and for arrays without elements."""
    backend = tensor.backend
    if backend.on_host:
        return True
    on_card = hasattr(backend, "library_calls") and current().execution_space != "host"
    return on_card and tensor.layout.elements > 0


def _whole(a: Array, name: str) -> Tensor:
    refuse_fermions(a, name)
    if nested_of(a):
        raise InvalidError(f"{name} does not take a nested array")
    dtype = FLOAT32 if is_bfloat16(a.dtype) else a.dtype
    check_gathering(a, a.size * dtype.itemsize, name)
    source = a._contents()
    return convert.write(allocate(source.backend, dense_layout(a.axes), dtype), source)


def _called(name: str, work: Work, tensors: Sequence[Tensor]) -> Any:
    backend: Any = tensors[0].backend
    try:
        with np.errstate(all="ignore") if backend.on_host else backend.library_calls():
            library = np if backend.on_host else import_module("cupy")
            return work(library, *[_view(library, tensor) for tensor in tensors])
    except Error:
        raise
    except ImportError as error:
        raise BackendUnavailableError(
            f"{name} on {backend.device} lacks a library: {error}"
        ) from error
    except MemoryError as error:
        raise TooLargeError(f"{name} ran out of memory. {error}".strip()) from error
    except (TypeError, ValueError, IndexError, OverflowError, NotImplementedError) as error:
        kind = BadIndexError if isinstance(error, IndexError) else InvalidError
        raise kind(f"{name}: {error}") from None


def _view(library: Any, tensor: Tensor) -> Any:
    if library is np:
        return on_numpy(tensor)
    offset, strides = _place(tensor.layout, tensor.dtype.itemsize)
    return library.ndarray(
        tensor.layout.shape, tensor.dtype, tensor.buffer.memory.data + offset, strides
    )


def _kept(
    library: Any, found: Any, views: Sequence[Any], backend: Backend, tiling: TilingOf
) -> Tensor:
    values = library.asarray(found, order="C")
    dtype, layout = _as_dtype(values.dtype), dense_layout(tiling(values.shape))
    if library is np:
        is_borrowed = values.base is not None and any(np.may_share_memory(values, x) for x in views)
        return adopted(values.copy() if is_borrowed else values, backend, layout, dtype)
    taken = getattr(backend, "taken", None)
    if taken and values.size and (buffer := taken(values, views)) is not None:
        return Tensor(backend, buffer, layout, dtype)
    tensor = allocate(backend, layout, dtype)
    if values.size:
        _view(library, tensor)[...] = values
    return tensor
