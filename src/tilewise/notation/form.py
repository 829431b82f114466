"""The form of an expression: its structure and index names, without its arrays and scalars.

Operands and scalars are numbered by their place, left to right, so a form can key a cached plan.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from tilewise.errors import InvalidError, TooLargeError, brief

Names: TypeAlias = tuple[str, ...]
# Indices as users give them: names between commas, or a list of names.
Labels: TypeAlias = str | Sequence[str]
Kind: TypeAlias = Literal[
    "operand",  # names label its axes
    "scalar",
    "sum",  # of its parts
    "minus",  # a part of a sum that is subtracted
    "product",  # of its parts
    "inverse",  # a part of a product that divides
    "neg",
    "conj",
    "total",  # an explicit sum over names
    "prod",  # this and the next two reduce their part over names, as "total" does
    "min",
    "max",
    "function",  # of its parts: its name, then the types in which it is 0 if all its tensors are
    "literal",  # a scalar whose value, the one name, is part of the plan
    "cast",  # its part, converted to the type that it names
    "einsum",  # the product of its parts, summed over names and no others
    "keep",  # names are held free
    "mask",  # the first part where the second, an operand, stores tiles
    "astype",  # its part, cast to the target's type whatever is lost
    "symmetrize",  # its part, over the group that each name spells, as "a/b,c"
    "antisymmetrize",
    "dot",  # of two parts with the same free names
    "reduce",  # over all free names; the one name is the reduction's
]

# The kinds whose names stand for indices of their own, unseen from outside.
BINDING = ("total", "einsum", "prod", "min", "max")

SYMMETRISERS = ("symmetrize", "antisymmetrize")
_UNIT = re.compile(r"\(([^()]*)\)|([^(),]+)")
# In einsum, the name of an axis of extent 1 that is broadcast against a longer one.
BROADCAST = ""
# Stands among the names of a nested array, between the outer ones and the inner.
INNER = ";"
# Any number of these may end a name.
PRIME = "'"

MAX_DEPTH = 64
MAX_OPERANDS = 10_000
# Of one string of indices: enough for an einsum of that many operands.
MAX_CHARACTERS = 2**20


class Form(NamedTuple):
    kind: Kind
    parts: tuple["Form", ...] = ()
    names: Names = ()
    # Python's brackets within a product, on which its type depends: after each part, how many
    # multiplications are done. Empty if they run from left to right.
    brackets: tuple[int, ...] = ()
    path: tuple[tuple[int, ...], ...] = ()  # of a whole einsum, if the user gave one


SCALAR = Form("scalar")


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise TooLargeError(f"a string of indices can have at most {MAX_CHARACTERS:,} characters")


def is_name(text: str) -> bool:
    return text.rstrip(PRIME).isidentifier()


def as_text(names: object) -> str:
    """A list of labels as the string that names the same indices, which is returned as it is."""
    if isinstance(names, str):
        return names
    if not isinstance(names, list | tuple):
        raise InvalidError(
            f'indices are names in a string or a list, as in A["i,j"], not {brief(names)}'
        )
    for label in names:
        if not isinstance(label, str) or not (is_name(label) or label == INNER):
            raise InvalidError(f"the label {brief(label)} in {brief(names)} is not an index name")
    return ",".join(names).replace(f",{INNER}", INNER).replace(f"{INNER},", INNER)


@lru_cache(maxsize=4096)
def parse_names(text: str) -> Names:
    """The names in a string such as ``"i, j"`` or ``"i,j;a,b"``."""
    check_length(text)
    if text.count(INNER) == 1:
        outer, inner = map(parse_names, text.split(INNER))
        return (*outer, INNER, *inner)
    if not text.strip():
        return ()
    names = tuple(name.strip() for name in text.split(","))
    for name in names:
        if not is_name(name):
            raise InvalidError(
                f"{brief(name)} in {brief(text)} is not an index name; "
                'write identifiers, perhaps with primes, between commas, as in "i,j,j\'"'
            )
    return names


@lru_cache(maxsize=4096)
def operand_form(text: str) -> Form:
    return Form("operand", (), parse_names(text))


def without_inner(names: Names) -> Names:
    return tuple(name for name in names if name != INNER) if INNER in names else names


@lru_cache(maxsize=1024)
def deal_of(text: str) -> tuple[tuple[Names, ...], ...]:
    """The hands of a symmetriser's group. With no stroke, each name or bracket is one."""
    check_length(text)
    hands = []
    for part in text.split("/"):
        found = [x for x in _UNIT.finditer(part) if x[0].strip()]
        if "".join(",".join(x[0] for x in found).split()) != "".join(part.split()):
            raise InvalidError(
                f'{brief(text)} is not a group of indices, as "i,j", "a/b,c" or "(i,a),(j,b)"'
            )
        hands.append(tuple(parse_names(x[2] or x[1]) for x in found))
    return tuple(hands) if hands[1:] else tuple((unit,) for unit in hands[0])


def permuted_names(form: Form) -> Names:
    """Those of a symmetriser."""
    hands = (hand for text in form.names for hand in deal_of(text))
    return tuple(name for hand in hands for unit in hand for name in unit)


def brackets_of(product: Form) -> tuple[int, ...]:
    return product.brackets or (0, *(1,) * (len(product.parts) - 1))


def operand_forms(form: Form) -> Iterator[Form]:
    """Left to right."""
    if form.kind == "operand":
        yield form
    for part in form.parts:
        yield from operand_forms(part)


def mentioned(form: Form) -> Names:
    """The names that a form uses, in order, except those bound by a sum of its own."""
    if form.kind == "operand":
        return tuple(dict.fromkeys(without_inner(form.names)))
    names = dict.fromkeys(name for part in form.parts for name in mentioned(part))
    bound = set(form.names) if form.kind in BINDING else ()
    return tuple(name for name in names if name not in bound)
