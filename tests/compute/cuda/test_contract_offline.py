"""What needs no card: that every variant compiles, which route is chosen, and how work is dealt."""

from dataclasses import replace
from itertools import product
from math import prod
from types import SimpleNamespace

import numpy as np
import pytest

from support.cuda_offline import A100, B200, H20, H100, L40S, T4, OfflineGpu
from tilewise.compute.backend import Buffer, Settings, choose_kernel
from tilewise.compute.cuda import contract
from tilewise.compute.cuda.contract import blocks, box, bundles, jobs
from tilewise.compute.cuda.contract.box_shapes import warps
from tilewise.compute.cuda.contract.grouped import prepare_grouped
from tilewise.compute.cuda.contract.indexing import walk
from tilewise.compute.cuda.contract.kinds import STEP, even_edges
from tilewise.compute.cuda.contract.locality import turns
from tilewise.compute.cuda.gpu import Grid
from tilewise.dtypes import TUNED
from tilewise.plan.pair import Entries, list_pairs
from tilewise.tables import Dim, GroupedContraction, Matrices
from tilewise.testing._cases import contraction, grouped, random_contraction
from tilewise.testing._data import generator, pick, seeds
from tilewise.testing._layouts import EDGES


def choose(gpu, table, *preferred):
    backend = SimpleNamespace(device="cuda", kernels=contract.kernels(gpu))
    return choose_kernel(backend, table, Settings(kernels=(("cuda", preferred),)))


def table_of(dtype, subscripts, extents):
    flags = {"conj_a": False, "conj_b": False, "accumulate": False}
    return contraction(generator(), dtype, subscripts, extents, **flags).table


def queue(gpu, table, *preferred):
    launch, nowhere = choose(gpu, table, *preferred).launch, Buffer(None, 1 << 20, 0)
    launch.run(nowhere, [nowhere, nowhere], [table.out_dtype.type(1)], nowhere)
    return [code.entry for code in gpu.launched]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "dtype"),
    [*product([H100], TUNED), (H100, "bfloat16"), (A100, "complex128"), (T4, "bool"), (T4, "int8")],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_family_compiles(card, dtype):
    gpu, dtype = OfflineGpu(card), np.dtype(dtype)
    menu = blocks.menu(card, dtype)
    # Blocks differ in their sizes alone, and a card runs them all. Float64 has the oddest.
    for block in (menu[1], menu[-1]) if dtype == "float64" else menu[:1]:
        gpu.launcher(block.code("contract_direct", dtype), block.grid(1, dtype), ())
    long_sum = table_of(dtype, "kl,lk->", (3000, 3001))
    assert queue(gpu, long_sum, "thin contract") == ["contract_thin"] * 2
    table = grouped(generator(), dtype, [1, 32], [32] * 3000, [1, 32], "packed", fill=1).table
    assert "grouped_thin" in queue(gpu, table)
    kinds = blocks.grouped_menu(card, dtype)
    for kind in (kinds[0], kinds[-1]):
        prepare_grouped(gpu, table, Settings(), kinds=[kind])
    assert len({code for code in gpu.codes if code.entry.startswith("grouped")}) >= 3
    if not box.refusal(card, long_sum):
        gpu.launcher(warps(dtype)[0].code(dtype, dtype), Grid(1, 512), ())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_the_product_in_pieces_compiles(dtype):
    entries = queue(OfflineGpu(), table_of(dtype, "ik,kj->ij", (4096,) * 3))
    assert entries[1:] == ["pieces_pack", "pieces_gemm", "contract_box"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "dtype"),
    [(H100, "float32"), (H100, "float16"), (B200, "complex128")],
    ids=["s", "h", "z"],
)
def test_panels_compile(card, dtype):
    gpu = OfflineGpu(card)
    queue(gpu, table_of(dtype, "akb,kj->jba", (99, 99, 999, 99)), "panel contract")
    table = grouped(generator(), dtype, [250] * 2, [64], [250] * 2, "packed", fill=1).table
    entries = ["panels_pack", "panels_multiply", "grouped_pack", "panels_multiply"]
    assert queue(gpu, table, "grouped panels") == entries


@pytest.mark.parametrize("card", [H100, A100, T4], ids=lambda card: card.name)
@pytest.mark.parametrize("dtype", [*TUNED, np.dtype("int64")], ids=str)
def test_blocks_fit_in_shared_memory(card, dtype):
    for block in blocks.grouped_menu(card, dtype):
        assert block.stage_bytes(dtype) + 4096 <= card.shared_per_block
    for block in blocks.menu(card, dtype):
        tables = 16 * (block.rows + block.columns) + 4096
        assert block.grid(1, dtype).shared + tables <= card.shared_per_block


@pytest.mark.parametrize(
    ("dtype", "subscripts", "extents", "kernel"),
    [
        ("float64", "ik,kj->ij", (4096, 4096, 4096), "cublas gemm"),
        ("complex128", "ijcd,abcd->ijab", (100, 100, 100, 100, 30, 30), "cublas gemm"),
        ("float64", "aebf,dfce->dcba", (64,) * 6, "permute then gemm"),
        ("float32", "aebf,dfce->dcba", (64,) * 6, "gemm in pieces"),
        ("float32", "ik,kj->ij", (8192, 8192, 512), "box contract"),
        ("float64", "azp,zjp->ajz", (4105, 108, 6, 144), "box contract"),
        ("bfloat16", "akb,kj->jba", (400, 400, 40, 40), "box contract"),
        ("bfloat16", "akb,kj->jba", (45, 45, 2001, 2001), "panel contract"),
        ("float64", "akb,kj->jba", (40, 40, 40, 40), "direct contract"),
        ("int32", "ik,kj->ij", (500, 500, 500), "direct contract"),
        ("float64", "ikb,kjb->ijb", (500_000, 3, 3, 3), "thin contract"),
        ("int8", "ik,kj->ij", (70_000, 70_000, 4), "sliced contract"),
        ("int8", "k,k->", (5 << 30,), "sliced contract"),
    ],
)
def test_the_plainly_best_route_is_chosen(dtype, subscripts, extents, kernel):
    choice = choose(OfflineGpu(compiles=False), table_of(dtype, subscripts, extents))
    assert choice.kernel == kernel
    assert choice.launch.detail and all(reason for _, reason in choice.declined)


@pytest.mark.parametrize("card", [A100, B200, H20, H100, L40S, T4], ids=lambda card: card.name)
@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_each_card_uses_its_fastest_units(card, dtype):
    gpu = OfflineGpu(card, compiles=False)
    ladder = choose(gpu, table_of(dtype, "ijcd,abcd->ijab", (100, 100, 100, 100, 30, 30)))
    single = dtype in ("float32", "complex64")
    assert ladder.kernel == ("gemm in pieces" if single and card is H100 else "cublas gemm")
    on_tensor_cores = card in (A100, H100) or (card is B200 and not single)
    small = choose(gpu, table_of(dtype, "akb,kj->jba", (40,) * 4), "direct contract")
    assert ("float64 tensor cores" in small.launch.detail) == on_tensor_cores
    narrow = choose(gpu, table_of(dtype, "azp,zjp->ajz", (4105, 108, 6, 144)))
    assert (narrow.kernel == "box contract") == (on_tensor_cores and card is not A100)
    assert card.capability >= (9, 0) or not any(b.helped for b in blocks.grouped_menu(card, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_many_shapes_share_few_kernels_and_bounded_workspace(dtype):
    gpu, rng = OfflineGpu(compiles=False), generator("many shapes")
    for _ in range(150):
        table = random_contraction(rng, dtype, (4, *rng.permutation([5000, 700, 90]))).table
        table = replace(table, accumulate=False)
        assert choose(gpu, table).launch.workspace < table.traffic
    assert len(gpu.codes) <= 40


def test_a_large_product_is_not_left_to_a_stack_of_narrow_gemms():
    gpu, table = OfflineGpu(compiles=False), table_of("float64", "dfae,cebf->dcba", (72,) * 6)
    assert choose(gpu, table).kernel == "panel contract"
    choice = choose(gpu, table, "permute then gemm")
    assert choice.kernel == "permute then gemm" and "in a batch" not in choice.launch.detail


def test_copies_of_all_three_tensors_are_made_in_halves():
    table = table_of("float64", "ikac,kbcj->ijab", (160, 160, 160, 30, 30, 30))
    choice = choose(OfflineGpu(compiles=False), table, "permute then gemm")
    assert choice.kernel == "permute then gemm"
    assert 0 < choice.launch.workspace < table.traffic


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_panels_whose_result_would_be_scattered_go_through_a_copy(dtype):
    table = table_of(dtype, "aqpz,ipzq->iaz", (373, 1010, 58, 13, 75))
    launch = choose(OfflineGpu(compiles=False), table, "panel contract").launch
    assert "C permuted, panels" in launch.detail and launch.workspace < table.traffic


@pytest.mark.slow
@pytest.mark.parametrize("seed", seeds(20))
def test_a_walk_visits_every_element_once(seed):
    rng = generator("walk", seed)
    extents = [pick(rng, (2, 3, 7, 9, 23, 24)) for _ in range(3)] + [pick(rng, (5, 1031))]
    a, c = (
        {axis: prod(extents[x] for x in order[:n]) for n, axis in enumerate(order)}
        for order in (rng.permutation(4), rng.permutation(4))
    )
    dims = [Dim(extent, a[axis], 0, c[axis]) for axis, extent in enumerate(extents)]
    group = walk(dims, 2, 0, pick(rng, (2, 4, 8, 16)))
    digits = np.indices([axis.extent for axis in group.axes]).reshape(len(group.axes), -1).T
    exists = (digits @ [axis.weights for axis in group.axes] < group.limits).all(axis=1)
    offsets = digits[exists] @ [axis.strides for axis in group.axes]
    for slot in (0, 2):
        assert np.array_equal(np.sort(offsets[:, slot]), np.arange(prod(extents)))


@pytest.mark.parametrize("seed", seeds(8))
def test_jobs_cover_every_term_once(seed):
    rng = generator("jobs", seed)
    rows, columns = ([pick(rng, (*EDGES, 300)) for _ in range(4)] for _ in "mn")
    depths = [pick(rng, (1, 17, 64, 900)) for _ in range(pick(rng, (3, 60)))]
    table = grouped(rng, "float64", rows, depths, columns, "packed", batches=(1, 3)).table
    plan = jobs.schedule(H100, table)
    depths, terms = table.a.extents[table.pair_a, 2], 0
    for block, listed in plan.launches + ([(None, plan.thin.jobs)] if plan.thin else []):
        step = block.depth if block else STEP
        for target, batch, top, left, pair, end, skipped, steps in listed.tolist():
            _, m, n = plan.targets.extents[target]
            if block is None:
                area = min(64 << plan.thin.shift >> (left & 255) + (left >> 8), batch * m * n - top)
            else:
                rows, columns = even_edges(m, block.rows, 16), even_edges(n, block.columns, 8)
                assert rows <= block.rows and columns <= block.columns
                area = min(rows, m - top) * min(columns, n - left)
            if block and not block.loads:
                steps += skipped - (-(-depths[pair : end - 1] // step)).sum()
            last = min(steps * step, depths[end - 1])
            terms += area * (depths[pair : end - 1].sum() + last - skipped * step)
    assert 2 * terms == table.flops
    assert plan.workspace <= table.a.elements + table.b.elements


@pytest.mark.parametrize("seed", seeds(3))
def test_bundles_fetch_every_term_once(monkeypatch, seed):
    monkeypatch.setattr(bundles, "LEAST_WAVES", 0)
    rng, kind = generator("bundles", seed), blocks.grouped_menu(H100, np.dtype("f8"))[2]
    rows, depths, columns = ([32, *rng.choice([32, 31, 9, 60], 7)] for _ in "mkn")
    table = grouped(rng, "float64", rows, depths, columns, "packed").table
    plan, found = jobs.schedule(H100, table, [kind]), []
    ((block, (first, members, fetches)),) = plan.bundled
    for outputs, listed in zip(members, np.split(fetches, first[1:-1]), strict=True):
        assert listed["next"].tolist() == [*listed["use"][1:], block.members + 1]
        for tile, step, use, _ in listed.tolist():
            if use == block.members:
                held = tile, step
            else:
                found.append((outputs[use], *held, tile, step))
    others = {target for _, listed in plan.launches for target in listed[:, 0]}
    assert others.isdisjoint(members.ravel())
    assert sorted(found) == sorted(
        (output, table.pair_a[pair], step, table.pair_b[pair], step)
        for output in members[members >= 0]
        for pair in range(*table.first[output : output + 2])
        for step in range(-(-table.a.extents[table.pair_a[pair], 2] // block.depth))
    )


def test_bundles_compile(monkeypatch):
    monkeypatch.setattr(bundles, "LEAST_WAVES", 0)
    table = grouped(generator(), "float64", [32] * 3, [32], [32] * 3, "packed", fill=1).table
    gpu, kind = OfflineGpu(), blocks.grouped_menu(H100, table.dtype)[2]
    launch, nowhere = prepare_grouped(gpu, table, Settings(), [kind]), Buffer(None, 1 << 20, 0)
    launch.run(nowhere, [nowhere, nowhere], [np.float64(1)], nowhere)
    assert gpu.launched[-1].entry == "grouped_bundles"


def test_launches_do_not_grow_with_the_number_of_tiles():
    rng, gpu = generator("launches"), OfflineGpu(compiles=False)
    edges = [pick(rng, (*EDGES, 130)) for _ in range(50)]
    table = grouped(rng, "float64", edges, edges, edges, "packed", fill=0.3).table
    assert len(queue(gpu, table)) <= len(blocks.grouped_menu(H100, table.dtype)) + 5


def test_lines_that_share_inner_positions_run_together():
    """Two products whose rows and columns are interleaved, as those of symmetry sectors may be."""
    kinds = generator("lines").permutation([0, 1] * 8)
    stored = np.argwhere(kinds[:, None] == kinds)
    extents = np.tile([1, 4, 4], (len(stored), 1))
    tiles = Matrices(16 * np.arange(len(stored)), extents, np.tile([0, 4, 1], (len(stored), 1)))
    pairs = list_pairs(*[Entries(*stored.T)] * 3)
    table = GroupedContraction(np.dtype("f8"), False, False, False, tiles, tiles, tiles, *pairs)
    order = np.argsort(turns(table, tiles.elements * 8 // 2 + 1), kind="stable")
    assert np.count_nonzero(np.diff(kinds[stored[order, 0]])) == 1
