"""A network of fermionic gates between distant modes, against Slater's determinant.

Each gate turns two modes into each other. No strings of signs are written: the legs are fermionic.
"""

import numpy as np

import tilewise as tw

MODES, GATES = 8, 24
mode = tw.Axis((1, 1), charges=(0, 1), fermionic=True)


def gate(turn):
    """What a 2×2 matrix on one particle does to the states of two modes.

    Its legs are two kets, and then the bras in reverse order, as in |pq⟩⟨qp|.
    """
    values = np.zeros((2, 2, 2, 2))
    values[0, 0, 0, 0], values[1, 1, 1, 1] = 1, np.linalg.det(turn)
    for out in range(2):
        for into in range(2):
            values[1 - out, out, into, 1 - into] = turn[out, into]
    return tw.asarray(values, tiles=mode, rule=tw.Rule((1, 1, -1, -1)))


def basis_state(filled, arrow):
    """Kets, or bras in reverse order, of one array for each mode."""
    counts = [int(n in filled) for n in range(MODES)][::arrow]
    return [tw.asarray(np.eye(2)[n], tiles=mode, rule=tw.Rule([arrow], arrow * n)) for n in counts]


def main():
    rng, before, after = np.random.default_rng(0), [0, 2, 5], [1, 3, 6]
    wires, orbitals = [f"m{n}" for n in range(MODES)], np.eye(MODES)
    factors = [ket[wire] for ket, wire in zip(basis_state(before, 1), wires, strict=True)]
    for number in range(GATES):
        p, q = rng.choice(MODES, 2, replace=False)
        turn = np.linalg.qr(rng.normal(size=(2, 2)))[0]
        orbitals[[p, q]] = turn @ orbitals[[p, q]]
        factors.insert(0, gate(turn)[[f"p{number}", f"q{number}", wires[q], wires[p]]])
        wires[p], wires[q] = f"p{number}", f"q{number}"
    network = 1
    for bra, wire in zip(basis_state(after, -1), wires[::-1], strict=True):
        network = network * bra[wire]
    for factor in factors:
        network = network * factor

    amplitude, exact = network.sum(), np.linalg.det(orbitals[np.ix_(after, before)])
    print(f"amplitude {amplitude:+.12f}, determinant {exact:+.12f}")
    assert abs(amplitude - exact) < 1e-12


if __name__ == "__main__":
    main()
