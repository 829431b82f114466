"""The ground state of the square-lattice Heisenberg model, by differentiating through CTMRG.

    python examples/peps.py --bond 2 --environment 16

The state is an infinite network of one tensor (iPEPS) with the symmetry of the square. The corner
transfer matrix renormalisation group (CTMRG) contracts it, with a truncated ``eigh`` in each step.
``tw.value_and_grad`` goes back through all the steps, and L-BFGS follows the gradient, as in Liao,
Liu, Wang and Xiang (2019). With bonds of 2 the energy a site is -0.6602; the exact one is -0.6694.
"""

import argparse

import numpy as np
import scipy.optimize

import tilewise as tw


def bond_hamiltonian():
    """S·S as h[s, t, s', t'], with every second spin turned so that all sites are alike."""
    z, up = np.diag([0.5, -0.5]), np.array([[0.0, 1.0], [0.0, 0.0]])
    h = -np.kron(z, z) - (np.kron(up, up) + np.kron(up.T, up.T)) / 2
    return tw.asarray(h.reshape(2, 2, 2, 2))


def symmetrised(A):
    """A[spin, up, left, down, right], unchanged by the square's reflections."""
    for mirrored in ("s,d,l,u,r", "s,u,r,d,l", "s,l,u,r,d"):
        A = (A["s,u,l,d,r"] + A[mirrored]).evaluate("s,u,l,d,r")
    return A / tw.linalg.norm(A)


@tw.checkpoint
def grown(C, T, a, size):
    """The corner C[x, y] and the edge T[x, leg, y] take in one more site."""
    corner = (C["p,q"] * T["p,u,x"] * T["q,l,y"] * a["u,l,d,r"]).evaluate("x,r,y,d")
    corner["x,r,y,d"] += corner["y,d,x,r"]
    w, P = tw.linalg.eigh(corner, rows=(0, 1), max_rank=size, degeneracy=1e-8)
    T = (P["x,u,i"] * T["x,l,y"] * a["u,l,d,r"] * P["y,d,j"]).evaluate("i,r,j")
    T["i,r,j"] += T["j,r,i"]
    return tw.diag(w / tw.linalg.norm(w)), T / tw.linalg.norm(T)


def environment(a, size, bond):
    """From an open boundary, until the corner's spectrum has settled."""
    closed = tw.eye(bond).reshape(-1)
    C = (a["u,l,d,r"] * closed["u"] * closed["l"]).evaluate("d,r")
    T = (a["u,l,d,r"] * closed["l"]).evaluate("u,r,d")
    for _ in range(60):
        before, (C, T) = C, grown(C, T, a, size)
        if before.shape == C.shape and tw.linalg.norm(abs(C) - abs(before)) < 1e-8:
            break
    return C, T


def energy(A, h, size):
    """For each site, which has two bonds."""
    A, bond = symmetrised(A), A.shape[1]
    site = tw.einsum("suldr,tULDR->stuUlLdDrR", A, A).reshape(2, 2, *[bond**2] * 4)
    C, T = environment(tw.einsum("ssuldr->uldr", site), size, bond)
    half = (
        C["p,q"] * T["p,u,x"] * T["q,l,m"] * C["m,n"] * T["n,d,y"] * site["s,t,u,l,d,r"]
    ).evaluate("s,t,x,r,y")
    density = (half["s,S,x,r,y"] * half["t,T,x,r,y"]).evaluate("s,t,S,T")
    return 2 * density["s,t,S,T"].dot(h["s,t,S,T"]) / density["s,t,s,t"].sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bond", type=int, default=2)
    parser.add_argument("--environment", type=int, default=16, help="the bond of CTMRG")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    shape = (2, *[arguments.bond] * 4)

    def objective(parameters):
        A = tw.asarray(parameters.reshape(shape))
        value, gradient = tw.value_and_grad(energy)(A, h, arguments.environment)
        return float(value), gradient.to_numpy().ravel()

    # Near the Néel state.
    start = 0.1 * np.random.default_rng(0).random(np.prod(shape))
    start[0] = 1
    with tw.options(device=arguments.device):
        h = bond_hamiltonian()
        found = scipy.optimize.minimize(
            objective, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-10, "maxiter": 200}
        )
    print(f"{found.nfev} gradients; energy a site {found.fun:.6f}")


if __name__ == "__main__":
    main()
