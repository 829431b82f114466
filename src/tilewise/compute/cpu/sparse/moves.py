"""Writes the CPU kernel that gathers or scatters values."""

from typing import NamedTuple

from tilewise.compute.cpu.native.function import Address, Field, Function
from tilewise.compute.cpu.native.launch import KernelFunction
from tilewise.compute.cpu.native.pool import each_task
from tilewise.compute.cpu.native.values import Type
from tilewise.compute.cpu.sparse.tables import index_at
from tilewise.dtypes import DType


class Move(NamedTuple):
    source: Address
    out: Address
    places: Address
    length: Field
    pieces: Field  # in each of the rows that move


def move(piece: int, is_one_piece: bool, index: DType, scatters: bool) -> Function:
    """Rows of pieces of so many bytes. ``places`` count in the result if it ``scatters``."""
    f = KernelFunction(0, ())
    job, kind = f.read(Move, f.header.scalars), Type("i8", piece)
    share, pitch = job.length // f.header.tasks + 1, (1 if is_one_piece else job.pieces) * piece
    with (
        each_task(f, f.counter, f.header.tasks) as task,
        f.loop(task * share, (task * share + share).min(job.length)) as number,
    ):
        place = index_at(job.places, number, index)
        read, written = (number, place) if scatters else (place, number)
        source, out = job.source + read * pitch, job.out + written * pitch
        if is_one_piece:
            out.store(source.load(kind))
        else:
            with f.loop(0, pitch, piece) as offset:
                (out + offset).store((source + offset).load(kind))
    return f
