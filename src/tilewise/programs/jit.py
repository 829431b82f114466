"""``tw.jit``: finds the program that fits a call's arguments, and traces one if there is none."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import numpy as np

from tilewise.api import Array
from tilewise.api.asarray import asarray
from tilewise.arrays.calls import InvalidTypeError, warn_the_caller
from tilewise.compute.scope import Options, current
from tilewise.errors import InvalidError, brief
from tilewise.programs.explaining import explanation
from tilewise.programs.trace import Untraceable, setting_of
from tilewise.programs.traced_function import HostArgument, TracedFunction, state_of
from tilewise.programs.trees import Branch, Leaves, Tree, fixed_values, is_hashable
from tilewise.runtime.explain import Explanation
from tilewise.runtime.steps import Changed

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# Signatures for which a function keeps programs, and programs for one signature.
_MOST_SIGNATURES, _MOST_PROGRAMS = 256, 4
# Traces in a row that served only one call, from which that earns a warning.
_PATIENCE = 8


class _Arguments(NamedTuple):
    signature: Hashable
    tree: Tree
    leaves: list[Any]
    values: list[Any]


class Jitted(Generic[_Parameters, _Result]):
    """A function that runs as one optimised program; `jit` makes it."""

    def __init__(self, function: Callable[_Parameters, _Result], static: tuple[str, ...]) -> None:
        update_wrapper(self, function, updated=())
        self._function, self._names = function, static
        self._static = _static_places(function, static)
        # A text in place of programs says why there can be none.
        self._programs: dict[Hashable, tuple[TracedFunction, ...] | str] = {}
        self._misses, self._warned = 0, False

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __reduce__(self) -> tuple[Any, ...] | str:
        is_named = getattr(inspect.getmodule(self._function), self._name, None) is self
        return self._name if is_named else (Jitted, (self._function, self._names))

    def __call__(self, /, *args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        options = current()
        if options.trace is not None or options.threshold or options.tape:
            return self._function(*args, **keywords)
        given = self._arguments(args, keywords, options)
        try:
            result: _Result = self._run(given, options)
            return result
        except Untraceable as reason:
            self._warn(f"runs it as it is, because {reason}")
        return self._function(*args, **keywords)

    def explain(self, /, *args: _Parameters.args, **keywords: _Parameters.kwargs) -> Explanation:
        """The optimised program for these arguments, with its flops and its peak memory."""
        options = current()
        if options.threshold:
            raise InvalidError("under a threshold a function runs as it is, so it has no program")
        given = self._arguments(args, keywords, options)
        try:
            traced = TracedFunction(self._function, given.tree, given.leaves, options)
        except Untraceable as reason:
            raise InvalidError(f"{self._name} has no program, because {reason}") from None
        traced.fill_strays(given.leaves, given.values, options)
        return explanation(traced.prepared(options), traced.inputs, len(traced.program.steps) - 1)

    @property
    def _name(self) -> str:
        return getattr(self._function, "__qualname__", "the function")

    def _run(self, given: _Arguments, options: Options) -> Any:
        signature, tree, leaves, values = given
        try:
            programs = self._programs.get(signature, ())
        except TypeError:
            _refuse_unhashable(tree)
            raise
        if type(programs) is str:
            raise Untraceable(programs)
        traced: Any
        for traced in programs:
            if (outside := traced.outside()) is not None:
                try:
                    result = traced.run(leaves, values, outside, options)
                except Changed:
                    continue
                if traced is not programs[0]:
                    self._keep(signature, traced)
                self._misses = 0
                return result
        try:
            traced = TracedFunction(self._function, tree, leaves, options)
        except Untraceable as reason:
            self._keep(signature, str(reason))
            raise
        if traced.is_reusable:
            self._keep(signature, traced)
        if programs or not traced.is_reusable:
            self._misses += 1
        if self._misses == _PATIENCE:
            self._warn(
                "traces it on every call: it stores arrays outside itself, what it closes over "
                "keeps changing, or the shapes within it do"
            )
        try:
            return traced.first_run(leaves, values, options)
        except Changed:
            self._keep(signature, why := "the structure of its arrays differs from run to run")
            raise Untraceable(why) from None

    def _keep(self, signature: Hashable, found: TracedFunction | str) -> None:
        others = self._programs.pop(signature, ())
        if len(self._programs) >= _MOST_SIGNATURES:
            self._programs.pop(next(iter(self._programs.copy())), None)
        kept = [x for x in others if isinstance(x, TracedFunction) and x is not found]
        self._programs[signature] = (
            found if isinstance(found, str) else (found, *kept[: _MOST_PROGRAMS - 1])
        )

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            warn_the_caller(f"tw.jit cannot speed up {self._name}, and {what}", RuntimeWarning)

    def _arguments(self, args: Any, keywords: dict[str, Any], options: Options) -> _Arguments:
        leaves = Leaves(_varies)
        parts: list[Tree] = []
        for place, value in (*enumerate(args), *keywords.items()):
            if type(value) is Array:
                parts.append(leaves.add(value))
            elif place in self._static:
                parts.append(leaves.tree(value, _is_array))
            elif type(value) is int or isinstance(value, np.integer):
                parts.append(leaves.add(value))
            else:
                parts.append(leaves.tree(value))
        found, values = leaves.found, []
        states: list[Any] = []
        for number, leaf in enumerate(found):
            if type(leaf) is not Array and isinstance(leaf, np.ndarray):
                found[number] = leaf = _as_array(leaf, found)
            if isinstance(leaf, Array):
                values.append(value := leaf._value)
                states.append(state_of(leaf, value))
            else:
                values.append(leaf)
                states.append(type(leaf))
        tree = Branch(dict, (*range(len(args)), *keywords), (), tuple(parts))
        return _Arguments((tree, setting_of(options), options.graded, *states), tree, found, values)


class _Bound(partial[Any]):
    """A jitted method of one object."""

    def explain(self, /, *args: Any, **keywords: Any) -> Explanation:
        jitted: Any = self.func
        return MethodType(jitted.explain, *self.args)(*args, **keywords)  # type: ignore[no-any-return]


@overload
def jit(
    function: Callable[_Parameters, _Result], *, static_argnames: str | Iterable[str] = ()
) -> Jitted[_Parameters, _Result]: ...
@overload
def jit(
    *, static_argnames: str | Iterable[str] = ()
) -> Callable[[Callable[_Parameters, _Result]], Jitted[_Parameters, _Result]]: ...


def jit(function: Any = None, *, static_argnames: str | Iterable[str] = ()) -> Any:
    """Make a function run all its statements as one optimised program.

    The first call with arrays of some shapes traces the function. Later calls replay the program
    and run none of its Python code. `jit` also serves as a decorator, with or without arguments.

    Args:
        function: It may take arrays, numbers, and tuples, lists, dicts and dataclasses of them.
            Any other argument is compared by value. It cannot branch on the values of arrays.
        static_argnames: The parameters whose numbers are fixed in the program, so that the
            function can branch on them. Each new value is traced anew.

    Returns:
        A function with the same values, up to rounding. Its method `explain` takes the same
        arguments, and gives the optimised program with its flops and its peak memory.

    Examples:
        >>> @tw.jit
        ... def energy(A, B, X, weight):
        ...     return weight * (A @ X + B @ X).sum()
        >>> A = tw.ones((2, 2))
        >>> float(energy(A, A, A, 0.5))
        8.0
    """
    names = [static_argnames] if isinstance(static_argnames, str) else static_argnames
    names = list(names) if isinstance(names, Iterable) else [names]
    if not all(type(name) is str for name in names):
        raise InvalidTypeError(f"static_argnames takes names, not {brief(static_argnames)}")
    if function is None:
        return partial(jit, static_argnames=names)
    if not callable(function):
        raise InvalidTypeError(f"tw.jit takes a function, not {brief(function)}")
    return Jitted(function, tuple(names))


def _static_places(function: Callable[..., Any], names: tuple[str, ...]) -> set[int | str]:
    if not names:
        return set()
    parameters = inspect.signature(function).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            raise InvalidError(
                f"static_argnames has {name!r}, but the function has no such parameter"
            )
    numbered = enumerate(parameters.values())
    return {
        *names,
        *(n for n, x in numbered if x.name in names and x.kind <= x.POSITIONAL_OR_KEYWORD),
    }


def _is_array(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray)


def _varies(value: Any) -> bool:
    """Within a container, whole numbers are mostly shapes and axes, so they are fixed."""
    return isinstance(value, Array | np.ndarray | float | complex | np.inexact)


def _as_array(values: Any, others: list[Any]) -> Array:
    device = next((x.device for x in others if isinstance(x, Array) and not x._is_empty), None)
    return HostArgument(values, asarray(values, device=device, copy=None))


def _refuse_unhashable(tree: Tree) -> None:
    for value in fixed_values(tree):
        if not is_hashable(value):
            raise InvalidTypeError(
                f"tw.jit compares arguments by value, and cannot hash a {type(value).__name__}; "
                "pass its arrays in a tuple, a list, a dict or a dataclass"
            )
