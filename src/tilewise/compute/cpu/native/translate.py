"""Compiles Python functions that work on 64-bit integers alone, straight to LLVM's language.

Numba takes ten seconds for what this does in a fraction of one, and a program's very first
statement waits for it. Every value is an integer. An array is the address of its first element
divided by eight, so ``a[i]`` reads a word. ``//`` and ``%`` are for numbers that are not negative.
A ``raise`` makes every function under way return ``RAISED``.
"""

import ast
import inspect
from collections.abc import Sequence
from types import ModuleType

RAISED = -(2**63)
_SHORT = 100  # instructions, up to which a function is inlined

_ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "udiv",
    ast.Mod: "urem",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "ashr",
}
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "slt",
    ast.LtE: "sle",
    ast.Gt: "sgt",
    ast.GtE: "sge",
}


def translated(modules: Sequence[ModuleType], entry: str, name: str) -> str:
    """All the functions of these modules. Only ``entry`` is seen from outside, under ``name``."""
    nodes = [
        (node, module)
        for module in modules
        for node in ast.parse(inspect.getsource(module)).body
        if isinstance(node, ast.FunctionDef)
    ]
    raising = _raising([node for node, _ in nodes])
    return "\n".join(
        _Function(node, module, raising).text(name if node.name == entry else None)
        for node, module in nodes
    )


def _raising(functions: Sequence[ast.FunctionDef]) -> set[str]:
    """The names of those that raise, or call one that does."""
    parts = {function.name: list(ast.walk(function)) for function in functions}
    calls = {name: {n.id for n in own if isinstance(n, ast.Name)} for name, own in parts.items()}
    found = {name for name, own in parts.items() if ast.Raise in map(type, own)}
    while more := {name for name, own in calls.items() if own & found} - found:
        found |= more
    return found


class _Function:
    def __init__(self, node: ast.FunctionDef, module: ModuleType, raising: set[str]) -> None:
        self.node, self.constants, self.raising = node, vars(module), raising
        self.parameters = [parameter.arg for parameter in node.args.args]
        names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
        stored = (n.id for n in names if isinstance(n.ctx, ast.Store))
        self.variables = dict.fromkeys([*self.parameters, *stored])
        self.lines: list[str] = []
        self.loops: list[tuple[str, str]] = []  # where ``continue`` and ``break`` lead
        self.labels = 0

    def text(self, public_name: str | None) -> str:
        for parameter in self.parameters:
            self.lines.append(f"store i64 %a.{parameter}, ptr %{parameter}")
        self.block(self.node.body)
        head = f"i64 @{public_name}" if public_name else f"internal i64 @{self.node.name}"
        parameters = ", ".join(f"i64 %a.{parameter}" for parameter in self.parameters)
        slots = [f"%{variable} = alloca i64" for variable in self.variables]
        ending = ["ret i64 0", ".raised:", f"ret i64 {RAISED}", "}"]
        is_short = len(self.lines) <= _SHORT and self.node.name not in self.raising
        attributes = "nounwind alwaysinline" if is_short else "nounwind"
        return "\n".join(
            [f"define {head}({parameters}) {attributes} {{", *slots, *self.lines, *ending]
        )

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, word in zip(targets, list(map(self.value, values)), strict=True):
                    self.store(word, self.place(target))
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self.store(self.value(value), self.place(target))
            case ast.AugAssign(target, op, value):
                place, word = self.place(target), self.value(value)
                self.store(
                    self.emit(f"{_ARITHMETIC[type(op)]} i64 {self.load(place)}, {word}"), place
                )
            case ast.If(test, body, orelse):
                yes, no, after = self.label(), self.label(), self.label()
                self.branch(self.value(test), yes, no)
                self.block(body)
                self.jump(after, no)
                self.block(orelse)
                self.jump(after, after)
            case ast.While(test, body, []):
                top, inside, after = self.label(), self.label(), self.label()
                self.jump(top, top)
                self.branch(self.value(test), inside, after)
                self.loop(body, top, after)
            case ast.For(ast.Name() as target, ast.Call(ast.Name("range"), bounds), body, []):
                start, stop = ["0", *map(self.value, bounds)][-2:]
                top, inside, after, counter = self.label(), self.label(), self.label(), self.slot()
                self.store(start, counter)
                self.jump(top, top)
                self.branch(self.compare("slt", index := self.load(counter), stop), inside, after)
                self.store(index, self.place(target))
                self.store(self.emit(f"add i64 {index}, 1"), counter)
                self.loop(body, top, after)
            case ast.Continue() | ast.Break():
                self.jump(self.loops[-1][isinstance(node, ast.Break)], self.label())
            case ast.Raise():
                self.jump(".raised", self.label())
            case ast.Return(value):
                word = "0" if value is None else self.value(value)
                self.lines += [f"ret i64 {word}", f"{self.label()}:"]
            case _:
                raise SyntaxError(f"an integer kernel cannot have {ast.unparse(node)}")

    def loop(self, body: Sequence[ast.stmt], top: str, after: str) -> None:
        self.loops.append((top, after))
        self.block(body)
        self.loops.pop()
        self.jump(top, after)

    def value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return str(int(number))
            case ast.Name(name) if name not in self.variables:
                return str(int(self.constants[name]))
            case ast.Name() | ast.Subscript():
                return self.load(self.place(node))
            case ast.BinOp(left, op, right):
                return self.emit(
                    f"{_ARITHMETIC[type(op)]} i64 {self.value(left)}, {self.value(right)}"
                )
            case ast.UnaryOp(ast.USub(), operand):
                return self.emit(f"sub i64 0, {self.value(operand)}")
            case ast.UnaryOp(ast.Not(), operand):
                return self.compare("eq", self.value(operand), "0")
            case ast.Compare(left, [op], [right]):
                return self.compare(_COMPARISONS[type(op)], self.value(left), self.value(right))
            case ast.IfExp(test, body, orelse):
                return self.either(self.value(test), body, orelse)
            case ast.BoolOp(op, [first, *others]):
                word, rest = self.value(first), ast.BoolOp(op, others) if others[1:] else others[0]
                return self.either(
                    word, *((rest, word) if isinstance(op, ast.And) else (word, rest))
                )
            case ast.Call(ast.Name("int"), [operand]):
                return self.value(operand)
            case ast.Call(ast.Name("abs"), [operand]):
                return self.value(
                    ast.Call(ast.Name("max"), [operand, ast.UnaryOp(ast.USub(), operand)], [])
                )
            case ast.Call(ast.Name("min" | "max" as which), [left, right]):
                one, other = self.value(left), self.value(right)
                is_first = self.emit(
                    f"icmp {'slt' if which == 'min' else 'sgt'} i64 {one}, {other}"
                )
                return self.emit(f"select i1 {is_first}, i64 {one}, i64 {other}")
            case ast.Call(ast.Name(name), arguments, []):
                listed = ", ".join(f"i64 {self.value(argument)}" for argument in arguments)
                word = self.emit(f"call i64 @{self.constants[name].__name__}({listed})")
                if name in self.raising:
                    self.branch(self.compare("ne", word, str(RAISED)), self.label(), ".raised")
                return word
        raise SyntaxError(f"an integer kernel cannot have {ast.unparse(node)}")

    def either(self, test: str, first: ast.expr | str, second: ast.expr | str) -> str:
        result, yes, no, after = self.slot(), self.label(), self.label(), self.label()
        self.branch(test, yes, no)
        for arm, following in (first, no), (second, after):
            self.store(arm if isinstance(arm, str) else self.value(arm), result)
            self.jump(after, following)
        return self.load(result)

    def place(self, node: ast.expr) -> str:
        if isinstance(node, ast.Name):
            return f"%{node.id}"
        assert isinstance(node, ast.Subscript)
        word = self.emit(f"add i64 {self.value(node.value)}, {self.value(node.slice)}")
        return self.emit(f"inttoptr i64 {self.emit(f'shl i64 {word}, 3')} to ptr")

    def compare(self, how: str, one: str, other: str) -> str:
        return self.emit(f"zext i1 {self.emit(f'icmp {how} i64 {one}, {other}')} to i64")

    def branch(self, word: str, yes: str, no: str) -> None:
        """What follows is the block ``yes``."""
        test = self.emit(f"icmp ne i64 {word}, 0")
        self.lines += [f"br i1 {test}, label %{yes}, label %{no}", f"{yes}:"]

    def jump(self, to: str, following: str) -> None:
        self.lines += [f"br label %{to}", f"{following}:"]

    def load(self, place: str) -> str:
        return self.emit(f"load i64, ptr {place}")

    def store(self, word: str, place: str) -> None:
        self.lines.append(f"store i64 {word}, ptr {place}")

    def emit(self, text: str) -> str:
        self.lines.append(f"%.{len(self.lines)} = {text}")
        return f"%.{len(self.lines) - 1}"

    def slot(self) -> str:
        self.variables[name := f".slot{len(self.variables)}"] = None
        return f"%{name}"

    def label(self) -> str:
        self.labels += 1
        return f".b{self.labels}"
