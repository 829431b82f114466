"""The closed-shell MP2 and CCSD equations.

The intermediates are those of Hirata, Podeszwa, Tobita and Bartlett (2004), with the rings
regrouped as Koch and co-workers' C and D terms, which take four o³v³ products. No intermediate
has more than two virtual indices. Repeated indices are summed.
"""

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, Method
from tilewise.chem.integrals import Integrals


def mp2_energy(g: Integrals, t: Amplitudes) -> float:
    return float(2 * g.fov["i,a"].dot(t.t1["i,a"]) + g.loovv["i,j,a,b"].dot(t.t2["i,j,a,b"]))


def energy(g: Integrals, t: Amplitudes) -> tw.Array:
    t1, t2 = t
    e = tw.Array()
    e[""] = (
        2 * g.fov["i,a"] * t1["i,a"]
        + g.loovv["i,j,a,b"] * t2["i,j,a,b"]
        + g.loovv["i,j,a,b"] * t1["i,a"] * t1["j,b"]
    )
    return e


def residuals(g: Integrals, t: Amplitudes) -> Amplitudes:
    """Each array the size of the doubles is made late and freed early, so that few coexist."""
    t1, t2 = t
    tau, Y, W = tw.Array(), tw.Array(), tw.Array()
    tau["i,j,a,b"] = t2["i,j,a,b"] + t1["i,a"] * t1["j,b"]

    # The ladders. Half of the doubles' residual is mirrored at the end.
    half = g.half_ladder(tau)
    Y["i,j,k,a"] = tau["i,j,c,d"] * g.ovvv["k,a,c,d"]
    W["k,l,i,j"] = (
        g.oooo["k,l,i,j"]
        + g.ooov["k,l,i,c"] * t1["j,c"]
        + g.ooov["l,k,j,c"] * t1["i,c"]
        + g.oovv["k,l,c,d"] * tau["i,j,c,d"]
    )
    half["i,j,a,b"] += 0.5 * W["k,l,i,j"] * tau["k,l,a,b"]

    # The dressed Fock matrix.
    Fov, Foo, Fvv, looov = tw.Array(), tw.Array(), tw.Array(), tw.Array()
    looov["k,l,i,c"] = 2 * g.ooov["k,l,i,c"] - g.ooov["l,k,i,c"]
    Fov["k,c"] = g.fov["k,c"] + g.loovv["k,l,c,d"] * t1["l,d"]
    Foo["k,i"] = (
        g.foo["k,i"]
        + g.fov["k,c"] * t1["i,c"]
        + looov["k,l,i,c"] * t1["l,c"]
        + g.loovv["k,l,c,d"] * tau["i,l,c,d"]
    )
    Fvv["a,c"] = g.fvv["a,c"] - g.fov["k,c"] * t1["k,a"] - g.loovv["k,l,d,c"] * tau["k,l,d,a"]
    del tau

    u, r1 = tw.Array(), tw.Array()
    u["i,j,a,b"] = 2 * t2["i,j,a,b"] - t2["i,j,b,a"]
    r1["i,a"] = (
        g.fov["i,a"]
        + Fvv["a,c"] * t1["i,c"]
        - Foo["k,i"] * t1["k,a"]
        + Fov["k,c"] * u["k,i,c,a"]
        + Fov["k,c"] * t1["i,c"] * t1["k,a"]
        + 2 * g.ovvo["k,a,c,i"] * t1["k,c"]
        - g.ovov["k,a,i,c"] * t1["k,c"]
        + 2 * Y["k,i,l,a"] * g.unit["k,l"]
        - Y["i,k,l,a"] * g.unit["k,l"]
        - looov["l,k,i,c"] * t2["k,l,c,a"]
    )

    # The singles' dressing of <ka|cd> and <kl|ic>. Y has brought it to the singles already.
    X, J, Q = tw.Array(), tw.Array(), tw.Array()
    X["k,a,c,i"] = g.ovvv_times("k,a,c,d", t1["i,d"])
    J["k,a,i,c"] = g.ovvv_times("k,a,d,c", t1["i,d"])
    Q["k,l,i,c"] = g.ooov["k,l,i,c"] + g.oovv["k,l,d,c"] * t1["i,d"]
    Fvv["a,c"] += 2 * J["k,a,l,c"] * g.unit["k,l"] - X["k,a,c,l"] * g.unit["k,l"]

    # The rings, with each particle-hole pair side by side so that the products are plain GEMMs.
    C, D, ring = tw.Array(), tw.Array(), tw.Array()
    D["i,a,k,c"] = (
        2 * (g.ovvo["k,a,c,i"] + X["k,a,c,i"])
        - (g.ovov["k,a,i,c"] + J["k,a,i,c"])
        - (2 * Q["l,k,i,c"] - Q["k,l,i,c"]) * t1["l,a"]
        + 0.5 * u["i,l,a,d"] * g.loovv["k,l,c,d"]
    )
    half["i,j,a,b"] += (
        0.5 * g.oovv["i,j,a,b"]
        + (X["i,b,a,j"] if g.eightfold else g.ovvv_times("i,d,a,b", t1["j,d"]))
        + 0.5 * D["i,a,k,c"] * u["k,j,c,b"]
    )
    del D, X, u
    C["i,a,k,c"] = (
        g.ovov["k,a,i,c"]
        + J["k,a,i,c"]
        - Q["k,l,i,c"] * t1["l,a"]
        - 0.5 * t2["i,l,d,a"] * g.oovv["k,l,d,c"]
    )
    ring["i,a,j,b"] = C["i,a,k,c"] * t2["k,j,b,c"]
    del C, J

    # All that a last t1[k,a] closes.
    Z, r2 = tw.Array(), tw.Array()
    Z["i,j,k,b"] = (
        g.ooov["i,j,k,b"]
        + g.ovov["k,b,i,c"] * t1["j,c"]
        + g.ovvo["k,b,c,j"] * t1["i,c"]
        + Y["i,j,k,b"]
    )
    half["i,j,a,b"] += (
        t2["i,j,a,c"] * Fvv["b,c"]
        - 0.5 * ring["i,a,j,b"]
        - ring["i,b,j,a"]
        - Foo["k,i"] * t2["k,j,a,b"]
        - Z["i,j,k,b"] * t1["k,a"]
    )
    r2["i,j,a,b"] = half["i,j,a,b"] + half["j,i,b,a"]
    return Amplitudes(r1, r2)


def projected(x: Amplitudes) -> Amplitudes:
    x2 = tw.Array()
    x2["i,j,a,b"] = 0.5 * (x.t2["i,j,a,b"] + x.t2["j,i,b,a"])
    return Amplitudes(x.t1, x2)


def lambdas(z: Amplitudes) -> Amplitudes:
    l1, l2 = tw.Array(), tw.Array()
    l1["i,a"] = z.t1["i,a"] / 2
    l2["i,j,a,b"] = (2 * z.t2["i,j,a,b"] + z.t2["i,j,b,a"]) / 3
    return Amplitudes(l1, l2)


METHOD = Method(mp2_energy, energy, residuals, projected, lambdas)
