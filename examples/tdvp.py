"""Time evolution of the Heisenberg chain from ↑↓↑↓…, by TDVP, conserving total Sz.

    python examples/tdvp.py --sites 10 --exact
    python examples/tdvp.py --sites 32 --bond 64 --time 4

The time-dependent variational principle evolves two sites at once while the bonds still grow, and
then one. The model and the names of the indices are those of dmrg.py.
"""

import argparse
from functools import partial, reduce

import numpy as np
import scipy.sparse.linalg
from dmrg import boundaries, exact_hamiltonian, hamiltonian, neel_state, split

import tilewise as tw
from tilewise.solvers import expm_multiply

CUTOFF = 1e-24  # the weight that a truncation may discard before the bond is full


def grown(E, A, W):
    """An environment E[bra, channel, ket] with one more site."""
    return tw.einsum("cua,asb,uvps,cpd->dvb", E, A, W, A.conj())


def mirrored(W, M):
    """The chain seen from its other end, so that every sweep can go to the right."""
    return W.transpose(1, 0, 2, 3), [A.transpose(2, 1, 0) for A in reversed(M)]


def on_a_bond(L, R):
    return partial(tw.einsum, "cua,dub,ab->cd", L, R)


def on_one_site(L, W, R):
    return partial(tw.einsum, "cua,uvps,dvb,asb->cpd", L, W, R)


def on_two_sites(L, W, R):
    return partial(tw.einsum, "cua,uvps,vwqt,dwb,astb->cpqd", L, W, W, R)


def one_site_sweep(W, M, L, R, t):
    """Apply exp(t·H). L and R are stacks of environments, whose tops lie beside the active site."""
    for n in range(len(M)):
        M[n] = expm_multiply(on_one_site(L[-1], W, R[-1]), M[n], t)
        if n + 1 < len(M):
            M[n], C = tw.linalg.qr(M[n], rows=(0, 1))
            L.append(grown(L[-1], M[n], W))
            C = expm_multiply(on_a_bond(L[-1], R.pop()), C, -t)
            M[n + 1] = tw.tensordot(C, M[n + 1], 1)


def two_site_sweep(W, M, L, R, t, bond):
    for n in range(len(M) - 1):
        R.pop()
        theta = expm_multiply(on_two_sites(L[-1], W, R[-1]), tw.tensordot(M[n], M[n + 1], 1), t)
        M[n], M[n + 1], _ = split(theta, True, bond, CUTOFF)
        L.append(grown(L[-1], M[n], W))
        if n + 2 < len(M):
            M[n + 1] = expm_multiply(on_one_site(L[-1], W, R[-1]), M[n + 1], -t)


def tdvp(W, M, step, bond=None):
    """Yields the state after each step. M must be right-canonical. No bond grows without `bond`."""
    L, R = ([E] for E in boundaries(W, M))
    backwards, sites = mirrored(W, M), len(M)
    for A in backwards[1][:-1]:
        R.append(grown(R[-1], A, backwards[0]))
    while True:
        grows = bond and any(
            M[n].shape[0] < min(bond, 2**n, 2 ** (sites - n)) for n in range(sites)
        )
        sweep = partial(two_site_sweep, bond=bond) if grows else one_site_sweep
        for _ in range(2):
            sweep(W, M, L, R, -0.5j * step)
            (W, M), L, R = mirrored(W, M), R, L
        yield M


def magnetisation(M):
    """<Sz> of each site of a right-canonical state."""
    sz, E, values = tw.asarray([0.5, -0.5]), tw.ones((1, 1)), []
    for A in M:
        values.append(tw.einsum("ca,asb,s,csb->", E, A, sz, A.conj()).item().real)
        E = tw.einsum("ca,asb,csd->db", E, A, A.conj())
    return np.array(values)


def distance_from_exact(M, time):
    """By evolving all 2^sites amplitudes with SciPy."""
    start, found = (
        reduce(partial(np.tensordot, axes=1), [A.to_numpy() for A in state]).ravel()
        for state in (neel_state(len(M)), M)
    )
    exact = scipy.sparse.linalg.expm_multiply(-1j * time * exact_hamiltonian(len(M)), start)
    return np.linalg.norm(found - exact)


def main(evolve, description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--bond", type=int, default=64, help="the most states kept on a bond")
    parser.add_argument("--time", type=float, default=2.0)
    parser.add_argument("--step", type=float, default=0.1, help="the longest step in time")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--exact", action="store_true", help="compare with exact evolution")
    args = parser.parse_args()
    if min(args.sites - 1, args.bond, args.time, args.step) <= 0 or args.exact * args.sites > 22:
        parser.error("it takes 2 or more sites (at most 22 with --exact), a state, and some time")
    tw.configure(device=args.device)

    steps = int(np.ceil(args.time / args.step))
    states = evolve(neel_state(args.sites), args.time / steps, args.bond)
    for n in range(1, steps + 1):
        M = next(states)
        order = np.mean(magnetisation(M) * (-1) ** np.arange(args.sites))
        bond = max(A.shape[0] for A in M)
        print(f"time {n * args.time / steps:6.3f}  staggered Sz {order:13.10f}  bond {bond:4}")
    if args.exact:
        print(f"distance from the exact state {distance_from_exact(M, args.time):.1e}")


if __name__ == "__main__":
    main(lambda M, step, bond: tdvp(hamiltonian(), M, step, bond), __doc__)
