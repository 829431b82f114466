"""Lowers a statement on global layouts, and keeps of each map, sum and product one rank's share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from math import ceil

import numpy as np

from tilewise.ir.nodes import Masked, Node, Operand, Total, combine
from tilewise.plan.distribute.assign import Ranks
from tilewise.plan.distribute.exchange import Parcels, Post
from tilewise.plan.distribute.product import spread_product
from tilewise.plan.fuse import reduce_step
from tilewise.plan.lower import Lowering, lower, lower_sample
from tilewise.plan.product import Multiplication
from tilewise.plan.slices import Slicing, slice_count
from tilewise.plan.statement import Bound
from tilewise.plan.steps import Plan
from tilewise.structure.distribution import spread_layout
from tilewise.structure.layout import Layout
from tilewise.structure.owners import holders, is_spread, spread_blocks
from tilewise.structure.partition import by_weight, divided, halves, lightened
from tilewise.structure.pattern import Pattern, common_cuts
from tilewise.structure.rows import Ints, volumes

# Scratch is not cut into parts of fewer elements than this.
_LEAST_PART = 2**12
# What a rank fetches for a map at a time, at most.
_ROUND_BYTES = 128 << 20
_BYTES_PER_PIECE, _FEW_PIECES = 256, 512


def most_pieces(limit: int) -> int:
    """Slices times their rounds or panels. Each takes milliseconds to plan, whatever it moves."""
    return max(limit // _BYTES_PER_PIECE, _FEW_PIECES)


def lower_share(statement: Bound, slicing: Slicing, ranks: Ranks, sample: bool = False) -> Plan:
    """Of all slices, or of one as a ``sample``."""
    turns = most_pieces(ranks.scratch_limit) // slice_count(statement, slicing)
    lowering = _Spreading(
        statement, replace(ranks, most_turns=min(max(turns, 1), ranks.most_turns))
    )
    plan = (lower_sample if sample else lower)(statement, slicing, lowering)
    return replace(plan, methods=tuple(lowering.methods))


@dataclass
class _Spreading(Lowering):
    ranks: Ranks
    methods: list[str] = field(default_factory=list)
    holds_all = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.post = Post(self.schedule, self.ranks.rank)

    def placed(self, layout: Layout) -> Layout:
        if self.ranks.distribution == "replicated":
            return layout
        return spread_layout(layout, self.ranks.distribution, self.ranks.size)

    def scratch(self, node: Node, pattern: Pattern) -> Operand:
        """With the operands that have the same indices, if they cover it; else dealt out evenly."""
        operands = _spread(node.operands())
        alike = [operand for operand in operands if operand.shape.keys() == node.shape.keys()]
        boxes, owners = _first_holders(pattern, alike)
        if (owners < 0).any():
            parts = min(self.ranks.size, -(-pattern.elements // _LEAST_PART))
            weights = volumes(pattern.extents).astype(float)
            preferred = common_cuts(operand.pattern for operand in operands)
            boxes, owners = divided(pattern, weights, halves(pattern, parts), preferred)
        blocks = spread_blocks(boxes, owners)
        mine = volumes(blocks.pattern.extents)[holders(blocks.offsets) == self.ranks.rank]
        return self.schedule.scratch(node.dtype, blocks, int(mine.sum()))

    def write(self, node: Node | None, out: Operand, region: Pattern) -> None:
        """Each box is computed by the rank that holds it."""
        work, workers = region.arranged(out.shape), None
        if is_spread(out.blocks):
            work, workers = _first_holders(work, [out])
        for part, users in self._rounds(node, work, workers):
            local = None if node is None else self._fetched(node, part, users)
            mine = part if users is None else part.take(users == self.ranks.rank)
            self.post.write(local, self.post.own(out), mine)

    def total(self, total: Total, out: Operand) -> None:
        """Each box is reduced where the largest operand has it, and the result's owner ends it."""
        argument, post, rank = total.args[0], self.post, self.ranks.rank
        guides = _spread(argument.operands())
        if not is_spread(out.blocks):
            if not guides:
                return super().total(total, out)
            # One rank adds up and the others copy, so that all have the same bits.
            once = self.scratch(total, total.pattern.coarsened())
            self.total(total, once)
            return self.write(once, out, total.pattern)
        work = argument.pattern.arranged(out.shape | argument.shape)
        work, workers = _first_holders(work, [*guides, out])
        mine = work.take(workers == rank)
        local = Masked(total.dtype, (self._fetched(argument, work, workers),), mine)
        shadows, owners = _shadows(work, out), holders(out.blocks.locate(work).offsets)
        made = Parcels.of(shadows.take(workers == rank), owners[workers == rank])
        owed = Parcels.of(shadows.take(owners == rank), workers[owners == rank])
        direct = (made.peers == rank).all() and (owed.peers == rank).all()
        partial = post.own(out) if direct else post.packed(out.dtype, made.pattern)
        if len(mine):
            step = reduce_step(replace(total, args=(local,)), partial)
            if step is None:
                stored = post.packed(total.dtype, mine)
                post.write(local, stored, mine)
                step = reduce_step(replace(total, args=(stored,)), partial)
            assert step is not None
            self.schedule.steps.append(step)
        if not direct:
            post.collect(post.start(partial, made, owed), post.own(out), total.op, False)
        return None

    def multiply(self, job: Multiplication) -> None:
        if is_spread(job.out.blocks):
            self.methods.append(spread_product(job, self.post, self.ranks))
        elif _spread([job.a, job.b]):
            region = job.product.pattern.arranged(job.out.shape).coarsened()
            once = self.scratch(job.product, region)
            self.multiply(job._replace(out=once, accumulate=False))
            self.write(combine("add", [job.out, once]) if job.accumulate else once, job.out, region)
        else:
            super().multiply(job)

    def _rounds(
        self, node: Node | None, work: Pattern, workers: Ints | None
    ) -> Iterator[tuple[Pattern, Ints | None]]:
        """The work in parts whose messages fit in memory; every rank has a share in each."""
        strips = np.zeros(len(work), np.int64) if workers is None else workers
        busiest = float(np.bincount(strips, volumes(work.extents)).max(initial=0))
        # A round's boxes are in two buffers, and rounds may be uneven.
        room, fetched = min(self.ranks.scratch_limit / 4, _ROUND_BYTES), 0.0
        for operand in _spread(() if node is None else node.operands()):
            nbytes = min(busiest, operand.pattern.elements) * operand.dtype.itemsize
            fetched += nbytes * (nbytes > room / 16 and _travels(operand, work, workers))
        count = self.ranks.turns(ceil(fetched / room))
        if count <= 1:
            yield work, workers
            return
        work, source = lightened(work, np.ones(len(work)), busiest / count / 2, work.indices)
        weights, strips = volumes(work.extents).astype(float), strips[source]
        rounds = by_weight(work, weights, [(work.indices, count)], strips) % count
        for chosen in (rounds == number for number in range(count)):
            if chosen.any():
                yield work.take(chosen), None if workers is None else strips[chosen]

    def _fetched(self, node: Node, work: Pattern, workers: Ints | None) -> Node:
        """The tree on local operands that hold what this rank's work reads.

        Without ``workers``, every rank does all the work.
        """
        operands, rank = dict.fromkeys(_spread(node.operands())), self.ranks.rank
        if operands and not node.pattern.is_full:
            work, rows, _ = work.join(node.pattern)
            workers = None if workers is None else workers[rows]
        deliveries = {}
        for operand in operands:
            met, rows, blocks = work.join(operand.pattern)
            boxes, owners = _shadows(met, operand), holders(operand.blocks.offsets)[blocks]
            lent = np.flatnonzero(owners == rank)
            if workers is None:
                everyone = np.repeat(np.arange(self.ranks.size), len(lent))
                outgoing = Parcels.of(boxes.take(np.tile(lent, self.ranks.size)), everyone)
                incoming = Parcels.of(boxes, owners)
            else:
                users = workers[rows]
                outgoing = Parcels.of(boxes.take(lent), users[lent])
                incoming = Parcels.of(boxes.take(users == rank), owners[users == rank])
            deliveries[operand] = self.post.start(self.post.own(operand), outgoing, incoming)
        return _replaced(node, {o: self.post.finish(d) for o, d in deliveries.items()})


def _spread(operands: Iterable[Operand]) -> list[Operand]:
    """Those that are spread, largest first."""
    return sorted((o for o in operands if is_spread(o.blocks)), key=lambda o: -o.pattern.elements)


def _travels(operand: Operand, work: Pattern, workers: Ints | None) -> bool:
    if workers is None:
        return True
    _, rows, blocks = work.join(operand.pattern)
    return bool((holders(operand.blocks.offsets)[blocks] != workers[rows]).any())


def _first_holders(pattern: Pattern, operands: list[Operand]) -> tuple[Pattern, Ints]:
    """The boxes on the operands' grid, each with its holder in the first operand that stores it."""
    pattern = pattern.regrid(common_cuts([pattern, *(operand.pattern for operand in operands)]))[0]
    owners = np.full(len(pattern), -1)
    for operand in operands:
        if (owners < 0).any():
            owners = np.where(owners < 0, holders(operand.blocks.locate(pattern).offsets), owners)
    return pattern, owners


def _shadows(pattern: Pattern, operand: Operand) -> Pattern:
    """Each box on the operand's indices alone, repeats included."""
    columns = pattern.columns(operand.shape)
    cuts = tuple(pattern.cuts[column] for column in columns)
    return Pattern(tuple(operand.shape), cuts, pattern.coords[:, columns])


def _replaced(node: Node, local: dict[Operand, Operand]) -> Node:
    if isinstance(node, Operand):
        return local.get(node, node)
    return node.with_args([_replaced(arg, local) for arg in node.args])
