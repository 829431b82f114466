"""The public functions of differentiation."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tilewise.api import Array
from tilewise.api.numpy_like.making import ones_like
from tilewise.arrays.calls import InvalidTypeError
from tilewise.autodiff.pullback import Pullback, is_leaf
from tilewise.autodiff.rules import Rule
from tilewise.autodiff.tape import Barrier
from tilewise.compute.scope import current, overridden
from tilewise.errors import InvalidError, brief
from tilewise.programs.trees import Leaves, rebuilt

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that gives both the value and the gradient; the parameters are :func:`grad`'s.

    >>> import tilewise as tw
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
        is_number = is_leaf(value) and np.prod(getattr(value, "shape", ())) == 1
        if not is_number or isinstance(value, complex) or getattr(value, "dtype", "") in _COMPLEX:
            raise InvalidError(
                "a gradient is that of one real number, but the function gave "
                f"{_described(value)}; reduce it, or use tw.vjp"
            )
        found = pullback(ones_like(value) if isinstance(value, Array) else 1.0)
        gradient = found if isinstance(argnums, Sequence) else found[0]
        return (value, pullback.aux) if has_aux else value, gradient

    return both


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The function that gives the gradient of one whose value is a real number.

    A gradient has its array's tiles, pattern, rule and symmetry. That of a complex array is
    ``∂L/∂Re + i·∂L/∂Im``, as in PyTorch, so its negative descends.

    Parameters
    ----------
    function
        It gets copies of the arguments that are differentiated. Those may be arrays, numbers, and
        tuples, lists, dicts and dataclasses of them.
    argnums
        The position of the argument; or several, for a tuple of gradients.
    has_aux
        If true, the function returns ``(value, other)``, and the result is ``(gradient, other)``.

    Examples
    --------
    >>> import tilewise as tw
    >>> tw.grad(lambda x: x["i"].norm())(tw.asarray([3.0, 4.0])).round(9).tolist()
    [0.6, 0.8]
    """
    both = value_and_grad(function, argnums, has_aux)

    @wraps(function, updated=())
    def gradient(*args: Any, **keywords: Any) -> Any:
        value, found = both(*args, **keywords)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(
    function: Callable[..., Any], *arrays: Any, confined: bool = True
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """The function's value, and the function that takes a gradient of that to those of the arrays.

    The second can be called many times, and is linear, so its own ``vjp`` applies the Jacobian.

    Parameters
    ----------
    confined
        If false, gradients are not held to their arrays' patterns, rules and symmetry, so they can
        lie in other sectors of charge.

    Examples
    --------
    >>> import tilewise as tw
    >>> y, pull = tw.vjp(lambda x: x * x, tw.asarray([1.0, 2.0]))
    >>> pull(tw.ones(2))[0].tolist()
    [2.0, 4.0]
    """
    _check_callable(function)
    pullback = Pullback(function, arrays, is_confined=confined)
    return pullback.value, pullback


def jvp(
    function: Callable[..., Any], arrays: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """The function's value, and its derivative as the ``arrays`` change along the ``tangents``.

    Only the part of a tangent that has its array's pattern and symmetry counts.

    >>> import tilewise as tw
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


def checkpoint(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """The same function, whose intermediates are computed again for a derivative and not stored.

    Its Python code still runs only once.

    >>> import tilewise as tw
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


def linear(
    function: Callable[[Array], Array], adjoint: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """A linear function of one array, which is differentiated by its ``adjoint`` and not by its
    steps. Both may so do anything with the values, as an FFT or another library does.

    >>> import tilewise as tw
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
        copy = x.copy()
        with overridden({"tape": Barrier()}):
            return function(copy)

    return lambda x: function(x) if current().tape is None else taped(x)


def stop_gradient(x: Any) -> Any:
    """A copy that counts as constant: of an array, or of each in a tuple, list, dict or dataclass.

    >>> import tilewise as tw
    >>> float(tw.grad(lambda x: x * float(tw.stop_gradient(x)))(3.0))
    3.0
    """
    leaves = Leaves(lambda value: isinstance(value, Array))
    tree = leaves.tree(x)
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
