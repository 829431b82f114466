"""Products too small to repay planning. Preparing one takes some tens of microseconds."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from math import ceil

import numpy as np

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cpu.contract import indirect, pairs
from tilewise.compute.cpu.contract.factors import has_gaps, panel_width, strip_height
from tilewise.compute.cpu.contract.forms import UNIT
from tilewise.compute.cpu.contract.micro import Shape, shape_for
from tilewise.compute.cpu.contract.split import LEAST_TERMS
from tilewise.compute.cpu.contract.thin import is_thin, small_thin
from tilewise.compute.cpu.elementwise.boxes import Boxes
from tilewise.compute.cpu.elementwise.map import small_map
from tilewise.compute.cpu.machine import Machine
from tilewise.compute.cpu.native.calls import INPUTS, WORKSPACE
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import Tables, bind, in_turn, redirected, useful_threads
from tilewise.dtypes import DType, arithmetic_type
from tilewise.structure.rows import Ints, offsets_of, row_major_strides, spread, volumes
from tilewise.tables import Contraction, Dim, GroupedContraction, Matrices
from tilewise.tables.mirror import swapped_pairs, transposed
from tilewise.tables.program import copy_program

_MOST_TERMS = 1 << 25  # multiplications in all
_UNSPLIT_TERMS = 1 << 20  # up to which a long sum would gain nothing from threads
_TASKS_EACH = 3
_TOO_LARGE = "it is large enough to repay planning"


def _is_small(machine: Machine, terms: int, depth: int, nbytes: int) -> bool:
    most = _MOST_TERMS if depth < 2 * LEAST_TERMS else _UNSPLIT_TERMS
    return terms <= most and nbytes <= 4 * machine.level2


def _cycles(shape: Shape, sizes: Sequence[int], packing: float, run: int) -> float:
    """With ``packing`` cycles for a vector of B, and columns in runs of ``run`` elements of C."""
    m, n, k = sizes
    vectors = ceil(n / shape.lanes)
    stores = vectors if run == n or not run % shape.lanes else 1.5 * vectors + n / run
    sums = max(m * vectors * (2 if shape.dtype.kind == "c" else 1), 8)
    return k * (sums / 2 + vectors * packing) + 1.5 * m * stores


def prepare_small(machine: Machine, table: Contraction, settings: Settings) -> Launch | str:
    batch, m, n, k = sizes = table.sizes
    terms, size = batch * m * n * k, table.dtype.itemsize
    if is_thin(table, sizes):
        return small_thin(machine, table, terms) or _TOO_LARGE
    if not _is_small(machine, terms, k, batch * (m * k + k * n + m * n) * size):
        return _TOO_LARGE
    shape, kernel, lister = any_layout_product(machine, table.dtype)
    cycles, swap, columns = min(_arrangements(shape, table, m, n, k))
    rows, (a, b, c) = table.m, table.offsets
    signs = (-1 if table.conj_a else 1, -1 if table.conj_b else 1)
    if swap:
        rows, m, n, a, b, signs = table.n, n, m, b, a, signs[::-1]
    summed = sorted(table.k, key=lambda dim: abs(dim[2 - swap]))
    if k > 2 * n:  # otherwise rows stay in the order of C
        rows = tuple(sorted(rows, key=lambda dim: -abs(dim[1 + swap])))

    nanoseconds = batch * (cycles + 50) / 3
    threads = useful_threads(settings.threads, nanoseconds)
    chunks = [batch, m, n] if threads == 1 else _shares(shape, batch, m, n, threads)
    deepest = indirect.PANEL_BYTES // (shape.columns * shape.dtype.itemsize)
    chunks.append(ceil(k / ceil(k / min(deepest, indirect.LISTED))))
    plan = [*indirect.Plan(lister, a, b, c, swap, *signs, table.accumulate)]
    dims: list[Dim] = []
    start = 8 * (len(plan) + 4 * len(indirect.Group._fields))
    groups = (table.batch[::-1], rows[::-1], columns, summed)
    for group, count, chunk in zip(groups, (batch, m, n, k), chunks, strict=True):
        plan += (count, chunk, start + 32 * len(dims), len(group) or 1)
        dims += group or (UNIT,)
    plan += chain(*[(e, in_b, in_a, in_c) for e, in_a, in_b, in_c in dims] if swap else dims)
    return bind(
        kernel,
        plan,
        Tables(),
        inputs=2,
        nanoseconds=nanoseconds,
        tasks=ceil(batch / chunks[0]) * ceil(m / chunks[1]) * ceil(n / chunks[2]),
        threads=threads,
        detail=f"{shape}, any layout",
    )


@cache
def any_layout_product(machine: Machine, dtype: DType) -> tuple[Shape, int, int]:
    shape, sizes = shape_for(machine, dtype), (dtype.itemsize, arithmetic_type(dtype).itemsize)
    return shape, compiled(indirect.contract, shape, dtype), compiled(indirect.list_offsets, *sizes)


def _arrangements(
    shape: Shape, table: Contraction, m: int, n: int, k: int
) -> list[tuple[float, bool, Sequence[Dim]]]:
    """The cycles, whether A and B swap roles, and the indices of the columns, fastest first."""
    options: list[tuple[float, bool, Sequence[Dim]]] = []
    for swap, dims, sizes in ((False, table.n, (m, n, k)), (True, table.m, (n, m, k))):
        tensor, orders = 2 - swap, [dims[::-1]]
        if len(dims) > 1 and dims[-1][tensor] != 1:
            orders.append(tuple(sorted(dims, key=lambda dim: abs(dim[tensor]))))
        for order in orders:
            packing = shape.lanes * (0.35 if 1 in [dim[tensor] for dim in table.k] else 0.7)
            if (read := _run(order, tensor)) == sizes[1] or not read % shape.lanes:
                packing = 1.5
            elif read > shape.lanes:
                packing = 1.5 + packing * shape.lanes / read
            options.append((_cycles(shape, sizes, packing, _run(order, 3)), swap, order))
    return options


def _run(dims: Sequence[Dim], tensor: int) -> int:
    """How many successive positions are contiguous in a tensor."""
    run = 1
    for dim in dims:
        if dim[tensor] != run:
            break
        run *= dim.extent
    return run


def _shares(shape: Shape, batch: int, m: int, n: int, threads: int) -> list[int]:
    """Of the batch, the rows and the columns in a task. Each range of rows packs B again."""
    wanted = _TASKS_EACH * threads
    members = ceil(batch / wanted)
    wanted = ceil(wanted / ceil(batch / members))
    columns = ceil(n / wanted / shape.columns) * shape.columns
    wanted = ceil(wanted / ceil(n / columns))
    return [members, max(ceil(m / wanted / shape.rows), 3) * shape.rows, columns]


def prepare_small_grouped(
    machine: Machine, table: GroupedContraction, settings: Settings
) -> Launch | str:
    """The general variant of the grouped kernel, with all of B packed or none of it."""
    if len(table.pair_a) >= pairs.MANY:
        return _TOO_LARGE
    depths, outputs, size = table.depths, volumes(table.c.extents), table.dtype.itemsize
    costs = outputs * (depths + 8)
    largest, terms = costs.argmax(), sum(costs.tolist())
    elements = sum(outputs.tolist()) + table.a.elements + table.b.elements
    if not _is_small(machine, terms, max(depths.tolist()), elements * size):
        return _TOO_LARGE
    shape, tables = shape_for(machine, table.dtype), Tables()
    if swap := _is_better_swapped(shape, table, largest, int(depths[largest])):
        table = swapped_pairs(table)
    b, copy, workspace = transposed(table.b), None, 0
    if np.count_nonzero(has_gaps(b, 1)):
        places = offsets_of(volumes(b.extents))
        if (workspace := int(places[-1]) * size) > table.workspace_allowance:
            return "it has no room to pack all of one operand"
        packed = Matrices(places[:-1], table.b.extents, row_major_strides(table.b.extents))
        copy = small_map(
            machine, copy_program(table.dtype, table.dtype), Boxes.copy(table.b, packed)
        )
        b = transposed(packed)

    nanoseconds = terms * shape.dtype.itemsize / 200 + 20 * len(table.pair_a)
    threads = useful_threads(settings.threads, nanoseconds)
    jobs = _jobs(shape, table, costs, terms / (_TASKS_EACH * threads) if threads > 1 else 0)
    scatters = bool(np.count_nonzero(has_gaps(table.c, 2)))
    tasks = min(len(jobs), 1 if threads == 1 else 2 * _TASKS_EACH * threads)
    plan = pairs.plan_for(
        table,
        tables,
        jobs=tables.add(jobs),
        bounds=[len(jobs) * task // tasks for task in range(tasks + 1)],
        factors=(
            tables.add(_in_place(table.a, size, False)),
            tables.add(_in_place(b, size, bool(copy))),
        ),
        swapped=swap,
    )
    launch = bind(
        _grouped_kernel(shape, table.dtype, scatters),
        plan,
        tables,
        inputs=2,
        nanoseconds=nanoseconds,
        tasks=tasks,
        threads=threads,
        detail=f"{shape}, {'one operand' if copy else 'nothing'} packed",
        workspace=workspace,
    )
    if copy is None:
        return launch
    return in_turn([redirected(copy, [INPUTS + 1 - swap], out=WORKSPACE), launch], launch.detail)


@cache
def _grouped_kernel(shape: Shape, dtype: DType, scatters: bool) -> int:
    variant = pairs.Variant(shape, dtype, "scattered" if scatters else "vectors")
    return compiled(pairs.multiply_pairs, variant)


def _is_better_swapped(shape: Shape, table: GroupedContraction, output: np.intp, k: int) -> bool:
    """Judged by one output and its first pair."""
    pair = table.first[output]
    _, m, n = table.c.extents[output].tolist()
    _, by_row, by_column = table.c.strides[output].tolist()
    in_a, in_b = table.a.strides[table.pair_a[pair], 1], table.b.strides[table.pair_b[pair], 2]

    def cycles(m: int, n: int, read: int, written: int) -> float:
        packing = 0 if read == 1 or n == 1 else shape.lanes / 2
        return _cycles(shape, (m, n, k), packing, n if written == 1 else 1)

    return cycles(n, m, in_a, by_row) < cycles(m, n, in_b, by_column)


def _in_place(tiles: Matrices, size: int, packed: bool) -> Ints:
    """The records of (batch, rows of A or columns of B, k) tiles that are not cut into panels."""
    records = np.empty((len(tiles.offsets), len(pairs.Factor._fields)), np.int64)
    strides, fields = tiles.strides * size, pairs.Factor._make(records.T)
    fields.packed[:], fields.offset[:], fields.depth[:] = (
        packed,
        tiles.offsets * size,
        tiles.extents[:, 2],
    )
    fields.batch[:] = strides[:, 0]
    fields.advance[:] = fields.lane[:] = strides[:, 1]
    fields.step[:] = fields.last_step[:] = strides[:, 2]
    return records


def _jobs(shape: Shape, table: GroupedContraction, costs: Ints, share: float) -> Ints:
    """One for each output; with a ``share``, costlier ones are cut into ranges of rows."""
    (offsets, extents, strides), size = table.c, table.out_dtype.itemsize
    records = np.zeros((len(offsets), len(pairs.Job._fields)), np.int64)
    job = pairs.Job._make(records.T)
    job.first_pair[:], job.last_pair[:], job.c[:] = (
        table.first[:-1],
        table.first[1:],
        offsets * size,
    )
    job.c_batch[:], job.c_row[:], job.c_column[:] = strides.T * size
    job.batch_stop[:], job.row_stop[:], job.column_stop[:] = extents.T
    job.strip[:], job.panel[:] = (
        strip_height(job.row_stop, shape),
        panel_width(job.column_stop, shape),
    )
    if not share:
        return records
    chunks = np.ceil(job.row_stop * share / costs / job.strip).astype(np.int64) * job.strip
    output, piece = spread(job.row_start, -(-job.row_stop // chunks))
    records, chunks = records[output], chunks[output]
    job = pairs.Job._make(records.T)
    job.row_start[:] = piece * chunks
    np.minimum(job.row_stop, job.row_start + chunks, out=job.row_stop)
    return records
