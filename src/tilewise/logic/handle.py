"""What the handles of both tasks have in common."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from numpy.typing import ArrayLike, NDArray

from tilewise import InvalidError
from tilewise.compute import Context, Handle
from tilewise.logic.arrays import Longs, as_integers
from tilewise.logic.site import HostSite, Kernel, Site

OpenSite = Callable[[Context, Longs, Kernel], Site]


def on_host(context: Context, levels: Longs, _: Kernel) -> Site:
    return HostSite(context, levels)


def on_cuda(context: Context, levels: Longs, kernel: Kernel) -> Site:
    from tilewise.logic.cuda_site import CudaSite

    return CudaSite(context, levels, kernel)


class Resident:
    """A problem on its site."""

    site: Site
    outputs: dict[str, Any]  # each has a row for every node
    is_current = False  # a pass has ended, and nothing has changed since

    def require_current(self) -> None:
        if not self.is_current:
            raise InvalidError("the results are not up to date; run a pass to its end first")

    @property
    def nodes(self) -> int:
        return int(self.site.levels[-1])


State = TypeVar("State", bound=Resident)


class LevelHandle(Generic[State]):
    """What the handles of both tasks have in common.

    Attributes:
        device: The device that holds the data.
    """

    def __init__(self, handle: Handle[State]) -> None:
        self._handle = handle
        self.device = handle.device

    def read(self, name: str, nodes: ArrayLike | None = None) -> NDArray[Any]:
        """One of the last pass's outputs, with a row for each of ``nodes``, by default all."""
        with self._handle.use() as state:
            if not isinstance(name, str) or name not in state.outputs:
                raise InvalidError(f"no output is named {name!r}; try {', '.join(state.outputs)}")
            state.require_current()
            rows = None if nodes is None else as_integers(nodes, "nodes", (None,), 0, state.nodes)
            return state.site.read(state.outputs[name], rows)

    def close(self) -> None:
        """Free the resident data."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
