"""One trace of a function, made ready to be replayed on other arrays of the same structure."""

import gc
import traceback
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewise.api.numpy_like.sharing import root_of
from tilewise.arrays.array import Array
from tilewise.arrays.derived import Derived
from tilewise.arrays.traced import NeedsValues, TracedNumber
from tilewise.compute.backend import share_bytes
from tilewise.compute.scope import Options
from tilewise.errors import InvalidError, TooLargeError
from tilewise.ir.program import Place
from tilewise.programs import opaque
from tilewise.programs.interception import intercepted, real_value
from tilewise.programs.optimise import optimised
from tilewise.programs.surroundings import Surroundings
from tilewise.programs.trace import Trace, Untraceable
from tilewise.programs.trees import Leaves, Tree, fixed_values, is_traced, rebuilt
from tilewise.runtime.replay import Replay
from tilewise.runtime.steps import Changed, type_of
from tilewise.runtime.tensor import Tensor
from tilewise.runtime.wording import MACHINERY
from tilewise.tensors import convert
from tilewise.tensors.stores import sealed

_NOBODY = Array()


class _New(NamedTuple):
    """A result: an array, or with ``is_scalar`` None a number."""

    output: int | None  # None for an empty array
    is_scalar: bool | None
    is_read_only: bool = False


class _View(NamedTuple):
    model: Derived
    parent: int


class HostArgument(Array):
    """A NumPy array among the arguments, to which writes go whether or not its memory is shared."""

    __slots__ = ("values",)

    def __init__(self, values: Any, array: Array) -> None:
        super().__init__()
        self.values, self._value = values, array._value

    def _store(self, value: Any, screening_error: float) -> None:
        super()._store(value, screening_error)
        if not self._contents().shared:
            self.values[...] = self.to_numpy()


class _GivenView(Array):
    """Stands for an argument that is a view. Python lets a subclass go first in a comparison, and
    so lend its tiles to the result, which is why this must be one too."""

    __slots__ = ()

    def _store(self, value: Any, screening_error: float) -> None:
        if value and self._value and value.structure.rule != self.rule:
            raise Untraceable("it changes the conservation rule of a view that it is given")
        super()._store(value, screening_error)


def state_of(array: Array, value: Any) -> Hashable:
    """All that a trace may have seen of an array."""
    if value is None:
        return None
    ranks = value.spread and type_of(value).ranks
    is_sealed = type(value) is Tensor and value.read_only and not _is_computed(array)
    is_view = isinstance(array, Derived)
    return value.structure, value.dtype, value.backend, ranks, is_sealed, array._is_scalar, is_view


class TracedFunction:
    """Its *arrays* are the leaves of the arguments, those that the function closes over, those that
    it left behind, and then the results, each of which may refer to those before it."""

    def __init__(
        self, function: Callable[..., Any], arguments: Tree, leaves: Sequence[Any], options: Options
    ) -> None:
        trace = Trace(options)
        trace.call = partial(opaque.call, trace)
        self._outputs: list[Place] = []
        self._written: list[tuple[int, int]] = []  # an array, and its output
        self._outside: list[Array] = []
        self._made: list[_New | _View] = []
        self.surroundings = Surroundings(function, fixed_values(arguments))
        values = [x._value if isinstance(x, Array) else x for x in leaves]
        self._registers: list[int | None] = []
        self._computed = list(map(_is_computed, leaves))
        try:
            with intercepted(trace):
                self._trace(trace, function, arguments, leaves, values)
                self._keep_strays(trace)
        except NeedsValues as need:
            raise InvalidError(_branching(need)) from None
        trace.check_host_arrays()
        self.is_reusable = trace.is_reusable and not self._strays
        self.surroundings.settle(self._outside)
        self._outside_types = [state_of(x, x._value) for x in self._outside]
        self._constants: dict[Any, Any] = {r: trace.given[r] for r in trace.constants.values()}
        self.inputs = self._registers
        self.program = trace.finished(self._outputs)
        self.replay: Replay | None = None
        self.rearranges = True
        trace.release()

    def prepared(self, options: Options) -> Replay:
        if self.replay is None:
            try:
                self.replay = Replay(optimised(self.program, options, self.rearranges), options)
            except (TooLargeError, Changed):
                if not self.rearranges:
                    raise
                # As they were written, the statements may fit, or keep their tiles' owners.
                self.rearranges = False
                return self.prepared(options)
        return self.replay

    def outside(self) -> list[Array] | None:
        """The arrays that the function closes over now; None if it has to be traced again."""
        arrays = self.surroundings.arrays()
        if arrays and [state_of(x, x._value) for x in arrays] != self._outside_types:
            return None
        return arrays

    def first_run(self, leaves: list[Any], values: list[Any], options: Options) -> Any:
        outside, self._outside = self._outside, []
        try:
            return self.run(leaves, values, outside, options)
        except Changed:  # perhaps only because its sums were rearranged
            self.replay, self.rearranges = None, False
        return self.run(leaves, values, outside, options)

    def fill_strays(self, leaves: list[Any], values: list[Any], options: Options) -> None:
        """Where the program is only explained, what the function stored must still be whole."""
        if self._strays:
            self._written = []
            self.first_run(leaves, values, options)

    def run(
        self, leaves: list[Any], values: list[Any], outside: list[Array], options: Options
    ) -> Any:
        if outside:
            leaves, values = leaves + outside, values + [x._value for x in outside]
        if self._written:
            _refuse_overlap(leaves, values, [number for number, _ in self._written])
        registers = dict(zip(self._registers, values, strict=True))
        registers |= self._constants
        outputs = (self.replay or self.prepared(options)).run(registers, options)
        for number, output in self._written:
            opaque.assign(leaves[number], outputs[output])
        for array, output in self._strays:
            array._value = outputs[output]
        arrays = list(leaves)
        made: Any
        for made in self._made:
            if type(made) is _View:
                arrays.append(made.model._of(arrays[made.parent]))
            elif made.is_scalar is None:
                arrays.append(outputs[made.output])
            else:
                arrays.append(array := Array())
                value: Any = None if made.output is None else outputs[made.output]
                array._store(sealed(value) if made.is_read_only else value, 0.0)
                array._is_scalar = made.is_scalar
        return rebuilt(self._result, [arrays[n] for n in self._returned])

    def _trace(
        self,
        trace: Trace,
        function: Callable[..., Any],
        arguments: Tree,
        leaves: Sequence[Any],
        values: Sequence[Any],
    ) -> None:
        given = [
            self._stand_in(trace, *x) for x in zip(leaves, values, self._computed, strict=True)
        ]
        named = rebuilt(arguments, given)
        before = _outline(named)
        args = [value for key, value in named.items() if isinstance(key, int)]
        result = function(*args, **{key: x for key, x in named.items() if isinstance(key, str)})
        if _outline(named) != before:
            raise Untraceable("it changes a list, a dict or a dataclass that it is given")
        returned = Leaves(is_traced)
        self._result = returned.tree(result)
        if any(isinstance(x, np.ndarray) for x in fixed_values(self._result)):
            raise Untraceable("it returns a NumPy array")
        for leaf in returned.found:
            if isinstance(leaf, Array):
                _ = root_of(leaf)._value  # so that the trace hears of one that is only passed on
        self._outside = [x.array for x in trace.outside.values()]
        self._registers += [x.register for x in trace.outside.values()]
        known = {id(x): n for n, x in enumerate([*given, *self._outside])}
        for number, (array, register) in enumerate(
            zip([*given, *self._outside], self._registers, strict=True)
        ):
            value = array._value if isinstance(array, Array) else None
            if value is not None and trace.place(value) != Place(register):
                self._written.append((number, self._output(trace, value)))
        self._returned = [self._described(trace, leaf, known) for leaf in returned.found]

    def _stand_in(self, trace: Trace, leaf: Any, value: Any, is_computed: bool) -> Any:
        register, hollow = (None, None) if value is None else trace.take(value)
        self._registers.append(register)
        if not isinstance(leaf, Array):
            return hollow
        if is_computed and isinstance(hollow, Tensor):
            hollow.read_only = False
        (array := _GivenView() if isinstance(leaf, Derived) else Array())._store(hollow, 0.0)
        array._is_scalar = leaf._is_scalar
        return array

    def _described(self, trace: Trace, leaf: Any, known: dict[int, int]) -> int:
        if id(leaf) not in known:
            made: _New | _View
            if isinstance(leaf, TracedNumber):
                made = _New(self._output(trace, leaf), None)
            elif isinstance(leaf, Derived):
                made = _View(leaf._of(_NOBODY), self._described(trace, leaf._parent, known))
            else:
                value = leaf._value
                output = None if value is None else self._output(trace, value)
                made = _New(output, leaf._is_scalar, isinstance(value, Tensor) and value.read_only)
            known[id(leaf)] = len(self._registers) + len(self._made)
            self._made.append(made)
        return known[id(leaf)]

    def _output(self, trace: Trace, value: Any) -> int:
        if isinstance(value, Tensor) and (
            trace.place(value).layout is not None or value.buffer.cell.is_lent  # type: ignore[attr-defined]
        ):
            value = convert.converted(value)
        self._outputs.append(trace.place(value))
        return len(self._outputs) - 1

    def _keep_strays(self, trace: Trace) -> None:
        """Arrays that the function stored somewhere get their values from the first run."""
        if len(trace.own):
            gc.collect()
        strays = [x for x in trace.own.values() if real_value(x) is not None]
        self._strays = [(x, self._output(trace, x._value)) for x in strays]


def _is_computed(array: Any) -> bool:
    """Such a view reads a sealed copy, but it can be assigned to."""
    return isinstance(array, Derived) and array._computed_from() is not None


def _outline(arguments: Any) -> Any:
    leaves = Leaves(is_traced)
    return leaves.tree(arguments), list(map(id, leaves.found))


def _refuse_overlap(arrays: Sequence[Any], values: Sequence[Any], written: Sequence[int]) -> None:
    """The trace took all its arrays to be apart."""
    given = [(n, root_of(x), values[n]) for n, x in enumerate(arrays) if isinstance(x, Array)]
    for number in written:
        own, value = root_of(arrays[number]), values[number]
        for other, root, held in given:
            if other != number and (root is own or _share_memory(value, held)):
                raise Untraceable("it writes to an array that shares memory with another")


def _share_memory(one: Any, other: Any) -> bool:
    if one is None or other is None or one.spread or other.spread:
        return bool(one and other and one.spread is other.spread)
    return share_bytes(one.buffer, other.buffer)


def _branching(need: NeedsValues) -> str:
    frames = traceback.walk_tb(need.__traceback__)
    own = [x for x in frames if not f"{x[0].f_globals.get('__name__')}.".startswith(MACHINERY)]
    lines = traceback.StackSummary.extract(own[-1:])
    where = "".join(f"\n  {x.filename}:{x.lineno}: {x.line}" for x in lines)
    return (
        "while tw.jit traces a function, its arrays and numbers have no values yet, "
        f"but this line needs one:{where}\n"
        "To branch or loop on an argument, name it in static_argnames. Otherwise choose with "
        "tw.where, or return the value and use it outside the function."
    )
