"""An oracle that shares no equations with tilewise: algebra in the space of determinants.

Operators are matrices over all determinants with the right numbers of α and β electrons, so it
suits only a handful of orbitals. The reference fills the first orbitals of each spin.
"""

from itertools import combinations

import numpy as np
from scipy.linalg import block_diag, expm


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


class Space:
    """``h[s, p, q]`` and ``eri[s, t, p, q, r, s]`` are by spin, or broadcast to that."""

    def __init__(self, counts, h, eri, core_energy=0.0):
        n = h.shape[-1]
        h, eri = np.broadcast_to(h, (2, n, n)), np.broadcast_to(eri, (2, 2, n, n, n, n))
        (alpha, alpha_level), (beta, beta_level) = (_hops(n, o) for o in counts)
        e = np.array(
            [np.kron(alpha, np.eye(len(beta_level))), np.kron(np.eye(len(alpha_level)), beta)]
        )
        self.e, self.level = e, np.add.outer(alpha_level, beta_level).ravel()
        self.h = self.one_body(h - 0.5 * np.einsum("ssprrq->spq", eri))
        field = np.einsum("stpqrw,trwxy->spqxy", eri, e, optimize=True)
        self.h += 0.5 * np.einsum("spqxy,spqyz->xz", e, field, optimize=True)
        self.core_energy = core_energy

        filled = np.arange(n) < np.array(counts)[:, None]
        fock = (
            h + np.einsum("stpqii,ti->spq", eri, filled) - np.einsum("sspiiq,si->spq", eri, filled)
        )
        self.h0 = self.one_body(
            np.array([block_diag(f[:o, :o], f[o:, o:]) for f, o in zip(fock, counts, strict=True)])
        )
        # One operator for each singly or doubly excited determinant, which it makes from the first.
        singles = [e[s, a, i] for s, o in enumerate(counts) for i in range(o) for a in range(o, n)]
        found = {}
        for operator in [*singles, *(x @ y for x, y in combinations(singles, 2))]:
            for target in np.flatnonzero(operator[:, 0]):
                found[target] = operator * operator[target, 0]
        self.low, self.excitations = list(found), np.array(list(found.values()))
        self.t = self._solve()

    def one_body(self, matrices):
        return np.tensordot(np.broadcast_to(matrices, self.e.shape[:3]), self.e, 3)

    def resolvent(self, vector, rows):
        gaps = (self.h0[0, 0] * np.eye(len(self.h0)) - self.h0)[np.ix_(rows, rows)]
        return np.linalg.solve(gaps, vector[rows])

    def dressed(self, operator, t):
        cluster = np.tensordot(t, self.excitations, 1)
        return expm(-cluster) @ operator @ expm(cluster)

    def _solve(self):
        t = np.zeros(len(self.low))
        for _ in range(300):
            residual = self.dressed(self.h, t)[:, 0]
            if np.abs(residual[self.low]).max() < 1e-11:
                return t
            t = t + 0.8 * self.resolvent(residual, self.low)
        raise AssertionError("the oracle did not converge")

    def energies(self):
        t2 = np.tensordot(self.t * (self.level[self.low] == 2), self.excitations, 1)
        triples = np.flatnonzero(self.level == 3)
        t3 = self.resolvent(self.h @ t2[:, 0] - t2 @ self.h[:, 0], triples)
        return {
            "e_hf": self.h[0, 0] + self.core_energy,
            "e_mp2": self.h[0, self.low] @ self.resolvent(self.h[0], self.low),
            "e_ccsd": self.dressed(self.h, self.t)[0, 0] - self.h[0, 0],
            "e_triples": self.t @ self.h[np.ix_(self.low, triples)] @ t3,
        }

    def _slope(self, operator):
        """The first columns of its commutators with the excitations."""
        return (operator @ self.excitations - self.excitations @ operator)[:, :, 0].T

    def _left_state(self):
        slope, bra = self._slope(self.dressed(self.h, self.t)), np.eye(len(self.h))[0]
        bra[self.low] = np.linalg.solve(slope[self.low].T, -slope[0])
        return bra

    def density(self):
        whole = self.dressed(self.e, self.t)[..., 0] @ self._left_state()
        return (whole + whole.swapaxes(1, 2)) / 2

    def spectrum(self, dipole):
        """EOM's roots, rising, and their oscillator strengths."""
        kept = np.ix_([0, *self.low], [0, *self.low])
        values, right = np.linalg.eig(self.dressed(self.h, self.t)[kept])
        order = np.argsort(values.real)
        values, right = values[order], right[:, order]
        moments = [
            np.linalg.solve(right, self.dressed(self.one_body(x), self.t)[kept] @ right)
            for x in dipole
        ]
        omegas = values[1:] - values[0]
        return omegas.real, (2 / 3 * omegas * sum(m[0, 1:] * m[1:, 0] for m in moments)).real

    def polarizability(self, dipole, omega):
        h, bra = self.dressed(self.h, self.t), self._left_state()
        jacobian = self._slope(h)[self.low]
        operators = [self.dressed(self.one_body(x), self.t) for x in dipole]

        def response(x, w):
            t = np.linalg.solve(jacobian - w * np.eye(len(jacobian)), -x[self.low, 0])
            return np.tensordot(t, self.excitations, 1)

        def bracket(x, y):
            return x @ y - y @ x

        def element(x, y):
            tx, ty = response(x, -omega), response(y, omega)
            return -bra @ (bracket(x, ty) + bracket(y, tx) + bracket(bracket(h, tx), ty))[:, 0]

        alpha = np.array([[element(x, y) for y in operators] for x in operators])
        return (alpha + alpha.T) / 2
