"""Emits a table's program on vectors, with NumPy's arithmetic."""

from collections.abc import Sequence
from math import inf

from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.libm import call_math
from tilewise.compute.cpu.native.numbers import Number, cast, decode, stored_type
from tilewise.compute.cpu.native.values import BIT, Value
from tilewise.dtypes import BOOL, DType, real_type
from tilewise.tables import Program
from tilewise.tables.program import MATH, slot_types

# LLVM's instruction for signed integers, for unsigned ones and booleans, and for floats.
_INSTRUCTIONS = {
    "equal": ("icmp eq", "icmp eq", "fcmp oeq"),
    "less": ("icmp slt", "icmp ult", "fcmp olt"),
    "less_equal": ("icmp sle", "icmp ule", "fcmp ole"),
    "bitwise_and": ("and", "and", ""),
    "bitwise_or": ("or", "or", ""),
    "bitwise_xor": ("xor", "xor", ""),
    "bitwise_left_shift": ("shl", "shl", ""),
    "bitwise_right_shift": ("ashr", "lshr", ""),
    "quotient": ("sdiv", "", ""),
}


def operand_types(program: Program) -> tuple[DType, ...]:
    """Of the output, and then of each input."""
    return (program[-1].dtype, *slot_types(program, "input"))


def lanes_for(machine: Machine, program: Program) -> int:
    """Elements to take at a time, so that the widest value fills a register."""
    return machine.vector_bytes // max(real_type(step.dtype).itemsize for step in program)


def load_scalars(addresses: Sequence[Value], types: Sequence[DType]) -> list[Number]:
    return [
        decode(address.load(stored_type(dtype, 1)), dtype)
        for address, dtype in zip(addresses, types, strict=True)
    ]


def evaluate(
    code: Function, program: Program, inputs: Sequence[Value], scalars: Sequence[Number], lanes: int
) -> Number:
    """The program's result, from inputs as they are stored and scalars of one lane."""
    values: list[Number] = []
    for op, dtype, args in program:
        if op == "input":
            value = decode(inputs[args[0]], dtype)
        elif op == "scalar":
            value = tuple(part.shuffle([0] * lanes) for part in scalars[args[0]])
        elif op in ("zero", "constant"):
            value = decode(code.constant(args[0] if args else 0, stored_type(dtype, lanes)), dtype)
        elif op == "cast":
            value = cast(values[args[0]], program[args[0]].dtype, dtype)
        else:
            value = _operate(code, op, [values[arg] for arg in args], program[args[0]].dtype)
        values.append(value)
    return values[-1]


def _operate(code: Function, op: str, args: Sequence[Number], dtype: DType) -> Number:
    """``dtype`` is that of the first argument."""
    firsts = [arg[0] for arg in args]
    if op in _INSTRUCTIONS:
        signed, unsigned, floating = _INSTRUCTIONS[op]
        return (firsts[0].binary(signed if dtype.kind == "i" else unsigned, floating, firsts[1]),)
    if op == "pow" and dtype.kind == "i":
        return (_integer_power(code, *firsts),)
    if op in MATH:
        return (call_math(op, *firsts),)
    if op == "where":
        return tuple(map(firsts[0].select, args[1], args[2]))
    if op == "complex":
        return tuple(firsts)
    return _unary(op, args[0], dtype) if len(args) == 1 else combine(op, args[0], args[1], dtype)


def _integer_power(code: Function, base: Value, exponent: Value) -> Value:
    """By repeated squaring, until the exponent of every lane is used up."""
    result, square, rest = (code.variable(value) for value in (base.like(1), base, exponent))

    def some_left() -> Value:
        left = rest.differs(0)
        return code.intrinsic(f"vector.reduce.or.{left.type.suffix}", BIT, left)

    with code.while_(some_left):
        result.set((rest & 1).differs(0).select(result * square, result))
        square.set(square * square)
        rest.set(rest >> 1)
    return result.get()


def combine(op: str, x: Number, y: Number, dtype: DType) -> Number:
    """One of add, sub, mul, div, min and max; the last two keep a NaN."""
    if dtype == BOOL:
        return (x[0] | y[0] if op in ("add", "max") else x[0] & y[0],)
    if op in ("add", "sub"):
        return tuple(p + q if op == "add" else p - q for p, q in zip(x, y, strict=True))
    if dtype.kind == "c":
        (a, b), (c, d) = x, y
        return (a * c - b * d, a * d + b * c) if op == "mul" else _divide(a, b, c, d)
    (p,), (q,) = x, y
    if op in ("mul", "div"):
        return (p * q if op == "mul" else p / q,)
    if dtype.kind in "iu":
        return (p.apply(("s" if dtype.kind == "i" else "u") + op, q),)
    return (((q < p if op == "min" else q > p) | q.differs(q)).select(q, p),)


def _unary(op: str, x: Number, dtype: DType) -> Number:
    if op == "neg":
        return tuple(-part for part in x)
    if op == "conj":
        return (x[0], *(-part for part in x[1:]))
    if op in ("real", "imag"):
        return (x[op == "imag"],)
    if op == "abs2":
        return (x[0] * x[0] + x[1] * x[1] if dtype.kind == "c" else x[0] * x[0],)
    if dtype.kind == "c":
        return (_hypot(*x),)
    if dtype.kind == "i":
        return ((x[0] < 0).select(-x[0], x[0]),)
    return (x[0].apply("fabs"),) if dtype.kind == "f" else x


def _hypot(a: Value, b: Value) -> Value:
    a, b = a.apply("fabs"), b.apply("fabs")
    large, small = (a > b).select(a, b), (a > b).select(b, a)
    ratio = small / large
    length = large * (ratio * ratio + 1).apply("sqrt")
    length = (a + b).equals(0).select(a, length)
    return (a.equals(inf) | b.equals(inf)).select(a.like(inf), length)


def _divide(a: Value, b: Value, c: Value, d: Value) -> Number:
    """(a + bi) / (c + di) by Smith's method, which squares nothing and so does not overflow."""
    wide = c.apply("fabs") >= d.apply("fabs")
    large, small = wide.select(c, d), wide.select(d, c)
    ratio = small / large
    scale = c.like(1) / (large + small * ratio)
    real = wide.select(a + b * ratio, a * ratio + b) * scale
    imaginary = wide.select(b - a * ratio, b * ratio - a) * scale
    by_zero = c.equals(0) & d.equals(0)
    return by_zero.select(a * inf, real), by_zero.select(b * inf, imaginary)
