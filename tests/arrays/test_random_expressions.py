"""Random expressions, tilings, patterns and types against NumPy, on every back end."""

import numpy as np
import pytest

import tilewise as tw
from support.expression_cases import Generator, random_array
from support.scale import SCALE

TYPES = [
    ["float64"],
    ["float64"],
    ["complex128"],
    ["float32"],
    ["int64"],
    ["float32", "complex64", "float64", "int32"],
]
BATCHES = range(len(TYPES) * SCALE)


def generators(batch, device, types=None, **keywords):
    # Compiling dominates on the tuned back ends, so the planner gets most cases on the reference.
    count = 24 if device == "reference" else 3
    types = types or TYPES[batch % len(TYPES)]
    return (Generator([batch, n], types, device, **keywords) for n in range(count))


def assert_matches(actual, expected):
    scale = max(1.0, np.abs(expected).max(initial=0))
    tolerance = 1e-5 if np.asarray(actual).dtype in ("float32", "complex64") else 1e-12
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("batch", BATCHES)
def test_assignment_to_a_new_array(device, batch):
    for generator in generators(batch, device):
        names = generator.new_names(generator.rng.integers(0, 4))
        case = generator.expression(names, generator.rng.integers(1, 4))
        result = tw.Array()
        result[",".join(names)] = case.expression
        assert result.shape == case.over(names).shape
        assert len(generator.dtypes) > 1 or result.dtype == case.values.dtype
        assert_matches(result.to_numpy(), case.over(names))


@pytest.mark.parametrize("batch", BATCHES)
def test_updates_of_an_existing_array(device, batch):
    for generator in generators(batch + 1000, device):
        rng, names = generator.rng, generator.new_names(generator.rng.integers(0, 4))
        case, left = generator.expression(names, rng.integers(0, 3)), ",".join(names)
        value = case.over(names)
        dtype = np.result_type(value.dtype, *generator.dtypes)
        target, before = random_array(rng, value.shape, dtype, device)
        tiles, sparse = target.tiles, target.sparse
        match rng.integers(5):
            case 0:
                target[left], expected = case.expression, value
            case 1 | 2:
                target[left] += case.expression
                expected = before + value
            case 3:
                target[left], expected = case.expression - 2 * target[left], value - 2 * before
            case _:
                target[left] *= case.expression
                expected = before * value
        assert (target.tiles, target.sparse, target.dtype) == (tiles, sparse, dtype)
        assert_matches(target.to_numpy(), expected)


@pytest.mark.parametrize("batch", BATCHES)
def test_reductions(device, batch):
    for generator in generators(batch + 2000, device):
        names = generator.new_names(generator.rng.integers(1, 4))
        case, other = generator.expression(names, 1), generator.expression(names, 1)
        e, v, w = case.expression, case.over(names), other.over(names)
        checks = [
            (e.sum, v.sum),
            (e.norm, lambda v=v: np.linalg.norm(v.astype(complex).ravel())),
            (lambda e=e, o=other: e.dot(o.expression), (v * w).sum),
            (lambda e=e, o=other: e.inner(o.expression), (v.conj() * w).sum),
        ]
        if v.size:
            checks += [(e.abs_max, np.abs(v).max), (e.abs_min, np.abs(v).min)]
        if v.size and v.dtype.kind != "c":
            checks += [(e.min, v.min), (e.max, v.max)]
        for choice in generator.rng.permutation(len(checks))[:3]:
            ours, numpys = checks[choice]
            assert ours() == pytest.approx(numpys(), rel=1e-5, abs=1e-4)


@pytest.mark.parametrize("batch", BATCHES)
def test_screening_error_is_a_true_bound(device, batch):
    types = [["float64"], ["complex128"]][batch % 2]
    for generator in generators(batch + 3000, device, types, decay=True):
        names = generator.new_names(generator.rng.integers(0, 4))
        case = generator.expression(names, generator.rng.integers(1, 3))
        result, exact = tw.Array(), case.over(names)
        with tw.options(threshold=10 ** -generator.rng.uniform(0, 5)):
            result[",".join(names)] = case.expression
        error = np.linalg.norm((result.to_numpy() - exact).ravel())
        assert error <= result.screening_error + 1e-12 * (1 + np.linalg.norm(exact.ravel()))
        assert np.isfinite(result.screening_error)
