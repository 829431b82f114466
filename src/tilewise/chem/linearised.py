"""The CCSD equations as a graph, to be differentiated at their solution."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, cast

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, Method, New
from tilewise.chem.derivatives import Node, Program, Symbol, gradient, mapped, tangent
from tilewise.chem.integrals import Integrals


class Linearised:
    """The nodes of the Lagrangian L = E + Σ z·residuals, as a function of t, z and f."""

    def __init__(self, method: Method, g: Integrals, t: Amplitudes) -> None:
        self.method, self.g = method, g
        self._known: dict[Node, tw.Array] = {}
        symbols: dict[str, Any] = {f.name: self._input(getattr(g, f.name)) for f in fields(g)}
        symbols |= {"eightfold": g.eightfold, "fitted": g.fitted, "closed": g.closed}
        symbols["half_ladder"] = lambda tau: Symbol(mapped(g.half_ladder, tau.node))
        t1, t2, z1, z2 = self._input(t.t1), self._input(t.t2), Symbol(), Symbol()
        arguments = Integrals(**symbols), cast(Amplitudes, (t1, t2)), cast(New, Symbol)
        r1, r2 = cast(tuple[Symbol, Symbol], method.residuals(*arguments))
        energy, lagrangian = cast(Symbol, method.energy(*arguments)), Symbol()
        lagrangian[""] = z1["i,a"] * r1["i,a"] + z2["i,j,a,b"] * r2["i,j,a,b"]

        self.amplitudes = [t1.node, t2.node]
        self.multipliers = [z1.node, z2.node]
        self.fock: list[Node] = [symbols[name].node for name in ("foo", "fov", "fvv")]
        self.residuals = [r1.node, r2.node]
        self.constraint = lagrangian.node
        self.lagrangian = Node("", energy.node.terms + lagrangian.node.terms)

    def program(self, outputs: Sequence[Node], arguments: Sequence[Node]) -> Program:
        return Program(outputs, arguments, self._known)

    def residuals_by(self, inputs: Sequence[Node]) -> Program:
        """The change of the residuals, as a function of the changes of some inputs."""
        changes = {node: Node() for node in inputs}
        return self.program(tangent(self.residuals, changes), list(changes.values()))

    def transposed_jacobian(self) -> Program:
        return self.program(gradient(self.constraint, self.amplitudes), self.multipliers)

    def _input(self, value: tw.Array) -> Symbol:
        symbol = Symbol()
        self._known[symbol.node] = value
        return symbol
