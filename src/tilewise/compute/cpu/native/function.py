"""LLVM functions, with loops and branches written as ``with`` blocks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, TypeAlias, TypeVar

from tilewise.compute.cpu.native.host import has_feature
from tilewise.compute.cpu.native.values import (
    I64,
    POINTER,
    VOID,
    Code,
    Operand,
    Type,
    Value,
    Variable,
)

Record = TypeVar("Record", bound=tuple[Any, ...])
# A record's fields are numbers while a table is built, and values while a kernel is emitted.
Field: TypeAlias = Any
Address: TypeAlias = Annotated[Any, POINTER]
Known: TypeAlias = tuple[tuple[str, int], ...]


class Function(Code):
    """A function that returns nothing."""

    def __init__(self, *parameters: Type) -> None:
        super().__init__()
        self.args = [Value(self, type, f"%a{n}") for n, type in enumerate(parameters)]
        self._slots: list[str] = []
        self._labels = 0

    def text(self, name: str) -> str:
        # Without the attribute LLVM may split 512-bit vectors in two.
        attributes = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
        head = f"define void @{name}({', '.join(map(str, self.args))}) {attributes} {{"
        return "\n".join([*self.declarations, head, *self._slots, *self.lines, "ret void", "}"])

    def variable(self, initial: Operand) -> Variable:
        initial = self.constant(initial)
        variable = Variable(self, initial.type, self._slot(str(initial.type)))
        variable.set(initial)
        return variable

    def stack(self, nbytes: int) -> Value:
        """Uninitialised memory that lasts until the function returns."""
        return Value(self, POINTER, self._slot(f"[{nbytes} x i8], align 64"))

    def call(self, address: Value, *args: Operand, returns: Type = VOID) -> Value:
        listed = ", ".join(str(self.constant(arg)) for arg in args)
        return self.emit(returns, f"call {returns} {address.name}({listed})")

    def read(
        self, record: type[Record], table: Value, row: Operand = 0, known: Known = ()
    ) -> Record:
        """One row of a table of named tuples; fields annotated ``Address`` become pointers.

        The table leaves out the fields whose values are ``known``.
        """
        fields = record.__annotations__
        values: dict[str, Any] = {name: self.constant(number) for name, number in known}
        stored = [name for name in fields if name not in values]
        start = table + row * (8 * len(stored))
        for n, name in enumerate(stored):
            values[name] = (start + 8 * n).load(POINTER if fields[name] == Address else I64)
        return record(**values)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self._label(), self._label()
        self.lines += [f"br {condition}, label %{body}, label %{after}", f"{body}:"]
        yield
        self._enter(after)

    def either(self, condition: Value) -> Iterator[bool]:
        """Emit the body of a ``for`` loop twice, as the two arms of a branch."""
        first, second, after = self._label(), self._label(), self._label()
        self.lines += [f"br {condition}, label %{first}, label %{second}", f"{first}:"]
        yield True
        self.lines += [f"br label %{after}", f"{second}:"]
        yield False
        self._enter(after)

    @contextmanager
    def until(self, done: Callable[[], Value]) -> Iterator[None]:
        """A loop that runs at least once."""
        body, after = self._label(), self._label()
        self._enter(body)
        yield
        self.lines += [f"br {done()}, label %{after}, label %{body}", f"{after}:"]

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self.when(condition()), self.until(lambda: condition().equals(0)):
            yield

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.while_(lambda: index < stop):
            yield index.get()
            index.add(step)

    @contextmanager
    def steps(self, index: Variable, stop: Operand, step: int) -> Iterator[Value]:
        """Advance ``index`` by whole steps, for as long as one fits before ``stop``."""
        last = self.constant(stop) - step
        with self.while_(lambda: index <= last):
            yield index.get()
            index.add(step)

    def fence(self) -> None:
        """Make streamed stores visible to other threads."""
        if has_feature("sse2"):
            self.intrinsic("x86.sse.sfence", VOID)
        else:
            self.emit(VOID, "fence seq_cst")

    def _slot(self, type: str) -> str:
        name = f"%s{len(self._slots)}"
        self._slots.append(f"{name} = alloca {type}")
        return name

    def _label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"

    def _enter(self, label: str) -> None:
        self.lines += [f"br label %{label}", f"{label}:"]
