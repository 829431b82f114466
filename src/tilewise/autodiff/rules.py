"""The public functions that touch memory and have a derivative all the same."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from tilewise.api.einsum import einsum
from tilewise.arrays.array import Array
from tilewise.autodiff import factorisations

Arguments: TypeAlias = dict[str, Any]


class Rule(NamedTuple):
    # From the arguments, the results and their gradients (or None), the arguments' gradients.
    pull: Callable[[Arguments, list[Any], list[Any]], dict[str, Array]]
    # If not, it gets the tape's ``Part`` in place of each array.
    reads_values: bool = True
    applies: Callable[[Arguments], bool] = lambda _: True

    @property
    def keeps_storage(self) -> bool:
        return not self.reads_values


def _beside(gradient: Array, part: Any) -> Array:
    device = part.variable.backend.device
    return gradient if gradient.device == device else gradient.to_device(device)


def _of_copy(given: Arguments, _: list[Any], gradients: list[Any]) -> dict[str, Array]:
    name, part = next(iter(given.items()))
    return {name: _beside(gradients[0], part)}


def _of_diagonal(given: Arguments, _: list[Any], gradients: list[Any]) -> dict[str, Array]:
    vector = einsum(gradients[0], [0] * gradients[0].ndim, [0])
    return {"values": _beside(vector, given["values"])}


def _is_new(given: Arguments) -> bool:
    """Whether ``asarray`` is asked for more than the array as it is."""
    x, wishes = given["x"], ("tiles", "sparse", "distribution", "rule", "symmetries")
    changes = any(given.get(name) is not None and given[name] != () for name in wishes)
    moves = given["device"] not in (None, x.device) if isinstance(x, Array) else False
    return changes or moves or bool(given["symmetric"] or given["antisymmetric"])


_COPY = Rule(_of_copy, reads_values=False)

RULES: dict[str, Rule] = {
    "to_device": _COPY,
    "asarray": _COPY._replace(applies=_is_new),
    "diagonal_array": Rule(_of_diagonal, reads_values=False),
    **{name: Rule(pull) for name, pull in factorisations.PULLBACKS.items()},
}


# Other modules have functions of the same names.
_HOMES = ("tilewise.linalg.", "tilewise.arrays.", "tilewise.api.asarray", "tilewise.api.diagonal")


def rule_of(function: Callable[..., Any]) -> Rule | None:
    rule = RULES.get(getattr(function, "__name__", ""))
    return rule if rule and function.__module__.startswith(_HOMES) else None
