"""Small tables share one kernel for each type or formula, whatever their shape and layout."""

import pytest

from support.scale import SCALE
from tilewise.compute import selection
from tilewise.compute.backend import Settings, choose_kernel
from tilewise.compute.cpu import CpuBackend
from tilewise.compute.cpu.machine import AVX2, AVX512, NEON
from tilewise.testing._cases import contraction, grouped, mapping, reduction, tiled_operands
from tilewise.testing._check import Trial
from tilewise.testing._data import fractions, generator, pick
from tilewise.testing._formulas import axpy, dot

STYLES = ("packed", "permuted", "wild")


@pytest.fixture(params=[AVX512, AVX2, NEON], ids=lambda machine: machine.unit)
def backend(request, monkeypatch):
    monkeypatch.setitem(selection._backends, "cpu", CpuBackend(request.param))
    return selection._backends["cpu"]


def edges(rng, count, most):
    return rng.integers(1, most, count).tolist()


def dense(rng, dtype):
    terms = ["".join(rng.permutation(list(term))) for term in ("zabk", "zckl", "zabc")]
    subscripts = "{}l,{}->{}".format(*terms)
    return contraction(rng, dtype, subscripts, rng.integers(2, 10, 6).tolist(), pick(rng, STYLES))


def block_sparse(rng, dtype):
    return grouped(rng, dtype, *(edges(rng, 3, 35) for _ in "mkn"), pick(rng, STYLES))


def elementwise(rng, dtype):
    tiles = [edges(rng, 2, 11) for _ in range(rng.integers(1, 4))]
    out, *inputs = tiled_operands(rng, axpy(dtype), tiles, STYLES)
    return mapping(rng, axpy(dtype), out, inputs)


def summed(rng, dtype):
    kept = tuple(edges(rng, rng.integers(3), 14))
    return reduction(rng, "sum", dot(dtype), [(kept, [tuple(edges(rng, 2, 12))] * 2)], STYLES)


@pytest.mark.parametrize("draw", [dense, block_sparse, elementwise, summed])
def test_new_shapes_are_right_and_share_their_kernel(backend, draw):
    rng, kernels = generator("small", draw.__name__), set()
    for _ in range(25 * SCALE):
        case = draw(rng, "float64")
        choice = choose_kernel(backend, case.table, Settings())
        assert choice.kernel.startswith("small")
        Trial(case, rng, fractions, exact=False).run(backend, choice.launch, choice.kernel, (1, 0))
        kernels |= {call.kernel for call in choice.launch.run.calls}
    # A thin product is a reduction; a block-sparse one may pack an operand, or scatter its result.
    assert len(kernels) <= {dense: 2, block_sparse: 3}.get(draw, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: contraction(rng, "float64", "aebd,ce->dcba", (9, 40, 7, 11, 31)),
        lambda rng: contraction(rng, "float64", "zik,kjz->jzi", (500, 9, 12, 23)),
        lambda rng: contraction(rng, "float64", "ik,kj->ij", (1000, 5, 2), accumulate=True),
        lambda rng: grouped(rng, "float64", [150, 9, 30], [100, 7], [20, 140], "permuted", fill=1),
    ],
)
def test_threads_change_no_bit(backend, make):
    rng = generator("small threads")
    case = make(rng)
    trial, results = Trial(case, rng, fractions, exact=False), set()
    for threads in (1, 2, 7):
        choice = choose_kernel(backend, case.table, Settings(threads))
        assert choice.kernel.startswith("small")
        results.add(trial.run(backend, choice.launch, choice.launch.detail))
    assert len(results) == 1


def test_totals_that_overflow_the_stack_go_to_the_workspace(backend):
    rng = generator("many totals")
    case = reduction(rng, "sum", dot("float64"), [((9001,), [(3,)])], ["packed"])
    launch = choose_kernel(backend, case.table, Settings()).launch
    assert launch.workspace
    Trial(case, rng, fractions, exact=False).run(backend, launch, launch.detail)
