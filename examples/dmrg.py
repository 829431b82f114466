"""Two-site DMRG for the open spin-1/2 Heisenberg chain, H = Σ S_i·S_{i+1}, conserving total Sz.

    python examples/dmrg.py --sites 12 --exact
    python examples/dmrg.py --sites 64 --bond 256

The charge of a state is 2·Sz. Indices: a, b, c, d are bonds of the state, s, t, p, q are spins,
and u, v, w are bonds of the Hamiltonian. Every tensor stores only the blocks that conserve charge.
"""

import argparse
import time

import numpy as np
from scipy.sparse import identity, kron
from scipy.sparse.linalg import eigsh

import tilewise as tw

SPIN = tw.Axis([1, 1], charges=[+1, -1])
CHANNEL = tw.Axis([1] * 5, charges=[0, 0, 0, +2, -2])
START, DONE, SZ, RAISED, LOWERED = range(5)


def hamiltonian():
    """One site of the matrix product operator: W[u,v,p,s] takes spin s to p, and channel u to v."""
    one, sz, up = np.eye(2), np.diag([0.5, -0.5]), np.array([[0.0, 1.0], [0.0, 0.0]])
    w = np.zeros((5, 5, 2, 2))
    w[START, START] = w[DONE, DONE] = one
    w[START, SZ] = w[SZ, DONE] = sz
    w[START, RAISED], w[RAISED, DONE] = up, up.T / 2
    w[START, LOWERED], w[LOWERED, DONE] = up.T, up / 2
    axes = (CHANNEL, CHANNEL, SPIN, SPIN)
    return tw.asarray(w, tiles=axes, rule=tw.Rule((1, -1, 1, -1)), sparse=True)


def neel_state(sites):
    """The matrix product state ↑↓↑↓…: tensors M[a,s,b] with charge(a) + charge(s) = charge(b)."""
    bonds = [tw.Axis([1], charges=[n % 2]) for n in range(sites + 1)]
    rule = tw.Rule((1, 1, -1))
    return [
        tw.ones((1, 2, 1), tiles=(bonds[n], SPIN, bonds[n + 1]), rule=rule) for n in range(sites)
    ]


def boundaries(W, M):
    """The environments beyond the two ends of the chain, E[bra, channel, ket]."""
    ends = (M[0].axes[0], START, (1, -1, -1)), (M[-1].axes[2], DONE, (-1, 1, 1))
    for bond, channel, signs in ends:
        values = np.eye(W.shape[0])[channel].reshape(1, -1, 1)
        yield tw.asarray(values, tiles=(bond, W.axes[0], bond), rule=tw.Rule(signs))


def left_block(E, W):
    """An environment and the site on its right, as an operator from (a, s) to (c, p)."""
    L = tw.Array()
    L["v,c,p,a,s"] = E["c,u,a"] * W["u,v,p,s"]
    return L


def right_block(E, W):
    """An environment and the site on its left, as an operator from (t, b) to (q, d)."""
    R = tw.Array()
    R["v,t,b,q,d"] = W["v,w,q,t"] * E["d,w,b"]
    return R


def grow_left(L, A, W):
    """Project a block on the states that A keeps, and add the next site."""
    E = tw.Array()
    E["d,v,b"] = A["c,p,d"].conj() * L["v,c,p,a,s"] * A["a,s,b"]
    return left_block(E, W)


def grow_right(R, B, W):
    E = tw.Array()
    E["c,v,a"] = B["c,q,d"].conj() * R["v,t,b,q,d"] * B["a,t,b"]
    return right_block(E, W)


def joined(A, B):
    """Two sites as one tensor. It stores every allowed block, as its products with H will, so that
    they all share one plan."""
    axes = A.axes[:2] + B.axes[1:]
    theta = tw.ones([axis.extent for axis in axes], tiles=axes, rule=tw.Rule((1, 1, 1, -1)))
    theta["a,s,t,b"] = 0 * theta["a,s,t,b"] + A["a,s,c"] * B["c,t,b"]
    return theta


def ground_state(L, R, guess, tolerance, steps):
    """The lowest state of the two blocks together."""

    def apply(theta):
        result = tw.Array()
        result["c,p,q,d"] = L["v,c,p,a,s"] * theta["a,s,t,b"] * R["v,t,b,q,d"]
        return result

    # The sweeps converge as a whole, so one step need only improve on its guess.
    found = tw.solvers.davidson(
        apply, guess, tolerance=tolerance, max_iterations=steps, explore=False, strict=False
    )
    return found.values[0], found.vectors[0]


def split(theta, rightwards, bond, cutoff):
    """Two sites again, with the singular values on the one that the sweep moves to."""
    found = tw.linalg.svd(theta, rows=(0, 1), max_rank=bond, max_discarded=cutoff)
    A, S, B = found
    norm = np.sqrt(1 - found.discarded)
    if rightwards:
        B["a,s,b"] *= S["a"] / norm
    else:
        A["a,s,b"] *= S["b"] / norm
    return A, B, found.discarded


def dmrg(W, M, bond, cutoff=1e-20, tolerance=1e-8, steps=10):
    """After each sweep to the right and back, yields the energy, the largest discarded weight and
    the state."""
    sites, (first, last) = len(M), boundaries(W, M)
    # L[n] holds the sites up to n, and R[n] those from n on.
    L, R = {0: left_block(first, W)}, {sites - 1: right_block(last, W)}
    for n in range(sites - 1, 1, -1):
        R[n - 1] = grow_right(R[n], M[n], W)

    path = [(n, True) for n in range(sites - 2)] + [(n, False) for n in range(sites - 2, 0, -1)]
    while True:
        worst = 0.0
        for n, rightwards in path or [(0, False)]:
            energy, theta = ground_state(L[n], R[n + 1], joined(M[n], M[n + 1]), tolerance, steps)
            M[n], M[n + 1], discarded = split(theta, rightwards, bond, cutoff)
            worst = max(worst, discarded)
            if rightwards:
                L[n + 1] = grow_left(L[n], M[n], W)
            else:
                R[n] = grow_right(R[n + 1], M[n + 1], W)
        yield energy, worst, M


def exact_hamiltonian(sites):
    """H in all 2^sites states, with SciPy alone."""
    pair = np.array([[1, 0, 0, 0], [0, -1, 2, 0], [0, 2, -1, 0], [0, 0, 0, 1]]) / 4
    return sum(
        kron(kron(identity(2**n), pair), identity(2 ** (sites - n - 2)), "csr")
        for n in range(sites - 1)
    )


def exact_energy(sites):
    return eigsh(exact_hamiltonian(sites), 1, which="SA")[0][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sites", type=int, default=12)
    parser.add_argument("--bond", type=int, default=64, help="the most states kept on a bond")
    parser.add_argument("--sweeps", type=int, default=20, help="the most sweeps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--exact", action="store_true", help="compare with exact diagonalisation")
    args = parser.parse_args()
    if min(args.sites - 1, args.bond, args.sweeps) < 1 or (args.exact and args.sites > 22):
        parser.error("it takes 2 or more sites (at most 22 with --exact), a state and a sweep")
    tw.configure(device=args.device)

    sweeps, previous = dmrg(hamiltonian(), neel_state(args.sites), args.bond), np.inf
    for sweep in range(1, args.sweeps + 1):
        start = time.perf_counter()
        energy, discarded, state = next(sweeps)
        print(
            f"sweep {sweep:2}  energy {energy:.12f}  bond {max(m.shape[2] for m in state):4}  "
            f"discarded {discarded:.1e}  {time.perf_counter() - start:.2f} s"
        )
        if abs(energy - previous) < 1e-11 * args.sites:
            break
        previous = energy
    else:
        raise SystemExit(f"the energy did not converge in {args.sweeps} sweeps")
    if args.exact:
        exact = exact_energy(args.sites)
        print(f"exact     energy {exact:.12f}  difference {energy - exact:.1e}")


if __name__ == "__main__":
    main()
