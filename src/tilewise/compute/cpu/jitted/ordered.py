"""Ranges that wait for earlier ones, on the thread pool.

Threads take ranges in order, and only once they can start. So a thread that waits holds nothing
up, and a busy machine on which few of them get to run is no slower than with those few.
"""

import ctypes
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.compute.cpu.native.calls import ABSOLUTE, Call, Calls, as_words
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.jit import compiled
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.pool import MAX_THREADS, wait_while
from tilewise.compute.cpu.native.values import BIT, I64, Type
from tilewise.compute.host import address_of
from tilewise.errors import InvalidError


class _Plan(NamedTuple):
    function: Address
    arguments: Address
    tasks: Address
    finished: Address


class _Task(NamedTuple):
    begin: Field
    end: Field
    after: Field


def run_in_order(function: int, arguments: bytes, tasks: NDArray[np.int64], threads: int) -> None:
    tasks = np.ascontiguousarray(tasks, np.int64).reshape(-1, len(_Task._fields))
    sizes = tasks[:, 1] - tasks[:, 0]
    if (sizes < 0).any() or (tasks[:, 2] > np.cumsum(sizes) - sizes).any():
        raise InvalidError("a range must not run backwards, or wait for more than comes before it")
    threads = max(1, min(threads, len(tasks), MAX_THREADS))
    block = ctypes.create_string_buffer(arguments)
    finished = np.zeros(32, np.int64)  # the middle word has a cache line to itself
    plan = _Plan(function, ctypes.addressof(block), address_of(tasks), address_of(finished[16:]))
    unused = ((ABSOLUTE, 0),) * 3
    Calls([Call(compiled(_in_order), as_words(plan), len(tasks), threads, unused, 0)]).run((), b"")


def _in_order() -> Function:
    f = KernelFunction(0, ())
    plan = f.read(_Plan, f.header.plan)
    row = f.variable(0)
    with f.while_(lambda: row < f.header.tasks):
        task = f.read(_Task, plan.tasks, row)
        wait_while(f, f.header.pool, plan.finished, lambda finished: finished < task.after)
        swap = f"cmpxchg {f.counter}, {row}, {row + 1} monotonic monotonic"
        pair = f.emit(Type("{i64, i1}"), swap)
        with f.when(f.emit(BIT, f"extractvalue {pair}, 1")):
            f.call(plan.function, plan.arguments, task.begin, task.end, f.thread, returns=I64)
            f.emit(I64, f"atomicrmw add {plan.finished}, {task.end - task.begin} acq_rel")
        row.set(f.emit(I64, f"load atomic i64, {f.counter} monotonic, align 8"))
    return f
