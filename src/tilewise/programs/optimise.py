"""The passes over a traced program, in order."""

from tilewise.compute.scope import Options
from tilewise.ir.program import Program
from tilewise.passes.places import placed
from tilewise.passes.sharing import without_dead_steps, without_repeats
from tilewise.runtime.steps import duplicate


def optimised(program: Program, options: Options, rearranges: bool) -> Program:
    program = without_dead_steps(without_repeats(without_dead_steps(program)))
    return placed(program, duplicate)
