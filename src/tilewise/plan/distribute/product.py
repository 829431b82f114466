"""One rank's steps of a product: while it multiplies one panel, the next is on its way."""

from collections import deque
from dataclasses import dataclass, replace

import numpy as np

from tilewise.ir.nodes import Operand, Product
from tilewise.plan.distribute.assign import Ranks, assign
from tilewise.plan.distribute.exchange import Delivery, Parcels, Post
from tilewise.plan.distribute.meeting import ROLES, A, B, C, Layers, Meeting
from tilewise.plan.distribute.panels import panel_cuts, timetable
from tilewise.plan.product import Multiplication, schedule_product
from tilewise.structure.owners import EVERYONE
from tilewise.structure.pattern import Pattern, common_cuts
from tilewise.structure.rows import Ints, distinct


def spread_product(job: Multiplication, post: Post, ranks: Ranks) -> str:
    """Schedule a product whose result is spread, and return the name of its method."""
    meeting = Meeting.of(job, {})
    assignment = assign(meeting, ranks)
    pivot, boxes = assignment.pivot, assignment.boxes
    panels = panel_cuts(meeting, assignment, ranks)
    if panels or boxes.cuts is not meeting.patterns[pivot].cuts:
        meeting = Meeting.of(job, panels | dict(zip(boxes.indices, boxes.cuts, strict=True)))
    workers = np.append(assignment.workers, EVERYONE)[boxes.find(meeting.patterns[pivot])]
    turns, numbers, lags = timetable(meeting, assignment, panels, ranks.size)
    _Pipeline(meeting, post, pivot, workers, assignment.layers, turns, numbers, lags).schedule()
    return assignment.name + (f", in {turns} panels" if turns > 1 else "")


@dataclass
class _Pipeline:
    meeting: Meeting
    post: Post
    pivot: int
    workers: Ints  # of each box of the pivot, in the first layer
    layers: Layers
    turns: int
    panels: dict[int, Ints]
    lags: Ints

    def schedule(self) -> None:
        job, post, pivot = self.meeting.job, self.post, self.pivot
        pairs = self.meeting.pairs(pivot, self.workers == post.rank - post.rank % self.layers.count)
        workers = self._workers(pairs)
        pairs = [boxes[workers == post.rank] for boxes in pairs]
        streamed = next(iter(self.panels))
        turn_of = self._turn(streamed, pairs[streamed], np.full_like(pairs[pivot], post.rank))
        order = np.argsort(turn_of.astype(np.uint16), kind="stable")
        by_turn = np.split(order, np.cumsum(np.bincount(turn_of, minlength=self.turns))[:-1])
        used = [self._used(role, pairs[role]) for role in ROLES]
        lent = [self._lent(role) for role in ROLES]
        sources = [post.own(job.a), post.own(job.b)]
        result = _Result(self, used[C], lent[C])

        def fetch(turn: int) -> dict[int, Delivery]:
            roles = (role for role in (A, B) if role != pivot or turn == 0)
            return {r: post.start(sources[r], lent[r][turn], used[r][turn]) for r in roles}

        def is_link_idle() -> bool:
            # Turns without messages are looked past, unless the result streams: all ranks must
            # start its parts at the same points among the factors'.
            later = list(coming)[1:]
            return not (
                any(d.wait for turn in later for d in turn.values()) if pivot == C else later
            )

        coming: deque[dict[int, Delivery]] = deque()
        factors: dict[int, Operand] = {}
        for turn, rows in enumerate(by_turn):
            while turn + len(coming) < self.turns and is_link_idle():
                coming.append(fetch(turn + len(coming)))
            factors |= {role: self._factor(delivery) for role, delivery in coming.popleft().items()}
            product = self._product(factors[A], factors[B], [boxes[rows] for boxes in pairs])
            result.add(turn, product, factors[A], factors[B])
        result.finish()

    def _workers(self, pairs: list[Ints]) -> Ints:
        """The rank that multiplies each pair."""
        streamed = next(iter(self.panels))
        layer = self.layers.of(self.meeting.patterns[streamed])[pairs[streamed]]
        return self.workers[pairs[self.pivot]] + layer

    def _turn(self, role: int, boxes: Ints, workers: Ints) -> Ints:
        if role == self.pivot:
            return np.zeros_like(boxes)
        return (self.panels[role][boxes] - self.lags[workers]) % self.turns

    def _used(self, role: int, boxes: Ints) -> list[Parcels]:
        """For each turn, the boxes that this rank works with, and who holds them."""
        boxes = boxes[distinct(boxes)[0]]
        owners, rank = self.meeting.holders[role][boxes], self.post.rank
        turns = self._turn(role, boxes, np.full_like(boxes, rank))
        return self._by_turn(role, boxes, np.where(owners == EVERYONE, rank, owners), turns)

    def _lent(self, role: int) -> list[Parcels]:
        """For each turn, the boxes that this rank holds, and who works with them."""
        mine = self.meeting.holders[role] == self.post.rank
        if role == self.pivot and self.layers.count == 1:
            boxes = np.flatnonzero(mine & (self.workers != EVERYONE))
            workers = self.workers[boxes]
        else:
            pairs = self.meeting.pairs(role, mine)
            workers = self._workers(pairs)
            first = distinct(pairs[role] * len(self.lags) + workers)[0]
            boxes, workers = pairs[role][first], workers[first]
        return self._by_turn(role, boxes, workers, self._turn(role, boxes, workers))

    def _by_turn(self, role: int, boxes: Ints, peers: Ints, turns: Ints) -> list[Parcels]:
        pattern = self.meeting.patterns[role]
        chosen = (turns == turn for turn in range(1 if role == self.pivot else self.turns))
        return [Parcels.of(pattern.take(boxes[rows]), peers[rows]) for rows in chosen]

    def _factor(self, delivery: Delivery) -> Operand:
        """Just the boxes that were asked for, in blocks as large as is worth a copy."""
        arrived, boxes = self.post.finish(delivery), delivery.incoming.pattern
        merged = boxes.coarsened()
        if delivery.inbox is not None and 2 * len(merged) <= len(boxes):
            whole = self.post.packed(arrived.dtype, merged)
            self.post.write(arrived, whole, merged)
            return whole
        if delivery.inbox is not None and len(boxes) > 1:
            merged = boxes.project(boxes.indices)[0]
        merged = merged.regrid(common_cuts([merged, arrived.pattern]))[0]
        return replace(arrived, blocks=arrived.blocks.locate(merged))

    def _product(self, a: Operand, b: Operand, pairs: list[Ints]) -> Product | None:
        if not len(pairs[C]):
            return None
        node, patterns = self.meeting.job.product, self.meeting.patterns
        if self.meeting.survivors is None:
            region = patterns[C].take(pairs[C][distinct(pairs[C])[0]]).coarsened()
            return replace(node, args=(a, b), regions=(region,))
        left, right = patterns[A], patterns[B]
        own = right.columns(self.meeting.groups.n)
        listed = Pattern(
            left.indices + self.meeting.groups.n,
            left.cuts + tuple(right.cuts[column] for column in own),
            np.hstack([left.coords[pairs[A]], right.coords[pairs[B]][:, own]]),
        )
        return replace(node, args=(a, b), pairs=listed)


class _Result:
    """Takes this rank's products to their places: directly, or as partial sums for their owners."""

    def __init__(self, pipeline: _Pipeline, made: list[Parcels], owed: list[Parcels]) -> None:
        self.job, self.post = pipeline.meeting.job, pipeline.post
        self.made, self.owed = made, owed
        self.streams, self.last = pipeline.pivot != C, pipeline.turns - 1
        self.out = self.post.own(self.job.out)
        self.partial: Operand | None = None
        self.unwritten: Pattern | None = None  # of the partial sums
        self.under_way: Delivery | None = None
        rank = self.post.rank
        self.direct = all((parcels.peers == rank).all() for parcels in (*made, *owed))
        mine = pipeline.meeting.patterns[C].take(pipeline.meeting.holders[C] == rank)
        # The part of the target that holds nothing yet, if it is to be overwritten.
        self.blank = None if self.job.accumulate else mine

    def add(self, turn: int, product: Product | None, a: Operand, b: Operand) -> None:
        stage = turn if self.streams else 0
        if not self.direct and (self.streams or turn == 0):
            self.partial = self.post.packed(self.out.dtype, self.made[stage].pattern)
            self.unwritten = self.partial.pattern
        if product is not None:
            if self.partial is None:
                out, accumulate = self.out, self._prepare_target(product.pattern.elements)
            else:
                out, blank, self.unwritten = self.partial, self.unwritten, None
                accumulate = self._prepare(out, blank, product.pattern.elements)
            job = self.job._replace(product=product, a=a, b=b, out=out, accumulate=accumulate)
            schedule_product(job, self.post.schedule)
        if self.partial is not None and (self.streams or turn == self.last):
            delivery = self.post.start(self.partial, self.made[stage], self.owed[stage])
            self.finish()
            self.under_way = delivery

    def finish(self) -> None:
        """Add in the partial sums that are under way."""
        if self.under_way is not None:
            boxes = self.under_way.incoming.pattern
            accumulate = self._prepare_target(boxes.project(boxes.indices)[0].elements)
            self.post.collect(self.under_way, self.out, "sum", accumulate)

    def _prepare_target(self, written: int) -> bool:
        blank, self.blank = self.blank, None
        return self._prepare(self.out, blank, written)

    def _prepare(self, out: Operand, blank: Pattern | None, written: int) -> bool:
        """Whether the next write must add. A first write that leaves gaps is preceded by zeros."""
        if blank is not None and written < blank.elements:
            self.post.write(None, out, blank.coarsened())
        return blank is None or written < blank.elements
