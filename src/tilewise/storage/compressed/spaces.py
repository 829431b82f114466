"""Runs a sparse kernel in the execution space, on copies, and brings its result home."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from tilewise.compute.backend import Backend
from tilewise.compute.selection import get_backend
from tilewise.compute.transfer import copied
from tilewise.runtime.fit import allowance
from tilewise.runtime.options import current
from tilewise.runtime.tensor import Tensor
from tilewise.storage.compressed import room
from tilewise.storage.compressed.indices import Indices

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Kernel = Callable[_Arguments, _Result]


def in_execution_space(
    *, only_moves: bool = False
) -> Callable[[_Kernel[_Arguments, _Result]], _Kernel[_Arguments, _Result]]:
    """For a function of packed tensors and indices that returns a new tensor, perhaps in a tuple.

    As with dense copies, a kernel that ``only_moves`` values gains nothing by a trip to a card.
    """

    def decorate(kernel: _Kernel[_Arguments, _Result]) -> _Kernel[_Arguments, _Result]:
        @wraps(kernel)
        def call(*arguments: Any) -> Any:
            run: Callable[..., Any] = kernel
            if (space := current().execution_space) is None:
                return run(*arguments)
            home = next(x.backend for x in arguments if isinstance(x, Tensor))
            if space == "host" and not home.on_host:
                return _brought(run(*_carried(arguments, get_backend("cpu"))), home)
            if space != "host" and home.on_host and not only_moves:
                return _brought(_on_card(run, arguments, get_backend(space)), home)
            return run(*arguments)

        return call  # type: ignore[return-value]

    return decorate


def _on_card(kernel: Callable[..., Any], arguments: tuple[Any, ...], card: Backend) -> Any:
    """The operands, their indices and the result must all fit at once."""
    tables = [x for x in arguments if isinstance(x, Indices)]
    given = sum(_nbytes(x) for x in arguments if isinstance(x, Tensor))
    given += sum(table.host.nbytes for table in tables)
    limit = allowance(card, current().memory_limit)
    with room.Room(limit, 0):
        room.require(given, f"copying to {card.device}")
    try:
        with room.Room(limit, -given):
            return kernel(*_carried(arguments, card))
    finally:
        for table in tables:
            table.release(card)


def _nbytes(tensor: Tensor) -> int:
    return tensor.layout.elements * tensor.dtype.itemsize


def _carried(arguments: tuple[Any, ...], backend: Backend) -> list[Any]:
    return [_copy(x, backend) if isinstance(x, Tensor) else x for x in arguments]


def _brought(result: Any, home: Backend) -> Any:
    if isinstance(result, tuple):
        return tuple(_brought(part, home) for part in result)
    return room.counted(_copy(result, home)) if isinstance(result, Tensor) else result


def _copy(value: Tensor, backend: Backend) -> Tensor:
    buffer = copied(value.buffer.part(0, _nbytes(value)), value.backend, backend)
    return Tensor(backend, buffer, value.layout, value.dtype)
