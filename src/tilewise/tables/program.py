"""The formula that a map or a reduction evaluates at each element."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from tilewise.dtypes import DType

Op: TypeAlias = str

# Functions of float32 and float64, under the names that C, NumPy and PyTorch share, with the
# number of their arguments. Their special values are those of C99.
MATH: dict[Op, int] = {
    **dict.fromkeys(("sqrt", "cbrt", "floor", "ceil", "trunc", "rint"), 1),
    **dict.fromkeys(("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan"), 1),
    **dict.fromkeys(("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"), 1),
    **dict.fromkeys(("atan2", "hypot", "pow", "fmod", "copysign", "nextafter"), 2),
}
COMPARISONS = ("equal", "less", "less_equal")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
SHIFTS = ("bitwise_left_shift", "bitwise_right_shift")
# These only move, convert or negate values, and so are not counted as arithmetic.
_FREE = ("input", "scalar", "zero", "constant", "cast", "neg", "conj", "real", "imag", "complex")
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_LONGEST_TEXT = 600


class Instruction(NamedTuple):
    """One step of a map's or a reduction's formula, which is computed as NumPy would.

    The manual's page on writing a back end lists the operations. Both arguments of a binary
    operation have one type. Only ``input``, ``zero`` and ``cast`` meet the 16-bit floats.

    Attributes:
        op: The name of the operation.
        dtype: The type of its value.
        args: The positions of earlier instructions. For ``input`` and ``scalar`` it holds the
            operand's number instead, and for ``constant`` a Python number that is neither complex
            nor NaN.
    """

    op: Op
    dtype: DType
    args: tuple[Any, ...] = ()


# The last instruction is the result, and has the output's type.
Program: TypeAlias = tuple[Instruction, ...]


def copy_program(source: DType, target: DType) -> Program:
    """The program that copies its one input, converting it if the types differ."""
    load = Instruction("input", source, (0,))
    return (load,) if source == target else (load, Instruction("cast", target, (0,)))


def slot_types(program: Program, op: Literal["input", "scalar"]) -> tuple[DType, ...]:
    """The types of a program's inputs or scalars, by number."""
    types = {step.args[0]: step.dtype for step in program if step.op == op}
    return tuple(types[slot] for slot in range(len(types)))


def program_text(program: Program, inputs: Sequence[str]) -> str:
    """As a formula in which scalars are ``c``, or as a count if that would be too long to read."""
    values: list[str] = []
    for op, dtype, args in program:
        if op in ("input", "scalar", "zero", "constant"):
            text = inputs[args[0]] if op == "input" else "c" if op == "scalar" else f"{sum(args):g}"
        elif op in _SYMBOLS:
            text = f"({values[args[0]]} {_SYMBOLS[op]} {values[args[1]]})"
        else:
            text = f"{dtype if op == 'cast' else op}({', '.join(_bare(values[n]) for n in args)})"
        if len(text) > _LONGEST_TEXT:
            return f"{operation_count(program)} operations on {', '.join(inputs) or 'numbers'}"
        values.append(text)
    return _bare(values[-1])


def _bare(text: str) -> str:
    return text[1:-1] if text.startswith("(") else text


def operation_count(program: Program) -> int:
    """Arithmetic operations for each element."""
    return sum(step.op not in _FREE for step in program)
