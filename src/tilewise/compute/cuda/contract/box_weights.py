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
        1.14, 50.4, 2.4, 543, 0.949, 0.985, 0.17, 0.595, 0.139, 275, 1480, 25.4, 610, 0.517, 1.1,
        0.693, 1.09, 694, 1.39, 1.08, 0.134, 0.0971, 6.4, 790, 0.278, 2.38, 5500, 5.92,
    ),
    "float32": Weights(
        1.11, 14.1, 9.2, 533, 0.478, 0.523, 0.352, 0.424, 0.131, 119, 518, 35.1, 765, 0.255, 0.78,
        0.393, 0.169, 1110, 1.8, 1.02, 0.137, 0.0548, 0.983, 718, 0.768, 3.36, 4790, 4.73,
    ),
    "complex128": Weights(
        1.08, 15.7, 13.7, 586, 0.853, 1.42, 0.0936, 0.125, 0.173, 24.5, 2370, 93.8, 254, 0.45,
        0.471, 0.364, 1.42, 536, 3.2, 1.02, 0.0472, 0.0285, 8.41, 1180, 0.273, 2.41, 1220, 6.06,
    ),
    "complex64": Weights(
        1.03, 4.37, 24.3, 460, 1.02, 1.37, 0.0941, 0.106, 0.152, 11, 1460, 63.9, 352, 0.382, 0.363,
        0.535, 1.7, 451, 3.11, 0.953, 0.0526, 0.0422, 0.724, 3420, 1.28, 2.47, 5820, 4.85,
    ),
    "bfloat16": Weights(
        1.41, 18.1, 9.97, 303, 0.95, 0.866, 0.0307, 0.271, 0.113, 269, 583, 37.2, 469, 0.252,
        0.0346, 0.715, 0.028, 2100, 2.6, 0.936, 0.03, 0.327, 0.113, 314, 1.02, 5.82, 6240, 3.31,
    ),
}
# fmt: on
WEIGHTS["float16"] = WEIGHTS["bfloat16"]
