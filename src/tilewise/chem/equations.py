"""The closed-shell MP2 and CCSD equations.

The intermediates are those of Hirata, Podeszwa, Tobita and Bartlett (2004), with the rings
regrouped as Koch and co-workers' C and D terms, which take four o³v³ products. No intermediate
has more than two virtual indices. Repeated indices are summed.
"""

from typing import NamedTuple

import tilewise as tw
from tilewise.chem.integrals import Integrals
from tilewise.chem.ladder import Ladder


class Amplitudes(NamedTuple):
    """Singles [i, a] and doubles [i, j, a, b], where i goes to a and j to b."""

    t1: tw.Array
    t2: tw.Array


def _arrays(count: int) -> list[tw.Array]:
    return [tw.Array() for _ in range(count)]


def divide_by_gaps(g: Integrals, r1: tw.Array, r2: tw.Array) -> Amplitudes:
    """The step that would cancel the residuals if only orbital energies acted on amplitudes."""
    t1, t2 = _arrays(2)
    eo, ev = g.e_occupied, g.e_virtual
    t1["i,a"] = r1["i,a"] / (eo["i"] - ev["a"])
    t2["i,j,a,b"] = r2["i,j,a,b"] / (eo["i"] + eo["j"] - ev["a"] - ev["b"])
    return Amplitudes(t1, t2)


def mp2(g: Integrals) -> tuple[float, Amplitudes]:
    """The second-order energy, and the first-order amplitudes from which CCSD starts."""
    t1, t2 = t = divide_by_gaps(g, g.fov, g.oovv)
    return float(2 * g.fov["i,a"].dot(t1["i,a"]) + g.loovv["i,j,a,b"].dot(t2["i,j,a,b"])), t


def ccsd_energy(g: Integrals, t: Amplitudes) -> float:
    t1, t2 = t
    energy = tw.Array()
    energy[""] = (
        2 * g.fov["i,a"] * t1["i,a"]
        + g.loovv["i,j,a,b"] * t2["i,j,a,b"]
        + g.loovv["i,j,a,b"] * t1["i,a"] * t1["j,b"]
    )
    return float(energy)


def ccsd_residuals(g: Integrals, ladder: Ladder, t: Amplitudes) -> tuple[tw.Array, tw.Array]:
    """The projections of exp(-T) H exp(T) on singles and doubles, which vanish at the solution."""
    t1, t2 = t
    tau, u = _arrays(2)
    tau["i,j,a,b"] = t2["i,j,a,b"] + t1["i,a"] * t1["j,b"]
    u["i,j,a,b"] = 2 * t2["i,j,a,b"] - t2["i,j,b,a"]

    # The only three passes over <ka|cd>, and the singles' dressing of <kl|ic>.
    X, J, Y, Q = _arrays(4)
    X["k,a,c,i"] = g.ovvv["k,a,c,d"] * t1["i,d"]
    J["k,a,i,c"] = g.ovvv["k,a,d,c"] * t1["i,d"]
    Y["i,j,k,a"] = tau["i,j,c,d"] * g.ovvv["k,a,c,d"]
    Q["k,l,i,c"] = g.ooov["k,l,i,c"] + g.oovv["k,l,d,c"] * t1["i,d"]

    # The dressed Fock matrix.
    Fov, Foo, Fvv, looov = _arrays(4)
    looov["k,l,i,c"] = 2 * g.ooov["k,l,i,c"] - g.ooov["l,k,i,c"]
    Fov["k,c"] = g.fov["k,c"] + g.loovv["k,l,c,d"] * t1["l,d"]
    Foo["k,i"] = (
        g.foo["k,i"]
        + g.fov["k,c"] * t1["i,c"]
        + looov["k,l,i,c"] * t1["l,c"]
        + g.loovv["k,l,c,d"] * tau["i,l,c,d"]
    )
    Fvv["a,c"] = g.fvv["a,c"] - g.fov["k,c"] * t1["k,a"] - g.loovv["k,l,d,c"] * tau["k,l,d,a"]

    r1 = tw.Array()
    r1["i,a"] = (
        g.fov["i,a"]
        + Fvv["a,c"] * t1["i,c"]
        - Foo["k,i"] * t1["k,a"]
        + Fov["k,c"] * u["k,i,c,a"]
        + Fov["k,c"] * t1["i,c"] * t1["k,a"]
        + 2 * g.oovv["k,i,c,a"] * t1["k,c"]
        - g.ovov["k,a,i,c"] * t1["k,c"]
        + 2 * Y["k,i,k,a"]
        - Y["i,k,k,a"]
        - looov["l,k,i,c"] * t2["k,l,c,a"]
    )
    # Y has brought these terms to the singles already.
    Fvv["a,c"] += 2 * J["k,a,k,c"] - X["k,a,c,k"]

    # The rings, with each particle-hole pair side by side so that the products are plain GEMMs.
    C, D, ring = _arrays(3)
    C["i,a,k,c"] = (
        g.ovov["k,a,i,c"]
        + J["k,a,i,c"]
        - Q["k,l,i,c"] * t1["l,a"]
        - 0.5 * t2["i,l,d,a"] * g.oovv["k,l,d,c"]
    )
    D["i,a,k,c"] = (
        2 * (g.oovv["k,i,c,a"] + X["k,a,c,i"])
        - (g.ovov["k,a,i,c"] + J["k,a,i,c"])
        - (2 * Q["l,k,i,c"] - Q["k,l,i,c"]) * t1["l,a"]
        + 0.5 * u["i,l,a,d"] * g.loovv["k,l,c,d"]
    )
    ring["i,a,j,b"] = C["i,a,k,c"] * t2["k,j,b,c"]

    # The hole-hole ladder, and all that a last t1[k,a] closes.
    W, Z = _arrays(2)
    W["k,l,i,j"] = (
        g.oooo["k,l,i,j"]
        + g.ooov["k,l,i,c"] * t1["j,c"]
        + g.ooov["l,k,j,c"] * t1["i,c"]
        + g.oovv["k,l,c,d"] * tau["i,j,c,d"]
    )
    Z["i,j,k,b"] = (
        g.ooov["k,j,i,b"]
        + g.ovov["k,b,i,c"] * t1["j,c"]
        + g.oovv["k,j,c,b"] * t1["i,c"]
        + Y["i,j,k,b"]
    )

    half, r2 = _arrays(2)
    half["i,j,a,b"] = (
        0.5 * g.oovv["i,j,a,b"]
        + X["i,b,a,j"]
        - 0.5 * ring["i,a,j,b"]
        - ring["i,b,j,a"]
        + 0.5 * D["i,a,k,c"] * u["k,j,c,b"]
        + 0.5 * W["k,l,i,j"] * tau["k,l,a,b"]
        + t2["i,j,a,c"] * Fvv["b,c"]
        - Foo["k,i"] * t2["k,j,a,b"]
        - Z["i,j,k,b"] * t1["k,a"]
    )
    ladder.add_half(half, tau)
    r2["i,j,a,b"] = half["i,j,a,b"] + half["j,i,b,a"]
    return r1, r2
