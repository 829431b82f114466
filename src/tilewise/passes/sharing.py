"""Leaves out the steps of a traced program that repeat earlier ones, or that nothing needs."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilewise.ir.canonical import Naming, Speller, Spelling
from tilewise.ir.nodes import SHORT_TREE, Input, Node, Symmetrised
from tilewise.ir.program import Action, Place, Program, Step, Update, reads
from tilewise.passes.editing import redirected, type_at
from tilewise.structure.layout import Layout
from tilewise.structure.permutations import Group


def needed_steps(steps: Sequence[Step], wanted: Iterable[Any], effects: bool = False) -> list[Step]:
    needed, kept = set(wanted), []
    for step in reversed(steps):
        if step.result in needed or (effects and isinstance(step, Action) and step.has_effect):
            needed.update(reads(step))
            kept.append(step)
    return kept[::-1]


def without_dead_steps(program: Program) -> Program:
    wanted = [program.result, *program.checked]
    return replace(program, steps=tuple(needed_steps(program.steps, wanted, effects=True)))


def without_repeats(program: Program) -> Program:
    """Statements are equal up to names, the order of factors and terms, and declared symmetry."""
    firsts: dict[Hashable, int] = {}
    earlier: dict[int, int] = {}
    numbering, steps = dict[Hashable, int](), []
    for step in program.steps:
        step = redirected(step, earlier)
        if isinstance(step, Update):
            key = (_spelled(step, program.types, numbering), step.target)
        else:
            key = (step.result if step.has_effect else step.function, step.operands)
        first = firsts.setdefault((key, program.types.get(step.result)), step.result)
        if first == step.result:
            steps.append(step)
        else:
            earlier[step.result] = first
    checked = frozenset(earlier.get(register, register) for register in program.checked)
    return replace(program, steps=tuple(steps), checked=checked)


def _spelled(update: Update, types: Mapping[int, Any], numbering: dict[Hashable, int]) -> Hashable:
    def number_of(key: Hashable) -> int:
        return numbering.setdefault(key, len(numbering))

    def leaf(node: Node, names: Naming) -> Spelling:
        assert isinstance(node, Input)
        group = getattr(structures[node.slot], "group", Group(0))
        own, sign = group.arranged([names.get(label, "1") for label in node.labels])
        return Spelling(f"x{number_of(update.operands[node.slot])}[{','.join(own)}]", sign)

    statement, value = update.statement, update.statement.value
    numbers = [number_of(x if isinstance(x, Place) else repr(x)) for x in update.numbers]
    structures = [type_at(place, types).structure for place in update.operands]
    commutes = all(isinstance(x, Layout) or hasattr(x, "group") for x in structures)
    if not commutes or value.height > SHORT_TREE or Symmetrised in map(type, value.walk()):
        return value, statement.free, statement.outer, update.operands, *numbers
    return Speller(leaf, numbers).spell(value, statement.free)
