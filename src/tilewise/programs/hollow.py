"""Tensors and storage that have a structure but no memory, for the library's code to trace."""

from collections.abc import Callable
from functools import cache
from typing import Any

from tilewise.arrays.traced import needs_values
from tilewise.compute.backend import Buffer
from tilewise.runtime.tensor import Tensor, Value, tensor_of
from tilewise.storage.base import Storage
from tilewise.structure.layout import Layout


class Cell:
    """One allocation, which all its views share. Each write gives it another register."""

    __slots__ = ("__weakref__", "is_lent", "register", "trace")

    def __init__(self, trace: Any, register: int | None, is_lent: bool = False) -> None:
        self.trace, self.register = trace, register  # None until it is first used
        # Whether its memory is also seen in a way that the trace cannot follow.
        self.is_lent = is_lent


class Hollow(Buffer):
    __slots__ = ("cell", "start")

    def __init__(self, cell: Cell, nbytes: int, start: int = 0) -> None:
        self.cell, self.nbytes, self.start = cell, nbytes, start

    memory = address = property(lambda self: self.cell.trace.refuse())

    def part(self, start: int, nbytes: int) -> "Hollow":
        return Hollow(self.cell, nbytes, self.start + start)


def cell_of(value: Value) -> Cell | None:
    buffer = value.buffer
    return buffer.cell if isinstance(buffer, Hollow) else None


def hollow_tensor(cell: Cell, layout: Layout, dtype: Any, backend: Any) -> Tensor:
    return Tensor(backend, Hollow(cell, layout.elements * dtype.itemsize), layout, dtype)


def hollow_like(value: Value, cell: Cell) -> Any:
    real, spread = tensor_of(value), value.spread
    tensor = Tensor(real.backend, Hollow(cell, real.buffer.nbytes), real.layout, real.dtype)
    tensor.read_only, tensor.spread = real.read_only, spread
    if isinstance(value, Tensor):
        return tensor
    kind: Any = type(value)
    storage: Any = object.__new__(_hollow_class(kind))
    Storage.__init__(storage, value.structure, tensor)
    return storage


class HollowStorage:
    """Whatever its class cannot tell from the packing is a step of the program, or needs values."""

    buffer: Hollow
    is_immutable = False  # so that no view keeps a part of it whose step may be taken back

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.buffer.cell.trace.refuse()

    to_numpy = saved = copied = needs_values


def _recorded(name: str) -> Callable[..., Any]:
    def method(self: HollowStorage, *arguments: Any) -> Any:
        return self.buffer.cell.trace.method(self, name, arguments)

    return method


@cache
def _hollow_class(kind: type) -> type:
    methods = {name: _recorded(name) for name in ("expanded", "part", "viewed", "replaced")}
    return type(kind.__name__, (HollowStorage, kind), methods)
