"""Decisions that all ranks must share, although their processors may round differently."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import tilewise as tw

if TYPE_CHECKING:
    from tilewise.comm.communicator import Communicator

_Value = TypeVar("_Value")


def ranks_of(array: tw.Array) -> "Communicator | None":
    """The ranks over which an array is spread; None if it belongs to one process."""
    spread = array._held().spread
    return None if spread is None else spread.comm


def decided(arrays: Any, function: Callable[..., _Value], *arguments: Any) -> _Value:
    """Call a function on the first rank alone, and send its result to the other ranks.

    LAPACK rounds differently on different processors. So whatever the host computes and then uses
    in a statement or a branch, such as weights, pivots or a test of convergence, should go through
    this function.

    Args:
        arrays: An array or a sequence of arrays, whose ranks share the decision. If none is
            distributed, the function is simply called.
        function: It must not use distributed arrays, and its result must be fit to pickle. If it
            raises an error, all ranks do.
        *arguments: The function's arguments.

    Examples:
        >>> A = tw.eye(3)
        >>> tw.solvers.decided(A, np.linalg.eigvalsh, A.to_numpy()).tolist()
        [1.0, 1.0, 1.0]
    """
    listed = (arrays,) if isinstance(arrays, tw.Array) else arrays
    comm = next(filter(None, map(ranks_of, listed)), None)
    if comm is None:
        return function(*arguments)
    subject = "a decision of the first rank"
    with comm.together(subject):
        value = None if comm.rank else function(*arguments)
    return cast(_Value, comm.gather(value, subject)[0])
