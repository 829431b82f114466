"""Coupled-cluster doubles in spin orbitals, written from the textbook equations.

    python examples/ccd.py examples/molecules/n2_ccpvdz.fcidump.gz
    mpiexec -n 2 python examples/ccd.py FILE --mpi --device cuda

Spin and the point group are declared as charges, and the exchange of two electrons as antisymmetry.
The equations mention neither, yet only the allowed, unique tiles are stored and multiplied. The
file must hold closed-shell Hartree-Fock orbitals, with the occupied ones first.
"""

import argparse
from collections import defaultdict

import numpy as np

import tilewise as tw
from tilewise import chem


def space(orbitals, irreps):
    """An axis with a tile for each spin and irrep, and the spin orbital at each position."""
    tiles = defaultdict(list)
    for spin, first in ((1, 0), (-1, len(irreps))):  # β orbitals are numbered after α
        for p in orbitals:
            tiles[spin, irreps[p] & 1, irreps[p] >> 1 & 1, irreps[p] >> 2].append(first + p)
    axis = tw.Axis([len(tile) for tile in tiles.values()], charges=list(tiles), group="U1xZ2xZ2xZ2")
    return axis, np.concatenate(list(tiles.values()))


def integrals(hamiltonian):
    """The blocks of the Fock matrix and of <pq||rs> that CCD needs, by names such as "oovv"."""
    n, pairs = hamiltonian.orbitals, hamiltonian.electrons // 2
    # Counted from the totally symmetric one, the irreps of D2h multiply bit by bit.
    irreps = np.zeros(n, int) if hamiltonian.irreps is None else np.array(hamiltonian.irreps)
    irreps -= irreps.min()
    spaces = {"o": space(range(pairs), irreps), "v": space(range(pairs, n), irreps)}

    def repulsion(p, q, r, s):
        return hamiltonian.repulsion(p, r, q, s) - hamiltonian.repulsion(p, s, q, r)

    p, q, i = np.ix_(range(2 * n), range(2 * n), spaces["o"][1])
    fock = np.kron(np.eye(2), hamiltonian.one_electron) + repulsion(p, i, q, i).sum(axis=2)
    if hamiltonian.spin or abs(fock[:pairs, pairs:n]).max() > 1e-3:
        raise SystemExit("these are not closed-shell orbitals with the occupied ones first")

    def block(name, element, signs, antisymmetric=()):
        axes, orbitals = zip(*(spaces[letter] for letter in name), strict=True)
        return tw.from_function(
            lambda *positions: element(*map(np.take, orbitals, positions)),
            [axis.extent for axis in axes],
            tiles=axes,
            rule=tw.Rule(signs),
            antisymmetric=antisymmetric,
        )

    f = {name: block(name, lambda p, q: fock[p, q], (1, -1)) for name in ("oo", "vv")}
    V = {"ovvo": block("ovvo", repulsion, (1, 1, -1, -1))}
    for name in ("oooo", "oovv", "vvvv"):
        V[name] = block(name, repulsion, (1, 1, -1, -1), antisymmetric=[(0, 1), (2, 3)])
    return f, V


def residual(f, V, t):
    """What is left of the amplitude equations; zero at the solution."""
    Fo, Fv, Woooo, Wovvo, R = (tw.Array() for _ in range(5))
    Fo["k,j"] = f["oo"]["k,j"] + 0.5 * V["oovv"]["k,l,c,d"] * t["j,l,c,d"]
    Fv["b,c"] = f["vv"]["b,c"] - 0.5 * V["oovv"]["k,l,c,d"] * t["k,l,b,d"]
    Woooo["k,l,i,j"] = V["oooo"]["k,l,i,j"] + 0.5 * V["oovv"]["k,l,c,d"] * t["i,j,c,d"]
    Wovvo["k,b,c,j"] = V["ovvo"]["k,b,c,j"] + 0.5 * V["oovv"]["k,l,c,d"] * t["j,l,b,d"]
    R["i,j,a,b"] = (
        V["oovv"]["i,j,a,b"]
        + 0.5 * V["vvvv"]["a,b,c,d"] * t["i,j,c,d"]
        + 0.5 * Woooo["k,l,i,j"] * t["k,l,a,b"]
        + (t["i,j,a,c"] * Fv["b,c"]).antisymmetrize("a,b")
        - (t["i,k,a,b"] * Fo["k,j"]).antisymmetrize("i,j")
        + (t["i,k,a,c"] * Wovvo["k,b,c,j"]).antisymmetrize("i,j", "a,b")
    )
    return R


def ccd(hamiltonian, tolerance=1e-8):
    """Yields the correlation energy and the amplitudes of each iteration, starting with MP2's."""
    f, V = integrals(hamiltonian)
    o, v = f["oo"].diagonal(), f["vv"].diagonal()
    gap = o["i"] + o["j"] - v["a"] - v["b"]
    t = tw.Array()
    t["i,j,a,b"] = V["oovv"]["i,j,a,b"] / gap
    diis = tw.solvers.DIIS()
    for _ in range(100):
        yield 0.25 * V["oovv"]["i,j,a,b"].dot(t["i,j,a,b"]), t
        step = tw.Array()
        step["i,j,a,b"] = residual(f, V, t)["i,j,a,b"] / gap
        t = diis.update(t + step, step)
        if diis.error_norm < tolerance:
            return
    raise SystemExit("no convergence in 100 iterations")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fcidump")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mpi", action="store_true", help="spread the tensors over the ranks")
    args = parser.parse_args()
    tw.configure(device=args.device)
    if args.mpi:
        from mpi4py import MPI

        tw.configure(comm=MPI.COMM_WORLD)

    for iteration, (energy, _) in enumerate(ccd(chem.read_fcidump(args.fcidump))):
        if tw.world().rank == 0:
            print(f"iteration {iteration:3}  correlation energy {energy:.10f}")


if __name__ == "__main__":
    main()
