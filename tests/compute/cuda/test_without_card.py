"""What needs no card: compilation for several, the choice of variants, and what is missing."""

import sys
from functools import reduce
from operator import add

import numpy as np
import pytest

from support.cuda_offline import A100, CARDS, H100, OfflineGpu, require_nvrtc
from tilewise.compute.backend import Buffer, Settings
from tilewise.compute.cuda import driver, nvrtc
from tilewise.compute.cuda.compiler import Code, compile_code
from tilewise.compute.cuda.foreign import ordinal_of
from tilewise.compute.cuda.mapping import prepare_map
from tilewise.compute.cuda.opening import open_backend
from tilewise.compute.cuda.reduction import prepare_reduction
from tilewise.dtypes import arithmetic_type, bfloat16, supported
from tilewise.errors import BackendUnavailableError, CompileError, InvalidError, TooLargeError
from tilewise.tables import Map, Placement
from tilewise.tables.build import make_map, make_reduction
from tilewise.testing._formulas import Formula, abs2, axpy, convert, copy, dot, fill


def packed(extents, order):
    """Boxes one after another, their axes lying in ``order``, slowest first."""
    strides, span = np.zeros_like(extents), np.ones(len(extents), np.int64)
    for axis in reversed(order):
        strides[:, axis], span = span, span * extents[:, axis]
    return Placement(np.cumsum(span) - span, strides)


def mapped(formula, shapes, *orders):
    extents = np.array(shapes, np.int64)
    inputs = [packed(extents, order) for order in orders]
    return make_map(formula.program, extents, packed(extents, range(extents.shape[1])), inputs)


def reduced(formula, shapes, kept, *orders, op="sum"):
    extents = np.array(shapes, np.int64)
    inputs = [packed(extents, order) for order in orders]
    return make_reduction(op, formula.program, extents, packed(extents, range(kept)), inputs, kept)


def prepare(gpu, table):
    return (prepare_map if isinstance(table, Map) else prepare_reduction)(gpu, table, Settings())


THREE = Formula("three", lambda x, y, z: x + y + z, ["float32"] * 3)
ROUTES = {
    "flat pass, packs of 2, 32": mapped(axpy("float64"), [(99_999,)], (0,), (0,)),
    "flat pass, packs of 16, 64": mapped(fill("int8"), [(2**32,)]),
    "1 turned": mapped(convert(bfloat16(), "float32"), [(512, 512)], (1, 0)),
    "2 turned": mapped(THREE, [(50, 60, 70)], (0, 1, 2), (2, 0, 1), (1, 2, 0)),
    "0 turned": mapped(copy("complex128"), [(50, 60, 70)], (1, 0, 2)),
    "; teams": mapped(copy("float64"), [(255, 255), *[(2, 3)] * 100], (1, 0)),
    "rows": reduced(dot("float64"), [(3, 10**6)], 1, (0, 1), (0, 1)),
    "columns": reduced(copy("float32"), [(64, 9000), (8, 70)], 1, (1, 0), op="max"),
    "turned in shared memory, packs of 1, 64": reduced(
        dot("complex128"), [(2**16, 2**16)], 0, (0, 1), (1, 0)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.architecture)
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_compiles(card, route):
    assert route in prepare(OfflineGpu(card), ROUTES[route]).detail


@pytest.mark.parametrize("dtype", supported(), ids=str)
def test_every_type_compiles_with_every_operation(dtype):
    wide = arithmetic_type(dtype)

    def everything(*inputs):
        x = reduce(add, [value.astype(dtype).astype(wide) for value in inputs])
        if wide.kind != "b":
            x = abs(-x).astype(wide) - abs2(x).astype(wide)
        if wide.kind in "fc":
            x = x / (x.conj() if wide.kind == "c" else x)
        return x * x

    gpu, formula = OfflineGpu(), Formula("everything", everything, supported())
    op = {"c": "prod", "u": "max"}.get(wide.kind, "min")
    prepare(gpu, reduced(formula, [(9,)], 0, *[(0,)] * len(supported()), op=op))
    assert len(gpu.codes) == 1


def test_odd_addresses_get_their_own_variant():
    gpu = OfflineGpu()
    launch = prepare(gpu, mapped(copy("float32"), [(512, 512)], (1, 0)))
    for out, source in ((256, 512), (260, 512), (256, 520)):
        launch.run(Buffer(None, out, 0), [Buffer(None, source, 0)], (), Buffer(None, 0, 0))
    assert [dict(code.macros)["WIDTH"] for code in gpu.launched] == ["4", "1", "1"]


def test_odd_addresses_keep_the_order_of_a_sum():
    gpu, nothing = OfflineGpu(), Buffer(None, 0, 0)
    launch = prepare(gpu, reduced(copy("float32"), [(512, 512)], 1, (0, 1)))
    for source in (512, 516):
        launch.run(nothing, [Buffer(None, source, 0)], (), nothing)
    even, odd = (set(code.macros) for code in gpu.launched)
    assert even ^ odd == {("ALIGNED", "1"), ("ALIGNED", "0")}


def test_a_thousand_shapes_share_a_few_kernels():
    rng, gpu = np.random.default_rng(0), OfflineGpu(compiles=False)
    for _ in range(1000):
        rank = rng.integers(2, 6)
        shape = rng.integers(2, 3e7 ** (1 / rank), rank)
        prepare(gpu, mapped(copy("float64"), [shape], rng.permutation(rank)))
        prepare(gpu, reduced(copy("float64"), [shape], rng.integers(rank), rng.permutation(rank)))
    assert len(gpu.codes) <= 50


def test_a_million_small_boxes_are_one_launch():
    gpu, nothing = OfflineGpu(compiles=False), Buffer(None, 0, 0)
    shapes = np.random.default_rng(0).integers(1, 9, (1_000_000, 2))
    prepare(gpu, mapped(copy("float64"), shapes, (1, 0))).run(nothing, [nothing], (), nothing)
    assert len(gpu.launched) == 1


def test_a_formula_past_the_parameter_limit_is_refused():
    formula = Formula("long", lambda *values: reduce(add, values), [], ["float64"] * 300)
    with pytest.raises(TooLargeError, match="split the statement"):
        prepare(OfflineGpu(compiles=False), mapped(formula, [(4,)]))


def test_compile_error_holds_the_log():
    require_nvrtc()
    with pytest.raises(CompileError, match="no_such_type"):
        compile_code(Code.of("program.cuh", "none", RESULT="no_such_type"), H100)


def test_compiled_code_is_cached_by_macros_and_card(tmp_path, monkeypatch):
    require_nvrtc()
    monkeypatch.setenv("TILEWISE_CACHE_DIR", str(tmp_path))
    calls = []
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *what: calls.append(what) or b"cubin")
    for value, card in [(1, H100), (2, H100), (1, A100)] * 2:
        assert compile_code(Code.of("types.cuh", "none", VALUE=value), card) == b"cubin"
    assert [options[-1][-6:] for *_, options in calls] == ["sm_90a", "sm_90a", "=sm_80"]


@pytest.mark.parametrize(
    ("version", "capability", "extra"),
    [(12040, (9, 0), "cuda12"), (13000, (7, 5), "cuda13"), (13000, (7, 0), "cuda12")],
)
def test_missing_cupy_names_the_extra_for_the_card(monkeypatch, version, capability, extra):
    monkeypatch.setattr(driver, "library", lambda: None)
    monkeypatch.setattr(driver, "version", lambda: version)
    monkeypatch.setattr(driver, "capability", lambda _: capability)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendUnavailableError, match=rf"CuPy.*pip install 'cupy-{extra}x\[ctk\]"):
        open_backend(0)


def test_a_v100_is_refused_cuda_13(monkeypatch):
    monkeypatch.setattr(driver, "library", lambda: None)
    monkeypatch.setattr(driver, "version", lambda: 13000)
    monkeypatch.setattr(driver, "capability", lambda _: (7, 0))
    monkeypatch.setattr(nvrtc, "version", lambda: "13.0")
    monkeypatch.setitem(sys.modules, "cupy", sys)
    with pytest.raises(BackendUnavailableError, match=r"too new.*pip install 'cupy-cuda12x\[ctk\]"):
        open_backend(0)


def test_host_arrays_are_on_no_card():
    for obj in (np.zeros(3), [1, 2]):
        with pytest.raises(InvalidError, match="not in the memory"):
            ordinal_of(obj)
