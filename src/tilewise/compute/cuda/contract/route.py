"""What the ways of running a contraction have in common: an estimate, and the rates behind it."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

from tilewise.compute.backend import Launch, Settings
from tilewise.compute.cuda.card import Card
from tilewise.compute.cuda.compiler import c_type
from tilewise.dtypes import FLOAT64, TUNED, DType, is_half, real_type
from tilewise.tables import Contraction, GroupedContraction

# Costs are in cycles of a multiprocessor, and rates are for each one. They were fitted on Hopper.
CYCLES_PER_MICROSECOND = 1800
LAUNCH_CYCLES = 5000
_COPY_SHARE = 0.893  # of the memory's peak rate
_LONG_CYCLES, _THROTTLED = 3e6, 1.06
L2_BYTES_PER_CYCLE = 32.0
LINE = 128  # bytes in one request to L2
SECTOR = 32  # bytes that memory moves at least
WIDE_BYTES = 16  # of the widest copy

# The capability under which a card is planned for when nothing of its maker's may be used.
PORTABLE = (0, 0)
# Multiply-adds in a cycle on the float64 tensor cores, where a card has all of its float64 units.
_FLOAT64_TENSOR_RATES = {(8, 0): 64.0, (9, 0): 128.0, (10, 0): 64.0}
_HALF_TENSOR_RATES = {(8, 0): 1024.0, (9, 0): 2048.0, (10, 0): 4096.0, (10, 3): 4096.0}
# These Hoppers are sold with most float64 units off, whatever the driver says of their chip.
_CUT_DOWN = re.compile(r"\bH(20|800)\b")

KEPT_FORMS = 128
_interned = lru_cache(maxsize=KEPT_FORMS)(Contraction)


class Route(NamedTuple):
    """A way to run one table. Nothing is compiled or uploaded until ``build`` is called."""

    cycles: float
    build: Callable[[], Launch]


def is_asked(name: str, settings: Settings) -> bool:
    return name in dict(settings.kernels).get("cuda", ())


def no_gain(cycles: float, fastest: str, best: float) -> str:
    own, other = cycles / CYCLES_PER_MICROSECOND, best / CYCLES_PER_MICROSECOND
    return f"estimated at {own:,.1f} µs, no clear gain on the {other:,.1f} µs of {fastest}"


def form_of(table: Contraction) -> Contraction:
    """The table without its offsets, and the same object for all that differ only in those.

    No estimate depends on them, so a loop over the slices of an array weighs its routes once.
    """
    groups = table.batch, table.m, table.n, table.k
    flags = table.conj_a, table.conj_b, table.accumulate
    return _interned(table.dtype, *flags, *groups, (0, 0, 0), table.rounds)


def uses_float64_tensor_cores(card: Card, dtype: DType) -> bool:
    """Whether our kernels do: single precision is widened only where that costs no speed."""
    return dtype in TUNED and _float64_tensor_rate(card) >= _plain_rate(card, dtype)


@cache
def terms_per_cycle(card: Card, dtype: DType, vendor: bool) -> float:
    """The peak of multiply-adds in a multiprocessor, in cuBLAS or in our own kernels."""
    if vendor and is_half(dtype):
        rate = _HALF_TENSOR_RATES.get(card.capability, 512.0)
    elif uses_float64_tensor_cores(card, dtype):
        rate = _float64_tensor_rate(card)
    elif vendor or real_type(dtype) == FLOAT64:
        rate = _plain_rate(card, dtype)
    else:
        rate = 16.0 if dtype.itemsize == 8 and dtype.kind != "c" else 64.0
    return rate / 4 if dtype.kind == "c" else rate


def _float64_slowdown(card: Card) -> int:
    return 64 if _CUT_DOWN.search(card.name) else card.float64_slowdown


def _float64_tensor_rate(card: Card) -> float:
    return _FLOAT64_TENSOR_RATES.get(card.capability, 0) * (_float64_slowdown(card) <= 2)


def _plain_rate(card: Card, dtype: DType) -> float:
    single = 128.0 if card.capability >= (8, 6) else 64.0
    return single / _float64_slowdown(card) if real_type(dtype) == FLOAT64 else single


def memory_cycles(card: Card, nbytes: float) -> float:
    return nbytes * (1e6 * CYCLES_PER_MICROSECOND / (_COPY_SHARE * card.memory_rate))


def throttled(cycles: float) -> float:
    """In a long run our kernels draw more power than cuBLAS, and the card lowers its clock."""
    return cycles * (_THROTTLED if cycles > _LONG_CYCLES else 1)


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
