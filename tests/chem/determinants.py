"""An oracle that shares no equations with tilewise: CCSD(T) by algebra in the determinant space.

Operators are matrices over all determinants with as many α as β electrons, so it suits only a
handful of orbitals.
"""

from itertools import combinations

import numpy as np
from scipy.linalg import block_diag

from chem.molecules import fock_matrix, full_repulsion, transformed


def _hops(n, o):
    """The matrices of a†[p] a[q] over the strings of one spin, and how excited each string is."""
    strings = list(combinations(range(n), o))
    hops = np.zeros((n, n, len(strings), len(strings)))
    for column, string in enumerate(strings):
        for position, q in enumerate(string):
            rest = [r for r in string if r != q]
            for p in set(range(n)) - set(rest):
                target = tuple(sorted([*rest, p]))
                hops[p, q, strings.index(target), column] = (-1) ** (position + target.index(p))
    return hops, np.array([sum(p >= o for p in string) for string in strings])


def energies(hamiltonian):
    """The reference's energy, and the MP2, CCSD and (T) parts, with the first orbitals occupied."""
    n, o = hamiltonian.orbitals, hamiltonian.electrons // 2
    f = fock_matrix(hamiltonian)
    rotation = block_diag(np.linalg.eigh(f[:o, :o])[1], np.linalg.eigh(f[o:, o:])[1])
    hamiltonian = transformed(hamiltonian, rotation)
    eps, eri = fock_matrix(hamiltonian).diagonal(), full_repulsion(hamiltonian)

    hops, level = _hops(n, o)
    unit = np.eye(len(level))
    e = np.array([[np.kron(hop, unit) + np.kron(unit, hop) for hop in row] for row in hops])
    level = np.add.outer(level, level).ravel()
    h = np.tensordot(hamiltonian.one_electron - 0.5 * np.einsum("prrq->pq", eri), e, 2)
    h += 0.5 * np.einsum("pqxy,pqyz->xz", e, np.tensordot(eri, e, 2), optimize=True)
    levels = np.einsum("p,ppxx->x", eps, e)
    gaps = np.where(level > 0, levels[0] - levels, 1.0)
    up = e[o:, :o]  # E[a, i]
    singles = up[..., 0]
    doubles = np.einsum("aixy,bjy->aibjx", up, singles)
    # Any t2 that gives the right state gives the right operator, so least squares will do.
    to_t2 = np.linalg.pinv(doubles.reshape(-1, len(level)).T)

    def operators(state):
        t1 = singles @ state / 2
        t2 = (to_t2 @ (state * (level == 2))).reshape(doubles.shape[:-1])
        pairs = np.einsum("aixy,aiyz->xz", up, np.tensordot(t2, up, 2), optimize=True)
        return np.tensordot(t1, up, 2), pairs

    def exponential(operator, vector):
        total = vector
        for order in range(1, 2 * o + 1):
            vector = operator @ vector / order
            total = total + vector
        return total

    reference, low = np.eye(len(level))[0], (level == 1) | (level == 2)
    state = low * h[0] / gaps
    e_mp2 = h[0] @ state
    for _ in range(200):
        t1, t2 = operators(state)
        projected = exponential(-t1 - t2, h @ exponential(t1 + t2, reference))
        state = state + low * projected / gaps
        if np.abs(low * projected).max() < 1e-11:
            break
    else:
        raise AssertionError("the oracle did not converge")
    t3 = (level == 3) * (h @ t2[:, 0] - t2 @ h[:, 0]) / gaps
    return {
        "e_hf": h[0, 0] + hamiltonian.core_energy,
        "e_mp2": e_mp2,
        "e_ccsd": projected[0] - h[0, 0],
        "e_triples": (t1 + t2)[:, 0] @ h @ t3,
    }
