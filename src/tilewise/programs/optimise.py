"""The passes over a traced program, in order."""

import marshal
from functools import cache, partial
from hashlib import sha256
from importlib.resources import files
from typing import Any

from tilewise.compute.cache import cached
from tilewise.compute.scope import Options
from tilewise.ir.program import Program, Type
from tilewise.passes.factoring.emit import factored_program
from tilewise.passes.factoring.search import Problem, factored
from tilewise.passes.fusion import fused
from tilewise.passes.places import placed
from tilewise.passes.sharing import without_dead_steps, without_repeats
from tilewise.passes.slicing import sliced
from tilewise.passes.transposes import without_transposes
from tilewise.plan.statement import result_layout
from tilewise.runtime.fit import allowance
from tilewise.runtime.loops import LoopRunner
from tilewise.runtime.steps import duplicate

# A search over fewer terms is over before a file could be read.
_FEW_TERMS = 24


def optimised(program: Program, options: Options, rearranges: bool) -> Program:
    program = without_transposes(without_dead_steps(program))
    program = without_dead_steps(without_repeats(program))
    if rearranges:
        program = without_dead_steps(factored_program(program, _factored, result_layout))
        program = without_dead_steps(fused(program))
        backends = {own.backend for own in program.types.values() if isinstance(own, Type)}
        if room := min((allowance(x, options.memory_limit) for x in backends), default=0):
            program = sliced(program, room, partial(LoopRunner, options))
    return placed(program, duplicate)


def _factored(problem: Problem) -> Any:
    """The problem has no names, and only rough extents, so one answer serves many programs."""
    if sum(len(total) for _, total in problem.sums) < _FEW_TERMS:
        return factored(problem)
    key = f"{_version_of_search()} {marshal.version} {problem!r}"
    return marshal.loads(cached("programs", key, lambda: marshal.dumps(factored(problem))))


@cache
def _version_of_search() -> str:
    folder = files("tilewise.passes.factoring")
    sources = (
        folder.joinpath(f"{name}.py").read_bytes() for name in ("terms", "operators", "search")
    )
    return sha256(b"".join(sources)).hexdigest()
