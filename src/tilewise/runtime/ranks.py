"""Statements on spread tensors: the ranks agree on the work, plan their shares, and run them."""

from collections.abc import Sequence
from dataclasses import fields, replace
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from tilewise.compute.backend import Backend
from tilewise.compute.scope import Options
from tilewise.errors import InvalidError, clipped, within_limits
from tilewise.ir.nodes import Node
from tilewise.ir.printer import statement_text
from tilewise.ir.request import APART, OVERLAPS, Request
from tilewise.plan.distribute.assign import Ranks
from tilewise.plan.distribute.lowering import lower_share, most_pieces
from tilewise.plan.distribute.transfer import Transfer
from tilewise.plan.screen import Screened
from tilewise.plan.slices import Slicing, slice_count
from tilewise.plan.statement import Bound, analyse
from tilewise.plan.steps import Plan
from tilewise.runtime.executor import Executable
from tilewise.runtime.fit import Attempt, allowance, attempt, fitted
from tilewise.runtime.options import current
from tilewise.runtime.replicas import require_alike
from tilewise.runtime.runner import Outcome
from tilewise.runtime.screening import screened
from tilewise.runtime.tensor import Home, Spread, Tensor, local_buffer
from tilewise.structure.cache import Cache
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


_shares: Cache[_Share] = Cache(least_bytes=48 << 20, most_bytes=1 << 30, spared=128)


class OnRanks:
    """Runs a statement on plain tensors, of which the target or an operand is spread."""

    def __init__(self, request: Request, backend: Backend) -> None:
        target = request.target_layout
        operands = [
            spec._replace(alias=APART)
            if spec.is_spread
            and spec.alias == OVERLAPS
            and target
            and not _overlap(spec.layout, target)
            else spec
            for spec in request.operands
        ]
        self.request, self.backend = request._replace(operands=tuple(operands)), backend
        self.subject, self.details = _identity(self.request)
        self.nbytes = len(self.details)

    def run(
        self,
        target: Tensor | None,
        operands: Sequence[Tensor],
        numbers: Sequence[complex],
        options: Options,
    ) -> Outcome:
        outcome = SpreadStatement(self, target, operands, numbers).run()
        return (
            outcome
            or SpreadStatement(self, target, operands, numbers, literal=True).run()
            or _unheard()
        )


def _unheard() -> NoReturn:
    raise AssertionError("a wish was not heard")


class SpreadStatement:
    """One run of a statement over ranks."""

    def __init__(
        self,
        runner: OnRanks,
        target: Tensor | None,
        operands: Sequence[Tensor],
        numbers: Sequence[complex],
        literal: bool = False,
    ) -> None:
        self.request = runner.request._replace(literal=True) if literal else runner.request
        self.backend, self.subject = runner.backend, runner.subject
        self.operands, self.target, self.numbers = operands, target, numbers
        tensors = [t for t in (target, *operands) if t is not None]
        spreads = [tensor.spread for tensor in tensors if tensor.spread is not None]
        self.home, self.comm = spreads[0], spreads[0].comm
        if any(spread.comm is not self.comm for spread in spreads):
            raise InvalidError(
                "these arrays are spread over different communicators; "
                'bring them together through redistribute("replicated")'
            )
        serials = [tensor.spread and tensor.spread.serial for tensor in tensors]
        facts = (serials, numbers, literal, self.backend.on_host)
        self.details = runner.details + repr(facts).encode()

    def run(self) -> Outcome | None:
        """None if the scalars call for a literal plan."""
        options, comm = current(), self.comm
        left = screened(self.request, options.threshold, self.operands, self.numbers)
        _, survivors, error = left or (None, None, 0.0)
        details = self.details + f"{survivors}".encode()
        replicated = self.target is not None and self.target.spread is None
        home = None if replicated else (self.home.distribution, self.home.tiling)
        key = (self.request, comm, home, self.backend, options.settings, survivors)
        with comm.lock:
            share = _shares.get(key)
            while True:
                try:
                    return self._run(share, details), error
                except _Postponed as postponed:
                    if postponed.args[0] == _Wish.UNFOLD_SCALARS:
                        return None
                share = self._prepare(left)[1]
                _shares.put(key, share, share.executable.nbytes + self.request.nbytes)

    def plan(self, left: Screened | None) -> tuple[Plan, Backend, Home | None]:
        """This rank's, with the back end that would run it, and where a new result would be."""
        with self.comm.lock:
            self.comm.agree(f"explaining {self.subject}", self.details)
            plan, share = self._prepare(left)
        is_whole = share.distribution == "replicated"
        return (
            plan,
            share.executable.backend,
            None if is_whole else Home(self.comm, share.distribution),
        )

    def _run(self, share: _Share | None, details: bytes) -> Tensor:
        comm, target, subject, stage = self.comm, self.target, self.subject, "alone"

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
                _unheard()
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
        return target

    def _prepare(self, left: Screened | None) -> tuple[Plan, _Share]:
        from tilewise.comm.messages import Networked  # which starts MPI

        comm, options = self.comm, current()
        backend: Any = Networked(self.backend, comm)
        sharers = comm.node.ranks if options.memory_limit is None and backend.on_host else 1
        with comm.together("planning") as ballot, within_limits("planning this statement"):
            statement = left.statement if left else analyse(self.request)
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

    def _distribution(self, statement: Bound) -> Distribution:
        """Of a new result: the target's, or else that of the first operand that is spread."""
        if not statement.tiling or (self.target is not None and self.target.spread is None):
            return "replicated"
        return self.home.home_for(statement.tiling).distribution

    def _check_layouts(self, statement: Bound) -> None:
        for operand in statement.value.operands():
            tensor = self.operands[operand.slot - 1]
            if len(operand.pattern) and is_spread(operand.blocks) != (tensor.spread is not None):
                raise InvalidError("this view of a spread array has lost track of its owners")


@lru_cache(maxsize=1024)
def _overlap(first: Layout, second: Layout) -> bool:
    return overlap(first.blocks, second.blocks)


def _identity(request: Request) -> tuple[str, bytes]:
    """A statement in words, and all else that tells it from others, the same in every process."""
    layouts = [spec.layout for spec in request.operands] + [request.target_layout]
    facts = (
        request._replace(operands=(), target=None)[1:],
        (request.statement.free, request.statement.names),
        [(type(node).__name__, *_own_fields(node)) for node in request.statement.value.walk()],
        [(spec.dtype.name, spec.alias, spec.memory) for spec in request.operands],
        [layout and layout.digest for layout in layouts],
    )
    return f'"{clipped(statement_text(request.statement), 200)}"', repr(facts).encode()


def _own_fields(node: Node) -> list[object]:
    return [len(node.args), *(getattr(node, f.name) for f in fields(node) if f.name != "args")]
