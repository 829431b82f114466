"""Measurements of each stored tile of a tensor, brought to the host."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.plan.norms import Norms
from tilewise.plan.tiles import Measure, measure_tiles
from tilewise.runtime.executor import Executable
from tilewise.runtime.options import current
from tilewise.runtime.spaces import for_reading
from tilewise.runtime.tensor import Tensor
from tilewise.structure.cache import Cache
from tilewise.structure.owners import holders

# A sum of squares under this may have lost terms to underflow.
LEAST_SAFE_SQUARE = 1e-280

_plans: Cache[Executable] = Cache(least_bytes=8 << 20, most_bytes=256 << 20, spared=32)


def measure(tensor: Tensor, what: Measure) -> NDArray[Any]:
    """One value for each row of ``tensor.layout.tiles()``, the same on every rank."""
    if tensor.spread is None:
        return _measure_held(tensor, what)
    comm, layout = tensor.spread.comm, tensor.layout
    with comm.together("measuring tiles", layout.digest + f"{what}{tensor.spread.serial}".encode()):
        own = _measure_held(tensor, what)
    by_rank = np.concatenate(comm.gather(own, "measuring tiles"))
    values = np.empty_like(by_rank)
    values[np.argsort(holders(layout.blocks.locate(layout.tiles()).offsets), kind="stable")] = (
        by_rank
    )
    return values


def _measure_held(tensor: Tensor, what: Measure) -> NDArray[Any]:
    tensor = for_reading(tensor)
    backend, settings = tensor.backend, current().settings
    key = (what, tensor.layout, tensor.dtype, backend, settings, tensor.comm)
    executable = _plans.get(key)
    if executable is None:
        tiles = tensor.held(tensor.layout.blocks.locate(tensor.layout.tiles()))
        executable = Executable(measure_tiles(tiles, tensor.dtype, what), backend, settings)
        _plans.put(key, executable, executable.nbytes + tensor.layout.nbytes)
    result = executable.run(None, [tensor])
    return backend.download(result.buffer).view(result.dtype)


def tile_norms(tensor: Tensor) -> Norms:
    """The Frobenius norm of each tile; an upper bound where squares leave the range of floats."""
    if tensor.norms is not None:
        return tensor.norms
    tiles, squares = tensor.layout.tiles(), measure(tensor, "squared_norm")
    values = np.sqrt(squares)
    unsafe = (squares < LEAST_SAFE_SQUARE) | np.isinf(squares)
    if unsafe.any():
        with np.errstate(over="ignore"):
            bounds = measure(tensor, "abs_max") * np.sqrt(tiles.extents.prod(axis=1))
        values = np.where(unsafe, bounds, values)
    norms = Norms(tiles, values)
    if not tensor.shared:
        tensor.norms = norms
    return norms
