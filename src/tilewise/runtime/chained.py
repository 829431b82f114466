"""Joins all the native calls of a small program into one list, which later runs make at once.

That needs a program whose work follows from structures and numbers alone. The list has the very
calls of the run that it was taken from, so the bits do not depend on which way a run goes.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from tilewise.compute.backend import Backend, Buffer, share_bytes
from tilewise.compute.scope import Options
from tilewise.runtime.runner import Native, Outcome
from tilewise.runtime.tensor import Tensor, Value, tensor_of

# Of the operands and all intermediates, which stay until the end. Past this, Python's share of the
# time is small, and one call that nothing can stop would be too long.
_MOST_BYTES = 2 << 20
_ALIGNMENT, _ARENA, _RESULT, _GIVEN = 64, 0, 1, 2


class Chained(NamedTuple):
    """Its addresses are the arena, the result, and then the operands and the target."""

    calls: Any
    scalars: bytes
    arena: int
    result: tuple[Any, ...] | None  # the bytes, layout and type of a new tensor
    packed: tuple[type, Any] | None  # the class and the packing around it
    writes_target: bool
    constants: list[Buffer]  # which the calls name by address

    def run(self, backend: Backend, target: Any, operands: Sequence[Value]) -> Any:
        if self.writes_target:
            tensor_of(target).forget_measures()
        if self.result is None:
            result = tensor_of(target)
        else:
            nbytes, layout, dtype = self.result
            result = Tensor(backend, backend.allocate(nbytes), layout, dtype)
        arena = backend.allocate(self.arena) if self.arena else result.buffer
        addresses = [arena.address, result.buffer.address, *[x.buffer.address for x in operands]]
        if target is not None:
            addresses.append(target.buffer.address)
        self.calls.run(addresses, self.scalars)
        return result if self.packed is None else self.packed[0](self.packed[1], result)


class Transcript:
    """Watches one run. It keeps every buffer, so that an address tells which one is meant."""

    def __init__(self, target: Value | None, operands: Sequence[Value]) -> None:
        given = [x for x in (*operands, target) if x is not None]
        self._target, self._given = target, [x.buffer for x in given]
        self._written: list[Buffer] = []
        self._constants: list[Buffer] = []
        self._runs: list[tuple[Native, list[Buffer]]] = []
        self._writes_target = False
        # Of all overlaps, only these are the same in every call that has this runner.
        self.is_whole = all(
            not share_bytes(x.buffer, y.buffer) or _identity(x) == _identity(y)
            for x, y in combinations(given, 2)
        )

    def run(
        self,
        runner: Any,
        target: Value | None,
        operands: Sequence[Any],
        numbers: Sequence[complex],
        options: Options,
    ) -> Outcome:
        outcome: Outcome = runner.run(target, operands, numbers, options)
        if self.is_whole and hasattr(runner, "native") and (native := runner.native(numbers)):
            self._note(native, outcome[0], operands)
        elif not hasattr(runner, "lowered"):  # a program's own steps come here in turn
            self.is_whole = False
        if not self.is_whole:
            self._written, self._runs = [], []
        return outcome

    def _note(self, native: Native, out: Tensor, operands: Sequence[Tensor]) -> None:
        if self._target is not None and share_bytes(out.buffer, self._target.buffer):
            self._writes_target = True
        elif _holder(self._written, out.buffer) is None:
            self._written.append((out.base or out).buffer)
        for x in operands:
            if x.buffer.nbytes and _holder([*self._given, *self._written], x.buffer) is None:
                self.is_whole &= x.read_only
                self._constants.append(x.buffer)
        self._runs.append((native, [x.buffer for x in (out, *operands)]))
        held = sum(x.nbytes for x in (*self._given, *self._written))
        self.is_whole &= native.scratch + held <= _MOST_BYTES

    def chained(self, result: Value) -> Chained | None:
        """None if it missed some work, or if the result is neither the target nor new and whole."""
        tensor, target = tensor_of(result), self._target
        is_new = target is None or tensor is not tensor_of(target)
        own = next((x for x in self._written if x is tensor.buffer), None)
        has_calls = any(native.calls for native, _ in self._runs)
        if not (self.is_whole and has_calls) or (is_new and (own is None or tensor.shared)):
            return None
        homes = [(x, _GIVEN + n, 0) for n, x in enumerate(self._given)]
        end = max(native.scratch for native, _ in self._runs)
        for buffer in self._written:
            if is_new and buffer is own:
                homes.append((buffer, _RESULT, 0))
            else:
                homes.append((buffer, _ARENA, start := end + -end % _ALIGNMENT))
                end = start + buffer.nbytes

        def place(buffer: Buffer) -> tuple[int | None, int]:
            if (number := _holder([home for home, *_ in homes], buffer)) is None:
                return None, buffer.address
            home, slot, start = homes[number]
            return slot, start + buffer.address - home.address

        runs = [(x.calls, x.scalars, [(_ARENA, 0), *map(place, own)]) for x, own in self._runs]
        calls, scalars = tensor.backend.joined(runs)  # type: ignore[attr-defined]
        return Chained(
            calls,
            scalars,
            end,
            (tensor.buffer.nbytes, tensor.layout, tensor.dtype) if is_new else None,
            None if result is tensor else (type(result), result.structure),
            self._writes_target,
            self._constants,
        )


def _identity(value: Value) -> tuple[object, ...]:
    return value.buffer.address, value.structure, value.dtype


def _holder(buffers: Sequence[Buffer], part: Buffer) -> int | None:
    for number, buffer in enumerate(buffers):
        if 0 <= part.address - buffer.address < buffer.nbytes:
            return number
    return None
