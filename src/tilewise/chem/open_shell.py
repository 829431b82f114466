"""The MP2 and CCSD equations over spin orbitals, after Stanton, Gauss, Watts and Bartlett (1991).

The integrals are antisymmetrised, and spin is a charge, so only tiles that conserve it are stored.
The Fock matrix enters whole, which suits any determinant. Their W[a,b,e,f] is never formed: its
terms go to the ladder, to W and to Z. Repeated indices are summed.
"""

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, Method
from tilewise.chem.integrals import Integrals


def mp2_energy(g: Integrals, t: Amplitudes) -> float:
    return float(g.fov["i,a"].dot(t.t1["i,a"]) + g.oovv["i,j,a,b"].dot(t.t2["i,j,a,b"]) / 4)


def energy(g: Integrals, t: Amplitudes) -> tw.Array:
    t1, t2 = t
    e = tw.Array()
    e[""] = (
        g.fov["i,a"] * t1["i,a"]
        + 0.25 * g.oovv["i,j,a,b"] * t2["i,j,a,b"]
        + 0.5 * g.oovv["i,j,a,b"] * t1["i,a"] * t1["j,b"]
    )
    return e


def residuals(g: Integrals, t: Amplitudes) -> Amplitudes:
    t1, t2 = t
    tau, X, Y, Q = tw.Array(), tw.Array(), tw.Array(), tw.Array()
    tau["i,j,a,b"] = t2["i,j,a,b"] + t1["i,a"] * t1["j,b"] - t1["i,b"] * t1["j,a"]

    # The only two passes over <mb||ef>, and the singles' dressing of <mn||je>.
    X["m,b,e,j"] = g.ovvv_times("m,b,e,f", t1["j,f"])
    Y["i,j,m,b"] = tau["i,j,e,f"] * g.ovvv["m,b,e,f"]
    Q["m,n,j,e"] = g.ooov["m,n,j,e"] + g.oovv["m,n,f,e"] * t1["j,f"]

    # The dressed Fock matrix.
    Fov, Foo, Fvv = tw.Array(), tw.Array(), tw.Array()
    Fov["m,e"] = g.fov["m,e"] + g.oovv["m,n,e,f"] * t1["n,f"]
    Foo["m,i"] = (
        g.foo["m,i"]
        + Fov["m,e"] * t1["i,e"]
        + g.ooov["m,n,i,e"] * t1["n,e"]
        + 0.5 * g.oovv["m,n,e,f"] * t2["i,n,e,f"]
    )
    Fvv["a,e"] = (
        g.fvv["a,e"] - X["m,a,e,n"] * g.unit["m,n"] - 0.5 * t2["m,n,a,f"] * g.oovv["m,n,e,f"]
    )

    r1 = tw.Array()
    r1["i,a"] = (
        g.fov["i,a"]
        + g.fvv["a,e"] * t1["i,e"]
        - Foo["m,i"] * t1["m,a"]
        + Fov["m,e"] * t2["i,m,a,e"]
        - g.ovov["n,a,i,f"] * t1["n,f"]
        - 0.5 * Y["i,n,m,a"] * g.unit["m,n"]
        - 0.5 * t2["m,n,a,e"] * Q["m,n,i,e"]
    )
    Fvv["a,e"] -= t1["m,a"] * Fov["m,e"]

    # The ring, the hole-hole ladder, and all that a last t1[m,a] closes.
    ring, W, Z = tw.Array(), tw.Array(), tw.Array()
    ring["j,b,m,e"] = (
        X["m,b,e,j"]
        - g.ovov["m,b,j,e"]
        + Q["m,n,j,e"] * t1["n,b"]
        + 0.5 * t2["j,n,b,f"] * g.oovv["m,n,e,f"]
    )
    W["m,n,i,j"] = (
        g.oooo["m,n,i,j"]
        + 2 * g.ooov["m,n,i,e"] * t1["j,e"]
        + 0.5 * g.oovv["m,n,e,f"] * tau["i,j,e,f"]
    )
    Z["i,j,m,b"] = 0.5 * g.ooov["i,j,m,b"] + 0.25 * Y["i,j,m,b"] - g.ovov["m,b,j,e"] * t1["i,e"]

    quarter = tw.Array()
    quarter["i,j,a,b"] = (
        0.25 * g.oovv["i,j,a,b"]
        + 0.5 * g.half_ladder(tau)["i,j,a,b"]
        + 0.125 * W["m,n,i,j"] * tau["m,n,a,b"]
        + t2["i,m,a,e"] * ring["j,b,m,e"]
        + 0.5 * t2["i,j,a,e"] * Fvv["b,e"]
        - 0.5 * t2["i,m,a,b"] * Foo["m,j"]
        - 0.5 * g.ovvv_times("j,e,a,b", t1["i,e"])
        - Z["i,j,m,b"] * t1["m,a"]
    )
    return Amplitudes(r1, _antisymmetrised(quarter))


def _antisymmetrised(x: tw.Array) -> tw.Array:
    """P(ij) P(ab) x."""
    y = tw.Array()
    y["i,j,a,b"] = (x["i,j,a,b"] + x["j,i,b,a"]) - (x["j,i,a,b"] + x["i,j,b,a"])
    return y


def projected(x: Amplitudes) -> Amplitudes:
    x2 = _antisymmetrised(x.t2)
    x2["i,j,a,b"] /= 4
    return Amplitudes(x.t1, x2)


def lambdas(z: Amplitudes) -> Amplitudes:
    l2 = tw.Array()
    l2["i,j,a,b"] = 4 * z.t2["i,j,a,b"]
    return Amplitudes(z.t1, l2)


METHOD = Method(mp2_energy, energy, residuals, projected, lambdas)
