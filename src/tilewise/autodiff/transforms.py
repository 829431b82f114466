"""The public functions of differentiation."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tilewise.api import Array
from tilewise.arrays.calls import InvalidTypeError, guarded
from tilewise.autodiff.pullback import Pullback, is_leaf
from tilewise.autodiff.rules import Rule
from tilewise.autodiff.tape import Tape
from tilewise.compute.scope import current, overridden
from tilewise.errors import InvalidError, brief
from tilewise.programs.trees import Fixed, Leaves, rebuilt

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@guarded
def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Make a function that gives both the value and the gradient, from one run.

    Args:
        function: Gives one real number, as for `grad`.
        argnums: The position of the argument to differentiate by; or several, for a tuple of
            gradients.
        has_aux: If true, `function` returns `(value, other)`, and the result is
            `((value, other), gradient)`.

    Returns:
        A function with the same parameters, which returns `(value, gradient)`.

    Examples:
        >>> value, gradient = tw.value_and_grad(lambda x: (x * x).sum())(tw.asarray([1.0, 2.0]))
        >>> float(value), gradient.tolist()
        (5.0, [2.0, 4.0])
    """
    _check_callable(function)
    numbers = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(isinstance(n, int | np.integer) for n in numbers):
        raise InvalidTypeError(f"argnums takes positions of arguments, not {brief(argnums)}")

    @wraps(function, updated=())
    def both(*args: Any, **keywords: Any) -> tuple[Any, Any]:
        places = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
        if len(set(places)) < len(numbers):
            raise InvalidError(
                f"argnums is {argnums}, but must name distinct ones of the {len(args)} "
                "positional arguments"
            )

        def of_chosen(*chosen: Any) -> Any:
            new = dict(zip(places, chosen, strict=True))
            return function(*(new.get(n, x) for n, x in enumerate(args)), **keywords)

        pullback = Pullback(of_chosen, [args[n] for n in places], has_aux, is_reused=False)
        value = pullback.value
        is_number = is_leaf(value) and math.prod(getattr(value, "shape", ())) == 1
        if not is_number or isinstance(value, complex) or getattr(value, "dtype", "") in _COMPLEX:
            raise InvalidError(
                "a gradient is that of one real number, but the function gave "
                f"{_described(value)}; reduce it, or use tw.vjp"
            )
        found = pullback(pullback.some_gradient())
        gradient = found if isinstance(argnums, Sequence) else found[0]
        return (value, pullback.aux) if has_aux else value, gradient

    return both


@guarded
def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Make the function that gives the gradient of one whose value is a real number.

    A gradient has its array's tiles, pattern, rule and symmetry. That of a complex array is
    `∂L/∂Re + i·∂L/∂Im`, as in PyTorch, so its negative descends. Loops and branches are followed as
    they run. A step that has no derivative raises `InvalidError`.

    Args:
        function: It gets copies of the arguments that are differentiated. Those may be arrays,
            numbers, and tuples, lists, dicts and dataclasses of them.
        argnums: The position of the argument to differentiate by; or several, for a tuple of
            gradients.
        has_aux: If true, `function` returns `(value, other)`, and the result is
            `(gradient, other)`.

    Returns:
        A function with the same parameters. Each gradient is arranged as its argument is.

    Examples:
        >>> tw.grad(lambda x: x["i"].norm())(tw.asarray([3.0, 4.0])).round(9).tolist()
        [0.6, 0.8]
    """
    both = value_and_grad(function, argnums, has_aux)

    @wraps(function, updated=())
    def gradient(*args: Any, **keywords: Any) -> Any:
        value, found = both(*args, **keywords)
        return (found, value[1]) if has_aux else found

    return gradient


@guarded
def vjp(
    function: Callable[..., Any], *arrays: Any, confined: bool = True
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Run a function, and give the adjoint of its Jacobian as a function.

    Args:
        function: Gives arrays or numbers, alone or in tuples, lists, dicts and dataclasses.
        *arrays: Its arguments, all of which are differentiated.
        confined: If false, gradients are not held to their arrays' patterns, rules and symmetry,
            so they can lie in other sectors of charge.

    Returns:
        The value, and a function that takes a gradient of the value to a tuple with those of the
        `arrays`. That function can be called many times, and can itself be differentiated.

    Examples:
        >>> y, pull = tw.vjp(lambda x: x * x, tw.asarray([1.0, 2.0]))
        >>> pull(tw.ones(2))[0].tolist()
        [2.0, 4.0]
    """
    _check_callable(function)
    pullback = Pullback(function, arrays, is_confined=confined)
    return pullback.value, pullback


@guarded
def jvp(
    function: Callable[..., Any], arrays: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """Run a function, and give its derivative along a direction.

    Args:
        function: Gives arrays or numbers, alone or in tuples, lists, dicts and dataclasses.
        arrays: A tuple or a list of its arguments.
        tangents: How each argument changes, arranged as `arrays` is. Only the part of a tangent
            that has its array's pattern and symmetry counts.

    Returns:
        The value, and its derivative, which is arranged alike.

    Examples:
        >>> tw.jvp(lambda x: x * x, [tw.asarray([1.0, 2.0])], [tw.ones(2)])[1].tolist()
        [2.0, 4.0]
    """
    if not isinstance(arrays, tuple | list) or not isinstance(tangents, tuple | list):
        raise InvalidTypeError("jvp takes a tuple of arguments and a tuple of their tangents")
    _check_callable(function)
    pullback = Pullback(function, arrays)
    # The way back is linear in the gradient that it starts from, and its adjoint is the way there.
    transposed = Pullback(pullback, [pullback.some_gradient()], is_reused=False)
    return pullback.value, transposed(tuple(tangents))[0]


@guarded
def checkpoint(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Have a function's intermediates computed again for a derivative, instead of stored.

    Put it on the step of a long iteration: then only what enters each step is kept.

    Args:
        function: Any function. Its statements run a second time on the way back, but its Python
            code does not.

    Returns:
        A function with the same parameters and values.

    Examples:
        >>> step = tw.checkpoint(lambda x: tw.sin(2 * x))
        >>> float(tw.grad(lambda x: step(step(x)))(0.0))
        4.0
    """
    _check_callable(function)

    @wraps(function, updated=())
    def call(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        with ExitStack() as stack:
            tape = current().tape
            while tape is not None:
                stack.enter_context(tape.checkpoint())
                tape = tape.outer
            return function(*args, **keywords)

    return call


@guarded
def linear(
    function: Callable[[Array], Array], adjoint: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """Make a linear function differentiable to any order, by giving its adjoint.

    Neither function is looked into, so both may hand the values to another library.

    Args:
        function: Takes one array and gives one. It must not close over what is differentiated.
        adjoint: Applies the conjugate transpose of `function`.

    Returns:
        A function with the values of `function`.

    Examples:
        >>> shift = tw.linear(lambda x: tw.roll(x, 1), lambda x: tw.roll(x, -1))
        >>> tw.grad(lambda x: shift(x)[0])(tw.ones(3)).tolist()
        [0.0, 0.0, 1.0]
    """
    _check_callable(function)
    _check_callable(adjoint)

    def pull(given: dict[str, Any], _: Any, gradients: list[Array]) -> dict[str, Array]:
        with overridden({"graded": given["graded"]}):
            return {"x": linear(adjoint, function)(gradients[0])}

    def taped(x: Array) -> Array:
        if (tape := current().tape) is not None:
            return tape.apply(Rule(pull, reads_values=False), taped, {"x": x})  # type: ignore[no-any-return]
        return Tape.unseen(function, x.copy())  # type: ignore[no-any-return]

    return lambda x: function(x) if current().tape is None else taped(x)


@guarded
def stop_gradient(x: Any) -> Any:
    """Make a copy that counts as constant for every derivative.

    Args:
        x: An array, or a tuple, list, dict or dataclass of arrays.

    Returns:
        The copy, arranged as `x` is. Its values can be read out, as by `float`.

    Examples:
        >>> float(tw.grad(lambda x: x * float(tw.stop_gradient(x)))(3.0))
        3.0
    """
    leaves = Leaves(lambda value: isinstance(value, Array))
    tree = leaves.tree(x)
    if isinstance(tree, Fixed) and not (x is None or is_leaf(x)):
        raise InvalidTypeError(f"stop_gradient takes arrays or numbers, not {brief(x)}")
    with overridden({"tape": None}):
        copies = [array.copy() for array in leaves.found]
    for copy, array in zip(copies, leaves.found, strict=True):
        copy._is_scalar = array._is_scalar
    return rebuilt(tree, copies)


_COMPLEX = (np.dtype(np.complex64), np.dtype(np.complex128))


def _check_callable(function: Any) -> None:
    if not callable(function):
        raise InvalidTypeError(f"only a function has a derivative, not {brief(function)}")


def _described(value: Any) -> str:
    if isinstance(value, Array):
        return f"an array of shape {value.shape} and type {value.dtype}"
    return f"a {type(value).__name__}"
