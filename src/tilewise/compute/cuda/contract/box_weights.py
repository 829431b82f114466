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
    disturb: float  # the workers' loss for each piece that is copied
    step_cost: float
    bulk: float
    write_bulk: float


# fmt: off
WEIGHTS = {
    "float64": Weights(
        0.958, 52, 2.12, 119, 0.73, 1.23, 0.198, 0.277, 0.173, 694, 1630, 67.5, 380, 0.47, 0.806,
        0.562, 3.11, 1040, 1.38, 1.07, 0.0567, 0.113, 6.38, 3260, 0.375, 2.3, 4130, 6.27, 0.091,
        106, 10.4, 25,
    ),
    "float32": Weights(
        0.975, 34.6, 6.52, 293, 0.866, 1.03, 0.388, 0.425, 0.3, 452, 505, 24.4, 756, 0.314, 1.62,
        0.495, 0.337, 1270, 1.25, 1.03, 0.0776, 0.0525, 3.76, 1750, 0.542, 4.38, 4820, 5.13, 0.0485,
        125, 12.5, 17.2,
    ),
    "complex128": Weights(
        0.957, 14.5, 26.6, 170, 1.07, 0.942, 0.0999, 0.232, 0.22, 383, 1800, 85.9, 918, 0.452, 1.21,
        0.32, 0.716, 1000, 1.86, 1.09, 0.0774, 0.0273, 12.1, 4060, 0.236, 2.23, 1330, 8.81, 0.061,
        144, 10.3, 25,
    ),
    "complex64": Weights(
        0.972, 7.07, 35, 411, 0.765, 1.85, 0.0947, 0.102, 0.171, 14.8, 2180, 33, 522, 0.38, 0.342,
        0.406, 1.74, 1100, 3.24, 1.11, 0.0351, 0.0326, 0.684, 4170, 1.39, 2.06, 4090, 7.23, 0.0375,
        70, 5.63, 25,
    ),
    "bfloat16": Weights(
        2.35, 143, 0.527, 76.2, 1.17, 0.109, 0.119, 0.174, 0.121, 313, 1210, 21.3, 879, 0.302,
        0.0451, 0.374, 0.0264, 1590, 3.49, 0.895, 0.0988, 0.352, 0.115, 2550, 1.01, 5.65, 5370,
        3.45, 0.188, 88, 6.57, 21.2,
    ),
}
# fmt: on
WEIGHTS["float16"] = WEIGHTS["bfloat16"]
