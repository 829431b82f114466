"""What a user asks of a calculation, checked."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tilewise.chem import wick
from tilewise.chem.iteration import Scheme
from tilewise.chem.manifolds import KINDS
from tilewise.errors import InvalidError


@dataclass(frozen=True)
class Request:
    """What is wanted beyond the energy of CCSD."""

    triples: bool = False
    roots: int = 0
    kind: str = "singlet"  # of the roots
    density: bool = False
    frequencies: tuple[float, ...] = ()
    method: wick.Method | None = None  # unless it is CCSD, whose equations are written out


def request_of(
    method: object, triples: object, roots: object, states: object, density: object, omegas: object
) -> Request:
    frequencies = real_numbers("frequencies", omegas)
    request = Request(
        flag("triples", triples),
        whole_number("roots", roots, 0),
        kind_of_states(states),
        flag("density", density) or bool(frequencies),
        frequencies,
    )
    if isinstance(method, str) and method.lower() in ("ccsd", "ccsd(t)"):
        return replace(request, triples=request.triples or method.lower() != "ccsd")
    if not isinstance(method, str | wick.Method):
        raise InvalidError(f"method is a name such as 'ccsdt' or a wick.Method, not {method!r}")
    method = wick.method(method) if isinstance(method, str) else method
    if request.triples or request.roots or request.density:
        raise InvalidError(f"(T), roots and densities are for CCSD, and {method.name} has none")
    return Request(method=method)


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def positive(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InvalidError(f"{name} must be a positive number, not {value!r}")
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise InvalidError(f"{name} is True or False, not {value!r}")
    return bool(value)


def kind_of_states(given: object) -> str:
    if not isinstance(given, str) or given not in KINDS:
        raise InvalidError(f"states is one of {', '.join(map(repr, KINDS))}, not {given!r}")
    return given


def real_numbers(name: str, given: Any) -> tuple[float, ...]:
    values = list(given) if np.iterable(given) else [given]
    if not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in values):
        raise InvalidError(f"{name} must be finite real numbers, not {given!r}")
    return tuple(map(float, values))


def as_lists(given: Any, depth: int = 2) -> Any:
    """Nested iterables as lists, which ranks can compare; anything else stays, to be refused."""
    if not depth or isinstance(given, str) or not np.iterable(given):
        return given
    return [as_lists(item, depth - 1) for item in given]


def scheme_of(level_shift: object, damping: object, diis_size: object) -> Scheme:
    if not isinstance(damping, numbers.Real) or not 0 <= float(damping) < 1:
        raise InvalidError(f"damping must be at least 0 and under 1, not {damping!r}")
    shift = 0.0 if level_shift == 0 else positive("level_shift", level_shift)
    return Scheme(shift, float(damping), whole_number("diis_size", diis_size, 1))
