"""Checks that a graph is well formed, so that a faulty pass is an error and not a wrong number."""

from tilewise.dtypes import is_half, real_type
from tilewise.ir.nodes import (
    Apply,
    Call,
    Input,
    Mask,
    Node,
    Operand,
    Symmetrised,
    is_op,
    summed_at,
)
from tilewise.ir.statement import Statement


def verify(statement: Statement) -> None:
    if stray := set(statement.value.free) - set(statement.free):
        raise AssertionError(f"indices {stray} are neither summed nor free")
    verify_graph(statement.value)


def verify_graph(root: Node) -> None:
    for node in root.walk():
        if fault := _type_fault(node) or _index_fault(node):
            raise AssertionError(f"{type(node).__name__} of {node.dtype} {fault}")


def _type_fault(node: Node) -> str | None:
    if isinstance(node, Input | Operand) or is_op(node, "cast"):
        return None
    if is_half(node.dtype) and not isinstance(node, Mask):
        return "computes in 16 bits"
    if isinstance(node, Call):  # whose signature is NumPy's
        return None
    is_magnitude = isinstance(node, Apply) and node.op in ("abs", "abs2")
    for arg in node.args[:1] if isinstance(node, Mask) else node.args:
        if (real_type(arg.dtype) if is_magnitude else arg.dtype) != node.dtype:
            return f"has an argument of {arg.dtype}"
    return None


def _index_fault(node: Node) -> str | None:
    own = sum(node.groups, ()) if isinstance(node, Symmetrised) else summed_at(node)
    if len(set(own)) < len(own):
        return f"repeats one of the indices {own}"
    if own and not set(own) <= set(node.shape if node.is_bound else ()).union(
        *(arg.shape if arg.is_bound else arg.free for arg in node.args)
    ):
        return f"runs over indices {own}, of which its arguments lack one"
    return None
