"""Programs on small dense tensors, beside NumPy. The functions follow those of chains.py."""

from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

import ccd
import cotengra
import numpy as np
import opt_einsum

import tilewise as tw
from tilewise import chem

WATER = Path(ccd.__file__).parent / "molecules" / "h2o_sto3g.fcidump.gz"


def ctmrg(xp, bond, steps, jit=False, beta=0.42):
    """The corner transfer matrix of the square Ising model. ``xp`` names NumPy or tilewise."""
    xp = {"numpy": np, "tilewise": tw}[xp]
    root = np.sqrt([np.cosh(beta), np.sinh(beta)]) * np.array([[1, 1], [1, -1]])
    site = np.einsum("si,sj,sk,sl->ijkl", *[root] * 4)

    def largest(matrix):
        if jit:  # which cannot look at values
            return tw.linalg.eigh(matrix, max_rank=bond)
        values, vectors = xp.linalg.eigh(matrix)
        kept = np.argsort(-abs(np.asarray(values)))[:bond]
        return xp.take(values, kept), xp.take(vectors, kept, axis=1)

    def step(C, T, a):
        corner = xp.tensordot(xp.tensordot(C, T, (1, 0)), T, (0, 0))
        corner = xp.tensordot(corner, a, ((0, 2), (0, 1))).transpose(1, 2, 0, 3)
        values, vectors = largest(corner.reshape(2 * len(C), -1))
        C, P = xp.diag(values), vectors.reshape(len(C), 2, -1)
        T = xp.tensordot(xp.tensordot(P, T, (0, 0)), a, ((0, 2), (1, 0)))
        T = xp.tensordot(T, P, ((1, 3), (0, 1)))
        T = T + T.transpose(2, 1, 0)
        return C / xp.linalg.norm(C), T / xp.linalg.norm(T)

    def run():
        a, advance = xp.asarray(site), tw.jit(step) if jit else step
        C, T = xp.asarray(site[0, 0]), xp.asarray(site[0])
        for _ in range(steps):
            C, T = advance(C, T, a)
        return lambda: np.sort(abs(np.asarray(C).diagonal()))

    return run


def _timed_part(steps, untimed, timed):
    """Each step gives a way to its energy."""
    deque(islice(steps, untimed))
    return lambda: deque(islice(steps, timed), maxlen=1).pop()


def our_ccd(timed, untimed, jit=False):
    water = chem.read_fcidump(WATER)
    if jit:
        ccd.residual = tw.jit(ccd.residual)
    steps = (partial(float, energy) for energy, _ in ccd.ccd(water, tolerance=0))
    return _timed_part(steps, untimed, timed)


def numpy_ccd(timed, untimed):
    """The same equations on dense arrays."""
    water, einsum = chem.read_fcidump(WATER), partial(np.einsum, optimize=True)

    def residual(f, V, t):
        Fo = f["oo"] + 0.5 * einsum("klcd,jlcd->kj", V["oovv"], t)
        Fv = f["vv"] - 0.5 * einsum("klcd,klbd->bc", V["oovv"], t)
        Woooo = V["oooo"] + 0.5 * einsum("klcd,ijcd->klij", V["oovv"], t)
        Wovvo = V["ovvo"] + 0.5 * einsum("klcd,jlbd->kbcj", V["oovv"], t)
        ring = einsum("ikac,kbcj->ijab", t, Wovvo)
        ab = einsum("ijac,bc->ijab", t, Fv) + ring - ring.swapaxes(0, 1)
        ij = einsum("ikab,kj->ijab", t, Fo)
        ladders = einsum("abcd,ijcd->ijab", V["vvvv"], t) + einsum("klij,klab->ijab", Woooo, t)
        return V["oovv"] + 0.5 * ladders + ab - ab.swapaxes(2, 3) - ij + ij.swapaxes(0, 1)

    def steps():
        n, pairs = water.orbitals, water.electrons // 2
        spaces = {"o": np.r_[:pairs, n : n + pairs], "v": np.r_[pairs:n, n + pairs : 2 * n]}
        p, q, r, s = np.ix_(*[range(2 * n)] * 4)
        g = water.repulsion(p, r, q, s) - water.repulsion(p, s, q, r)
        fock = np.kron(np.eye(2), water.one_electron) + g[:, spaces["o"], :, spaces["o"]].sum(0)
        f = {name: fock[np.ix_(*map(spaces.get, name))] for name in ("oo", "vv")}
        V = {name: g[np.ix_(*map(spaces.get, name))] for name in ("ovvo", "oooo", "oovv", "vvvv")}
        o, v = f["oo"].diagonal(), f["vv"].diagonal()
        gap = np.subtract.outer(np.add.outer(o, o), np.add.outer(v, v))
        t, history = V["oovv"] / gap, []
        while True:
            yield partial(float, 0.25 * np.vdot(V["oovv"], t))
            step = residual(f, V, t) / gap
            history = [*history[-7:], (t + step, step.ravel())]
            iterates, errors = map(np.array, zip(*history, strict=True))
            weights = np.linalg.solve(errors @ errors.T, np.ones(len(errors)))
            t = np.tensordot(weights / weights.sum(), iterates, 1)

    return _timed_part(steps(), untimed, timed)


def circuit(xp, rows, columns, cycles):
    """One amplitude of random two-qubit gates on a grid, along a path that cotengra found."""
    rng, grid = np.random.default_rng(0), np.arange(rows * columns).reshape(rows, columns)
    layers = [(g[:, o:-1:2].flat, g[:, o + 1 :: 2].flat) for o in (0, 1) for g in (grid, grid.T)]
    wire, new = list(range(grid.size)), grid.size
    terms, arrays = [[q] for q in wire], [np.array([1, 0j])] * grid.size
    for a, b in [pair for layer in layers for pair in zip(*layer, strict=True)] * cycles:
        terms.append([new, new + 1, wire[a], wire[b]])
        arrays.append(np.linalg.qr(rng.normal(size=(4, 4, 2)) @ [1, 1j]).Q.reshape(2, 2, 2, 2))
        wire[a], wire[b], new = new, new + 1, new + 2
    terms, arrays = terms + [[q] for q in wire], arrays + arrays[: grid.size]
    search = cotengra.RandomGreedyOptimizer(max_repeats=64, seed=0, parallel=False)
    letters = [[*map(cotengra.get_symbol, term)] for term in terms]
    tree = search.search(letters, [], dict.fromkeys(map(cotengra.get_symbol, range(new)), 2))
    path = list(tree.subtree_reconfigure(seed=0).get_path())
    if xp == "tilewise":
        contract, arrays = tw.einsum, [*map(tw.asarray, arrays)]
    else:
        contract = opt_einsum.contract
    operands = [x for pair in zip(arrays, terms, strict=True) for x in pair]

    def run():
        amplitude = complex(contract(*operands, [], optimize=path))
        return lambda: amplitude

    return run
