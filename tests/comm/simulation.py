"""Runs the plans of any number of ranks in this process, with a post office in place of MPI."""

from collections import defaultdict, deque

import numpy as np

from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.selection import get_backend
from tilewise.dtypes import WeakType
from tilewise.ir.request import Request, Spec
from tilewise.notation.types import typed_statement
from tilewise.plan.distribute.assign import Ranks
from tilewise.plan.distribute.lowering import lower_share
from tilewise.plan.distribute.transfer import Transfer, Wait
from tilewise.plan.screen import Screen
from tilewise.plan.statement import analyse
from tilewise.runtime.measure import tile_norms
from tilewise.structure.distribution import spread_layout
from tilewise.structure.layout import packed_layout
from tilewise.structure.owners import held, held_elements

BACKEND = get_backend("reference")


def statement_of(expression, left, distributions, size, threshold=0):
    """With each array of the expression spread as told."""
    tensors = expression._values()
    layouts = [packed_layout(tensor.layout) for tensor in tensors]
    specs = tuple(
        Spec(layout if how == "replicated" else spread_layout(layout, how, size), tensor.dtype)
        for layout, how, tensor in zip(layouts, distributions, tensors, strict=True)
    )
    scalars = tuple(WeakType(type(scalar)) for scalar in expression._scalars)
    types = tuple(spec.dtype for spec in specs)
    typed = typed_statement(expression._form, tuple(left), types, scalars, None)
    statement = analyse(Request(typed, specs))
    if threshold:
        norms = [tile_norms(tensor) for tensor in tensors]
        statement = Screen(statement)(threshold, expression._scalars, norms.__getitem__).statement
    return statement


def plans_of(statement, size, slicing=None, **facts):
    return [lower_share(statement, slicing or {}, Ranks(r, size, **facts)) for r in range(size)]


def tables(plan, kind):
    return [step.table for step in plan.steps if isinstance(step.table, kind)]


def run(statement, plans, expression):
    """The whole result."""
    wholes, mail = [array.to_numpy() for array in expression._arrays], defaultdict(deque)
    results, running = [], deque()
    for rank, plan in enumerate(plans):
        buffers = [_buffer(plan.layout, plan.dtype, rank)]
        for (layout, dtype, *_), whole in zip(statement.request.operands, wholes, strict=True):
            buffers.append(_buffer(layout, dtype, rank))
            for where, box in _boxes(layout, dtype, buffers[-1], rank):
                box[...] = whole[where]
        results.append(buffers[0])
        running.append(_steps(plan, rank, buffers, expression._scalars, mail))
    stuck = 0
    while running:
        steps = running.popleft()
        if (moved := next(steps, None)) is not None:
            running.append(steps)
        stuck = stuck + 1 if moved is False else 0
        assert stuck <= len(plans), "the ranks wait for each other"
    assert not any(mail.values()), "a message was never received"
    layout, dtype = plans[0].layout, plans[0].dtype
    whole = np.zeros(layout.shape, dtype)
    for rank, buffer in enumerate(results):
        for where, box in _boxes(layout, dtype, buffer, rank):
            whole[where] = box
    return whole


def _poisoned(nbytes):
    buffer = BACKEND.allocate(nbytes)
    buffer.memory[:] = 255
    return buffer


def _buffer(layout, dtype, rank):
    return _poisoned(held_elements(layout.blocks, rank) * dtype.itemsize)


def _boxes(layout, dtype, buffer, rank):
    blocks, size = held(layout.blocks, rank), dtype.itemsize
    rows = blocks.pattern.starts, blocks.pattern.extents, blocks.offsets, blocks.strides
    for start, shape, offset, strides in zip(*rows, strict=True):
        box = np.ndarray(shape, dtype, buffer.memory, offset * size, strides * size)
        yield tuple(map(slice, start, start + shape)), box


def _steps(plan, rank, buffers, scalars, mail):
    """Yields whether it got further. Bytes under way must be neither changed nor relied on."""
    arena, posted = _poisoned(plan.arena), {}
    buffers = buffers + [arena.part(*place) for place in plan.scratch]
    expected = defaultdict(deque)
    for table, out, inputs, coefficients in plan.steps:
        target, sources = buffers[out.slot], [buffers[operand.slot] for operand in inputs]
        if isinstance(table, Transfer):
            views = [sources[m.packed].memory[m.start :][: m.nbytes] for m in table.sends]
            posted[table] = [(view, view.copy()) for view in views]
            for message, (_, data) in zip(table.sends, posted[table], strict=True):
                assert len(data) == message.nbytes > 0
                mail[rank, message.peer].append(data)
            for message in table.receives:
                expected[message.peer].append((table, message))
                target.memory[message.start :][: message.nbytes] = 255
        elif isinstance(table, Wait):
            for message in table.transfer.receives:
                # MPI matches messages in the order in which they were posted.
                place = expected[message.peer].index((table.transfer, message))
                while len(mail[message.peer, rank]) <= place:
                    yield False
                data = mail[message.peer, rank][place]
                del mail[message.peer, rank][place], expected[message.peer][place]
                landing = target.memory[message.start :][: message.nbytes]
                assert len(data) == message.nbytes and (landing == 255).all()
                landing[:] = data
            assert all((view == data).all() for view, data in posted.pop(table.transfer))
        else:
            launch = choose_kernel(BACKEND, table, Settings()).launch
            values = [coefficient.value(scalars) for coefficient in coefficients]
            launch.run(target, sources, values, _poisoned(launch.workspace))
        yield True
    assert not posted
