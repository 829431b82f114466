"""A small program of the usual kinds of statement, whose start-up is timed."""

import sys

import numpy as np

import tilewise as tw

tw.configure(device=sys.argv[1])
rng = np.random.default_rng(0)
t, x = rng.random((8, 8, 24, 24)), rng.random((256, 256)) * np.kron(np.eye(8), np.ones((32, 32)))
T, S, R = tw.asarray(t), tw.asarray(x, tiles=32, sparse=True), tw.Array()
R["i,j,a,b"] = T["i,k,a,c"] * T["k,j,c,b"] - 0.5 * T["j,i,a,b"]
norm, square = R["i,j,a,b"].norm(), tw.einsum("ik,kj->ij", S, S)

r = np.einsum("ikac,kjcb->ijab", t, t, optimize=True) - 0.5 * t.swapaxes(0, 1)
assert np.isclose(norm, np.linalg.norm(r)) and np.allclose(square.to_numpy(), x @ x)
