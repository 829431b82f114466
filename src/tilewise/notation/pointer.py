"""A statement as text, and errors that show it with carets under the indices at fault."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from tilewise.errors import InvalidError
from tilewise.notation.form import BROADCAST, INNER, SYMMETRISERS, Form, Names

# The target's place beside those of the operands, which count from 0.
TARGET = -1
_WIDTH = 96
_PREFIXES = {"neg": "-", "minus": "- ", "inverse": "/ "}
_BETWEEN = {"sum": "+", "product": "*", "einsum": "*"}
_METHODS = {"total": "sum", "cast": "astype"}


@lru_cache(maxsize=1024)
def formula(form: Form, left: Names | None = None) -> str:
    """As in ``result["i,j"] = x1["i,k"] * x2["k,j"]``; without ``left``, the right side alone."""
    writer = _Writer(lambda place, name: False)
    writer.statement(form, left)
    return "".join(writer.text)


def pointing(
    message: str, form: Form, left: Names | None, at_fault: Callable[[int, str], bool]
) -> InvalidError:
    """``at_fault(place, name)`` is asked about each index; an operand with none has ``""``."""
    writer = _Writer(at_fault)
    writer.statement(form, left)
    lines = "".join(writer.text), "".join(writer.carets)
    start = max(0, min(lines[1].find("^") - _WIDTH // 3, len(lines[0]) - _WIDTH))
    text, carets = (line[start : start + _WIDTH] for line in lines)
    head, tail = "… " * (start > 0), " …" * (start + _WIDTH < len(lines[0]))
    error = InvalidError(message)
    error.add_note(f"    {head}{text}{tail}\n    {' ' * len(head)}{carets}".rstrip())
    return error


@dataclass
class _Writer:
    """Operands are called ``x1``, ``x2``, … and numbers ``c``, as in ``explain``."""

    at_fault: Callable[[int, str], bool]
    text: list[str] = field(default_factory=list)
    carets: list[str] = field(default_factory=list)
    operands: int = 0

    def write(self, text: str, marked: bool = False) -> None:
        self.text.append(text)
        self.carets.append(("^" if marked else " ") * len(text))

    def statement(self, form: Form, left: Names | None) -> None:
        if left is not None and form.kind != "reduce":
            self.indexed("result", TARGET, left)
            self.write(" = ")
        self.form(form)

    def indexed(self, label: str, place: int, names: Names) -> None:
        self.write(label, not names and self.at_fault(place, ""))
        self.write('["')
        for position, name in enumerate(names):
            self.write("," * (position > 0 and INNER not in names[position - 1 : position + 1]))
            self.write("1" if name == BROADCAST else name, self.at_fault(place, name))
        self.write('"]')

    def form(self, form: Form, bracketed: tuple[str, ...] = ()) -> None:
        kind, parts, names, *_ = form
        self.write("(" * (kind in bracketed))
        if kind == "operand":
            self.operands += 1
            self.indexed(f"x{self.operands}", self.operands - 1, names)
        elif kind in ("scalar", "literal"):
            self.write(str(names[0]) if names else "c")
        elif kind in _BETWEEN:
            for position, part in enumerate(parts):
                joint = " " if part.kind in ("minus", "inverse") else f" {_BETWEEN[kind]} "
                self.write(joint * (position > 0))
                self.form(part, ("sum",))
        elif kind in _PREFIXES:
            self.write(_PREFIXES[kind])
            self.form(parts[0], tuple(_BETWEEN) if kind == "inverse" else ("sum",))
        elif kind == "function":
            self._call(names[0], parts)
        elif kind == "astype" or (kind == "reduce" and parts[0].kind == "dot"):
            self.form(parts[0])
        else:
            self.form(parts[0], (*_BETWEEN, "neg"))
            if kind == "reduce":
                self._call(f".{names[0]}", ())
            elif kind in SYMMETRISERS:
                groups = (f'"{"".join(text.split())}"' for text in names)
                self.write(f".{kind}({', '.join(groups)})")
            else:
                self._call(f".{_METHODS.get(kind, kind)}", parts[1:], names)
        self.write(")" * (kind in bracketed))

    def _call(self, name: str, parts: tuple[Form, ...], names: Names = ()) -> None:
        self.write(f'{name}("{",".join(names)}"' if names else f"{name}(")
        for position, part in enumerate(parts):
            self.write(", " * (position > 0))
            self.form(part)
        self.write(")")
