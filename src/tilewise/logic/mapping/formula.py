"""The Boolean formulas of genlib's gates."""

import operator
import re
from collections.abc import Mapping

from tilewise import InvalidError
from tilewise.text import quoted

TRUE = (1 << 64) - 1
_CONSTANTS = {"CONST0": 0, "CONST1": TRUE, "0": 0, "1": TRUE}
_SYMBOLS = "!~'*&+|^()="
_TOKEN = re.compile(rf"[{_SYMBOLS}]|[^\s{_SYMBOLS}]+")
# With how tightly each binds. Operands that stand side by side are a conjunction too.
_BINARY = {
    **dict.fromkeys("+|", (1, operator.or_)),
    "^": (2, operator.xor),
    **dict.fromkeys("*&", (3, operator.and_)),
}


def variables_of(formula: str) -> list[str]:
    """In the order in which they first appear."""
    names = dict.fromkeys(_TOKEN.findall(formula))
    return [name for name in names if name not in _SYMBOLS and name not in _CONSTANTS]


def truth_table(formula: str, variables: Mapping[str, int]) -> int:
    """The formula's value, with each variable standing for its truth table."""
    values: list[int] = []
    waiting: list[str] = []  # brackets, and operators whose right side is still being read

    def apply_down_to(binding: int) -> None:
        while waiting and waiting[-1] != "(" and _BINARY.get(waiting[-1], (4,))[0] >= binding:
            symbol, right = waiting.pop(), values.pop()
            values.append(_BINARY[symbol][1](values.pop(), right) if symbol in _BINARY else ~right)

    complete = False  # an operand has just ended
    for token in ["(", *_TOKEN.findall(formula), ")"]:
        follows = token in _BINARY or token in ")'"
        if token == "=" or (follows and not complete) or (complete and not waiting):
            break
        if complete and token not in ")'":
            symbol = token if follows else "*"
            apply_down_to(_BINARY[symbol][0])
            waiting.append(symbol)
        if token == ")":
            apply_down_to(0)
            waiting.pop()
        elif token == "'":
            values[-1] = ~values[-1]
        elif token in "(!~":
            waiting.append(token)
        elif not follows:
            values.append(_CONSTANTS[token] if token in _CONSTANTS else variables[token])
        complete = token not in _BINARY and token not in "(!~"
    else:
        if not waiting:
            return values[0] & TRUE
    raise InvalidError(f"the formula {quoted(formula.strip())} is malformed")
