"""Joins many small arrays in one native call. NumPy's views of them would cost more than that."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewise.compute.cpu.direct import launcher
from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.values import POINTER, Type
from tilewise.compute.host import address_of
from tilewise.structure.rows import Ints


class _Join(NamedTuple):
    """The address of each part follows it."""

    out: Address
    bounds: Address
    parts: Field
    rows: Field
    itemsize: Field


def join(out: int, parts: Sequence[int], bounds: Ints, rows: int, itemsize: int) -> None:
    """Each row of the result is that row of every part, between their ``bounds``."""
    launcher(1, _join)(out, address_of(bounds), len(parts), rows, itemsize, *parts)


def _join() -> Function:
    f = KernelFunction(0, ())
    job, addresses = f.read(_Join, f.header.scalars), f.header.scalars + 8 * len(_Join._fields)
    pitch = job.bounds[job.parts] * job.itemsize
    with f.loop(0, job.parts) as part:
        start, first = job.bounds[part] * job.itemsize, (addresses + part * 8).load(POINTER)
        length = job.bounds[part + 1] * job.itemsize - start
        with f.loop(0, job.rows) as row:
            source, out, done = first + row * length, job.out + row * pitch + start, f.variable(0)
            for piece in (64, 8, 1):
                with f.steps(done, length, piece) as offset:
                    (out + offset).store((source + offset).load(Type("i8", piece)))
    return f
