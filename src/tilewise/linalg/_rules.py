"""The rules that results would obey. ``Work.matrix`` keeps one only if the result's tiles do."""

from tilewise.linalg._matrix import Matrix
from tilewise.structure.axis import same_charges
from tilewise.structure.rule import Rule, rule_moduli, total_of


def inverse_rule(a: Matrix) -> Rule | None:
    return a.transposed().conjugated().rule


def gram_rule(a: Matrix) -> Rule | None:
    """Of ``a·aᴴ``."""
    signs = a.rule.signs[: a.split] if a.rule else None
    return None if signs is None else Rule([*signs, *(-sign for sign in signs)])


def solution_rule(a: Matrix, b: Matrix) -> Rule | None:
    """The rule of ``b`` less that of ``a``, if their terms in the rows cancel."""
    if a.rule is None or b.rule is None:
        return None
    split, moduli = a.split, rule_moduli(a.rule, a.tiling)
    if moduli != rule_moduli(b.rule, b.tiling):
        return None
    if not all(map(same_charges, a.tiling[:split], b.tiling[:split])):
        return None
    sign = 1 if a.rule.signs[:split] == b.rule.signs[:split] else -1
    signs = [-sign * own for own in a.rule.signs[split:]] + list(b.rule.signs[split:])
    return Rule(signs, (total_of(b.rule, moduli) - sign * total_of(a.rule, moduli)).tolist())
