"""The grammar of ``numpy.einsum``, translated into a form."""

import operator
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice
from string import ascii_letters
from typing import Any, TypeAlias

from tilewise.errors import InvalidError, TooLargeError, brief
from tilewise.notation.form import (
    BROADCAST,
    MAX_OPERANDS,
    PRIME,
    Form,
    Names,
    check_length,
    is_name,
)
from tilewise.structure.axis import MAX_RANK

_ELLIPSIS = "..."
_LETTER = re.compile(f"(?s).{PRIME}*")
# The names of integer labels and of the axes under an ellipsis, and what they become.
_RESERVED = re.compile(r"_*[i_]\d+")
# The labels of each operand, and those of the output if it is explicit.
Subscripts: TypeAlias = tuple[tuple[Names, ...], Names | None]


def split_arguments(arguments: Sequence[Any]) -> tuple[Subscripts, Sequence[Any]]:
    """The subscripts and the operands, from either of NumPy's calling conventions."""
    if not arguments:
        raise InvalidError("einsum needs subscripts and at least one operand")
    first = arguments[0]
    _check_operands(len(arguments) - 1 if isinstance(first, str | bytes) else len(arguments) // 2)
    if isinstance(first, str):
        return _parse_text(first), arguments[1:]
    if isinstance(first, bytes):
        return _parse_text(first.decode("latin-1")), arguments[1:]
    if len(arguments) == 1:
        raise InvalidError("einsum needs a subscript string, or a list of labels for each operand")
    output = _parse_sublist(arguments[-1]) if len(arguments) % 2 else None
    return (tuple(map(_parse_sublist, arguments[1::2])), output), arguments[:-1:2]


@lru_cache(maxsize=4096)
def einsum_form(subscripts: Subscripts, shapes: tuple[tuple[int, ...], ...]) -> tuple[Form, Names]:
    """The form for operands of these shapes, and the output's names."""
    terms, output = subscripts
    if len(terms) != len(shapes):
        raise InvalidError(f"the subscripts name {len(terms)} operands, but {len(shapes)} came")
    spans = [_ellipsis_span(n, *pair) for n, pair in enumerate(zip(terms, shapes, strict=True))]
    hidden = tuple(f"_{n}" for n in range(max(spans)))
    inputs = [
        _expand(t, hidden[len(hidden) - span :]) for t, span in zip(terms, spans, strict=True)
    ]
    uses = Counter(name for names in inputs for name in names)

    if output is None:
        lone = (name for name, count in uses.items() if count == 1 and name not in hidden)
        # Integer labels sort by value, letters by their codes, and a primed one after its own.
        output = (_ELLIPSIS, *sorted(lone, key=lambda name: (len(name.rstrip(PRIME)), name)))
    elif hidden and _ELLIPSIS not in output:
        raise InvalidError('the operands have axes under "...", so the output needs "..." too')
    output = _expand(output, hidden)
    for name in output:
        if name not in uses:
            raise InvalidError(f'output index "{name}" is in no operand')

    long = {
        name
        for names, shape in zip(inputs, shapes, strict=True)
        for name, extent in zip(names, shape, strict=True)
        if extent != 1
    }
    operands = tuple(_operand(*pair, long) for pair in zip(inputs, shapes, strict=True))
    return Form("einsum", operands, tuple(name for name in uses if name not in output)), output


def _operand(names: Names, shape: tuple[int, ...], long: set[str]) -> Form:
    # A diagonal is never broadcast against itself: unequal extents there stay, to be refused.
    own = {name for name, extent in zip(names, shape, strict=True) if extent != 1}
    stretched = long.intersection(names) - own
    return Form("operand", (), tuple(BROADCAST if name in stretched else name for name in names))


def _ellipsis_span(number: int, labels: Names, shape: tuple[int, ...]) -> int:
    named = len(labels) - (_ELLIPSIS in labels)
    if named > len(shape) or (named < len(shape) and _ELLIPSIS not in labels):
        raise InvalidError(f"operand {number + 1} has shape {shape}, but {named} subscripts")
    return len(shape) - named


def _expand(labels: Names, hidden: Names) -> Names:
    return tuple(name for label in labels for name in (hidden if label == _ELLIPSIS else (label,)))


@lru_cache(maxsize=4096)
def _parse_text(text: str) -> Subscripts:
    check_length(text)
    _check_operands(text.count(",") + 1)
    inputs, arrow, output = text.partition("->")
    terms = tuple(_parse_term(term, text) for term in inputs.split(","))
    return terms, _parse_term(output, text) if arrow else None


def _parse_term(term: str, text: str) -> Names:
    before, ellipsis, after = (part.replace(" ", "") for part in term.partition(_ELLIPSIS))
    first, last = _LETTER.findall(before), _LETTER.findall(after)
    for label in first + last:
        if label[0] not in ascii_letters:
            raise InvalidError(
                f"{label[0]!r} cannot stand there in the subscripts {brief(text)}: each operand "
                'and the output take letters, perhaps with primes, and at most one "..."'
            )
    _check_labels(len(first) + len(last))
    return (*first, *([ellipsis] if ellipsis else []), *last)


def _parse_sublist(labels: Any) -> Names:
    try:
        names = tuple(map(_name_of, islice(labels, MAX_RANK + 2)))
    except (TypeError, ValueError):
        names = None
    if names is None or (isinstance(labels, str) and labels) or names.count(_ELLIPSIS) > 1:
        raise InvalidError(
            "labels must be a list of names or of integers from 0 to 2**63 - 1, with at most one "
            f"..., not {brief(labels)}"
        )
    _check_labels(len(names) - (_ELLIPSIS in names))
    return names


def _name_of(label: Any) -> str:
    """Label 3 becomes the index ``i3``, so a name that could be taken for one gets a prefix."""
    if label is Ellipsis:
        return _ELLIPSIS
    if isinstance(label, str) and is_name(label):
        return f"_{label}" if _RESERVED.fullmatch(label) else str(label)
    if not 0 <= (number := operator.index(label)) < 2**63:
        raise ValueError(number)
    return f"i{number}"


def _check_operands(count: int) -> None:
    if count > MAX_OPERANDS:
        raise TooLargeError(f"einsum takes at most {MAX_OPERANDS:,} operands, not {count:,}")


def _check_labels(count: int) -> None:
    if count > MAX_RANK:
        raise InvalidError(f"an operand or the output has more than {MAX_RANK} subscripts")
