"""Abelian charges: rows of integers, each column counted modulo its factor's order."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewise.errors import InvalidError, brief
from tilewise.structure.rows import Ints

# The order of each factor of a group; 0 stands for U(1).
Moduli: TypeAlias = tuple[int, ...]
Charge: TypeAlias = int | tuple[int, ...]

# Far above any physical charge, and sums over all the axes of an array cannot overflow.
MAX_CHARGE = 2**48

_FACTOR = re.compile(r"U\(?1\)?|Z_?([1-9][0-9]{0,11})")


class Graded(tuple[int, ...]):
    """Moduli with a flag for each factor whose charge counts fermions."""

    flags: tuple[bool, ...]

    def __eq__(self, other: object) -> bool:
        return type(other) is Graded and self.flags == other.flags and (*self,) == (*other,)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, *self.flags))


def graded(moduli: Moduli, fermionic: Any) -> Moduli:
    flags = tuple(fermionic) if np.iterable(fermionic) else (fermionic,)
    if not all(isinstance(flag, int | np.bool_) and flag in (0, 1) for flag in flags):
        raise InvalidError(f"fermionic is True, False or a tuple of them, not {brief(fermionic)}")
    if not any(flags):
        return moduli
    if not moduli:
        raise InvalidError("a fermionic axis needs a charge for each tile")
    if len(flags) != len(moduli):
        raise InvalidError(
            f"fermionic takes a flag for each of the {len(moduli)} factors of "
            f"{group_name(moduli)}, to say which charges count fermions"
        )
    if any(flag and order % 2 for flag, order in zip(flags, moduli, strict=True)):
        raise InvalidError(f"a charge of {group_name(moduli)} is neither even nor odd")
    result = Graded(moduli)
    result.flags = tuple(map(bool, flags))
    return result


def parities(rows: Ints, moduli: Moduli) -> Ints:
    """1 for each charge of an odd number of fermions, and 0 for the others."""
    flags = moduli.flags if isinstance(moduli, Graded) else (False,) * len(moduli)
    odd: Ints = rows[..., np.array(flags, bool)].sum(axis=-1) % 2
    return odd


def as_moduli(group: Any) -> Moduli:
    factors = re.split("[X×*]", group.upper()) if isinstance(group, str) else [""]
    matches = [_FACTOR.fullmatch(factor.strip()) for factor in factors]
    if not all(matches):
        raise InvalidError(f'a group is "U1", "Z2", "Z3"… or a product, as "U1xZ2"; not {group!r}')
    return tuple(int(match[1] or 0) for match in matches if match)


def group_name(moduli: Moduli) -> str:
    return "x".join(f"Z{order}" if order else "U1" for order in moduli)


def described(moduli: Moduli) -> str:
    """The group's name, for a message."""
    return "fermionic " * isinstance(moduli, Graded) + group_name(moduli)


def as_charges(charges: Any, group: Any, count: int) -> tuple[Moduli, Ints]:
    """Check ``count`` charges of a group, and give them as reduced rows."""
    if charges is None:
        if group is not None:
            raise InvalidError("an axis with a group needs a charge for each tile")
        return (), np.zeros((count, 0), np.int64)
    rows = integer_rows(charges)
    if len(rows) != count:
        raise InvalidError(f"an axis of {count} tiles needs {count} charges, not {len(rows)}")
    moduli = (0,) * max(1, rows.shape[1]) if group is None else as_moduli(group)
    if count and rows.shape[1] != len(moduli):
        raise InvalidError(
            f"a charge of {group_name(moduli)} has {len(moduli)} parts, not {rows.shape[1]}"
        )
    return moduli, reduced(rows.reshape(count, len(moduli)), moduli)


def integer_rows(charges: Any) -> Ints:
    try:
        rows = np.asarray(charges if isinstance(charges, np.ndarray) else list(charges))
    except (TypeError, ValueError):
        rows = np.array(None)
    if rows.ndim not in (1, 2) or (rows.size and rows.dtype.kind not in "iu"):
        raise InvalidError(
            f"a charge is an integer or a tuple of them (double half-integer spins): {charges!r}"
        )
    if rows.size and not -MAX_CHARGE <= int(rows.min()) <= int(rows.max()) <= MAX_CHARGE:
        raise InvalidError(f"a charge can be at most {MAX_CHARGE:,} in size")
    return (rows[:, None] if rows.ndim == 1 else rows).astype(np.int64)


def reduced(rows: Ints, moduli: Moduli) -> Ints:
    """The same charges, with those of each Zn from 0 to n − 1."""
    if not any(moduli):
        return rows.copy()
    orders = np.array(moduli, np.int64)
    return np.where(orders > 0, rows % np.maximum(orders, 1), rows)


def as_public(row: Sequence[int]) -> Charge:
    return row[0] if len(row) == 1 else tuple(row)
