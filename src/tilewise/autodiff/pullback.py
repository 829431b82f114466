"""One run of a function on a tape, and the way back from its results to its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilewise.api.asarray import asarray
from tilewise.api.diagonal import diagonal_array
from tilewise.arrays.array import Array, holding, nested_of, scalar_if_rank_0
from tilewise.arrays.calls import guarded
from tilewise.arrays.expression import Expression, is_number
from tilewise.autodiff.adjoint import is_inexact
from tilewise.autodiff.entries import fitted, pull_back
from tilewise.autodiff.guard import watching
from tilewise.autodiff.tape import Tape
from tilewise.autodiff.variables import Gradients, Part, copied, fill, followed, like
from tilewise.compute.scope import overridden
from tilewise.errors import InvalidError
from tilewise.programs.trees import Branch, Fixed, Leaves, Tree, rebuilt
from tilewise.runtime.tensor import (
    Tensor,
    Value,
    allocate,
    allocate_like,
    is_differentiated,
    tensor_of,
)
from tilewise.storage.diagonal import Diagonal
from tilewise.storage.nested.storage import Nested
from tilewise.structure.layout import interned, packed_layout
from tilewise.structure.rule import Rule, checked_rule
from tilewise.tensors import convert

_asarray = guarded(asarray)


def is_leaf(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray) or is_number(value)


class _Apart(Leaves):
    """An array that stands twice is two arguments."""

    def add(self, leaf: Any) -> int:
        self.found.append(leaf)
        return len(self.found) - 1


class Pullback:
    """Takes a gradient for the function's value, and gives one for each of its arguments."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        has_aux: bool = False,
        is_reused: bool = True,
        is_confined: bool = True,
    ) -> None:
        self._is_reused, self._is_confined = is_reused, is_confined
        leaves = _Apart(_is_varied)
        self._arguments = Branch(tuple, (), (), tuple(_argument(leaves, x) for x in arguments))
        arrays = [_variable(x) for x in leaves.found]
        # Special storage is needed again, to give the gradient its like.
        self._models = [
            _filled(x, 0.0) if x._storage and (is_confined or nested_of(x)) else None
            for x in arrays
        ]
        tape = Tape()
        self._inputs = [tape.follow(followed(x._held())) for x in arrays]
        with watching(tape):
            result = function(*rebuilt(self._arguments, arrays))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise InvalidError("with has_aux, the function must return a pair")
            self.value: Any = result[0] if has_aux else result
            self.aux: Any = result[1] if has_aux else None
            if isinstance(self.value, Expression):
                raise InvalidError("the function gave an index expression; reduce or assign it")
            results = _Apart(is_leaf)
            self._results = results.tree(self.value)
            values = [followed(x._held()) if isinstance(x, Array) else None for x in results.found]
        self._found, self._entries = results.found, tape.entries
        self._outputs = [None if x is None else tape.part(x) for x in values]
        for value in values if is_reused else ():
            if value is not None:
                tape.release(value)  # the caller may write to it

    def __call__(self, gradient: Any) -> tuple[Any, ...]:
        given = _matched(self._results, gradient)
        gradients = Gradients(self._is_confined)
        outputs = zip(self._outputs, given, self._found, strict=True)
        seeds = [(part, _seed(x, part, result)) for part, x, result in outputs if part]
        with overridden({"graded": False, "threshold": 0.0}):
            for part, seed in seeds:
                if seed is not None:
                    gradients.add(part, fitted(seed, part, self._is_confined))
            pull_back(self._entries, gradients, consume=not self._is_reused)
            found = [
                scalar_if_rank_0(self._gradient(gradients.take(part.variable), part, model))
                for part, model in zip(self._inputs, self._models, strict=True)
            ]
        return rebuilt(self._arguments, found)  # type: ignore[no-any-return]

    def some_gradient(self) -> Any:
        """One that the call takes, with ones wherever the value stores elements."""
        return rebuilt(self._results, [_ones(x) for x in self._found])

    def _gradient(self, values: Any, part: Part, model: Array | None) -> Array:
        variable = part.variable
        if model is not None and (own := nested_of(model)):
            return holding(Nested(variable.laid_out(values, variable.dtype), own.shapes))
        if not self._is_confined and (values is not None or variable.structure.sparse):
            nothing = like(variable.structure, False)
            values = values or allocate(variable.backend, nothing, variable.dtype)
            return holding(_with_arrows_of(values, variable.structure.rule))
        if model is None:
            return holding(variable.laid_out(values, variable.dtype))
        names = tuple(f"i{axis}" for axis in range(model.ndim))
        zeros = _filled(model, 0.0)
        if values is None:
            return zeros
        given, storage = holding(values), model._storage
        if isinstance(storage, Diagonal):
            vector = given._indexed(names[:1] * model.ndim).evaluate(names[:1])._held()
            vector = copied(vector, like(storage.tensor.layout), model.dtype)
            return diagonal_array(holding(vector), model.ndim, tiles=model.axes[0])
        if variable.entries is not None:
            whole = (given._indexed(names) + zeros._indexed(names)).astype(model.dtype)
            return whole.evaluate(names)  # type: ignore[no-any-return]
        return _symmetrised(given, model)


def _is_varied(value: Any) -> bool:
    """Within a container, whole numbers are mostly shapes and axes, so they are fixed."""
    return is_leaf(value) and not isinstance(value, int | np.integer | np.bool_)


def _argument(leaves: Leaves, value: Any) -> Tree:
    tree = leaves.add(value) if is_leaf(value) else leaves.tree(value)
    if isinstance(tree, Fixed) and value is not None:
        raise InvalidError(
            f"there is no derivative by a {type(value).__name__}; pass arrays or numbers, alone or "
            "in tuples, lists, dicts and dataclasses"
        )
    return tree


def _variable(leaf: Any) -> Array:
    """A copy that the function can have for itself."""
    array = leaf if isinstance(leaf, Array) else _asarray(leaf)
    if not is_inexact(array.dtype):
        raise InvalidError(f"there is no derivative by {array.dtype}; convert it to floats first")
    is_generated = array._storage is not None and array._storage.kind == "generated"
    copy = holding(array._contents()).copy() if is_generated else array.copy()
    copy._is_scalar = array._is_scalar or is_number(leaf)
    return copy


def _matched(tree: Tree, given: Any) -> list[Any]:
    """What stands in the places of the tree's leaves. None stands for zeros."""
    if isinstance(tree, int):
        return [given]
    if isinstance(tree, Fixed):
        return []
    if given is None:
        parts = [None] * len(tree.parts)
    elif isinstance(given, dict) and given.keys() == set(tree.keys):
        parts = [given[key] for key in tree.keys]
    elif isinstance(given, tuple | list) and len(given) == len(tree.parts) - len(tree.names):
        parts = list(given)
    elif type(given) is tree.kind and not isinstance(given, tuple | list | dict):
        parts = []
    else:
        raise InvalidError(
            f"a {type(given).__name__} stands for a {tree.kind.__name__} of {len(tree.parts)} "
            "parts; gradients and tangents must be arranged as their values are"
        )
    parts += [getattr(given, name, None) for name in tree.names][: len(tree.parts) - len(parts)]
    return [x for pair in zip(tree.parts, parts, strict=True) for x in _matched(*pair)]


def _seed(given: Any, part: Part, result: Array) -> Value | None:
    if given is None:
        return None
    if own := nested_of(result):
        if not isinstance(given, Array) or getattr(nested_of(given), "shapes", 0) != own.shapes:
            raise InvalidError("a nested array's gradient or tangent needs elements of its shapes")
        # Equal shapes may still lie on other inner axes.
        laid_out = _filled(result, 0.0)
        laid_out += given
        return tensor_of(laid_out._held())
    device = part.variable.backend.device
    array = given if isinstance(given, Array) else _asarray(given, device=device, copy=None)
    if array.shape != part.structure.shape:
        raise InvalidError(
            f"a gradient or a tangent has shape {array.shape}, and its array {part.structure.shape}"
        )
    return array._held()


def _with_arrows_of(values: Any, rule: Rule | None) -> Any:
    """A rule that is inferred may be the negative of the one that its array is known by."""
    own = values.structure.rule
    if not (rule and own and isinstance(values, Tensor)) or any(np.add(own.signs, rule.signs)):
        return values
    if is_differentiated(values):  # a view would confine its own gradient
        return values
    layout = values.layout
    turned = checked_rule(Rule(rule.signs, np.negative(own.total).tolist()), layout.tiling)
    return copied(values.viewed(interned(layout.tiling, True, layout.blocks, turned)))


def _filled(array: Array, number: float) -> Array:
    """With this number wherever the array stores elements."""
    with overridden({"tape": None}):
        return _filled_like(array, number)


@guarded  # so that ``tw.jit`` makes it one step for special storage
def _filled_like(array: Array, number: float) -> Array:
    return array._copied(lambda tensor: _filled_tensor(tensor, number))


def _filled_tensor(tensor: Tensor, number: float) -> Tensor:
    fill(result := allocate_like(tensor, packed_layout(tensor.layout), tensor.dtype), number)
    return result


def _ones(leaf: Any) -> Any:
    if not isinstance(leaf, Array):
        return 1.0 if is_number(leaf) else np.ones(leaf.shape)
    leaf = leaf if is_inexact(leaf.dtype) else leaf.astype(np.float64)
    if leaf.ndim or leaf._storage:
        return _filled(leaf, 1.0)
    return holding(convert.uploaded(leaf._held().backend, np.ones((), leaf.dtype)))


def _symmetrised(gradient: Array, model: Array) -> Array:
    """The mean over the model's permutations, stored as the model is."""
    names = tuple(f"i{axis}" for axis in range(model.ndim))
    orders = {tuple(range(model.ndim)): 1}
    waiting = list(orders)
    for order in waiting:
        for generator, sign in model.symmetries:
            if (new := tuple(order[n] for n in generator)) not in orders:
                orders[new] = orders[order] * sign
                waiting.append(new)
    mean = sum(
        sign / len(orders) * gradient._indexed(tuple(names[n] for n in order))
        for order, sign in orders.items()
    )
    result = _filled(model, 0.0)
    result._evaluate(names, mean + result._indexed(names))
    return result
