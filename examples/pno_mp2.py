"""MP2 in pair natural orbitals, on tensors of tensors.

    python examples/pno_mp2.py                        # water in cc-pVDZ
    python examples/pno_mp2.py molecule.fcidump --device cuda

Each pair ij of localised occupied orbitals gets a small virtual space of its own: the eigenvectors
of its pair density whose occupation passes a threshold (Meyer, 1973). So its amplitudes are a
matrix T[i,j;p,q] whose size varies with the pair, and pairs couple through the overlaps of their
spaces. As the threshold falls, the energy tends to that of canonical MP2.

The file must hold canonical Hartree-Fock orbitals, the occupied ones first.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np

import tilewise as tw
from tilewise.chem import read_fcidump

WATER = Path(__file__).parent / "molecules" / "h2o_ccpvdz.fcidump.gz"
CORE = -3.0  # hartree; orbitals below this are local already


def integrals(path):
    """The occupied and the virtual orbital energies, (ia|jb), and (ij|kl)."""
    hamiltonian = read_fcidump(path)
    every = np.arange(hamiltonian.orbitals)
    occ, vir = np.split(every, [hamiltonian.electrons // 2])
    p, q, k = np.ix_(every, every, occ)
    fock = hamiltonian.one_electron + (
        2 * hamiltonian.repulsion(p, q, k, k) - hamiltonian.repulsion(p, k, k, q)
    ).sum(axis=2)
    energies = np.diag(fock)
    if abs(fock - np.diag(energies)).max() > 1e-5:
        raise SystemExit(f"{path} does not hold canonical orbitals with the occupied ones first")
    ovov, oooo = (hamiltonian.repulsion(*np.ix_(occ, s, occ, s)) for s in (vir, occ))
    return energies[occ], energies[vir], ovov, oooo


def canonical_mp2(e_occ, e_vir, ovov):
    gaps = e_occ[:, None] - e_vir
    return np.sum(ovov * (2 * ovov - ovov.swapaxes(1, 3)) / np.add.outer(gaps, gaps))


def localise(oooo, orbitals, sweeps=20):
    """The rotation that maximises Σ (ii|ii) (Edmiston and Ruedenberg, 1963), by Jacobi sweeps."""
    U, g = np.eye(len(oooo)), oooo.copy()
    for _, (i, j) in itertools.product(range(sweeps), itertools.combinations(orbitals, 2)):
        a = g[i, j, i, j] - (g[i, i, i, i] + g[j, j, j, j] - 2 * g[i, i, j, j]) / 4
        angle = np.arctan2(g[i, i, i, j] - g[j, j, i, j], -a) / 4
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        for rows in (U.T, *(np.moveaxis(g, axis, 0) for axis in range(4))):
            rows[[i, j]] = np.tensordot(turn, rows[[i, j]], 1)
    return U


def pair_natural_orbitals(K, d, e, threshold):
    """Q[i,j;a,p], in which each pair's virtual Fock matrix is diagonal."""
    T, U, D, F = (tw.Array() for _ in range(4))
    T["i,j;a,b"] = K["i,j,a,b"] / (d["i"] + d["j"] - e["a"] - e["b"])
    U["i,j;a,b"] = 2 * T["i,j;a,b"] - T["i,j;b,a"]
    D["i,j;a,b"] = U["i,j;a,c"] * T["i,j;b,c"] + U["i,j;c,a"] * T["i,j;c,b"]

    # On a card the elements are CuPy's, and NumPy's functions hand them on to CuPy.
    def natural(pair, density):
        if pair[0] >= pair[1]:
            occupations, orbitals = np.linalg.eigh(density)
            kept = abs(occupations) >= threshold
            return orbitals[:, kept] if kept.any() else None

    Q = tw.foreach(natural, D, index=True)
    F["i,j;p,q"] = Q["i,j;a,p"] * e["a"] * Q["i,j;a,q"]
    Q["i,j;a,p"] = Q["i,j;a,q"] * tw.foreach(lambda fock: np.linalg.eigh(fock)[1], F)["i,j;q,p"]
    # The pair ji shares the orbitals of ij.
    one = tw.eye(d.shape[0])
    Q["i,j;a,p"] = (Q["i,j;a,p"] + Q["j,i;a,p"]) / (1 + one["i,j"])
    return Q


def pno_mp2(K, f, e, threshold, tolerance=1e-9, max_iterations=100):
    """The correlation energy and the amplitudes, from K[i,j,a,b] = (ia|jb), the occupied Fock
    matrix f and the virtual energies e."""
    d = tw.einsum("ii->i", f)
    Q = pair_natural_orbitals(K, d, e, threshold)
    V, level, S, T, G, R = (tw.Array() for _ in range(6))
    V["i,j;p,q"] = Q["i,j;a,p"] * K["i,j,a,b"] * Q["i,j;b,q"]
    level["i,j;p"] = Q["i,j;a,p"] * e["a"] * Q["i,j;a,p"]
    S["i,j,k;p,r"] = Q["i,j;a,p"] * Q["k,j;a,r"]
    gap = level["i,j;p"] + level["i,j;q"]

    T["i,j;p,q"] = 0 * V["i,j;p,q"]
    for _ in range(max_iterations):
        G["i,j;p,q"] = f["i,k"] * S["i,j,k;p,r"] * T["k,j;r,s"] * S["i,j,k;q,s"]
        R["i,j;p,q"] = V["i,j;p,q"] + gap * T["i,j;p,q"] - G["i,j;p,q"] - G["j,i;q,p"]
        if R["i,j;p,q"].norm() < tolerance:
            return V["i,j;p,q"].dot(2 * T["i,j;p,q"] - T["i,j;q,p"]), T
        T["i,j;p,q"] -= R["i,j;p,q"] / (gap - d["i"] - d["j"])
    raise RuntimeError(f"the amplitudes did not converge in {max_iterations} iterations")


def localised_problem(e_occ, e_vir, ovov, oooo):
    U = localise(oooo, np.flatnonzero(e_occ > CORE))
    K = tw.einsum("kalb,ki,lj->ijab", ovov, U, U)
    return K, tw.asarray(U.T * e_occ @ U), tw.asarray(e_vir)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fcidump", nargs="?", default=WATER)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    tw.configure(device=arguments.device)

    e_occ, e_vir, ovov, oooo = integrals(arguments.fcidump)
    exact, problem = canonical_mp2(e_occ, e_vir, ovov), localised_problem(e_occ, e_vir, ovov, oooo)
    print(f"canonical MP2: {exact:.10f} hartree, {len(e_vir)} virtual orbitals")
    print("threshold  orbitals a pair  amplitudes         energy  recovered")
    for threshold in (1e-4, 1e-5, 1e-6, 1e-8, 0):
        energy, T = pno_mp2(*problem, threshold)
        sizes = [shape[0] for shape in tw.inner_shapes(T).values()]
        span = f"{min(sizes)} to {max(sizes)}"
        share = T.nbytes / ovov.nbytes
        print(
            f"{threshold:9.0e}  {span:>15}  {share:10.0%}  {energy:13.10f}  {energy / exact:9.3%}"
        )


if __name__ == "__main__":
    main()
