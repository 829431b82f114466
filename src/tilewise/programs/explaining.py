"""An optimised program in words: its steps, its flops and its peak memory."""

from collections.abc import Iterator
from typing import Any

from tilewise.ir.printer import traced_text
from tilewise.ir.program import Place, Type, Update
from tilewise.plan.distribute.transfer import Transfer
from tilewise.runtime.explain import Explanation
from tilewise.runtime.loops import LoopRunner
from tilewise.runtime.replay import Replay
from tilewise.runtime.stretch import Stretch


def explanation(replay: Replay, inputs: list[Any], traced_steps: int) -> Explanation:
    program = replay.program
    stretches = list(_stretches(replay, 1))
    tables: list[tuple[Any, int]] = [
        (step.table, runs) for stretch, runs in stretches for step in stretch.plan.steps
    ]
    flops, moved = sum(x.flops * n for x, n in tables), sum(x.traffic * n for x, n in tables)
    launches, batches = sum(n for _, n in tables), sum(n for _, n in stretches)
    peak, others = _peak(replay), sum(isinstance(part, Update) for part in replay.parts)
    lines = [
        f"{traced_steps:,} traced steps became {len(program.steps) - 1:,}:",
        traced_text(program, inputs),
        f"total: {flops:,} flops, {moved:,} bytes moved, {peak:,} bytes at the peak, "
        f"{launches:,} kernels in {batches:,} batch{'es' * (batches != 1)}",
    ]
    if others:
        lines.append(f"not in those figures: the work of {others:,} statements that run one by one")
    text = Explanation("\n".join(lines))
    text.kernels = tuple(name for x, _ in stretches for name in x.executable.kernels)
    text.traffic = sum(x.sent * n for x, n in tables if isinstance(x, Transfer))
    text.flops, text.bytes, text.scratch = flops, moved, peak
    return text


def _stretches(replay: Replay, runs: int) -> Iterator[tuple[Stretch, int]]:
    for part in replay.parts:
        if isinstance(part, Stretch):
            yield part, runs
        for body, times in _bodies(part):
            yield from _stretches(body, runs * times)


def _bodies(part: Any) -> list[tuple[Replay, int]]:
    function = getattr(part, "function", None)
    return list(function.bodies.values()) if isinstance(function, LoopRunner) else []


def _peak(replay: Replay) -> int:
    """Of the memory that a run takes beyond its inputs."""
    types, held, peak = replay.program.types, dict[Any, int](), 0
    dead = iter(replay.program.last_reads)
    for part in replay.parts:
        steps = part.updates if isinstance(part, Stretch) else [part]
        ending = {register for _ in steps for register in next(dead)}
        for step in steps:
            if isinstance(step, Update) and isinstance(step.target, Place):
                held[step.result] = held.pop(step.target.register, 0)
            elif isinstance(own := types.get(step.result), Type):
                layout = getattr(own.structure, "layout", own.structure)
                held[step.result] = layout.elements * own.dtype.itemsize
        arena = max((_peak(body) for body, _ in _bodies(part)), default=0)
        if isinstance(part, Stretch):
            arena = part.executable.scratch_bytes
            held = {r: n for r, n in held.items() if r not in ending or r in part.given}
        peak = max(peak, sum(held.values()) + arena)
        held = {register: n for register, n in held.items() if register not in ending}
    return peak
