"""The Hubbard chain, for the DMRG of examples/."""

import numpy as np
from dmrg import DONE, START

import tilewise as tw

REPULSION = 4.0


def hubbard_chain(sites):
    """The operator W[u,v,p,s] by Jordan and Wigner, and ↑↓↑↓…. The charges count ↑ and ↓."""
    lower, parity, one = np.eye(2, k=1), np.diag([1.0, -1.0]), np.eye(2)
    up, down, string = np.kron(lower, one), np.kron(parity, lower), np.kron(parity, parity)
    w = np.zeros((6, 6, 4, 4))
    w[START, START] = w[DONE, DONE] = np.eye(4)
    w[START, DONE] = REPULSION * up.T @ up @ down.T @ down
    for channel, c in (2, up), (4, down):
        w[START, channel], w[channel, DONE] = -c.T @ string, c
        w[START, channel + 1], w[channel + 1, DONE] = -string @ c, c.T

    def axis(*charges):
        return tw.Axis([1] * len(charges), charges=charges, group="U1xU1")

    site = axis((0, 0), (0, 1), (1, 0), (1, 1))
    channel = axis((0, 0), (0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))
    W = tw.asarray(w, tiles=(channel, channel, site, site), rule=tw.Rule((1, -1, 1, -1)))
    bonds = [axis(((n + 1) // 2, n // 2)) for n in range(sites + 1)]
    tilings = [(bonds[n], site, bonds[n + 1]) for n in range(sites)]
    return W, [tw.ones((1, 4, 1), tiles=axes, rule=tw.Rule((1, 1, -1))) for axes in tilings]
