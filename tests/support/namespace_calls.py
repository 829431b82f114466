"""A call of every function of the namespace on a square matrix, with arguments found by name."""

import inspect

import numpy as np

import tilewise as tw
from tilewise import array_api as xp

ARRAY = object()
BY_PARAMETER = {
    **dict.fromkeys(("A", "a", "a1", "a2", "ar", "arr", "array", "ary", "b", "m", "v"), ARRAY),
    **dict.fromkeys(("x", "x1", "x2", "y", "z", "obj", "condition", "element", "values"), ARRAY),
    **dict.fromkeys(("arrays", "tup", "args", "xi"), (ARRAY, ARRAY)),
    **dict.fromkeys(("kth", "pad_width", "q", "repeats", "reps", "shift", "fill_value"), 1),
    **{"axis": 0, "axis1": 0, "axis2": 1, "source": 0, "destination": 1, "indices": [0, 3], "n": 3},
    **{"shape": (2, 4, 4), "dtype": "c16", "indices_or_sections": 2, "window_shape": (2, 2)},
    **{"test_elements": [2], "keys": ARRAY},
}
OWN = {
    "block": lambda f, a: f([[a, a]]),
    "compress": lambda f, a: f([True, True], a, 0),
    "cross": lambda f, a: f(a[:, 1:], a[:, :3]),
    "cumulative_prod": lambda f, a: f(a, axis=0),
    "cumulative_sum": lambda f, a: f(a, axis=0),
    "delete": lambda f, a: f(a, 0, 0),
    "einsum": lambda f, a: f("ij,jk", a, a),
    "expand_dims": lambda f, a: f(a, 1),
    "reshape": lambda f, a: f(a, (2, 8)),
    "searchsorted": lambda f, a: f(a[0, ::-1][2:], a),
    "squeeze": lambda f, a: f(a[None]),
    "take_along_axis": lambda f, a: f(a, np.array([[3], [2], [1], [2]]), 1),
    "where": lambda f, a: f(True, a, a),
    "linalg.outer": lambda f, a: f(a[3], a[2]),
    "linalg.tensorinv": lambda f, a: f(a, 1),
    "linalg.tensorsolve": lambda f, a: f(a, a[3]),
}
OWN["linalg.cross"] = OWN["cross"]
# These take no array of floats, or give no array.
LEFT_OUT = """arange linspace empty eye full identity indices ones tri zeros fft.fftfreq
can_cast finfo iinfo isdtype result_type bincount linalg.LinAlgError invert left_shift right_shift
bitwise_and bitwise_or bitwise_xor bitwise_invert bitwise_left_shift bitwise_right_shift
fft.rfftfreq ix_"""
NAMES = [name for name in dir(xp) if not name.startswith("_") and callable(getattr(xp, name))]
NAMES += [f"{part}.{name}" for part in ("linalg", "fft") for name in getattr(xp, part).__all__]
NAMES = [name for name in NAMES if name not in LEFT_OUT.split()]


def found(module, name):
    part, _, last = name.rpartition(".")
    if module is np and name == "sliding_window_view":
        module = np.lib.stride_tricks
    return getattr(getattr(module, part) if part else module, last, None)


def called(module, name, a, **keywords):
    """The arrays that a function gives."""
    function, arguments = found(module, name), []
    for p in inspect.signature(found(xp, name)).parameters.values():
        if p.default is p.empty and p.kind is not p.VAR_KEYWORD and name not in OWN:
            value = BY_PARAMETER[p.name]
            value = a if value is ARRAY else [a, a] if value == (ARRAY, ARRAY) else value
            arguments += value if p.kind is p.VAR_POSITIONAL else [value]
    result = OWN[name](function, a) if name in OWN else function(*arguments, **keywords)
    results = result if isinstance(result, tuple | list) else [result]
    return [x for x in results if isinstance(x, tw.Array | np.ndarray)]
