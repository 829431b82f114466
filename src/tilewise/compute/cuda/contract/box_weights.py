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
        0.97, 44.4, 2.19, 177, 0.308, 1.47, 0.105, 0.301, 0.282, 1060, 1070, 59.8, 591, 0.398, 1.58,
        0.692, 1.55, 640, 0.915, 1.09, 0.0605, 0.378, 5.22, 1000, 0.621, 2.58, 4980, 6.78, 0.102,
        83.9, 14.4, 25,
    ),
    "float32": Weights(
        1.02, 19.3, 2.98, 829, 0.784, 0.491, 0.618, 0.377, 0.429, 275, 954, 19.6, 546, 0.297, 1.1,
        0.965, 0.147, 771, 1.3, 1.06, 0.0859, 0.0637, 2.08, 4390, 0.684, 4.19, 4320, 6.27, 0.0526,
        52.2, 13.7, 30.7,
    ),
    "complex128": Weights(
        0.959, 13.1, 26.2, 258, 0.501, 1.64, 0.1, 0.16, 0.228, 646, 2210, 99.3, 687, 0.418, 1.39,
        0.273, 0.83, 1450, 1.57, 1.09, 0.0864, 0.0248, 6.01, 6500, 0.247, 2.03, 1180, 10.3, 0.0591,
        160, 12.3, 25,
    ),
    "complex64": Weights(
        0.959, 4.77, 28.1, 458, 1, 1.68, 0.0976, 0.12, 0.163, 11.5, 1870, 33.2, 582, 0.364, 0.333,
        0.341, 1.79, 585, 3.19, 1.07, 0.0616, 0.0392, 0.674, 6670, 1.16, 1.93, 5250, 5.56, 0.0354,
        53.8, 8.14, 25,
    ),
    "bfloat16": Weights(
        2.3, 15.9, 1.47, 165, 1.48, 0.252, 0.119, 0.223, 0.152, 423, 885, 32.4, 466, 0.346, 0.0375,
        0.419, 0.0279, 2270, 2.78, 1.22, 0.0267, 0.302, 0.12, 3540, 0.54, 6.36, 6990, 4.37, 0.159,
        64.7, 8.64, 17.6,
    ),
}
# fmt: on
WEIGHTS["float16"] = WEIGHTS["bfloat16"]
