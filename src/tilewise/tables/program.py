"""The formula that a map or a reduction evaluates at each element."""

from typing import Literal, NamedTuple, TypeAlias

from tilewise.dtypes import DType

Op: TypeAlias = Literal[
    "input", "scalar", "zero", "cast", "neg", "conj", "abs", "abs2", "add", "sub", "mul", "div"
]


class Instruction(NamedTuple):
    """One value of type ``dtype``, computed as NumPy would.

    ======================  ===================================================================
    ``input``, ``scalar``   the input or the scalar whose number is ``args[0]``
    ``zero``                0
    ``cast``                ``astype``: to bool is ``!= 0``; complex to real keeps the real part
    ``neg``, ``conj``       of a number, and of a complex number
    ``abs``, ``abs2``       ``|x|`` without overflow, and ``|x|²``; real for complex ``x``
    ``add``, ``mul``        integers wrap round; on booleans they are *or* and *and*
    ``sub``, ``div``        of numbers, and of floats or complex numbers
    ======================  ===================================================================

    In the other rows ``args`` are positions of earlier instructions. Both arguments of a binary
    operation have its type. Only ``input``, ``zero`` and ``cast`` meet the 16-bit float types.
    """

    op: Op
    dtype: DType
    args: tuple[int, ...] = ()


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


def operation_count(program: Program) -> int:
    """Arithmetic operations for each element."""
    return sum(step.op in ("add", "sub", "mul", "div", "abs", "abs2") for step in program)
