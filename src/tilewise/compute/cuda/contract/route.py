"""What the ways of running a contraction have in common: an estimate, and the rates behind it."""

from collections.abc import Callable
from typing import NamedTuple

from tilewise.compute.backend import Launch
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import c_type
from tilewise.dtypes import TUNED, DType, is_half, real_type
from tilewise.tables import Contraction, GroupedContraction

# Costs are in cycles of a multiprocessor, and rates are for each one. They were fitted on Hopper.
CYCLES_PER_MICROSECOND = 1800
LAUNCH_CYCLES = 5000
MEMORY_BYTES_PER_CYCLE = 12.6
L2_BYTES_PER_CYCLE = 32.0
LINE = 128  # bytes in one request to L2
SECTOR = 32  # bytes that memory moves at least
WIDE_BYTES = 16  # of the widest copy

# The capability under which a card is planned for when nothing of its maker's may be used.
PORTABLE = (0, 0)
_FULL_RATE_FLOAT64 = (PORTABLE, (6, 0), (7, 0), (8, 0), (9, 0), (10, 0))


class Route(NamedTuple):
    """A way to run one table. Nothing is compiled or uploaded until ``build`` is called."""

    cycles: float
    build: Callable[[], Launch]


def has_float64_tensor_cores(card: Card) -> bool:
    """Whether the card has the ``m16n8k8`` instruction, at a rate that is worth using."""
    return card.capability in ((9, 0), (10, 0))


def terms_per_cycle(card: Card, dtype: DType, vendor: bool) -> float:
    """The peak of multiply-adds in a multiprocessor, in cuBLAS or in our own kernels."""
    if vendor and is_half(dtype):
        rate = 2048.0
    elif dtype in TUNED and has_float64_tensor_cores(card):
        rate = 128.0
    elif real_type(dtype).name == "float64":
        rate = 32.0 if card.capability in _FULL_RATE_FLOAT64 else 2.0
    else:
        rate = 16.0 if dtype.itemsize == 8 and dtype.kind != "c" else 64.0
    return rate / 4 if dtype.kind == "c" else rate


def memory_cycles(card: Card, nbytes: float) -> float:
    return nbytes / (MEMORY_BYTES_PER_CYCLE * card.multiprocessors)


def overlapped(*cycles: float) -> float:
    """The time of activities that hide each other, but never wholly."""
    return float(sum(each**3 for each in cycles) ** (1 / 3))


def element_macro(dtype: DType) -> str:
    """Sums that wrap round are the same signed or unsigned, so one kernel serves both."""
    return f"u{c_type(dtype)}" if dtype.kind == "i" else c_type(dtype)


def flags_of(table: Contraction | GroupedContraction) -> int:
    """CONJ_A, CONJ_B and ACCUMULATE of ``contract_terms.cuh``."""
    return table.conj_a | table.conj_b << 1 | table.accumulate << 2


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple
