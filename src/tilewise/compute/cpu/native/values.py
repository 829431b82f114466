"""Typed LLVM values whose Python operators emit instructions, so that kernels read as formulas."""

import struct
from collections.abc import Sequence
from functools import partialmethod
from typing import NamedTuple, TypeAlias

_BITS = {"half": 16, "float": 32, "double": 64, "ptr": 64}


class Type(NamedTuple):
    scalar: str
    lanes: int = 0  # zero for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    @property
    def is_float(self) -> bool:
        return self.scalar in ("half", "float", "double")

    @property
    def bits(self) -> int:
        """Of one lane."""
        return _BITS.get(self.scalar) or int(self.scalar[1:])

    @property
    def suffix(self) -> str:
        """As it is spelled in the name of an intrinsic."""
        scalar = f"f{self.bits}" if self.is_float else self.scalar
        return f"v{self.lanes}{scalar}" if self.lanes else scalar


BIT, I32, I64, POINTER, VOID = (Type(name) for name in ("i1", "i32", "i64", "ptr", "void"))


class Code:
    """A growing list of instructions."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}

    def emit(self, type: Type, text: str) -> "Value":
        name = f"%v{len(self.lines)}"
        self.lines.append(text if type == VOID else f"{name} = {text}")
        return Value(self, type, name)

    def constant(self, number: "Operand", type: Type = I64) -> "Value":
        """A number in every lane; a value is passed through."""
        if isinstance(number, Value):
            return number
        if type.lanes:
            return self.vector([number] * type.lanes, type.scalar)
        return Value(self, type, _literal(number, type))

    def vector(self, numbers: Sequence[float], scalar: str) -> "Value":
        lanes = ", ".join(f"{scalar} {_literal(number, Type(scalar))}" for number in numbers)
        return Value(self, Type(scalar, len(numbers)), f"<{lanes}>")

    def intrinsic(self, name: str, returns: Type, *args: "Value") -> "Value":
        types = ", ".join(str(arg.type) for arg in args)
        self.declarations[f"declare {returns} @llvm.{name}({types})"] = None
        return self.emit(returns, f"call {returns} @llvm.{name}({', '.join(map(str, args))})")


def _literal(number: float, type: Type) -> str:
    return "0x" + struct.pack(">d", number).hex() if type.is_float else str(int(number))


class Value:
    """Integers are signed, comparisons of floats are ordered, and pointers count bytes."""

    def __init__(self, code: Code, type: Type, name: str) -> None:
        self.code, self.type, self._name = code, type, name

    @property
    def name(self) -> str:
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the kernel runs; branch with Function.when")

    def like(self, number: "Operand") -> "Value":
        return self.code.constant(number, self.type)

    def binary(self, integer: str, floating: str, other: "Operand") -> "Value":
        operation = floating if self.type.is_float else integer
        type = Type("i1", self.type.lanes) if "cmp" in operation else self.type
        return self.code.emit(type, f"{operation} {self}, {self.like(other).name}")

    def __add__(self, other: "Operand") -> "Value":
        if self.type == POINTER:
            return self.code.emit(POINTER, f"getelementptr i8, {self}, {self.code.constant(other)}")
        return self.binary("add", "fadd", other)

    __sub__ = partialmethod(binary, "sub", "fsub")
    __mul__ = partialmethod(binary, "mul", "fmul")
    __truediv__ = partialmethod(binary, "", "fdiv")
    __floordiv__ = partialmethod(binary, "udiv", "")
    __mod__ = partialmethod(binary, "urem", "")
    __and__ = partialmethod(binary, "and", "")
    __or__ = partialmethod(binary, "or", "")
    __lshift__ = partialmethod(binary, "shl", "")
    __rshift__ = partialmethod(binary, "lshr", "")
    __lt__ = partialmethod(binary, "icmp slt", "fcmp olt")
    __le__ = partialmethod(binary, "icmp sle", "fcmp ole")
    __gt__ = partialmethod(binary, "icmp sgt", "fcmp ogt")
    __ge__ = partialmethod(binary, "icmp sge", "fcmp oge")
    equals = partialmethod(binary, "icmp eq", "fcmp oeq")
    differs = partialmethod(binary, "icmp ne", "fcmp une")

    def __neg__(self) -> "Value":
        return self.code.emit(self.type, f"fneg {self}") if self.type.is_float else self * -1

    def apply(self, intrinsic: str, *others: "Operand") -> "Value":
        """An intrinsic whose arguments and result all have this value's type."""
        name = f"{intrinsic}.{self.type.suffix}"
        return self.code.intrinsic(name, self.type, self, *map(self.like, others))

    def min(self, other: "Operand") -> "Value":
        return self.apply("smin", other)

    def opaque(self) -> "Value":
        """The same, but hidden from LLVM, which would give every derived address a register."""
        return self.code.emit(
            self.type, f'call {self.type} asm "", "=r,0"({self}) nounwind readnone'
        )

    def select(self, chosen: "Value", other: "Operand") -> "Value":
        return self.code.emit(chosen.type, f"select {self}, {chosen}, {chosen.like(other)}")

    def convert(self, operation: str, scalar: str) -> "Value":
        """A conversion of each lane, such as ``trunc`` or ``bitcast``."""
        if scalar == self.type.scalar:
            return self
        type = Type(scalar, self.type.lanes)
        return self.code.emit(type, f"{operation} {self} to {type}")

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector followed by ``other``."""
        second = f"{self.type} poison" if other is None else other
        text = f"shufflevector {self}, {second}, {self.code.vector(lanes, 'i32')}"
        return self.code.emit(Type(self.type.scalar, len(lanes)), text)

    def splat(self, lanes: int) -> "Value":
        type = Type(self.type.scalar, 1)
        one = self.code.emit(type, f"insertelement {type} poison, {self}, i32 0")
        return one.shuffle([0] * lanes)

    # The rest are operations on pointers.

    def load(self, type: Type = I64) -> "Value":
        return self.code.emit(type, f"load {type}, {self}, align 1")

    def store(self, value: "Value") -> None:
        self.code.emit(VOID, f"store {value}, {self}, align 1")

    def stream(self, value: "Value") -> None:
        """Store a whole aligned vector past the caches, so that its line need not be read first."""
        self.code.declarations["!0 = !{i32 1}"] = None
        alignment = value.type.lanes * value.type.bits // 8
        self.code.emit(VOID, f"store {value}, {self}, align {alignment}, !nontemporal !0")

    def __getitem__(self, index: "Operand") -> "Value":
        """An entry of a table of 64-bit integers."""
        return (self + index * 8).load()

    def __setitem__(self, index: "Operand", value: "Operand") -> None:
        (self + index * 8).store(self.code.constant(value))

    def prefetch(self, level: int) -> None:
        """Ask for the cache line, into the cache of the given level."""
        arguments = (self.code.constant(number, I32) for number in (0, 4 - level, 1))
        self.code.intrinsic("prefetch.p0", VOID, self, *arguments)


class Variable(Value):
    """A value that can be assigned; each use reads what it holds at that point."""

    @property
    def name(self) -> str:
        return self.code.emit(self.type, f"load {self.type}, ptr {self._name}").name

    def get(self) -> Value:
        return Value(self.code, self.type, self.name)

    def set(self, value: "Operand") -> None:
        self.code.emit(VOID, f"store {self.like(value)}, ptr {self._name}")

    def add(self, amount: "Operand") -> None:
        self.set(self + amount)


Operand: TypeAlias = Value | int | float
