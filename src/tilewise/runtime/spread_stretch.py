"""Joins the plans of statements on spread tensors, so that the ranks agree once for them all.

All memory is allocated before they agree. After that no rank can fail by itself, and messages are
matched by their order alone.
"""

from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from tilewise.compute.scope import Options
from tilewise.ir.program import ANY_RANKS, Place, Type, Update
from tilewise.passes.editing import request_of, type_at
from tilewise.plan.distribute.transfer import Transfer
from tilewise.plan.steps import Plan
from tilewise.runtime.executor import Executable
from tilewise.runtime.ranks import OnRanks, SpreadStatement
from tilewise.runtime.replicas import require_alike
from tilewise.runtime.steps import Changed, numbers_of, read
from tilewise.runtime.stretch import Stretch
from tilewise.runtime.tensor import Home, Spread, Tensor


class Share(NamedTuple):
    """This rank's part of one statement."""

    plan: Plan
    backend: Any  # with the kernels of transfers
    details: bytes


def share_of(update: Update, types: dict[Any, Any], options: Options) -> Share | None:
    """Collective. It settles the result's type. None if the statement has to run by itself."""
    into = update.target if isinstance(update.target, Place) else None
    operands = [_stand_in(type_at(place, types)) for place in update.operands]
    target = into and _stand_in(type_at(into, types))
    wanted: Type = types[update.result]
    runner = OnRanks(request_of(update, types, options.memory_limit), wanted.backend)
    plan, backend, home = SpreadStatement(runner, target, operands, ()).plan(None)
    if into is None:
        own = wanted._replace(structure=plan.layout, ranks=home and (*home, plan.layout.tiling))
        if wanted.ranks is not ANY_RANKS and own != wanted:
            raise Changed(update.result)
        types[update.result] = own
    return Share(plan, backend, runner.details) if into is None or plan.in_place else None


def _stand_in(own: Type) -> Tensor:
    spread = own.ranks and Spread(Home(*own.ranks[:2]), own.ranks[2])
    return Tensor(own.backend, own.backend.allocate(0), own.structure, own.dtype, spread=spread)


class _Unfolded(Exception):
    """Some rank cannot fold this call's numbers into its products."""


class SpreadStretch(Stretch):
    def __init__(
        self,
        updates: Sequence[Update],
        types: Mapping[int, Type],
        dead: Collection[int],
        options: Options,
        shares: Sequence[Share],
    ) -> None:
        self._shares, self._comm = shares, shares[0].backend.comm
        self._subject = f"a program of {len(updates)} statements"
        self._digest = sha256(b"".join(share.details for share in shares)).digest()
        with self._comm.together(f"planning {self._subject}", self._digest):
            super().__init__(updates, types, dead, options)
        self._has_peers = any(isinstance(step.table, Transfer) for step in self.plan.steps)
        places = dict.fromkeys(place for update in updates for place in update.operands)
        self._replicas = [
            x for x in places if x.register in self.given and not type_at(x, types).ranks
        ]

    def _prepared(self) -> tuple[Plan, Executable]:
        plan = self._joined([share.plan for share in self._shares])
        return plan, Executable(plan, self._shares[0].backend, self._options.settings)

    def _ran_joined(self, registers: dict[Any, Any], options: Options) -> bool:
        comm, subject, stage = self._comm, self._subject, "alone"
        serials = [registers[r].spread and registers[r].spread.serial for r in self._inputs]
        details = self._digest + repr((serials, numbers_of(self._numbers, registers))).encode()

        def agree(can_fold: bool = True) -> None:
            nonlocal stage
            stage = "agreeing"
            if comm.agree(subject, details, not can_fold)[0]:
                raise _Unfolded
            for place in self._replicas:
                what = f"an operand of {subject}, which is not spread"
                require_alike(comm, read(place, registers), what)
            stage = "running"

        with comm.lock:
            try:
                if options.cancel is not None:
                    options.cancel.check()
                if (arguments := self._arguments or self._arguments_for(registers)) is None:
                    agree(can_fold=False)
                self.executable.run(
                    self._nothing, self._tensors(registers), arguments or (), None, agree
                )
            except _Unfolded:
                return False
            except BaseException as error:
                if stage == "running" and self._has_peers:
                    comm.strand()
                elif stage == "alone" and isinstance(error, Exception):
                    comm.agree(subject, details, error=error)
                raise
        for home, *_ in self._new:
            if ranks := self.types[home].ranks:
                registers[home].spread = Spread(Home(*ranks[:2]), ranks[2])
        return True
