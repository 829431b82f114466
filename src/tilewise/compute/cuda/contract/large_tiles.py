"""Grouped contractions with a handful of large products, each of which fills the card alone."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cuda.contract.dense import prepare_fastest
from tilewise.compute.cuda.contract.grouped import prepare_grouped
from tilewise.compute.cuda.contract.route import LAUNCH_CYCLES, terms_per_cycle
from tilewise.compute.cuda.contract.slices import in_turn
from tilewise.compute.cuda.gpu import Gpu
from tilewise.compute.samples import pair_product
from tilewise.tables import Contraction, GroupedContraction, Matrices
from tilewise.tables.build import make_contraction

_HANDFUL = 32
_LARGE_CYCLES = 40 * LAUNCH_CYCLES  # then a launch and its last wave cost little beside it


def prepare_large_tiles(gpu: Gpu, table: GroupedContraction, settings: Settings) -> Launch | str:
    """Give the large products to the dense kernels one by one, and the rest to the grouped one."""
    counts = np.diff(table.first)
    rate = terms_per_cycle(gpu.card, table.dtype, vendor=False) * gpu.card.multiprocessors
    terms = table.c.extents.prod(axis=1) * (table.depths / counts)
    large = terms >= _LARGE_CYCLES * rate
    if not large.any():
        return "no product is large enough to fill the card alone"
    if (products := counts[large].sum()) > _HANDFUL:
        return f"{products:,} large products run better together"
    launches = []
    if not large.all():
        rest = prepare_grouped(gpu, _only(table, ~large), settings)
        if isinstance(rest, str):
            return rest
        launches.append(rest)
    detail = "".join(f", and {launch.detail}" for launch in launches)
    for output in np.flatnonzero(large).tolist():
        for pair in range(table.first[output], table.first[output + 1]):
            launches.append(prepare_fastest(gpu, _product(table, output, pair), settings))
    return replace(in_turn(launches), detail=f"{products} products one by one{detail}")


def _product(table: GroupedContraction, output: int, pair: int) -> Contraction:
    product = pair_product(table, output, pair)
    return make_contraction(
        table.dtype,
        (product.batch, product.m, product.n, product.k),
        product.offsets,
        conj_a=table.conj_a,
        conj_b=table.conj_b,
        accumulate=table.accumulate or bool(pair > table.first[output]),
    )


def _only(table: GroupedContraction, outputs: NDArray[np.bool_]) -> GroupedContraction:
    counts = np.diff(table.first)
    pairs = np.repeat(outputs, counts)
    (a, pair_a), (b, pair_b) = (
        np.unique(tiles[pairs], return_inverse=True) for tiles in (table.pair_a, table.pair_b)
    )
    return replace(
        table,
        a=Matrices(*(column[a] for column in table.a)),
        b=Matrices(*(column[b] for column in table.b)),
        c=Matrices(*(column[outputs] for column in table.c)),
        first=np.concatenate([[0], np.cumsum(counts[outputs])]),
        pair_a=pair_a.astype(np.int32),
        pair_b=pair_b.astype(np.int32),
    )
