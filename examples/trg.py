"""The free energy of the square-lattice Ising model, by the tensor renormalisation group.

    python examples/trg.py --bond 24
    mpiexec -n 2 python examples/trg.py --mpi --device cuda

The partition function is a network of equal tensors. Each step (Levin and Nave, 2007) splits them
along alternate diagonals by a truncated SVD, and joins four halves into one tensor for twice the
sites. Flipping all spins is a Z2 charge, so half of each tensor is never stored.
"""

import argparse

import numpy as np
import scipy.integrate

import tilewise as tw

CRITICAL = np.log(1 + np.sqrt(2)) / 2


def site_tensor(beta):
    """T[left, up, right, down], on bonds that are even or odd under a flip of the spins."""
    parity = tw.Axis((1, 1), charges=(0, 1), group="Z2")
    half_bond = np.array([[1, 1], [1, -1]]) * np.sqrt([np.cosh(beta), np.sinh(beta)])
    T = np.einsum("sl,su,sr,sd->lurd", *[half_bond] * 4)
    return tw.asarray(T, tiles=parity, rule=tw.Rule((1, 1, -1, -1)))


def split(T, rows, bond):
    """Two tensors of three axes, whose product over the last is nearest to T."""
    U, s, Vh = tw.linalg.svd(T, rows=rows, max_rank=bond)
    first, second = tw.Array(), tw.Array()
    first["a,b,k"] = U["a,b,k"] * tw.sqrt(s["k"])
    second["a,b,k"] = Vh["k,a,b"] * tw.sqrt(s["k"])
    return first, second


def log_partition(beta, bond, steps=30):
    """ln Z a site, on a torus of 2**steps sites."""
    T, total = site_tensor(beta), 0.0
    for step in range(steps):
        norm = T["l,u,r,d"].norm()
        total += np.log(norm) / 2**step
        T /= norm
        left_up, right_down = split(T, (0, 1), bond)
        left_down, up_right = split(T, (0, 3), bond)
        T = tw.Array()
        T["l,u,r,d"] = (
            right_down["a,b,l"] * left_down["a,c,u"] * left_up["e,c,r"] * up_right["b,e,d"]
        )
    return total + np.log(T["a,b,a,b"].sum()) / 2**steps


def onsager(beta):
    """ln Z a site of the infinite lattice."""
    k = 2 * np.sinh(2 * beta) / np.cosh(2 * beta) ** 2
    integral, _ = scipy.integrate.quad(
        lambda x: np.log((1 + np.sqrt(abs(1 - (k * np.sin(x)) ** 2))) / 2), 0, np.pi / 2
    )
    return np.log(2 * np.cosh(2 * beta)) + integral / np.pi


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--beta", type=float, default=CRITICAL, help="the inverse temperature")
    parser.add_argument("--bond", type=int, default=16, help="the most states that a bond keeps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mpi", action="store_true", help="spread the tensors over the ranks")
    args = parser.parse_args()
    if args.beta <= 0 or args.bond < 1:
        parser.error("--beta and --bond must be positive")
    tw.configure(device=args.device)
    if args.mpi:
        from mpi4py import MPI

        tw.configure(comm=MPI.COMM_WORLD)

    found, exact = log_partition(args.beta, args.bond), onsager(args.beta)
    if tw.world().rank == 0:
        print(f"ln Z a site {found:.10f}  Onsager {exact:.10f}  difference {found - exact:.1e}")


if __name__ == "__main__":
    main()
