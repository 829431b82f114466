"""The one way in which boxes travel: packed if they must be, sent, and used where they land."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tilewise.dtypes import DType
from tilewise.ir.nodes import Node, Operand, Total, combine
from tilewise.plan.distribute.transfer import Message, Transfer, Wait
from tilewise.plan.fuse import map_steps, reduce_step
from tilewise.plan.steps import Schedule, Step
from tilewise.structure.blocks import Blocks
from tilewise.structure.owners import RANK_INDEX, held, with_ranks
from tilewise.structure.pattern import Pattern
from tilewise.structure.rows import Ints, distinct, offsets_of, row_keys, row_major_strides, volumes
from tilewise.tables import Placement
from tilewise.tables.build import make_map
from tilewise.tables.elementwise import ReduceOp
from tilewise.tables.program import copy_program

# A box of this many elements travels by itself, which mostly spares packing it.
_OWN_MESSAGE = 2**14


class Parcels(NamedTuple):
    """Boxes, each with the rank that it goes to or comes from. A box may stand more than once.

    They are in the order of the wire, by peer and then by position; each travels row-major.
    """

    pattern: Pattern
    peers: Ints

    @staticmethod
    def of(pattern: Pattern, peers: Ints) -> "Parcels":
        """From rows in any order, with repeats."""
        rows = np.column_stack([peers, pattern.coords])
        first, _ = distinct(row_keys(rows, [int(peers.max(initial=0)) + 1, *pattern.grid]))
        return Parcels(pattern.take(first), peers[first])

    def runs(self) -> list[tuple[int, int, int]]:
        """The peer of each message, and where its rows start and stop."""
        large = np.pad(volumes(self.pattern.extents) >= _OWN_MESSAGE, 1)
        new_peer = np.diff(self.peers, prepend=-1, append=-1) != 0
        bounds = np.flatnonzero(new_peer | large[:-1] | large[1:]).tolist()
        return [(int(self.peers[start]), start, stop) for start, stop in pairwise(bounds)]


class Delivery(NamedTuple):
    """Boxes on their way here."""

    source: Operand
    incoming: Parcels
    inbox: Operand | None  # None if all are this rank's own, and so stay in the source
    wait: Step | None


@dataclass
class Post:
    """Adds one rank's side of each exchange to its schedule."""

    schedule: Schedule
    rank: int

    def own(self, operand: Operand) -> Operand:
        """The part of an operand that this rank holds."""
        return replace(operand, blocks=held(operand.blocks, self.rank))

    def packed(self, dtype: DType, pattern: Pattern) -> Operand:
        """Scratch for distinct boxes, merged as far as they can be."""
        return self.schedule.scratch(dtype, Blocks.packed(pattern.coarsened()))

    def write(self, node: Node | None, out: Operand, region: Pattern) -> None:
        """A map on this rank alone."""
        if len(region):
            self.schedule.steps.extend(map_steps(node, out, region))

    def start(self, source: Operand, outgoing: Parcels, incoming: Parcels) -> Delivery:
        """Send boxes of a local operand, and expect those of the other ranks."""
        size, local = source.dtype.itemsize, incoming.peers == self.rank
        sends, outbox = self._outbox(source, outgoing)
        inbox = self.schedule.scratch(
            source.dtype, Blocks.packed(incoming.pattern), 0 if local.all() else None
        )
        ends = (offsets_of(volumes(incoming.pattern.extents)) * size).tolist()
        receives = tuple(
            Message(peer, ends[start], ends[stop] - ends[start])
            for peer, start, stop in incoming.runs()
            if peer != self.rank
        )
        wait = None
        if sends or receives:
            transfer: Any = Transfer(sends, receives)
            step = Step(transfer, inbox, (source, *outbox))
            self.schedule.steps.append(step)
            wait = step._replace(table=Wait(transfer))  # type: ignore[arg-type]
        if not receives:
            return Delivery(source, incoming, None, wait)
        if local.any():
            blocks = inbox.blocks
            mine = Blocks(blocks.pattern.take(local), blocks.offsets[local], blocks.strides[local])
            self._copy(source, inbox, mine)
        return Delivery(source, incoming, inbox, wait)

    def finish(self, delivery: Delivery) -> Operand:
        """An operand that holds the boxes which were expected."""
        if delivery.wait is not None:
            self.schedule.steps.append(delivery.wait)
        return delivery.inbox or delivery.source

    def collect(self, delivery: Delivery, out: Operand, op: ReduceOp, accumulate: bool) -> None:
        """Reduce the partial results that arrive, in the order of their ranks, into ``out``."""
        parts, (boxes, peers) = self.finish(delivery), delivery.incoming
        region = boxes.project(boxes.indices)[0]
        if len(region) < len(boxes):
            by_rank = with_ranks(boxes, peers)
            strides = np.column_stack([parts.blocks.strides, np.zeros_like(peers)])
            parts = replace(parts, blocks=Blocks(by_rank, parts.blocks.offsets, strides))
            total = Total(out.dtype, (parts,), (RANK_INDEX,), op)
            parts = self.packed(out.dtype, region) if accumulate else out
            step = reduce_step(total, parts)
            assert step is not None
            self.schedule.steps.append(step)
        if parts is not out:
            self.write(combine("add", [out, parts]) if accumulate else parts, out, region)

    def _outbox(
        self, source: Operand, outgoing: Parcels
    ) -> tuple[tuple[Message, ...], tuple[Operand, ...]]:
        """A message that lies in one piece is sent from there; equal messages are packed once."""
        located, size = source.blocks.locate(outgoing.pattern), source.dtype.itemsize
        extents = outgoing.pattern.extents
        sizes = volumes(extents)
        ends = offsets_of(sizes)
        row_major = ((located.strides == row_major_strides(extents)) | (extents == 1)).all(axis=1)
        shift = located.offsets - ends[:-1]
        messages, rows, places, filled = [], [], dict[bytes, int](), 0
        for peer, start, stop in outgoing.runs():
            nbytes = int(ends[stop] - ends[start]) * size
            if peer == self.rank:
                continue
            if row_major[start:stop].all() and (shift[start:stop] == shift[start]).all():
                messages.append(Message(peer, int(located.offsets[start]) * size, nbytes))
                continue
            contents = outgoing.pattern.coords[start:stop].tobytes()
            if contents not in places:
                places[contents], filled = filled, filled + nbytes
                rows.append(np.arange(start, stop))
            messages.append(Message(peer, places[contents], nbytes, packed=True))
        # Each rank begins with the one after it, so that not all write to rank 0 at once.
        messages.sort(key=lambda message: message.peer < self.rank)
        if not rows:
            return tuple(messages), ()
        blocks = Blocks.packed(outgoing.pattern.take(np.concatenate(rows)))
        outbox = self.schedule.scratch(source.dtype, blocks)
        self._copy(source, outbox, blocks)
        return tuple(messages), (outbox,)

    def _copy(self, source: Operand, out: Operand, to: Blocks) -> None:
        origin = source.blocks.locate(to.pattern)
        table = make_map(
            copy_program(out.dtype, out.dtype),
            to.pattern.extents,
            Placement(to.offsets, to.strides),
            [Placement(origin.offsets, origin.strides)],
        )
        self.schedule.steps.append(Step(table, out, (source,)))
