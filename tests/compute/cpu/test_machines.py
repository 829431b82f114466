"""Kernels shaped for every vector unit, and for caches so small that little data overflows them."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from tilewise.compute import selection
from tilewise.compute.backend import Buffer, Settings, choose_kernel
from tilewise.compute.cpu import CpuBackend
from tilewise.compute.cpu.contract.micro import shape_for
from tilewise.compute.cpu.contract.pairs import MANY
from tilewise.compute.cpu.machine import AVX2, AVX512, NEON
from tilewise.compute.host import address_of
from tilewise.dtypes import TUNED
from tilewise.testing._cases import contraction, grouped, mapping, reduction, tiled_operands
from tilewise.testing._check import Trial, check, check_sums, launches
from tilewise.testing._data import generator, pick, seeds, whole_numbers
from tilewise.testing._formulas import axpy, convert, copy, dot
from tilewise.testing._layouts import TILE_STYLES, Box, Operand, lay_out

UNITS = {machine.unit: machine for machine in (AVX512, AVX2, NEON)}


@pytest.fixture(params=UNITS)
def backend(request, monkeypatch):
    backend = CpuBackend(UNITS[request.param]._replace(level2=16 << 10, level3=64 << 10))
    monkeypatch.setitem(selection._backends, "cpu", backend)
    return backend


def chosen(backend, case, *first):
    """Among the kernels for tables of any size."""
    planned = tuple(kernel.name for kernel in backend.kernels if "small" not in kernel.name)
    choice = choose_kernel(backend, case.table, Settings(kernels=(("cpu", first + planned),)))
    return f"{choice.kernel}: {choice.launch.detail}"


def transposed(dtype, shape, order):
    """An operand of this shape whose axes lie in memory in another order."""
    stored = np.empty([shape[axis] for axis in order], np.int8)
    strides = stored.transpose(np.argsort(order)).strides
    return Operand(np.dtype(dtype), stored.size, [Box(0, shape, strides)])


def test_the_vector_unit_can_be_forced(backend):
    case = contraction(generator("unit"), "float64", "ik,kj->ij", (40, 40, 40))
    tile = {"AVX-512": "8×24", "AVX2": "4×12", "NEON": "8×6"}[backend.describe()["vector_unit"]]
    assert tile in chosen(backend, case, "packing contract")


@pytest.mark.parametrize("dtype", TUNED, ids=str)
def test_contractions_of_each_tuned_type(backend, dtype):
    rng = generator("tuned", dtype)
    check_sums("cpu", contraction(rng, dtype, "aebd,ce->dcba", (7, 3, 9, 53, 11)), rng)
    check("cpu", grouped(rng, dtype, [5, 17, 1], [8, 1, 19], [3, 53, 32], "packed"), rng)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_large_outputs_are_streamed(backend, dtype):
    rng = generator("streamed", dtype)
    case = contraction(rng, dtype, "xkj,ik->xij", (13, 40, 9, 30), accumulate=False)
    assert "streamed" in chosen(backend, case, "packing contract")
    check_sums("cpu", case, rng)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("subscripts", "extents", "kernel"),
    [
        ("bik,bkj->bij", (2100, 3, 5, 4), "sweeping contract"),
        ("ik,kj->ij", (1001, 3, 5), "sweeping contract"),
        ("ikb,kjb->ijb", (9, 13, 14, 15), "permuting contract: A, B, C permuted"),
        ("ikb,bkj->bij", (70, 13, 14, 15), "permuting contract: A permuted"),
        ("ikb,kjb->bij", (5, 6, 7, 150), "permuting contract: A, B permuted"),
        ("ikl,kjm->imlj", (40, 3, 300, 3, 41), "permuting contract: C permuted"),
        ("ki,kj->ij", (5, 7, 7000), "packing contract: split sum"),
    ],
)
def test_special_forms_of_contraction(backend, subscripts, extents, kernel):
    rng = generator("forms", subscripts)
    for accumulate in (False, True):
        case = contraction(rng, "float64", subscripts, extents, accumulate=accumulate)
        assert chosen(backend, case, kernel.partition(":")[0]).startswith(kernel)
        check_sums("cpu", case, rng)


@pytest.mark.parametrize("edges", [([8] * 20,) * 3, ([300, 9], [16, 400], [16, 70])], ids=len)
def test_even_small_tiles_and_large_ones(backend, edges):
    rng = generator("tiles", edges)
    check_sums("cpu", grouped(rng, "float64", *edges, "packed"), rng)


@pytest.mark.parametrize(
    ("dtype", "edge"), [("float64", 3), ("float64", 9), ("float32", 6), ("complex128", 5)]
)
def test_thousands_of_like_tiles_with_ragged_edges(backend, dtype, edge):
    rng = generator("like tiles", dtype, edge)
    case = grouped(rng, dtype, *[[edge] * 15] * 3, "packed", fill=0.9)
    assert len(case.table.pair_a) >= MANY
    check("cpu", case, rng)


@pytest.mark.parametrize("seed", seeds(4))
def test_narrow_tiles_take_two_terms_at_a_time(backend, seed):
    rng, dtype = generator("paired", seed), np.dtype(("float64", "float32")[seed % 2])
    shape, depth = shape_for(backend.machine, dtype), int(rng.integers(2, 17))
    rows, columns = (rng.integers(2, most + 1, 1 + seed // 2 % 2) for most in shape[1::2])
    edges = np.resize(rows, 16).tolist(), [depth] * 14, np.resize(columns, 16).tolist()
    style = pick(rng, TILE_STYLES) if seed % 3 == 2 else "packed"
    check_sums("cpu", grouped(rng, dtype, *edges, style, fill=0.9), rng)


@pytest.mark.parametrize("formula", [copy("float64"), copy("int16"), axpy("complex64")], ids=repr)
@pytest.mark.parametrize("shape", [(16, 32, 8, 32), (13, 23, 7, 21)], ids=str)
def test_large_permutations_are_staged(backend, formula, shape):
    rng = generator("staged", formula, shape)
    out = lay_out(rng, formula.dtype, [shape], "packed", output=True)
    for order in ((3, 2, 1, 0), (1, 0, 2, 3)):
        inputs = [transposed(dtype, shape, order) for dtype in formula.inputs]
        case = mapping(rng, formula, out, inputs)
        assert "staged" in chosen(backend, case)
        check("cpu", case, rng)


@pytest.mark.parametrize("formula", [axpy("float64"), convert("float64", "int8")], ids=repr)
def test_long_rows_are_streamed(backend, formula):
    rng = generator("rows", formula)
    out, *inputs = tiled_operands(rng, formula, [[3, 2], [15_001]], ["padded"])
    case = mapping(rng, formula, out, inputs)
    assert "streamed" in chosen(backend, case)
    check("cpu", case, rng)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
def test_large_updates_in_place(backend, order):
    rng, shape = generator("update", order), (131, 203)
    out = lay_out(rng, "float64", [shape], "packed", output=True)
    check(
        "cpu", mapping(rng, axpy("float64"), out, [out, transposed("float64", shape, order)]), rng
    )


@pytest.mark.parametrize("groups", [[((), [(200_003,)])], [((2500,), [(70,), (300,)])]], ids=str)
def test_large_reductions(backend, groups):
    rng = generator("reduce", groups)
    check_sums("cpu", reduction(rng, "sum", dot("float64"), groups, ["packed"]), rng)


@pytest.mark.parametrize("shape", [(2,) * 14, (3, 2) * 5, (9001, 3)], ids=len)
def test_very_short_rows_follow_lists_of_offsets(backend, shape):
    rng = generator("listed", shape)
    out = lay_out(rng, "float64", [shape], "packed", output=True)
    turned = transposed("float64", shape, range(len(shape))[::-1])
    for formula, inputs in ((copy("float64"), [turned]), (axpy("float64"), [out, turned])):
        case = mapping(rng, formula, out, inputs)
        assert "listed" in chosen(backend, case)
        check("cpu", case, rng)


def test_large_block_sparse_results_are_streamed(backend):
    rng = generator("streamed tiles")
    case = grouped(rng, "float64", [8, 32] * 3, [5, 9, 1], [8, 40] * 3, "packed", accumulate=False)
    assert "streamed" in chosen(backend, case)
    check_sums("cpu", case, rng)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["packed", "ragged"])
def test_long_block_sparse_sums_are_split(backend, style):
    rng = generator("split", style)
    depths = [5000, 7, 1536, *[90] * 30, 1537]
    case = grouped(rng, "complex64", [3, 9], depths, [5, 1], style, batches=(1, 2), fill=0.8)
    assert "split sum" in chosen(backend, case)
    check_sums("cpu", case, rng)


def fenced(data, at_end):
    """A copy whose first or last byte lies next to a page that cannot be read."""
    page = mmap.PAGESIZE
    room = data.nbytes + -data.nbytes % page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address_of(memory) + fence), page, 0) == 0
    window = memory[page + (room - data.nbytes) * at_end :][: data.nbytes]
    window[:] = data.view(np.uint8)
    return Buffer(window, address_of(window), data.nbytes)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_beyond_an_operand_is_read(backend, at_end):
    rng = generator("fences", at_end)
    for case in (
        grouped(rng, "float64", [5, 17, 1], [8, 1, 19], [3, 53, 31], "packed"),
        grouped(rng, "float64", [5, 3], [2, 9], [3, 7], "wild"),
        contraction(rng, "float64", "bik,bkj->bij", (2100, 3, 5, 4)),
        contraction(rng, "float64", "ik,kj->ij", (1001, 3, 5)),
        contraction(rng, "float64", "ik,kj->ij", (13, 7, 11)),
        contraction(rng, "float64", "ik,jk->ij", (13, 7, 11)),
        contraction(rng, "float64", "aebd,ce->dcba", (7, 3, 9, 53, 11)),
    ):
        trial = Trial(case, rng, whole_numbers, exact=True)
        for _, launch in launches(backend, case.table, Settings()):
            out, *inputs = (fenced(trial.data[each], at_end) for each in (case.out, *case.inputs))
            work = fenced(np.zeros(launch.workspace + -launch.workspace % 64, np.uint8), at_end)
            launch.run(out, inputs, case.scalars, work)
            result = out.memory.view(case.out.dtype)
            np.testing.assert_array_equal(result[trial.written], trial.expected[trial.written])
