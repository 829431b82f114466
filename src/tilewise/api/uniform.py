"""Random numbers by position: any box of one long stream, which the generator can skip along."""

from hashlib import sha256
from itertools import count
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays.traced import NeedsValues
from tilewise.compute.scope import current
from tilewise.dtypes import FLOAT64, is_bfloat16, real_type
from tilewise.lineage import process_name
from tilewise.runtime.tensor import Home
from tilewise.tensors.local import Index, from_everyone

# Numbers that are drawn at a time, and how many take as long to draw as one skip does.
_CHUNK, _SKIP = 2**20, 1000
_draws = count()


def fresh_seed(home: Home | None) -> int:
    """The next of this process's seeds; the ranks of ``home`` get one that none of them has had."""
    if current().trace is not None:
        raise NeedsValues
    if current().is_probe:
        return 0
    own = next(_draws)
    names, numbers = zip(*from_everyone(home, (process_name(), own)), strict=True)
    # Ranks that have drawn less than others catch up, so that their later arrays agree too.
    for _ in range(own, max(numbers)):
        next(_draws)
    return int.from_bytes(sha256(f"{names[0]} {max(numbers)}".encode()).digest())


class Uniform:
    """The elements of ``numpy.random.default_rng(seed).random(shape)``, two for a complex one."""

    def __init__(self, seed: int, shape: tuple[int, ...]) -> None:
        self._shape, self._position = shape, 0
        self._generator = np.random.Generator(np.random.PCG64(seed))

    def fill(self, corner: Index, box: NDArray[Any]) -> None:
        real = real_type(box.dtype)
        # The last axis counts real numbers, and an array without axes gets one.
        parts, each = np.atleast_1d(box).view(real), box.itemsize // real.itemsize
        shape = (*self._shape[:-1], each * prod(self._shape[-1:]))
        corner = (*corner[:-1], each * sum(corner[-1:]))
        strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
        # Whole slabs along one axis are drawn, and what lies outside the box is thrown away.
        axis = min(
            (axis for axis, stride in enumerate(strides) if stride <= _CHUNK),
            key=lambda a: prod(parts.shape[:a]) * (_SKIP + parts.shape[a] * strides[a]),
        )
        inside = tuple(slice(n, n + length) for n, length in zip(corner, parts.shape, strict=True))
        step = _CHUNK // strides[axis]
        # Rounding down to the type's precision keeps the values below 1.
        steps = 2.0 ** (8 if is_bfloat16(real) else np.finfo(real).nmant + 1)
        first = sum(n * stride for n, stride in zip(corner[: axis + 1], strides, strict=False))
        for outer in np.ndindex(parts.shape[:axis]):
            start = first + sum(n * stride for n, stride in zip(outer, strides, strict=False))
            for slab in range(0, parts.shape[axis], step):
                out = parts[outer][slab : slab + step]
                values = self._draw(start + slab * strides[axis], (len(out), *shape[axis + 1 :]))
                values = values[(slice(None), *inside[axis + 1 :])]
                out[...] = values if real == FLOAT64 else np.floor(values * steps) / steps

    def _draw(self, position: int, shape: tuple[int, ...]) -> NDArray[np.float64]:
        # The stream's period is 2**128, so a step backwards is a long one forwards.
        self._generator.bit_generator.advance((position - self._position) % 2**128)  # type: ignore[attr-defined]
        self._position = position + prod(shape)
        return self._generator.random(shape)
