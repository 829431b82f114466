"""xarray, Dask and einops: the same line around NumPy's array and around ours."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise as tw
from tilewise.compute.reference import ReferenceBackend

rng = np.random.default_rng(0)
VALUES, OTHER = rng.standard_normal((6, 4)), rng.standard_normal((4, 5))
HOLED = np.where(rng.random((6, 4)) < 0.2, np.nan, VALUES)


def lines(text):
    return [line.strip() for line in text.replace("\n", ";").split(";") if line.strip()]


class Far(ReferenceBackend):
    """NumPy cannot read its arrays, so nothing can pass through the host unseen."""

    device, on_host = "distant", False


tw.compute.register("distant", lambda _: Far())


@pytest.fixture(params=["distant", "cuda"])
def ours(request, monkeypatch):
    """The libraries make arrays of their own, which go to the device of the option."""
    monkeypatch.setitem(sys.modules, "sparse", None)  # they would take tests/sparse for PyData's
    device = request.getfixturevalue("cuda") if request.param == "cuda" else request.param
    with tw.options(device=device):
        yield lambda x: tw.asarray(x, tiles=3)


def check(result, expected):
    assert isinstance(result, tw.Array)
    assert (result.shape, result.dtype) == (np.shape(expected), expected.dtype)
    assert_allclose(result.to_numpy(), expected, atol=1e-13)


@pytest.mark.parametrize(
    "line",
    lines("""
    a + b; np.exp(a) * 2; a.sum("x"); h.sum(); h.mean("y"); h.std("x", ddof=1); h.var(); h.max("x")
    h.min(); h.prod("y"); h.median("x"); h.count("x"); h.mean("x", skipna=False); a.argmax("x")
    h.argmin("x"); h.cumsum("x"); a.cumprod("y"); (a > 0).any("x"); h.quantile([0.2, 0.7], "x")
    a.shift(x=2); a.roll(y=1); a.diff("x"); a.pad(x=(1, 2), mode="edge"); a.T; a @ b; xr.dot(a, b)
    a.isel(x=[4, 1]); a.sel(x=slice(10, 30)); a.isel(x=2, y=1); a.where(a > 0); h.fillna(0)
    xr.where(a > 0, a, 1); xr.concat([a, h], "x"); xr.concat([a, h], "new"); a.clip(0, 1)
    a.stack(z=("x", "y")); a.expand_dims(t=2); a.broadcast_like(b); a.astype("f4"); h.isnull()
    a.rolling(x=3).mean(); a.coarsen(x=2).sum(); a.groupby(a.x // 20).mean(); a.isin([0.0])
    a.weighted(abs(h).fillna(0)).mean("x"); xr.zeros_like(a); a.copy(); a.reindex(x=[10, 15, 0])
    a - a.isel(x=slice(2, None)); a.sortby(-a.x); a.to_dataset(name="v").mean("x").v; a.real
    xr.corr(a, h, "x"); a.integrate("x"); a.stack(z=("x", "y")).unstack("z")
    a.chunk(2).sum("x").compute(); a.round(1)
    """),
)
def test_xarray(ours, line):
    xr = pytest.importorskip("xarray")

    def run(wrap):
        a, h = (
            xr.DataArray(wrap(x), {"x": 10 * np.arange(6)}, ("x", "y")) for x in (VALUES, HOLED)
        )
        b = xr.DataArray(wrap(OTHER), dims=("y", "z"))
        return eval(line, {"np": np, "xr": xr, "a": a, "h": h, "b": b})

    result, expected = run(ours), run(np.array)
    assert result.dims == expected.dims and "DataArray" in repr(result)
    check(result.data, expected.data)


@pytest.mark.one_process("Dask runs its tasks in an order that differs between ranks")
@pytest.mark.parametrize(
    "line",
    lines("""
    a; a + 1; da.exp(a) * a; a.sum(); a.sum(0); a.mean(1); a.std(0); a.var(); a.max(0); a.prod(1)
    da.nansum(h, 0); da.nanmean(h); da.nanmax(h, 1); da.nanstd(h, 0); a.argmax(0); (a > 0).all(1)
    a @ b; da.tensordot(a, b, 1); da.einsum("ij,jk->ki", a, b); a.T; a[1:5, ::2]; a[[4, 0, 1]]
    da.roll(a, 2, 0); a.cumsum(0); da.diff(a, axis=0); a.rechunk((2, 3)); a.reshape(-1); a[a > 0]
    da.concatenate([a, h]); da.stack([a, h]); da.where(a > 0, a, 0); a.astype("f4"); da.tril(a)
    a.map_blocks(np.tanh); da.pad(a, 1, "edge"); da.zeros_like(a); a * raw; raw * a; np.add(raw, a)
    a.map_overlap(lambda x: x + np.roll(x, 1, 0), 1, "periodic"); np.concatenate([raw, a])
    da.linalg.norm(a); da.outer(a[0], b[0]); da.tile(a, 2); a.topk(2, 0); da.trace(a)
    """),
)
def test_dask(ours, line):
    da = pytest.importorskip("dask.array")

    def run(wrap):
        a, h, b = (da.from_array(wrap(x), chunks=(3, 2)) for x in (VALUES, HOLED, OTHER))
        names = {"np": np, "da": da, "a": a, "h": h, "b": b, "raw": wrap(VALUES)}
        return eval(line, names).compute()

    check(run(ours), run(np.array))


@pytest.mark.parametrize("module", ["einops", "einops.array_api"])
@pytest.mark.parametrize(
    "line",
    lines("""
    e.rearrange(a, "(p q) j -> q (j p)", p=2); e.rearrange([a, a], "n i j -> i (n j)")
    e.reduce(a, "(p q) j -> p", "mean", p=2); e.reduce(a, "i j -> j", "max")
    e.repeat(a, "i j -> (i r) j c", r=2, c=3); e.pack([a, a[:, 0]], "i *")[0]
    e.unpack(a, [(), (3,)], "i *")[1]
    """),
)
def test_einops(ours, module, line):
    e = pytest.importorskip(module)
    check(eval(line, {"e": e, "a": ours(VALUES)}), eval(line, {"e": e, "a": VALUES}))


@pytest.mark.parametrize(
    "order", [("import einops", "A = ones(4)"), ("A = ones(4)", "import einops")]
)
def test_the_order_of_imports_does_not_matter(order):
    pytest.importorskip("einops")
    last = "assert einops.rearrange(A, '(i j) -> j i', i=2).shape == (2, 2)"
    first = "from tilewise import ones, configure; configure(device='reference')"
    subprocess.run([sys.executable, "-c", "; ".join([first, *order, last])], check=True)
