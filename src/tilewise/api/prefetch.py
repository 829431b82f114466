"""Moving an array in unified memory to where it is about to be used."""

from tilewise.arrays.array import Array
from tilewise.compute.queues import has_queues
from tilewise.errors import InvalidError


def prefetch(array: Array, to: str) -> None:
    """Queue the move of an array's pages between the host and its GPU. Its values stay the same.

    Args:
        array: An array that was made on a GPU under the option ``memory="unified"``.
        to: ``"host"`` or ``"device"``.

    Examples:
        >>> with tw.options(memory="unified"):
        ...     A = tw.ones(4, device="cuda")
        >>> tw.prefetch(A, "host")
    """
    if not isinstance(to, str) or to not in ("host", "device"):
        raise InvalidError(f'an array is prefetched to "host" or "device", not to {to!r}')
    if not isinstance(array, Array):
        raise InvalidError(f"prefetch takes a tilewise array, not a {type(array).__name__}")
    tensor = array._contents()
    if not has_queues(tensor.backend) or tensor.backend.host_view(tensor.buffer) is None:
        raise InvalidError('only an array made on a GPU under memory="unified" can be prefetched')
    tensor.backend.prefetch(tensor.buffer, to_host=to == "host")
