"""Lines of NumPy to try on random arrays, of which NumPy's own result is the oracle."""

import copy
import pickle
import warnings
import zlib

import numpy as np
import pytest

import tilewise as tw

# a and b can be broadcast together, c has the shape of a, and m is a mask of that shape.
# i and j are axes, some is a tuple of axes, k is a small integer, and key is an index into a.
CASES = """
a + b; a - b; a * b; a / (abs(b) + 1); a // 3; 2 - a; 1.5 * a; a ** 2; 2.0 ** a; a % 2; -a; +a
abs(a); a.conj(); a.real; a.imag; a < b; a >= 1; a == b; a != 0; ~m; m & (b > 0); m | (a > 0)
m ^ True; np.maximum(a, b); np.exp(a); np.cos(a) * b; np.sqrt(abs(a)); np.where(m, a, b)
np.where(a, 1, 2.5); np.clip(a, -1, 2); a.clip(max=b); np.round(a / 7, 2); np.round(a * 7, -1)
np.angle(a); np.isclose(a, b); np.allclose(a, a * (1 + 1e-7)); np.array_equal(a, c)
np.nan_to_num(a); divmod(a, 2)[1]; np.add(a, b, dtype=complex); np.add.outer(a, b)
a.sum(); a.sum(i); a.sum(some, keepdims=True); np.sum(a, i, dtype="f4"); a.prod(i); a.prod()
a.min(); a.max(i); np.amin(a, some, keepdims=True); a.any(); a.any(i); a.all(); m.all(some)
a.mean(); a.mean(some); a.var(); a.var(i, ddof=1); a.std(some, keepdims=True)
a.argmax(); a.argmin(); a.argmax(i); a.argmin(i, keepdims=True); np.count_nonzero(a, axis=some)
np.add.reduce(a); np.maximum.reduce(a, i); np.maximum.accumulate(a, i); a.cumsum(); a.cumsum(i)
np.cumprod(a, i); np.diff(a, abs(k), i); np.linalg.norm(a); np.linalg.norm(a, 1, i)
np.linalg.norm(a, np.inf, i); np.linalg.norm(a, 3, i, True); np.linalg.norm(a, 0, i)
np.linalg.norm(a, 1, (i, j)); np.linalg.norm(a, -np.inf, (i, j)); np.linalg.norm(a, "fro", (i, j))
a @ c.mT; a @ b; b @ a; a.dot(b); np.dot(a, c.T); np.inner(a, c); np.outer(a, b); np.vdot(a, c)
np.tensordot(a, c, (some, some)); np.tensordot(a, b, abs(k)); np.kron(a, b)
a.trace(k); np.trace(a, k, i, j); a.diagonal(k, i, j); np.diag(a, k); np.triu(a, k); np.tril(a, k)
a.T; a.transpose(*range(a.ndim)); a.reshape(-1, 1); a.reshape(a.shape[::-1], order="F"); a.ravel()
a.flatten(); a.squeeze(); a.swapaxes(i, j); np.moveaxis(a, i, j); np.expand_dims(a, k)
np.flip(a, some); a.take([0, -1], i); np.concatenate([a, c], i); np.stack([a, c], k)
np.einsum("...,...", a, b); np.hstack([a, c]); np.vstack([a, c]); np.zeros_like(a)
np.full_like(a, 3, float)
a[key]; a[key] * 1; a[m]; a[..., None][key]; np.array([x.sum().item() for x in a]); 2 in a
put(a, key, 3); put(a, key, c[key]); put(a, m, 0); put(a, m, c[m]); put(a, ..., b)
a.__iadd__(b); a.__imul__(2); a.__isub__(a.T); a.__imatmul__(c); np.negative(c, out=a, where=m)
a.astype(b.dtype if a.dtype.kind != "f" else "c8"); (a * 2).astype(complex); copy.deepcopy(a * c)
pickle.loads(pickle.dumps(a[key])); (a - c) * 0.5; (c - c.T) * a * 0.5; np.diag(a.diagonal(), k)
a[key][::-1].T[None][0, ..., 1:]; put(a[..., ::-1][key][...], ..., 1); np.multiply(a, b, dtype="f4")
put(np.zeros_like(a), key, 1); np.sum(a[None, ..., None], 0, out=c[..., None] * 1j)
np.sort(a, i); np.sort(a, None); a.argsort(i, stable=True); np.partition(a.ravel(), 1)[1]
np.lexsort((a.ravel(), c.ravel())); np.searchsorted(np.sort(c, None), a, "right"); np.isin(a, b)
np.stack(np.nonzero(a)); np.flatnonzero(a); np.argwhere(m); np.unique(a); np.unique(a, axis=i)
np.unique(a, return_counts=True)[1]; np.unique(a, True, True)[1]; np.unique_inverse(a * m)[1]
np.bincount(m.ravel() * 2, minlength=abs(k)); np.median(some_of(a), some); np.ptp(a * 1, i)
np.quantile(some_of(a), [0.3, 1], i, keepdims=True); np.nanmedian(some_of(a), i)
np.average(a, i, abs(c) + 1); np.nanpercentile(some_of(a), 40, method="lower"); np.nansum(a, some)
np.nanprod(a, i); np.nanmax(a, i); np.nanmin(a, some, keepdims=True); np.nanmean(a, some)
np.nanvar(a, i, ddof=1); np.nanstd(a); np.nanargmax(a, i); np.nanargmin(a); np.nancumsum(a, i)
np.nancumprod(a); np.std(a, i, correction=1); np.cumulative_sum(a, axis=i, include_initial=True)
np.diff(a, axis=i, prepend=1, append=c); np.roll(a, k); np.roll(a, (k, 3), (i, j))
a.repeat(abs(k), i); np.repeat(a, np.arange(a.size) % 3); np.tile(a, (2, abs(k)))
np.pad(a, (abs(k), 1)); np.pad(a, 1, constant_values=(1, 0)); np.pad(a, (abs(k), 6), "reflect")
np.pad(a, 2, "wrap"); np.pad(a, 1, "maximum"); np.rot90(a, k, (i, j))
np.lib.stride_tricks.sliding_window_view(a, 2, i); np.array_split(a, 3, i)[k]
np.split(a, [1, 3], i)[k]; [x.sum().item() for x in np.unstack(a, axis=i)]; np.append(a, b)
np.column_stack([a, c]); np.dstack([a, c]); np.block([[a, c], [c, a]]); np.compress([1, 0], a, i)
np.delete(a, [0, -1], i); np.atleast_3d(a); np.take_along_axis(a, c.argsort(i, stable=True), i)
np.broadcast_arrays(a, b)[1]; np.vecdot(a, b); np.meshgrid(a, b)[k % 2]
np.cross(a[..., :3] * 1, c[..., 2:] * 1); a[np.ix_([0, -1], [1, 1, 0])]
put(a, np.ix_([0, -1], [1, 1, 0]), c[0, :3]); put(a, a.argmax(0) * 0 + 1, c[0])
put(a, np.ix_([1, -1, 0], [1, 0]), c[:3, :2]); put(a, (..., *np.ix_([1, 1], [0, -1])), 3)
a[c.argsort(0, stable=True)]; np.fft.fft(real(a), 4, i); np.fft.rfftn(real(a), (2, 4), (i, j))
np.fft.fftshift(a, some or i)
""".replace("\n", ";").split(";")
CASES = [case.strip() for case in CASES if case.strip()]
TYPES = ["?", "i1", "u2", "i8", "f2", "f4", "f8", "f8", "f8", "c8", "c16"]
# NumPy's rules for these have quirks on booleans.
NOT_BOOLEAN = ("a ** 2", "+a", "np.angle(a)")
# What we refuse on purpose. NumPy lets some functions take axis 0 of a number.
REFUSED = ("complex numbers have no", "same_kind", "for an array of 0 axes")
REFUSED += ("a generated array cannot", "read-only")
# NumPy does not check every index into an empty array.
REFUSED_IF_EMPTY = ("out of range for an axis of extent 0", "does not fit extents")


def put(a, key, value):
    a[key] = value
    return a


def real(a):
    """Small and finite, since NumPy's interpolation makes NaN of infinities."""
    return a.real.astype("f8").clip(-9, 9)


def some_of(a):
    """Never empty, since NumPy's quantiles then fail by accident."""
    return np.pad(real(a), (0, 1))


def random_values(rng, shape, dtype):
    values = rng.integers(
        0 if dtype.kind in "bu" else -2, 2 if dtype.kind == "b" else 4, (2, *shape)
    )
    values = np.array(values[0] + 1j * values[1] if dtype.kind == "c" else values[0], dtype)
    for axis, extent in enumerate(shape):
        start = rng.integers(extent + 1)
        if rng.random() < 0.4:
            values[(slice(None),) * axis + (slice(start, start + 3),)][..., ::-1][..., :3] = 0
    return values


def random_key(rng, shape):
    count, parts = rng.integers(3), []
    for extent in shape[: rng.integers(len(shape) + 1) + rng.integers(2)]:
        start, stop = (int(n) for n in rng.integers(-extent - 1, extent + 2, 2))
        choices = [slice(None), slice(start, stop), slice(stop, None, -2), start // 2]
        choices += [rng.integers(-extent, extent + (not extent), count), rng.random(extent) < 0.5]
        choices += [rng.integers(max(extent, 1), size=(2, 1)).tolist()]
        parts += [None] * (rng.random() < 0.15) + [choices[rng.integers(len(choices))]]
    if rng.random() < 0.3:
        parts.insert(rng.integers(len(parts) + 1), ...)
    return tuple(parts)


def random_array(rng, values, may_be_sparse, **placement):
    tiles = [int(rng.integers(1, 5)) for _ in values.shape] if rng.random() < 0.8 else None
    return tw.asarray(values, tiles=tiles, sparse=may_be_sparse and rng.random() < 0.6, **placement)


def special_array(rng, x, device):
    """An array of a random kind that resembles ``x``, which is changed to equal it."""
    kind = rng.choice(
        ["symmetric", "antisymmetric", "diagonal", "generated", "compressed", "other"]
    )
    given = {"tiles": int(rng.integers(1, 4)), "device": device}
    if x.dtype.kind in "iu" and x.itemsize < 8 and rng.random() < 0.5:
        x *= 2 ** (8 * x.itemsize - 3)  # so that sums wrap round, and reach the least integer
    is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2]
    if kind == "antisymmetric" and is_square and x.dtype.kind in "ifc":
        x[...] = np.triu(x, 1) - np.triu(x, 1).mT
        array = 1 * tw.asarray(x, antisymmetric=(-2, -1), **given)
        np.testing.assert_array_equal(array.to_numpy(), x)
        x[...] = array.to_numpy()  # for the signs of its zeros
        return array
    if kind.endswith("symmetric") and is_square:
        x[...] = np.triu(x) + np.triu(x, 1).mT
        return True * tw.asarray(x, symmetric=(-2, -1), sparse=rng.random() < 0.5, **given)
    if kind == "diagonal" and is_square and len(set(x.shape)) == 1:
        along = (np.arange(len(x)),) * x.ndim
        values, x[...] = x[along], 0
        x[along] = values
        return tw.diagonal_array(values, x.ndim, **given)
    if kind == "generated":
        own = x.copy()
        return tw.generated(lambda *box: own[box], x.shape, x.dtype, slab_bytes=64, **given)
    if kind == "compressed" and x.ndim:
        return tw.sparse.asarray(x, rng.choice(["csr", "csc"]) if x.ndim == 2 else "coo", device)
    return tw.asarray(np.flip(x.T), sparse=rng.random() < 0.5, **given)[
        (*[slice(None, None, -1)] * x.ndim, ...)
    ].T


def check_case(case, seed, device, any_kind=False, **placement):
    rng = np.random.default_rng([seed, zlib.crc32(case.encode())])
    rank = rng.choice([0, 1, 2, 2, 2, 3, 3])
    shape = [int(n) for n in rng.choice([0, 1, 2, 5, 5, 5, 5, 5, 5, 5, 7], rank)]
    other = [1 if rng.random() < 0.2 else n for n in shape[rng.integers(rank + 1) // 2 :]]
    dtype = np.dtype(rng.choice(TYPES[case in NOT_BOOLEAN :]))
    arrays = {
        "a": random_values(rng, shape, dtype),
        "b": random_values(
            rng, other, dtype if rng.random() < 0.6 else np.dtype(rng.choice(TYPES))
        ),
        "c": random_values(rng, shape, dtype),
        "m": random_values(rng, shape, np.dtype(bool)),
    }
    # An absent tile times NaN is zero, so special values go into dense arrays only.
    special = dtype.kind == "f" and arrays["b"].dtype.kind != "c" and rng.random() < 0.3
    # NumPy's dot has BLAS scale by a single number, and BLAS takes 0 times NaN for 0.
    special &= "dot" not in case or min(arrays["a"].size, arrays["b"].size) != 1
    for value in (np.nan, np.inf, -np.inf) if special else ():
        arrays["a"][rng.random(shape) < 0.05] = value
    order = [int(n) - rank * (rng.random() < 0.3) for n in rng.permutation(rank)] + [rank] * 2
    names = {
        "np": np,
        "copy": copy,
        "pickle": pickle,
        "put": put,
        "real": real,
        "some_of": some_of,
        "i": order[0],
        "j": order[1],
        "k": int(rng.integers(-2, 3)),
    }
    names |= {"some": tuple(order[: rng.integers(rank + 1)]), "key": random_key(rng, shape)}
    ours = {
        name: special_array(rng, x, device)
        if any_kind and not special
        else random_array(rng, x, not special, device=device, **placement)
        for name, x in arrays.items()
    }
    label = f"{case}, seed {seed}: {ours['a']!r}, {ours['b']!r}, {list(names.items())[4:]}"
    compare(lambda given: eval(case, names | given), arrays, ours, label)


def compare(run, arrays, ours, label, slack=16):
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = np.asarray(run(arrays))
    except (TypeError, ValueError, IndexError, ArithmeticError):
        with pytest.raises(tw.Error):
            run(ours)
            print("NumPy refuses", label)
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            result = run(ours)
    except tw.InvalidError as error:
        is_empty = not all(x.size for x in arrays.values())
        if any(reason in str(error) for reason in REFUSED + REFUSED_IF_EMPTY * is_empty):
            return
        error.add_note(label)
        raise
    actual = result.to_numpy() if isinstance(result, tw.Array) else np.asarray(result)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if expected.dtype.kind in "fc":
        coarsest = max(
            np.finfo(x.dtype).eps for x in (expected, *arrays.values()) if x.dtype.kind in "fc"
        )
        np.testing.assert_allclose(
            actual, expected, slack * coarsest, slack * coarsest, err_msg=label
        )
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label)
