"""Each argument of each public function and method, given values that make no sense for it.

A call either works, since some of them do make sense, or raises one of our errors and changes
nothing. No argument takes a bare object, and no function an unknown keyword.
"""

import inspect
import tracemalloc
import warnings

import numpy as np
import pytest

import tilewise as tw
from tilewise.compute import scope

X = np.array([[0.0, 1, 2], [-1, 0, 3], [-2, -3, 0]])
ALIEN = object()
BAD = [
    *(ALIEN, None, "text", b"b", -7, 2**70, -(2**70), 1.5, 1j, np.nan, np.inf, True, len, {1: 2}),
    *(
        (),
        [[1], [2, 3]],
        (None, None),
        ("a", "b"),
        (9, -9),
        [1.5, 2],
        slice(1),
        np.datetime64(1, "s"),
    ),
    *(X, np.array([1, 0]), np.array(["a"]), np.array([]), np.longdouble(1)),
]

# Sensible values by the name of the parameter; "A" stands for a new array of X.
USUAL = {
    **dict.fromkeys(("a", "a1", "a2", "array", "b", "m", "v", "x", "x1", "x2", "y", "z"), "A"),
    **{"self": "A", "target": "A", "condition": "A", "arrays": ["A", "A"], "tup": ["A", "A"]},
    **{"shape": (3, 3), "tiles": 2, "N": 3, "fill_value": 2, "value": 2, "start": 0, "stop": 3},
    **{"axis": 0, "axis1": 0, "axis2": 1, "source": 0, "destination": 1, "indices": [0]},
    **{"dtype": float, "device": "reference", "distribution": "cyclic", "index": (0, 0)},
    **{"values": [1.0, 2], "blocks": {(0, 0): X[:2, :2]}, "elements": {0: X}, "parts": [[3], [1]]},
    **{"sizes": [1, 2], "signs": (1, -1), "names": "i", "to": "host"},
    **dict.fromkeys(("A", "ar", "arr", "ary", "element", "test_elements", "from_", "keys"), "A"),
    **dict.fromkeys(("kth", "n", "obj", "pad_width", "q", "repeats", "reps", "shift"), 1),
    **{"args": ["A", "A"], "xi": ["A"], "arrays_and_dtypes": ["A"], "dimensions": (2, 2)},
    **{"indices_or_sections": 3, "window_shape": (2, 2), "kind": "bool", "type": "f8"},
}
OWN = {
    "from_function": {"function": lambda *at: sum(at)},
    "generated": {"function": lambda *box: X[box]},
    "foreach": {"function": lambda *tiles: tiles[-1], "arrays": ["A"]},
    "foreach_inplace": {"function": lambda *tiles: tiles[-1], "others": ["A"]},
    "map_indexed": {"function": lambda at, *x: x[0], "arrays": ["A"]},
    **{name: {"function": tw.sum} for name in ("grad", "value_and_grad", "checkpoint")},
    "vjp": {"function": tw.sum, "arrays": ["A"]},
    "jvp": {"function": tw.sum, "arrays": ["A"], "tangents": ["A"]},
    "linear": {"function": tw.flip, "adjoint": tw.flip},
    "inner_shapes": {"a": "nested"},
    "fuse_axes": {"groups": [(0, 1)]},
    "Array.reshape": {"shape": [9]},
    "Array.transpose": {"axes": [1, 0]},
    "Array.item": {"self": "number"},
    "Builder.add": {"values": 1},
    "squeeze": {"a": "number"},
    "bincount": {"x": [0, 2]},
    "ix_": {"args": [[0, 2], [1]]},
    "compress": {"condition": [True]},
    "can_cast": {"to": "f8"},
    "cumulative_sum": {"x": [1, 2]},
    "cumulative_prod": {"x": [1, 2]},
    "iinfo": {"type": "i4"},
    "searchsorted": {"a": [1, 2]},
    "take_along_axis": {"indices": [[0], [1], [0]]},
    "Array.matvec": {"x": np.ones(3)},
    "einsum": {"arguments": ["ij", "A"]},
    "explain": {"arguments": ["ij", "A"]},
}
# Files have tests of their own, and the other ufuncs share the code of these two.
LEFT_OUT = {"save", "load", "prefetch", "spy", "compute", "Expression", "Array"}
UFUNCS = {name for name in dir(tw) if isinstance(getattr(np, name, None), np.ufunc)}
LEFT_OUT |= UFUNCS - {"add", "sqrt", "matmul", "divmod"}
# NumPy's paths are not followed, and a single number has no axis to cut.
UNREAD = {("random.uniform", "tiles"), ("random.normal", "tiles")}
# Python itself refuses unknown keywords here.
UNGUARDED = {"einsum", "Axis", "Rule"}


def adding(index, values):
    with tw.Builder(made("A")) as builder:
        builder.add(index, values)


def public_calls():
    calls = {name: getattr(tw, name) for name in sorted({*dir(tw)} - LEFT_OUT - {"__version__"})}
    # The methods that are left out are those very functions.
    methods = {n for n in dir(tw.Array) if not n.startswith("_") and hasattr(tw.ones((1, 1)), n)}
    methods -= {*calls}
    calls |= {
        f"Array.{n}": getattr(tw.Array, n) for n in sorted(methods | {"reshape", "transpose"})
    }
    calls |= {"random.uniform": tw.random.uniform, "random.normal": tw.random.normal}
    calls["Builder.add"] = adding
    return {n: f for n, f in calls.items() if callable(f) and not n.endswith("Error")}


def made(value):
    if isinstance(value, list):
        return list(map(made, value))
    if not isinstance(value, str):
        return value
    makers = {
        "A": lambda: tw.asarray(X, tiles=2),
        "number": lambda: tw.asarray(2.0),
        "nested": lambda: tw.nested({0: X}),
        "empty": tw.Array,
        "expression": lambda: made("A")["i,j"],
    }
    return makers[value]() if value in makers else value


def outcome(function, arguments):
    """The error, if there is one."""
    args, keywords = [], dict(arguments)
    parameters = list(inspect.signature(function).parameters.values())
    has_rest = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    for p in parameters:
        if p.kind is p.VAR_POSITIONAL:
            args += keywords.pop(p.name)
        elif p.kind is p.POSITIONAL_ONLY or (has_rest and p.kind is p.POSITIONAL_OR_KEYWORD):
            args.append(keywords.pop(p.name))
    arrays = [x for x in (*args, *keywords.values()) if isinstance(x, tw.Array) and x._tensor]
    before = [array.to_numpy() for array in arrays]
    try:
        function(*args, **keywords)
    except tw.Error as error:
        assert all(map(np.array_equal, before, map(tw.Array.to_numpy, arrays)))
        return error
    return None


@pytest.fixture
def quietly(plain_options, monkeypatch):
    monkeypatch.setattr(scope, "_process", scope._process)  # undoes what configure is given
    with tw.options(device="reference", comm=None), warnings.catch_warnings(action="ignore"):
        yield


@pytest.mark.parametrize("name", public_calls())
def test_nonsense_in_each_argument(name, quietly):
    function, known = public_calls()[name], USUAL | OWN.get(name, {})
    parameters = inspect.signature(function).parameters.values()
    parameters = [p for p in parameters if p.kind is not p.VAR_KEYWORD]

    def is_needed(p):
        # These have defaults only since the tiles may give the shape.
        is_size = p.name in ("shape", "fill_value") and any(q.name == "tiles" for q in parameters)
        return p.default is p.empty or is_size

    def sensible():
        return {p.name: made(known[p.name]) for p in parameters if is_needed(p)}

    assert outcome(function, sensible()) is None
    if name not in (*UNGUARDED, "Builder.add", "options"):
        assert outcome(function, sensible() | {"unheard_of": 1})
    arguments = sensible()
    for p in parameters:
        arrays = made(["A", "number", "nested", "empty"])
        for bad in arrays if p.name == "self" else [*BAD, *arrays, made("expression")]:
            bad = bad.copy() if isinstance(bad, np.ndarray) else bad
            value = [*arguments[p.name][:-1], bad] if p.kind is p.VAR_POSITIONAL else bad
            try:
                error = outcome(function, arguments | {p.name: value})
            except Exception as foreign:
                foreign.add_note(f"{name}({p.name}={bad!r})")
                if p.name == "function" and callable(bad):
                    continue  # a function's own exception passes through
                raise
            assert error or bad is not ALIEN or (name, p.name) in UNREAD, p.name


@pytest.mark.parametrize("kind", ["dense", "sparse", "antisymmetric", "generated", "nested"])
def test_nonsense_as_key_and_as_value(kind, quietly):
    array = {
        "dense": lambda: tw.asarray(X, tiles=2),
        "sparse": lambda: tw.asarray(X, tiles=1, sparse=True),
        "antisymmetric": lambda: tw.asarray(X, tiles=2, antisymmetric=(0, 1)),
        "generated": lambda: tw.generated(lambda *box: X[box], X.shape, tiles=2),
        "nested": lambda: tw.nested({(0, 0): X, (2, 2): X}),
    }[kind]()
    steps = [
        lambda bad: array[bad],
        lambda bad: array[0, bad],
        lambda bad: array[[0], bad],
        lambda bad: array[bad:],
        lambda bad: array.blocks[bad],
        lambda bad: array.__setitem__(bad, 1),
        lambda bad: array.blocks.__setitem__(bad, 1),
        *(lambda bad, key=key: array.__setitem__(key, bad) for key in (0, [0], X > 0, "i,j")),
        lambda bad: array.__iadd__(bad),
        lambda bad: array.__matmul__(bad),
        lambda bad: bad in array,
    ]
    before = str(array.tolist())
    for number, step in enumerate(steps):
        for bad in [*BAD, *made(["A", "nested", "empty", "expression"])]:
            try:
                step(bad)
                before = str(array.tolist())
            except tw.Error:
                assert number < 5 or str(array.tolist()) == before, (number, bad)
            except Exception as foreign:
                foreign.add_note(f"step {number} with {bad!r}")
                raise


HUGE = [
    "tw.zeros(10**14)",
    "tw.ones((2**26, 2**26), tiles=1)",
    "tw.full((10**7,) * 2, 1, tiles=500, symmetric=(0, 1))",
    "tw.ones((10**7,) * 2, sparse=True)",
    "tw.zeros(2**40, tiles=1, sparse=True)",
    "tw.zeros((1,) * 10**4)",
    "tw.eye(10**9)",
    "tw.eye(10**13, sparse=True)",
    "tw.eye(10**8, tiles=10**6, sparse=True)",
    "tw.random(10**14)",
    "tw.random.normal(size=(10**7,) * 2, tiles=500, antisymmetric=(0, 1))",
    "tw.from_function(lambda i: i, 10**14)",
    "tw.from_tiles({}, (10**7,) * 2, 10**4, sparse=False)",
    "tw.arange(10**14)",
    "tw.linspace(0, 1, 10**14)",
    "tw.diag(tw.ones(2), 10**9)",
    "tw.nested({10**12: X})",
    "tw.broadcast_to(tw.ones(1), (10**7,) * 2).copy()",
    "tw.broadcast_to(tw.ones(1), (10**7,) * 2).to_numpy()",
    "tw.zeros((10**7,) * 2, tiles=10**4, sparse=True) + 1",
    "tw.zeros((10**7,) * 2, tiles=10**4, sparse=True).cumsum()",
    "tw.diagonal_array([1, 2], 10**9)",
]


@pytest.mark.parametrize("call", HUGE)
def test_a_huge_array_is_refused_before_its_tiles_are_listed(call, quietly):
    eval(call.partition("(")[0])  # imports
    tracemalloc.start()
    try:
        with pytest.raises(tw.TooLargeError):
            eval(call)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # NumPy reports the allocation that the system refused, too.
    assert peak < 2**24 or peak > 2**40
