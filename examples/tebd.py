"""Time evolution of the Heisenberg chain from ↑↓↑↓…, by two-site gates (TEBD), conserving total Sz.

    python examples/tebd.py --sites 10 --step 0.02 --exact
    python examples/tebd.py --sites 32 --bond 128 --time 4

The options are those of tdvp.py, and the names of the indices those of dmrg.py.
"""

from dmrg import SPIN, exact_hamiltonian
from tdvp import CUTOFF, main

import tilewise as tw


def gate(step):
    """exp(-i·step·S·S) takes the spins s, t to p, q."""
    pair = exact_hamiltonian(2).toarray().reshape(2, 2, 2, 2)
    H = tw.asarray(pair, tiles=SPIN, rule=tw.Rule((1, 1, -1, -1)))
    return tw.linalg.expm(-1j * step * H, rows=(0, 1))


def apply(U, M, S, n, bond):
    """Hastings' update of sites n and n + 1, which never divides by a singular value."""
    pair, theta, left = tw.Array(), tw.Array(), tw.Array()
    pair["a,p,q,b"] = U["p,q,s,t"] * M[n]["a,s,c"] * M[n + 1]["c,t,b"]
    theta["a,p,q,b"] = S[n]["a"] * pair["a,p,q,b"]
    _, values, right = tw.linalg.svd(theta, rows=(0, 1), max_rank=bond, max_discarded=CUTOFF)
    norm = tw.linalg.norm(values)
    left["a,p,c"] = pair["a,p,q,b"] * right["c,q,b"].conj() / norm
    M[n], S[n + 1], M[n + 1] = left, values / norm, right


def tebd(M, step, bond):
    """Yields the state after each step of second order. M must be a product state."""
    S = [tw.ones(1) for _ in M]  # the singular values to the left of each site
    half, whole = gate(step / 2), gate(step)
    while True:
        for first, U in (0, half), (1, whole), (0, half):
            for n in range(first, len(M) - 1, 2):
                apply(U, M, S, n, bond)
        yield M


if __name__ == "__main__":
    main(tebd, __doc__)
