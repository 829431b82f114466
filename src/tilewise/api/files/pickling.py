"""The state of a pickled array: what a file would hold, and its device."""

from typing import Any

import numpy as np

from tilewise.api.files.description import Part, Source, described, distrusted, rebuilt, version_for
from tilewise.api.files.format import check_version
from tilewise.api.files.values import packed_bytes
from tilewise.arrays.array import Array
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType
from tilewise.errors import InvalidError
from tilewise.runtime.tensor import Tensor
from tilewise.structure.layout import Layout
from tilewise.structure.rows import Ints


def reduced(array: Array) -> tuple[Any, ...]:
    parts: list[Part] = []
    facts = described(array, parts)
    if any(part.tensor.spread is not None for part in parts):
        raise InvalidError("an array that is spread over ranks cannot be pickled; use tw.save")
    state = {
        "version": version_for(parts),
        "array": facts,
        "device": array.device if parts else "cpu",
        "boxes": [part.layout.blocks.pattern.coords for part in parts],
        "values": [packed_bytes(part) for part in parts],
    }
    return Array, (), state


def restore(array: Array, state: dict[str, Any]) -> None:
    def boxes(number: int) -> Ints:
        return np.asarray(state["boxes"][number]).astype(np.int64, casting="safe")

    def tensor(number: int, layout: Layout, dtype: DType) -> Tensor:
        backend, data = get_backend(state["device"]), state["values"][number]
        if data.dtype != np.uint8 or data.shape != (layout.elements * dtype.itemsize,):
            raise InvalidError("its values do not fill its boxes")
        return Tensor(backend, backend.upload(data), layout, dtype)

    with distrusted("this pickle"):
        check_version(state.get("version"), "this pickle")
        found = rebuilt(state["array"], Source(boxes, tensor))
    array._store(found._value, found.screening_error)
