"""Index expressions: immutable and lazy, they read their arrays only when assigned or reduced."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, ClassVar, NoReturn, Protocol, cast

import numpy as np
from numpy.typing import DTypeLike

from tilewise.arrays.calls import InvalidTypeError, with_guarded_methods
from tilewise.arrays.operators import Operators
from tilewise.arrays.traced import TracedNumber
from tilewise.dtypes import BOOL, DType, as_dtype
from tilewise.errors import InvalidError, TooLargeError, brief, clipped
from tilewise.ir.functions import PREDICATES
from tilewise.notation.form import (
    INNER,
    MAX_DEPTH,
    MAX_OPERANDS,
    SCALAR,
    Form,
    Kind,
    Labels,
    Names,
    as_text,
    brackets_of,
    deal_of,
    mentioned,
    parse_names,
    permuted_names,
)
from tilewise.notation.pointer import formula, pointing
from tilewise.runtime.explain import Explanation
from tilewise.runtime.tensor import Tensor
from tilewise.storage.base import Storage
from tilewise.storage.explaining import explained
from tilewise.structure.lazy import cached_property
from tilewise.tensors.reductions import reduce


class Operand(Protocol):
    """What an expression needs of an array."""

    @property
    def _value(self) -> Tensor | Storage | None: ...
    @property
    def _is_empty(self) -> bool: ...
    @property
    def dtype(self) -> DType: ...


# Past this many parts, a sum or a product is kept in two pieces as it grows.
_LONG = 128
_NUMBERS = (int, float, complex, np.generic, TracedNumber)

# Form's own constructor runs in Python, and every operator of every statement calls it.
_new_form = partial(tuple.__new__, Form)
_name_of = cache(attrgetter("name"))  # NumPy spells a type's name anew each time, in Python


@with_guarded_methods
class Expression(Operators):
    """A formula on arrays with named indices, which is computed only when assigned or reduced.

    ``A["i,j"]`` is an expression, and so is what operators and elementwise functions make of
    expressions and numbers. A product sums over each index that two factors share, unless the left
    side of the assignment has it too.

    Examples:
        >>> x, y = tw.asarray([1.0, 2.0]), tw.Array()
        >>> y["i"] = 2 * x["i"] + x["i"] * x["i"]
        >>> y.tolist()
        [3.0, 8.0]
    """

    __slots__ = ("_arrays", "_depth", "_form", "_scalars")

    # These are built on the class, so ``api.methods`` supplies them.
    evaluate: ClassVar[Callable[..., Any]]
    twist: ClassVar[Callable[..., Expression]]
    __array_function__: ClassVar[Callable[..., Any]]
    _applied: ClassVar[Callable[..., Expression]]

    def __init__(
        self, form: Form, arrays: tuple[Operand, ...], scalars: tuple[Any, ...] = (), depth: int = 0
    ) -> None:
        self._form, self._arrays, self._scalars, self._depth = form, arrays, scalars, depth

    def __add__(self, other: Expression | complex) -> Expression:
        if type(other) in (int, float) and self._is_kept_by(other):
            return self.__radd__(cast(float, other))
        return _join("sum", self, other)

    def __radd__(self, other: complex) -> Expression:
        if type(other) is float and self._is_kept_by(other):
            return self._times_one(1.0)
        if type(other) is not int or other != 0:
            return _join("sum", other, self)
        # Python's sum() starts from 0. That must not make a sum of sparse terms dense, but as in
        # NumPy it turns booleans into integers, so that they are counted.
        has_booleans = any(not x._is_empty and x.dtype == BOOL for x in self._arrays)
        return self._times_one(1) if _may_be_boolean(self._form, has_booleans) else self

    def _times_one(self, one: float) -> Expression:
        """In the type that adding a zero gives. A bare trace would be summed in that type too."""
        form = self._form
        if form.kind == "operand" and len(set(form.names)) < len(form.names):
            form = Form("keep", (form,))
        scaled = Form("product", (SCALAR, form))
        return checked(scaled, self._arrays, (one, *self._scalars), self._depth + 2)

    def _is_kept_by(self, addend: object) -> bool:
        """Whether this adds 0 to arrays whose rule or storage a sum with a number would lose."""
        values = (x._value for x in self._arrays)
        return not addend and any(isinstance(x, Storage) or (x and x.layout.rule) for x in values)

    def __sub__(self, other: Expression | complex) -> Expression:
        if type(other) in (int, float) and self._is_kept_by(other):
            return self.__radd__(cast(float, other))
        return _join("sum", self, other, "minus")

    def __rsub__(self, other: complex) -> Expression:
        return _join("sum", other, self, "minus")

    def __mul__(self, other: Expression | complex) -> Expression:
        return _join("product", self, other)

    def __rmul__(self, other: complex) -> Expression:
        return _join("product", other, self)

    def __truediv__(self, other: Expression | complex) -> Expression:
        return _join("product", self, other, "inverse")

    def __rtruediv__(self, other: complex) -> Expression:
        return _join("product", other, self, "inverse")

    def __neg__(self) -> Expression:
        return self._wrap("neg")

    def __pos__(self) -> Expression:
        return self

    def __bool__(self) -> bool:
        raise InvalidError("an expression has no truth value; reduce it first, as with .norm()")

    def __repr__(self) -> str:
        return f"<tilewise.Expression {clipped(formula(self._form))}>"

    def _has_no_values(self, *_: Any, **__: Any) -> NoReturn:
        raise InvalidTypeError(
            'an expression has no values until it is assigned, as in C["i,j"] = …, '
            "or reduced, as with .sum()"
        )

    __array__ = __float__ = __int__ = __complex__ = __getitem__ = _has_no_values
    __iter__ = None

    def __matmul__(self, other: Any) -> NoReturn:
        raise InvalidTypeError("expressions are multiplied with *, which sums repeated indices")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise InvalidError(
                f"on an expression, numpy.{ufunc.__name__} takes its operands and nothing else"
            )
        return self._operate(ufunc.__name__, *inputs)

    @property
    def real(self) -> Expression:
        """The real parts."""
        return self._operate("real", self)

    @property
    def imag(self) -> Expression:
        """The imaginary parts."""
        return self._operate("imag", self)

    def astype(self, dtype: DTypeLike) -> Expression:
        """Convert the values as ``numpy.ndarray.astype`` does.

        Args:
            dtype: The new type.

        Examples:
            >>> tw.asarray([1.5])["i"].astype("int64").evaluate("i").tolist()
            [1]
        """
        return self._wrap("cast", (_name_of(as_dtype(dtype)),))

    def conj(self) -> Expression:
        """The complex conjugate."""
        return self._wrap("conj")

    def keep(self, names: Labels) -> Expression:
        """Keep indices free that a product would otherwise sum over.

        Args:
            names: The indices, such as ``"i,j"``.

        Examples:
            >>> x = tw.asarray([1.0, 2.0])
            >>> (x["i"] * x["i"]).keep("i").max()
            4.0
        """
        return self._wrap("keep", self._own(index_names(names), "keep"))

    def mask(self, pattern: Expression) -> Expression:
        """Compute this expression only in the tiles that another array stores. The rest is zero.

        Args:
            pattern: That array with its indices, such as ``S["i,j"]``.

        Examples:
            >>> S = tw.eye(2, tiles=1, sparse=True)
            >>> tw.full((2, 2), 3.0)["i,j"].mask(S["i,j"]).evaluate("i,j").tolist()
            [[3.0, 0.0], [0.0, 3.0]]
        """
        if not isinstance(pattern, Expression) or pattern._form.kind != "operand":
            raise InvalidError('a mask is one array with its indices, as in .mask(S["i,j"])')
        self._own(pattern._form.names, "mask")
        form = Form("mask", (self._form, pattern._form))
        return checked(form, self._arrays + pattern._arrays, self._scalars, self._depth + 1)

    def symmetrize(self, *groups: Labels) -> Expression:
        """Sum this expression over permutations of its indices, with no normalising factor.

        Args:
            *groups: The indices to permute among themselves, such as ``"i,j", "a,b"``. Names in
                brackets move together, as in ``"(i,a),(j,b)"``. With slashes, as in ``"a/b,c"``,
                there is one term for each way to share the names among the parts.

        Examples:
            >>> A = tw.asarray([[1.0, 2.0], [5.0, 0.0]])
            >>> A["i,j"].symmetrize("i,j").evaluate("i,j").tolist()
            [[2.0, 7.0], [7.0, 0.0]]
        """
        return self._symmetrised("symmetrize", groups)

    def antisymmetrize(self, *groups: Labels) -> Expression:
        """Sum this expression over permutations of its indices, each with its sign.

        Args:
            *groups: The indices to permute, as in ``symmetrize``. So ``"i,j", "a/b,c"`` is the
                operator P(ij)P(a/bc).

        Examples:
            >>> A = tw.asarray([[1.0, 2.0], [5.0, 0.0]])
            >>> R = A["i,j"].antisymmetrize("i,j").evaluate("i,j")
            >>> R.to_numpy()[1].tolist(), R.antisymmetric
            ([3.0, 0.0], ((0, 1),))
        """
        return self._symmetrised("antisymmetrize", groups)

    def sum(self, names: Labels | None = None) -> Any:
        """Return the sum of all elements as a number, or the sums along some indices.

        Args:
            names: The indices to sum over. With them, the result is an expression.

        Examples:
            >>> A = tw.ones((2, 3))
            >>> A["i,j"].sum(), A["i,j"].sum("j").evaluate("i").tolist()
            (6.0, [3.0, 3.0])
        """
        return self._reduce("sum") if names is None else self._along("total", names)

    def dot(self, other: Expression) -> Any:
        """Return ``Σ self·other`` over the free indices, as a number.

        Args:
            other: An expression with the same free indices.

        Examples:
            >>> x = tw.asarray([1.0, 2.0])
            >>> x["i"].dot(x["i"])
            5.0
        """
        return self._paired(other, "dot")._reduce("dot")

    def inner(self, other: Expression) -> Any:
        """Return ``Σ conj(self)·other`` over the free indices, as a number.

        Args:
            other: An expression with the same free indices.

        Examples:
            >>> x = tw.asarray([1.0, 2.0])
            >>> x["i"].inner(x["i"])
            5.0
        """
        return self._paired(other, "inner")._reduce("inner")

    def norm(self) -> float:
        """The Frobenius norm."""
        return cast(float, self._reduce("norm"))

    def squared_norm(self) -> float:
        """The square of the Frobenius norm."""
        return cast(float, self._reduce("squared_norm"))

    def prod(self, names: Labels | None = None) -> Any:
        """Return the product of all elements as a number, or the products along some indices.

        Args:
            names: The indices to multiply along. With them, the result is an expression.

        Examples:
            >>> tw.asarray([2.0, 3.0])["i"].prod()
            6.0
        """
        return self._reduce("prod") if names is None else self._along("prod", names)

    def min(self, names: Labels | None = None) -> Any:
        """Return the smallest element as a number, or the minima along some indices.

        Args:
            names: The indices to reduce. With them, the result is an expression.

        Examples:
            >>> tw.asarray([2.0, 3.0])["i"].min()
            2.0
        """
        return self._reduce("min") if names is None else self._along("min", names)

    def max(self, names: Labels | None = None) -> Any:
        """Return the largest element as a number, or the maxima along some indices.

        Args:
            names: The indices to reduce. With them, the result is an expression.

        Examples:
            >>> tw.asarray([2.0, 3.0])["i"].max()
            3.0
        """
        return self._reduce("max") if names is None else self._along("max", names)

    def abs_min(self) -> Any:
        """The least magnitude."""
        return self._reduce("abs_min")

    def abs_max(self) -> Any:
        """The greatest magnitude."""
        return self._reduce("abs_max")

    def explain(self, names: Labels) -> Explanation:
        """Describe how ``evaluate`` would compute this expression, without computing it.

        Args:
            names: The indices of the result.

        Examples:
            >>> A = tw.ones((3, 3))
            >>> (A["i,k"] * A["k,j"]).explain("i,j").flops
            54
        """
        left = index_names(names)
        return explained(self._form, left, self._values(left), self._scalars)

    def _operate(self, name: str, *operands: Any) -> Expression:
        other = operands[-1]
        is_operand = isinstance(other, Expression) or is_number(other) or hasattr(other, "shape")
        if name in ("equal", "not_equal") and not is_operand:
            return NotImplemented  # type: ignore[no-any-return]  # so None is merely unequal
        return Expression._applied(name, *operands)

    def _along(self, kind: Kind, names: Labels) -> Expression:
        method = "sum" if kind == "total" else kind
        bound = self._own(index_names(names), method)
        if len(set(bound)) < len(bound):
            raise InvalidError(f"an index stands twice in .{method}({brief(names)})")
        return self._wrap(kind, bound)

    def _symmetrised(self, kind: Kind, given: Sequence[Labels]) -> Expression:
        groups = tuple(map(as_text, given))
        self._own(_permuted(kind, groups), kind)
        return self._wrap(kind, groups)

    def _values(self, left: Names | None = None) -> list[Tensor | Storage]:
        values: list[Any] = [array._value for array in self._arrays]
        if None in values:
            place = values.index(None)
            message = f"operand {place + 1} is empty: nothing has been assigned to it yet"
            raise pointing(message, self._form, left, lambda at, _: at == place)
        return values

    def _reduce(self, name: str) -> Any:
        return reduce(name, self._form, self._values(), self._scalars)

    def _wrap(self, kind: Kind, names: Names = ()) -> Expression:
        form = _new_form((kind, (self._form,), names, (), ()))
        return checked(form, self._arrays, self._scalars, self._depth + 1)

    def _paired(self, other: Expression, method: str) -> Expression:
        if not isinstance(other, Expression):
            raise InvalidError(f'{method} takes an expression, as in .{method}(B["i,j"])')
        form = Form("dot", (self._form, other._form))
        return Expression(form, self._arrays + other._arrays, self._scalars + other._scalars)

    def _own(self, names: Names, method: str) -> Names:
        used = _mentioned(self._form)
        for name in names:
            if name not in used:
                raise InvalidError(
                    f'.{method} names index "{name}", but the expression has "{",".join(used)}"'
                )
        return names


class _Growing(Expression):
    """A long sum or product in two pieces, so that one more part does not copy all the others."""

    def __init__(self, head: Expression, tail: Expression) -> None:
        self._head, self._tail, self._depth = head, tail, max(head._depth, tail._depth)

    @cached_property
    def _form(self) -> Form:  # type: ignore[override]
        head, parts = self._head._form, self._tail._form.parts
        brackets = head.brackets and head.brackets + (1,) * len(parts)
        return Form(head.kind, head.parts + parts, (), brackets)

    @cached_property
    def _arrays(self) -> tuple[Operand, ...]:  # type: ignore[override]
        return self._head._arrays + self._tail._arrays

    @cached_property
    def _scalars(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self._head._scalars + self._tail._scalars

    def _extended(self, right: Any, wrapper: Kind | None) -> Expression:
        head = self._head
        tail = _join(head._form.kind, self._tail, right, wrapper)
        if isinstance(tail, _Growing) or tail._form.brackets:
            return _join(head._form.kind, _whole(self), right, wrapper)
        if sum(len(x._arrays) + len(x._scalars) for x in (head, tail)) > MAX_OPERANDS:
            raise _too_large()
        return _Growing(head, tail)


def _whole(growing: _Growing) -> Expression:
    return Expression(growing._form, growing._arrays, growing._scalars, growing._depth)


def _may_be_boolean(form: Form, has_booleans: bool) -> bool:
    """Errs towards True. ``has_booleans`` says whether any of its operands is boolean."""
    if form.kind in ("operand", "cast"):
        return has_booleans if form.kind == "operand" else form.names == ("bool",)
    if form.kind == "function" and form.names[0] in PREDICATES:
        return True
    parts = form.parts[:1] if form.kind == "mask" else form.parts
    return all(_may_be_boolean(part, has_booleans) for part in parts)


def index_names(names: object) -> Names:
    return parse_names(as_text(names))


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS) and not isinstance(value, np.flexible)


def as_expression(value: Any) -> Expression:
    """An expression as it is, or a number or an array of rank 0 as one."""
    if isinstance(value, Expression):
        return value
    if type(value) in (float, int, complex, TracedNumber):
        return Expression(SCALAR, (), (value,))
    if isinstance(value, Operators) and getattr(value, "shape", None) == ():
        return Expression(Form("operand"), (cast(Operand, value),))
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, np.generic):
        as_dtype(value.dtype)  # refuses text and dates
    else:
        kind = next((t for t in (float, bool, int, complex) if isinstance(value, t)), None)
        if kind is None and isinstance(value, Operators):
            raise InvalidError('an expression takes arrays with their indices, as in B["i,j"]')
        if kind is None:
            raise InvalidError(
                f"this {type(value).__name__} cannot stand in an expression; that takes numbers, "
                'and tilewise arrays with their indices, as in tw.asarray(x)["i,j"]'
            )
        value = kind(value)
    return Expression(SCALAR, (), (value,))


def _join(kind: Kind, left: Any, right: Any, wrapper: Kind | None = None) -> Expression:
    """Python hides brackets, so a chain of sums, or of products, is one form."""
    if type(left) is Expression:
        first = left
    elif type(left) is _Growing and left._head._form.kind == kind:
        return left._extended(right, wrapper)
    else:
        first = as_expression(left)
    second = right if type(right) is Expression else as_expression(right)
    head, tail = first._form, second._form
    if head.kind == kind:
        parts, depth = head.parts, first._depth
    else:
        parts, depth = (head,), first._depth + 1
    brackets = head.brackets if head.kind == kind else ()
    if wrapper is None and kind == tail.kind == "product":
        *within, last = brackets_of(tail)
        brackets = (*brackets_of(Form(kind, parts, (), brackets)), *within, last + 1)
        parts, depth = parts + tail.parts, max(depth, second._depth)
    else:
        brackets = brackets and (*brackets, 1)
        parts = (*parts, tail if wrapper is None else Form(wrapper, (tail,)))
        depth = max(depth, second._depth + 1)
    arrays, scalars = first._arrays + second._arrays, first._scalars + second._scalars
    joined = checked(_new_form((kind, parts, (), brackets, ())), arrays, scalars, depth)
    return joined if len(parts) < _LONG else _Growing(joined, Expression(Form(kind), ()))


@lru_cache(maxsize=256)
def _permuted(kind: Kind, groups: Names) -> Names:
    """The indices in a symmetriser's groups, which must be well formed."""
    deals, names = list(map(deal_of, groups)), permuted_names(Form(kind, (), groups))
    is_short = any(len(deal) < 2 or not all(deal) for deal in deals)
    if not deals or is_short or INNER in names or len(set(names)) < len(names):
        raise InvalidError(
            f'.{kind} takes groups of two or more distinct indices, as in .{kind}("i,j", "a,b")'
        )
    for text, deal in zip(groups, deals, strict=True):
        lengths = {len(unit) for hand in deal for unit in hand}
        if len(lengths) > 1 or 0 in lengths:
            raise InvalidError(f"the brackets in {brief(text)} need equally many indices")
    return names


@lru_cache(maxsize=64)
def _mentioned(form: Form) -> dict[str, None]:
    return dict.fromkeys(mentioned(form))


def checked(
    form: Form, arrays: tuple[Operand, ...], scalars: tuple[Any, ...], depth: int
) -> Expression:
    if depth > MAX_DEPTH or len(arrays) + len(scalars) > MAX_OPERANDS:
        raise _too_large()
    return Expression(form, arrays, scalars, depth)


def _too_large() -> TooLargeError:
    return TooLargeError(
        f"an expression can nest {MAX_DEPTH} deep and hold {MAX_OPERANDS:,} operands; "
        "assign part of this one to an array"
    )
