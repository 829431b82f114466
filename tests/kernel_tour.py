"""Runs every family of GPU kernel once, at a small size, and checks its result.

    compute-sanitizer --tool memcheck python tests/kernel_tour.py
    compute-sanitizer --tool racecheck python tests/kernel_tour.py

Each operand is an allocation of its own, of its exact size, so that any stray access is seen.
Without a sanitizer it fills the kernel cache, on all cores. An argument keeps the stops whose
names contain it.
"""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
from numpy.testing import assert_array_equal

import tilewise as tw
from support.box_cases import (
    grouped_panels_launch,
    panels_launch,
    pieces_launch,
    random_case,
    random_launch,
)
from tilewise.compute.backend import Buffer, Settings
from tilewise.compute.cuda import lines, moves
from tilewise.compute.cuda.buffer import DeviceBuffer
from tilewise.compute.cuda.contract import bundles
from tilewise.compute.cuda.contract.blocks import bundling, grouped_menu, menu
from tilewise.compute.cuda.contract.box_shapes import warps
from tilewise.compute.cuda.contract.direct import direct_routes
from tilewise.compute.cuda.contract.grouped import prepare_grouped
from tilewise.compute.cuda.contract.thin import thin_route
from tilewise.compute.cuda.half_sum import prepare_half_sum
from tilewise.compute.cuda.mapping import prepare_map
from tilewise.compute.cuda.portable import Plain
from tilewise.compute.cuda.reduction import prepare_reduction
from tilewise.compute.cuda.sparse import GpuKernels
from tilewise.compute.selection import get_backend
from tilewise.compute.sparse import Csr, Vector
from tilewise.dtypes import TUNED, as_dtype
from tilewise.testing._cases import Case, contraction, grouped, mapping, reduction
from tilewise.testing._check import Trial
from tilewise.testing._data import generator, whole_numbers
from tilewise.testing._formulas import axpy, convert, copy, dot
from tilewise.testing._layouts import Box, Operand, lay_out
from tilewise.testing._topics import sparse


class Stop(NamedTuple):
    name: str
    case: Case
    prepare: Callable  # returns the launch


def stops(gpu, types=("float64", "complex64", "float32", "int8")):
    """The first type meets every shape of block, and the others one."""
    rng = generator("tour")
    yield from _elementwise(gpu, rng)
    for number, dtype in enumerate(map(np.dtype, types)):
        yield from _dense(gpu, rng, dtype, every=number == 0)
        yield from _grouped(gpu, rng, dtype, every=number == 0)
    if gpu.card.capability == (9, 0):
        yield from _boxes(gpu, rng)
        yield from _panels(gpu, generator("tour of panels"))
        for extents in ((33, 72, 130, 7), (20, 64, 40, 300)):
            for deterministic in (True, False):
                case = contraction(rng, "float16", "bmk,bnk->mn", extents, accumulate=True)
                settings = Settings(deterministic=deterministic)
                yield Stop("half sum", case, partial(prepare_half_sum, gpu, case.table, settings))


def _stored(dtype, shape, order):
    """One box whose axes lie in ``order``, slowest first."""
    array = np.empty([shape[axis] for axis in order], np.int8).transpose(np.argsort(order))
    return Operand(np.dtype(dtype), array.size, [Box(0, shape, array.strides)])


def _elementwise(gpu, rng):
    for formula, shape, *orders in (
        (axpy("float64"), (40_001,), (0,), (0,)),
        (convert("float16", "float64"), (300, 200), (1, 0)),
        (convert("float64", "float16"), (255, 131), (1, 0)),
        (axpy("complex64"), (33, 35, 37), (2, 0, 1), (1, 2, 0)),
    ):
        out = _stored(formula.dtype, shape, range(len(shape)))
        inputs = list(map(_stored, formula.inputs, [shape] * len(orders), orders))
        case = mapping(rng, formula, out, inputs)
        yield Stop("map", case, partial(prepare_map, gpu, case.table, Settings()))
    shapes = [(190, 181), *[(2, 3)] * 9]
    out, given = (lay_out(rng, "int16", shapes, s, output=True) for s in ("packed", "wild"))
    case = mapping(rng, copy("int16"), out, [given])
    yield Stop("map of boxes", case, partial(prepare_map, gpu, case.table, Settings()))

    for op, formula, groups, styles in (
        ("sum", dot("float64"), [((3,), [(40_000,)])], ["packed"]),
        ("max", copy("float32"), [((70,), [(900,), (8,)]), ((5,), [(3,)])], ["permuted"]),
        ("sum", dot("complex128"), [((), [(33, 35, 37)])], ["packed", "permuted"]),
    ):
        for _ in range(3 if "permuted" in styles else 1):  # the orders of axes are random
            case = reduction(rng, op, formula, groups, styles)
            yield Stop("reduction", case, partial(prepare_reduction, gpu, case.table, Settings()))


def _dense(gpu, rng, dtype, every):
    for subscripts, extents in (("ik,jk->ij", (132, 76, 300)), ("akb,jk->jba", (7, 23, 9, 17))):
        case = contraction(rng, dtype, subscripts, extents)
        routes = {block: route for (block, *_), route in direct_routes(gpu, case.table).items()}
        for block in menu(gpu.card, dtype)[: None if every else 1]:
            yield Stop(f"direct {dtype} {block}", case, routes[block].build)
    if every:
        for subscripts, extents in (("kl,lk->", (300, 301)), ("ikb,kjb->ijb", (50, 3, 3, 3))):
            case = contraction(rng, dtype, subscripts, extents)
            yield Stop(f"thin {dtype}", case, thin_route(gpu, case.table, Settings()).build)


def _boxes(gpu, rng):
    for dtype in (*TUNED, as_dtype("bfloat16")):
        flags = {"rounds": True, "accumulate": False} if dtype.itemsize == 2 else {}
        for warp in (warps(dtype)[0], warps(dtype)[-1]):
            for _ in range(2):
                case = random_case(rng, dtype, 60, **flags)
                prepare = partial(random_launch, gpu, rng.spawn(1)[0], case.table, warp)
                yield Stop(f"box {dtype}", case, prepare)
        case = contraction(rng, dtype, "akb,kj->jba", (3, 5, 7, 9), **flags)  # ends inside 16 bytes
        yield Stop(
            f"box {dtype}", case, partial(random_launch, gpu, rng.spawn(1)[0], case.table, warp)
        )
    for dtype in ("float32", "complex64"):
        case = contraction(rng, dtype, "akb,kj->jba", (3, 45, 131, 300))
        yield Stop(f"pieces {dtype}", case, partial(pieces_launch, gpu, case.table))


def _panels(gpu, rng):
    for dtype in (*TUNED, as_dtype("bfloat16")):
        flags = {"rounds": True, "accumulate": False} if dtype.itemsize == 2 else {}
        for _ in range(3):
            case = random_case(rng, dtype, 200, **flags)
            prepare = partial(panels_launch, gpu, rng.spawn(1)[0], case.table)
            yield Stop(f"panels {dtype}", case, prepare)
        case = grouped(rng, dtype, [136, 5], [68, 7], [4, 131], "ragged", batches=(1, 2), fill=1)
        yield Stop(f"grouped panels {dtype}", case, partial(grouped_panels_launch, gpu, case.table))


def _grouped(gpu, rng, dtype, every):
    blocks = grouped_menu(gpu.card, dtype)
    cases = (
        grouped(rng, dtype, [136, 5], [68, 7], [4, 131], "ragged", batches=(1, 2), fill=1),
        grouped(rng, dtype, [8, 4], [4, 20] * 20 + [700], [12], "packed", fill=1),
        grouped(rng, dtype, [2] * 29, [3], [2] * 29, "packed", fill=1),  # more jobs than blocks
    )
    for block in (*blocks, None) if every else (blocks[0], blocks[-1]):
        for case in cases:
            prepare = partial(prepare_grouped, gpu, case.table, Settings(), kinds=(block,))
            yield Stop(f"grouped {dtype} {block or 'thin'}", case, prepare)
    for block in (block for block in blocks if bundling(block, dtype)):
        for case in (
            grouped(rng, dtype, [32, 5], [32, 7, 68], [4, 31], "ragged", fill=1),
            grouped(rng, dtype, [2] * 45, [3], [2] * 45, "packed", fill=1),
        ):
            with mock.patch.multiple(bundles, LEAST_WAVES=0, LEAST_FILL=0):
                launch = prepare_grouped(gpu, case.table, Settings(), kinds=(block,))
            yield Stop(f"grouped {dtype} {block} bundles", case, lambda launch=launch: launch)


def queue_sparse(gpu, dtype):
    """Ask a card on paper for each of the sparse kernels."""
    gpu.allocate = lambda nbytes: Buffer(None, 1 << 20, nbytes)
    kernels, values = GpuKernels(gpu), Vector(gpu.allocate(64), np.dtype(dtype))
    indices = Vector(gpu.allocate(16), np.dtype("int32"))
    kernels.gather(values, indices, 1)
    kernels.scatter(values, indices, 9)
    kernels.reduce(values, indices, "prod", 1)
    kernels.multiply(Csr(indices, indices, values, 2), values, 2)


def queue_lines(gpu, dtype):
    source, dtype = gpu.allocate(1 << 20), np.dtype(dtype)
    lines.scanned(gpu, "sum", source, dtype, dtype, lines.Lines(2, 9000, 3))
    lines.first_extremes(gpu, "min", source, dtype, lines.Lines(2, 9000, 3), skips_nan=True)
    moves.join(gpu, source, [source.address], np.array([0, 8]), dtype)
    moves.pick(gpu, source, source, dtype, [moves.Numbers(source.address, 9, 1, 5)], (2, 5, 3))


def visit_lines():
    values = np.random.default_rng(0).integers(99, size=(3, 9001, 5)).astype(float)
    array = tw.asarray(values, device="cuda")
    for axis in (None, 0, 1, 2):
        assert_array_equal(array.cumsum(axis).to_numpy(), values.cumsum(axis))
        assert_array_equal(tw.nanargmin(array, axis).to_numpy(), values.argmin(axis))
    key = (slice(None), *np.ix_([9000, -9001], [4, 1]))
    assert_array_equal(array[key].to_numpy(), values[key])
    parts = [array[:, :n].copy() for n in (1, 7, 2)]
    expected = np.concatenate([part.to_numpy() for part in parts], 1)
    assert_array_equal(tw.concatenate(parts, 1).to_numpy(), expected)


def exact(nbytes):
    """Memory that is not from a pool."""
    import cupy

    pointer = cupy.cuda.MemoryPointer(cupy.cuda.Memory(max(nbytes, 1)), 0)
    return DeviceBuffer(pointer, pointer.ptr, nbytes)


def visit(backend, stop, launch):
    case, trial = stop.case, Trial(stop.case, generator(stop.name), whole_numbers, exact=True)
    buffers = {operand: backend.upload(data.view(np.uint8)) for operand, data in trial.data.items()}
    out, workspace = buffers[case.out], backend.upload(np.full(launch.workspace, 0xFF, np.uint8))
    launch.run(out, [buffers[operand] for operand in case.inputs], case.scalars, workspace)
    trial._compare(backend.download(out).view(case.out.dtype), stop.name)


def visit_sparse():
    """These kernels take no tables, so they are reached as the conformance suite reaches them."""
    for dtype in map(np.dtype, ("int8", "complex128")):
        sparse.test_gather_and_scatter("cuda", dtype)
        sparse.test_runs_are_reduced("cuda", dtype)
        sparse.test_sparse_times_dense("cuda", dtype)


def main(wanted=""):
    backend = get_backend("cuda")
    backend.allocate = exact
    portable = stops(Plain(backend), ("float64", "complex128", "float16"))
    tour = [*(stop._replace(name=f"portable {stop.name}") for stop in portable), *stops(backend)]
    tour = [stop for stop in tour if wanted in stop.name]
    with ThreadPoolExecutor() as pool:
        launches = pool.map(lambda stop: backend.context.run(stop.prepare), tour)
        for stop, launch in zip(tour, launches, strict=True):
            print(f"{stop.name}: {launch.detail}", flush=True)
            visit(backend, stop, launch)
    if wanted in "sparse":
        visit_sparse()
    if wanted in "lines":
        visit_lines()
    print("all results were right")


if __name__ == "__main__":
    main(*sys.argv[1:])
