"""Statements on spread tensors: the ranks agree on the work, plan their shares, and run them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilewise.comm.messages import Networked
from tilewise.compute.backend import Backend
from tilewise.errors import InvalidError, within_limits
from tilewise.plan.distribute.assign import Ranks
from tilewise.plan.distribute.lowering import lower_share, most_pieces
from tilewise.plan.distribute.transfer import Transfer
from tilewise.plan.request import APART, OVERLAPS, SAME, Request
from tilewise.plan.screen import Screened
from tilewise.plan.slices import Slicing, slice_count
from tilewise.plan.statement import Statement, analyse
from tilewise.plan.steps import Plan
from tilewise.runtime.cache import plans
from tilewise.runtime.executor import Executable
from tilewise.runtime.fit import Attempt, allowance, attempt, fitted
from tilewise.runtime.options import current
from tilewise.runtime.replicas import require_alike
from tilewise.runtime.tensor import Home, Spread, Tensor, local_buffer
from tilewise.runtime.wording import formula
from tilewise.structure.distribution import Distribution
from tilewise.structure.layout import Layout
from tilewise.structure.owners import is_spread, overlap

# What a rank computes, roughly, in the time in which it sends a byte.
_HOST_FLOPS_PER_BYTE, _CARD_FLOPS_PER_BYTE = 32.0, 1024.0


class _Wish(IntEnum):
    """The ranks follow the greatest, so what one has in its cache never sets it apart."""

    RUN = 0
    UNFOLD_SCALARS = 1
    PLAN = 2


class _Postponed(Exception):
    """Another rank is not ready to run; the argument is its wish."""


class _Share(NamedTuple):
    executable: Executable
    in_place: bool
    distribution: Distribution
    has_peers: bool  # whether other ranks wait for this one as it runs
    version: int  # tells the shares of one plan from those of another slicing
    replicas: tuple[int, ...]  # the positions of the replicated operands whose values it reads


class SpreadStatement:
    """A request in which the target or an operand is spread."""

    def __init__(
        self,
        request: Request,
        backend: Backend,
        operands: Sequence[Tensor],
        target: Tensor | None,
        numbers: Sequence[complex],
    ) -> None:
        self.backend, self.operands, self.target, self.numbers = backend, operands, target, numbers
        tensors = [t for t in (target, *operands) if t is not None]
        spreads = [tensor.spread for tensor in tensors if tensor.spread is not None]
        self.home, self.comm = spreads[0], spreads[0].comm
        if any(spread.comm is not self.comm for spread in spreads):
            raise InvalidError(
                "these arrays are spread over different communicators; "
                'bring them together through redistribute("replicated")'
            )
        aliases = map(self._alias, operands, request.operands)
        self.request = request._replace(operands=tuple(aliases))
        self.facts = repr(
            (
                [tensor.spread and tensor.spread.serial for tensor in tensors],
                numbers,
                backend.on_host,
                current().memory_limit,
            )
        )

    def run(self, screened: Screened | None) -> tuple[Tensor, float, bool] | None:
        """As ``evaluate``; None if the scalars call for a literal plan."""
        options, comm = current(), self.comm
        _, survivors, error = screened or (None, None, 0.0)
        subject, details = _identity(self.request)
        details += f"{self.facts}{survivors}".encode()
        replicated = self.target is not None and self.target.spread is None
        home = None if replicated else (self.home.distribution, self.home.tiling)
        key = (self.request, comm, home, self.backend, options.settings, options.memory_limit)
        with comm.lock:
            share = plans.get((key, survivors))
            while True:
                try:
                    result, skips_zeros = self._run(share, subject, details)
                    return result, error, skips_zeros
                except _Postponed as postponed:
                    if postponed.args[0] == _Wish.UNFOLD_SCALARS:
                        return None
                share = self._prepare(screened)[1]
                plans.put((key, survivors), share, share.executable.nbytes + self.request.nbytes)

    def plan(self, screened: Screened | None) -> tuple[Plan, Backend]:
        subject, details = _identity(self.request)
        with self.comm.lock:
            self.comm.agree(f"explaining {subject}", details + self.facts.encode())
            plan, share = self._prepare(screened)
        return plan, share.executable.backend

    def _run(self, share: _Share | None, subject: str, details: bytes) -> tuple[Tensor, bool]:
        comm, target, stage = self.comm, self.target, "alone"

        def agree(wish: _Wish = _Wish.RUN) -> None:
            nonlocal stage
            stage = "agreeing"
            outcome, alike = comm.agree(
                subject, details, wish, 0 if share is None else share.version
            )
            if outcome or not alike:
                raise _Postponed(outcome if alike else _Wish.PLAN)
            for position in () if share is None else share.replicas:
                what = f"operand {position + 1} of {subject}, which is not spread"
                require_alike(comm, self.operands[position], what)
            stage = "running"

        try:
            # Once messages are under way, no rank can stop by itself.
            if (cancel := current().cancel) is not None:
                cancel.check()
            values = None if share is None else share.executable.arguments(self.numbers)
            if share is None or values is None:
                agree(_Wish.PLAN if share is None else _Wish.UNFOLD_SCALARS)
                raise AssertionError("a wish was not heard")
            executable, in_place, distribution = share[:3]
            if target is None or not in_place:
                layout, dtype = executable.layout, executable.dtype
                buffer = local_buffer(self.backend, layout, dtype, comm.rank)
                target = Tensor(self.backend, buffer, layout, dtype)
            executable.run(target, self.operands, values, None, agree)
        except BaseException as error:
            if stage == "running" and share is not None and share.has_peers:
                comm.strand()
            elif stage == "alone" and isinstance(error, Exception):
                comm.agree(subject, details, error=error)
            raise
        if not in_place and distribution != "replicated":
            target.spread = Spread(Home(comm, distribution), target.layout.tiling)
        return target, executable.skips_zeros

    def _prepare(self, screened: Screened | None) -> tuple[Plan, _Share]:
        comm, options = self.comm, current()
        backend: Any = Networked(self.backend, comm)
        sharers = comm.node.ranks if options.memory_limit is None and backend.on_host else 1
        with comm.together("planning") as ballot, within_limits("planning this statement"):
            statement = screened.statement if screened else analyse(self.request)
            self._check_layouts(statement)
            ballot.wish = -min(allowance(backend, options.memory_limit) // sharers, 2**62)
        limit = -ballot.wish
        rate = _HOST_FLOPS_PER_BYTE if backend.on_host else _CARD_FLOPS_PER_BYTE
        ranks = Ranks(comm.rank, comm.size, self._distribution(statement), limit, rate)

        tried: list[Slicing] = []

        def try_slicing(slicing: Slicing) -> Attempt:
            tried.append(slicing)
            # If one slice does not fit, there is no need to plan them all.
            if slicing and (sample := planned(slicing, sample=True)).needed > limit:
                return sample
            return planned(slicing)

        def planned(slicing: Slicing, sample: bool = False) -> Attempt:
            with comm.together("planning") as ballot, within_limits("planning this statement"):
                plan = lower_share(statement, slicing, ranks, sample)
                executable = Executable(replace(plan, in_place=True), backend, options.settings)
                own = attempt(statement, slicing, plan, executable, limit)
                ballot.details, ballot.wish = plan.layout.digest, own.needed
            if ballot.wish <= limit:
                return own
            # The rank that needs most memory decides how all of them slice.
            needed, finer = max(comm.gather(own[2:], "planning"), key=lambda need: need[0])
            if finer is not None and slice_count(statement, finer) > most_pieces(limit):
                finer = None
            return own._replace(needed=needed, finer=finer)

        plan, executable = fitted(try_slicing, backend, limit)
        has_peers = any(isinstance(step.table, Transfer) for step in plan.steps)
        version = hash((limit, *sorted(tried[-1].items()))) % 2**60
        read = sorted({operand.slot - 1 for operand in statement.value.operands()})
        replicas = tuple(n for n in read if self.operands[n].spread is None)
        share = _Share(executable, plan.in_place, ranks.distribution, has_peers, version, replicas)
        return plan, share

    def _distribution(self, statement: Statement) -> Distribution:
        """Of a new result: the target's, or else that of the first operand that is spread."""
        if not statement.tiling or (self.target is not None and self.target.spread is None):
            return "replicated"
        return self.home.home_for(statement.tiling).distribution

    def _alias(self, operand: Tensor, spec: tuple[Layout, Any, int]) -> tuple[Layout, Any, int]:
        """Addresses would tell ranks that hold nothing another story, so the layouts decide."""
        target, (layout, dtype, _) = self.target, spec
        if target is None or (operand.spread is None and target.spread is None):
            return spec
        if operand.spread is not target.spread:
            return layout, dtype, APART
        if layout is target.layout:
            return layout, dtype, SAME
        return layout, dtype, OVERLAPS if _overlap(layout, target.layout) else APART

    def _check_layouts(self, statement: Statement) -> None:
        for operand in statement.value.operands():
            tensor = self.operands[operand.slot - 1]
            if len(operand.pattern) and is_spread(operand.blocks) != (tensor.spread is not None):
                raise InvalidError("this view of a spread array has lost track of its owners")


@lru_cache(maxsize=1024)
def _overlap(first: Layout, second: Layout) -> bool:
    return overlap(first.blocks, second.blocks)


def _identity(request: Request) -> tuple[str, bytes]:
    """A statement in words, and all else that tells it from others, the same in every process."""
    identity: tuple[str, bytes] | None = plans.get((request, "identity"))
    if identity is None:
        layouts = [layout for layout, _, _ in request.operands] + [request.target]
        facts = (
            request._replace(operands=(), target=None),
            [(np.dtype(dtype).name, alias) for _, dtype, alias in request.operands],
            [layout and layout.digest for layout in layouts],
        )
        words = formula(request.form, request.left)
        subject, text = (re.sub(r" at 0x[0-9a-f]+", "", part) for part in (words, repr(facts)))
        identity = f'"{subject[:200]}"', text.encode()
        plans.put((request, "identity"), identity, len(text) + request.nbytes)
    return identity
