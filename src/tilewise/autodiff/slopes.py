"""The derivatives of the elementwise functions."""

from collections.abc import Callable
from math import log, pi
from typing import Any, TypeAlias

from tilewise.dtypes import BOOL, DType, real_type
from tilewise.ir.functions import PREDICATES
from tilewise.ir.nodes import Node, apply, call, cast, combine

Constants: TypeAlias = Callable[[complex, DType], Node]


class Term:
    """A node with Python's operators, whose attributes are the functions of the table."""

    def __init__(self, node: Node, constants: Constants) -> None:
        self.node, self._constants = node, constants

    def __add__(self, other: "Term | complex") -> "Term":
        return self._new(combine("add", [self.node, self._like(other)]))

    def __mul__(self, other: "Term | complex") -> "Term":
        return self._new(combine("mul", [self.node, self._like(other)]))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Term":
        return self._new(apply("neg", self.node))

    def __sub__(self, other: "Term | complex") -> "Term":
        return self + -other

    def __rsub__(self, other: complex) -> "Term":
        return -self + other

    def __truediv__(self, other: "Term") -> "Term":
        return self * (1 / other)

    def __rtruediv__(self, other: complex) -> "Term":
        inverse = self._new(apply("recip", self.node))
        return inverse if other == 1 else inverse * other

    def __getattr__(self, name: str) -> Callable[..., "Term"]:
        own = self.node.dtype
        dtype = BOOL if name in PREDICATES else own
        dtype = real_type(own) if name in ("real", "imag", "absolute") else dtype
        return lambda *others: self._new(call(name, dtype, [self.node, *map(self._like, others)]))

    def to(self, like: "Term") -> "Term":
        return self._new(cast(self.node, like.node.dtype))

    def only(self, condition: "Term", otherwise: Any = 0) -> "Term":
        args = [condition.node, self.node, self._like(otherwise)]
        return self._new(call("where", self.node.dtype, args))

    def or_one(self) -> "Term":
        """With 1 in place of 0."""
        return self.only(self.not_equal(0), 1)

    def _like(self, other: Any) -> Node:
        dtype = self.node.dtype
        return cast(other.node, dtype) if isinstance(other, Term) else self._constants(other, dtype)

    def _new(self, node: Node) -> "Term":
        return Term(node, self._constants)


Rule: TypeAlias = Callable[..., Term]


def _power_by_base(y: Term, x: Term, p: Term) -> Term:
    return p * x.power((p - 1).only(p.not_equal(0)))


# Of the result and the arguments, the slope by each argument. All are holomorphic or real.
SLOPES: dict[str, tuple[Rule | None, ...]] = {
    "square": (lambda y, x: 2 * x,),
    **dict.fromkeys(("reciprocal", "recip"), (lambda y, x: -(y * y),)),
    **dict.fromkeys(
        ("power", "float_power"), (_power_by_base, lambda y, x, p: y * x.or_one().log())
    ),
    "sqrt": (lambda y, x: 0.5 / y,),
    "cbrt": (lambda y, x: 1 / (3 * y * y),),
    "hypot": (lambda y, a, b: a / y.or_one(), lambda y, a, b: b / y.or_one()),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * log(2),),
    "expm1": (lambda y, x: x.exp(),),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: 1 / (x * log(2)),),
    "log10": (lambda y, x: 1 / (x * log(10)),),
    "log1p": (lambda y, x: 1 / (x + 1),),
    "logaddexp": (lambda y, a, b: (a - y).exp(), lambda y, a, b: (b - y).exp()),
    "logaddexp2": (lambda y, a, b: (a - y).exp2(), lambda y, a, b: (b - y).exp2()),
    "sin": (lambda y, x: x.cos(),),
    "cos": (lambda y, x: -x.sin(),),
    "tan": (lambda y, x: 1 + y.square(),),
    "arcsin": (lambda y, x: 1 / (1 - x.square()).sqrt(),),
    "arccos": (lambda y, x: -1 / (1 - x.square()).sqrt(),),
    "arctan": (lambda y, x: 1 / (1 + x.square()),),
    "arctan2": (
        lambda y, a, b: b / (a.square() + b.square()),
        lambda y, a, b: -a / (a.square() + b.square()),
    ),
    "sinh": (lambda y, x: x.cosh(),),
    "cosh": (lambda y, x: x.sinh(),),
    "tanh": (lambda y, x: 1 - y.square(),),
    "arcsinh": (lambda y, x: 1 / (x.square() + 1).sqrt(),),
    "arccosh": (lambda y, x: 1 / ((x - 1).sqrt() * (x + 1).sqrt()),),
    "arctanh": (lambda y, x: 1 / (1 - x.square()),),
    "copysign": (lambda y, a, b: a.sign() * y.sign(), None),
}


def _extreme(beats: str) -> tuple[Rule, Rule]:
    """Equal arguments share the gradient, as in PyTorch."""

    def share(g: Term, y: Term, own: Term, other: Term) -> Term:
        wins = getattr(own, beats)(other).logical_or(other.isnan())
        return g.only(wins, (0.5 * g).only(own.equal(other)))

    return share, lambda g, y, a, b: share(g, y, b, a)


def _of_magnitude(g: Term, y: Term, x: Term) -> Term:
    return g.to(x) * x.sign()


def _of_sign(g: Term, y: Term, x: Term) -> Term:
    """A complex sign is the phase, which follows only a change across the radius."""
    return (g - y * (g / y.or_one()).real()).only(x.not_equal(0)) / x.absolute().or_one().to(x)


# Of the result's gradient, the result and the arguments, the gradient of each argument. Where there
# is None, the function is constant in pieces.
PULLBACKS: dict[str, tuple[Rule | None, ...]] = {
    "where": (None, lambda g, y, c, a, b: g.only(c), lambda g, y, c, a, b: g.only(c.logical_not())),
    **dict.fromkeys(("maximum", "fmax"), _extreme("greater")),
    **dict.fromkeys(("minimum", "fmin"), _extreme("less")),
    **dict.fromkeys(("absolute", "fabs", "abs"), (_of_magnitude,)),
    "abs2": (lambda g, y, x: 2 * g.to(x) * x,),
    "real": (lambda g, y, x: g.to(x),),
    "imag": (lambda g, y, x: g.to(x) * (1j if x.node.dtype.kind == "c" else 0),),
    "sign": (_of_sign,),
    "nan_to_num": (lambda g, y, x, *_: g.only(x.isfinite()), None, None, None),
    "heaviside": (None, lambda g, y, x, h: g.only(x.equal(0))),
    "remainder": (lambda g, *_: g, lambda g, y, a, b: -g * a.floor_divide(b)),
    "fmod": (lambda g, *_: g, lambda g, y, a, b: -g * ((a - y) / b).rint()),
    "nextafter": (lambda g, *_: g, None),
    "floor_divide": (None, None),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint"), (None,)),
    **dict.fromkeys(("deg2rad", "radians"), (lambda g, y, x: g * (pi / 180),)),
    **dict.fromkeys(("rad2deg", "degrees"), (lambda g, y, x: g * (180 / pi),)),
}
