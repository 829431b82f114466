"""The weights in the box kernel's estimate, which ``python -m benchmarks.fit_boxes`` prints.

They were fitted to timings on an H200, and have meaning only together.
"""

from typing import NamedTuple


class Weights(NamedTuple):
    """Waits are cycles. The others multiply the count of that name in ``box_cost.py``."""

    multiply: float
    round_wait: float
    read_wait: float
    step_wait: float
    read: float
    fill: float
    line: float
    sector: float
    piece: float
    copy_wait: float
    latency: float
    lay: float
    lay_wait: float
    write_piece: float
    write_line: float
    write_sector: float
    write_ragged: float
    write_wait: float
    both: float
    once: float
    short: float
    short_c: float
    torn: float
    start: float
    last_write: float
    adding: float
    adding_wait: float
    power: float  # the greater, the better activities hide each other


# fmt: off
WEIGHTS = {
    "float64": Weights(
        1.12, 46.3, 2.73, 432, 1.04, 0.889, 0.249, 0.762, 0.176, 410, 899, 36.7, 511, 0.512, 1.47,
        0.989, 1.15, 314, 0.993, 1.09, 0.123, 0.0917, 6.24, 856, 0.322, 2.7, 4400, 6.55,
    ),
    "float32": Weights(
        1.08, 12, 9.55, 388, 0.644, 0.632, 0.546, 0.505, 0.161, 226, 304, 32, 649, 0.271, 0.777,
        0.817, 0.305, 767, 1.27, 1, 0.136, 0.0426, 0.492, 1710, 0.541, 3.09, 5050, 4.99,
    ),
    "complex128": Weights(
        1.1, 18, 11.2, 602, 1.03, 1.34, 0.145, 0.136, 0.224, 52.7, 2230, 96.6, 204, 0.508, 0.423,
        0.498, 1.54, 452, 2.46, 1.04, 0.0423, 0.0354, 8.38, 1520, 0.339, 2.41, 1590, 6.3,
    ),
    "complex64": Weights(
        1.03, 5.88, 24.2, 460, 1.09, 1.35, 0.162, 0.183, 0.203, 21.2, 1310, 68.4, 320, 0.393, 0.489,
        0.644, 1.94, 362, 2.42, 0.963, 0.0611, 0.0423, 0.606, 2310, 1.05, 2.52, 6260, 4.92,
    ),
    "bfloat16": Weights(
        1.21, 76.5, 7.12, 310, 0.75, 0.679, 0.082, 0.333, 0.114, 228, 189, 44.2, 120, 0.258, 0.0555,
        1.03, 0.0422, 1260, 2.08, 0.837, 0.0379, 0.225, 0.16, 616, 0.669, 6.48, 7380, 2.64,
    ),
}
# fmt: on
WEIGHTS["float16"] = WEIGHTS["bfloat16"]
