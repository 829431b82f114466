"""Whole statements through the public interface, on the tables that the planner really makes."""

from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewise as tw
from tilewise.testing._choice import Types
from tilewise.testing._data import Values, generator, whole_numbers
from tilewise.testing._layouts import spans

EDGES = (3, 0, 8, 5)
N = sum(EDGES)
STORAGES = ["dense", "sparse"]


def operands(device: str, dtype: Any, storage: str, *ranks: int) -> list[tuple[tw.Array, Values]]:
    """Arrays of whole numbers, each with its values; sparse ones lack the tiles of a stripe."""
    rng, made = generator("statements", storage, ranks), []
    for n, rank in enumerate(ranks):
        values = whole_numbers(rng, np.dtype(dtype), (N,) * rank)
        if storage == "sparse":
            cuts = [slice(start, start + edge) for start, edge in spans(EDGES) if edge]
            for row, cut in enumerate(cuts):
                values[cut, ..., cuts[(row + n) % len(cuts)]] = 0
        array = tw.asarray(values, tiles=(EDGES,) * rank, sparse=storage == "sparse", device=device)
        made.append((array, values))
    return made


def assert_holds(array: tw.Array, device: str, values: Values) -> None:
    assert array.device == device
    assert_array_equal(array.to_numpy(), values, strict=True)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128", "int64"])
def test_products_and_sums(device: str, dtype: str, storage: str) -> None:
    (A, a), (B, b) = operands(device, dtype, storage, 2, 2)
    C = tw.Array()
    C["i,j"] = A["i,k"] * B["k,j"]
    assert_holds(C, device, a @ b)
    C["i,j"] += 2 * A["j,i"].conj() - B["k,i"] * A["k,j"]
    assert_holds(C, device, a @ b + 2 * a.T.conj() - b.T @ a)
    assert_holds(A, device, a)


@pytest.mark.parametrize("storage", STORAGES)
def test_einsum_of_three_tensors(device: str, types: Types, storage: str) -> None:
    arrays, values = zip(*operands(device, types.real, storage, 4, 3, 2), strict=True)
    subscripts = "aibj,jka,kc->cib"
    assert_holds(
        tw.einsum(subscripts, *arrays), device, np.einsum(subscripts, *values, optimize=True)
    )


@pytest.mark.parametrize("storage", STORAGES)
def test_the_target_may_be_an_operand(device: str, types: Types, storage: str) -> None:
    ((A, a),) = operands(device, types.real, storage, 2)
    A["i,j"] = A["j,i"]
    assert_holds(A, device, a.T)
    A["i,j"] = A["i,k"] * A["k,j"]
    assert_holds(A, device, a.T @ a.T)


@pytest.mark.parametrize("storage", STORAGES)
def test_views_read_and_write_their_parents(device: str, types: Types, storage: str) -> None:
    (A, a), (B, b) = operands(device, types.real, storage, 2, 2)
    A.blocks[2:, 0]["i,j"] += B.blocks[2:, 2]["i,k"] * B.blocks[2, 0]["k,j"]
    a[3:, :3] += b[3:, 3:11] @ b[3:11, :3]
    assert_holds(A, device, a)
    A.blocks[3, 2:]["i,j"] = A.blocks[2:, 3]["j,i"]
    a[11:, 3:] = a[3:, 11:].T.copy()
    assert_holds(A, device, a)


def test_an_absent_tile_is_zero_even_beside_nan(device: str, types: Types) -> None:
    S = tw.eye(N, dtype=types.real, tiles=4, sparse=True, device=device)
    x = np.ones((N, N), types.real)
    x[0, 0] = np.nan
    X, C = tw.asarray(x, device=device), tw.Array()
    C["i,j"] = S["i,k"] * X["k,j"]
    x[:4, 0] = np.nan
    assert_holds(C, device, x)


@pytest.mark.parametrize("storage", STORAGES)
def test_reductions(device: str, types: Types, storage: str) -> None:
    (A, a), (B, b) = operands(device, types.real, storage, 2, 2)
    assert A["i,j"].sum() == a.sum()
    assert A["i,j"].dot(B["j,i"]) == (a * b.T).sum()
    assert (A["i,k"] * B["k,j"]).max() == (a @ b).max()
    r = tw.Array()
    r["j"] = A["i,j"].sum("i")
    assert_holds(r, device, a.sum(0))


@pytest.mark.parametrize("dtype", ["float64"])
def test_screening_bounds_what_it_leaves_out(device: str, dtype: str) -> None:
    p = (0.25 ** abs(np.subtract.outer(np.arange(32), np.arange(32)))).astype(dtype)
    P, C = tw.asarray(p, tiles=4, sparse=True, device=device), tw.Array()
    assert_allclose(P["i,j"].norm(), np.linalg.norm(p), 1e-13)
    with tw.options(threshold=1e-6):
        C["i,j"] = P["i,k"] * P["k,j"]
    assert C.stored_tiles < P.stored_tiles
    assert np.linalg.norm(C.to_numpy() - p @ p) <= C.screening_error < 1e-4


@pytest.mark.parametrize("storage", STORAGES)
def test_arrays_move_between_devices(device: str, types: Types, storage: str) -> None:
    ((A, a),) = operands("reference", types.real, storage, 2)
    moved = A.to_device(device)
    assert_holds(moved, device, a)
    assert_array_equal(moved.tile((2, 3)), a[3:11, 11:], strict=True)
    assert_holds(moved.retile(5).to_device("reference"), "reference", a)


def test_empty_and_rank_zero(device: str, types: Types) -> None:
    A, s = tw.zeros((3, 0), types.real, device=device), tw.asarray(2, types.real, device=device)
    C = tw.Array()
    C["i,j"] = A["i,k"] * A["j,k"] + s[""]
    assert_holds(C, device, np.full((3, 3), 2, types.real))
    assert_holds(A, device, np.zeros((3, 0), types.real))
