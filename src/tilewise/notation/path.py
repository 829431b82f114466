"""The order of an einsum's products, as users give it in ``optimize=``."""

import operator
from typing import Any

import numpy as np

from tilewise.errors import InvalidError, brief


def given_path(optimize: Any, operands: int) -> tuple[tuple[int, ...], ...]:
    """The positions that each step takes. There are no steps if the choice is the library's."""
    steps = optimize.get_path() if hasattr(optimize, "get_path") else optimize
    if steps is None or isinstance(steps, bool | np.bool_ | str):
        return ()
    if not isinstance(steps, list | tuple):
        raise InvalidError(
            "optimize is True, False, the name of a search, a list of steps or a tree of "
            f"cotengra's, not {brief(optimize)}"
        )
    if steps and isinstance(steps[0], str):
        if steps[0] != "einsum_path":
            return ()  # NumPy's pair of a search and its memory
        steps = steps[1:]
    path, left = [], operands
    for number, step in enumerate(steps, 1):
        try:
            positions = tuple(map(operator.index, step[: left + 1]))
        except (TypeError, LookupError):
            positions = ()
        if not positions or len({n for n in positions if 0 <= n < left}) < len(positions):
            raise InvalidError(
                f"step {number} of the path must list different positions from 0 to {left - 1}, "
                f"not {brief(step)}"
            )
        left -= len(positions) - 1
        path.append(positions)
    if left > 1:
        raise InvalidError(f"the path leaves {left} operands, where it must leave one")
    return tuple(path) if len(path) > 1 and operands > 2 else ()
