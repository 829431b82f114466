"""Generated equations against matrices in the space of determinants, and against PySCF."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import expm

import tilewise as tw
from chem.molecules import ENERGIES, OPEN_SHELLS, load, model
from tilewise import chem
from tilewise.chem import wick

pytestmark = pytest.mark.filterwarnings("ignore:.*not a Hartree-Fock")


def exact(oracle, counts, order, cc3=False, quadruples=False):
    """The energy with excitations up to this order, by matrix algebra alone."""
    n, level, h = oracle.e.shape[1], oracle.level, oracle.h
    singles = [
        oracle.e[s, a, i] for s, o in enumerate(counts) for i in range(o) for a in range(o, n)
    ]
    makers = {0: np.eye(len(h))}
    for target in np.argsort(level, kind="stable").tolist():
        for x in singles:
            for made in np.flatnonzero(x[:, target]):
                makers.setdefault(made, x @ makers[target] * x[made, target])
    operators = np.array([makers[k] for k in range(len(h))])
    rows, t = np.flatnonzero((level > 0) & (level <= order)), np.zeros(len(h))

    def bracket(x, y):
        return x @ y - y @ x

    for _ in range(200):
        t1, t2, t3, whole = (
            np.tensordot(t * x, operators, 1) for x in (level == 1, level == 2, level == 3, 1)
        )
        r = expm(-whole) @ h @ expm(whole)[:, 0]
        if cc3:
            v = expm(-t1) @ h @ expm(t1)
            r[level == 3] = (bracket(oracle.h0, t3) + bracket(v, t2))[level == 3, 0]
        if abs(r[rows]).max() < 1e-11:
            break
        t[rows] += oracle.resolvent(r, rows)
    if not quadruples:
        return r[0]
    fourth = np.flatnonzero(level == 4)
    t4 = oracle.resolvent((bracket(h, t3) + bracket(bracket(h, t2), t2) / 2)[:, 0], fourth)
    return r[0] + (t * (level > 1)) @ h[:, fourth] @ t4


@pytest.mark.parametrize(("counts", "options"), [((2, 2), {}), ((2, 2), {"unrestricted": True})])
@pytest.mark.parametrize("name", ["cc3", "ccsdt", "ccsdt(q)"])
def test_triples_against_the_space_of_determinants(name, counts, options):
    hamiltonian, oracle = model(counts, 4, seed=3, **options)
    expected = exact(oracle, counts, 3, name == "cc3", name == "ccsdt(q)")
    assert chem.cc(hamiltonian, name, tolerance=1e-10).e_total == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize(
    ("name", "counts", "options"),
    [
        ("ccsdt", (2, 1), {"fitted": True}),
        ("ccsdtq", (2, 2), {"fourfold": True}),
        pytest.param("ccsdtq", (2, 2), {"unrestricted": True}, marks=pytest.mark.slow),
    ],
)
def test_the_full_order_is_exact(name, counts, options, tuned_device):
    hamiltonian, oracle = model(counts, 4, seed=4, **options)
    result = chem.cc(hamiltonian, name, tolerance=1e-11, device=tuned_device)
    assert result.e_total == pytest.approx(np.linalg.eigvalsh(oracle.h)[0], abs=1e-10)
    assert len(result.amplitudes) == sum(counts)
    assert result.e_ccsd == pytest.approx(oracle.energies()["e_ccsd"], abs=1e-9)


@pytest.mark.parametrize("name", ["water_stretched", "hydroxyl_uhf"])
def test_generated_equations_agree_with_the_written_ones(name, monkeypatch):
    monkeypatch.setattr(chem.generated, "correction_edge", lambda *_: 3)
    expected = (ENERGIES | OPEN_SHELLS)[name]
    result = chem.cc(load(name), wick.method("CCSD(T)"), frozen=expected["frozen"])
    assert result.e_cc == pytest.approx(expected["e_ccsd"], abs=1e-8)
    assert result.e_correction == pytest.approx(expected["e_triples"], abs=1e-8)


def test_a_method_of_ones_own():
    """Second order, with the singles of a reference that is not Hartree-Fock's."""
    hamiltonian, oracle = model((2, 2), 4, seed=5)
    h, t = wick.F + wick.V, {n: wick.excitation(n) for n in (1, 2)}
    first = {n: h + wick.commutator(wick.F, x) for n, x in t.items()}
    result = chem.cc(hamiltonian, wick.Method("MP2", h * sum(t.values()), first))
    assert result.e_cc == pytest.approx(oracle.energies()["e_mp2"], abs=1e-9)
    assert (result.method, result.e_ccsd) == ("MP2", None)


def test_the_numbers_of_diagrams_are_the_textbooks():
    h = wick.similarity(wick.F + wick.V, wick.excitation(1) + wick.excitation(2))
    assert [len(x) for x in (wick.expectation(h), wick.project(h, 1), wick.project(h, 2))] == [
        3,
        14,
        31,
    ]


def test_latex():
    rings = wick.project(wick.commutator(wick.V, wick.excitation(2)), 2).latex()
    assert r"- P(i/j) P(a/b) v^{kb}_{jc} t^{ac}_{ik}" in rings
    assert r"\tfrac{1}{2} v^{ab}_{cd} t^{cd}_{ij}" in rings


def test_powers_of_an_operator():
    rng, o, n = np.random.default_rng(0), 2, 4
    _, oracle = model((o, o), n, seed=6)
    x = rng.normal(size=(n, n))
    matrix = oracle.one_body(x) - 2 * x[:o, :o].trace() * np.eye(len(oracle.h))
    parts = {"o": slice(o), "v": slice(o, n)}
    arrays = {f"x_{p}{q}": tw.asarray(x[parts[p], parts[q]]) for p in "ov" for q in "ov"}
    for power in (2, 3, 4):
        equation = wick.expectation(math.prod([wick.operator(1, "x")] * power), spin_free=True)
        assert float(equation(arrays)) == pytest.approx(np.linalg.matrix_power(matrix, power)[0, 0])


def test_resuming(tmp_path):
    water, path = load("h2o_sto3g"), tmp_path / "cc.h5"
    assert chem.cc(water, "ccsdt", checkpoint=path, max_iterations=3, strict=False).unconverged == (
        "CCSDT",
    )
    resumed, whole = chem.cc(water, "ccsdt", checkpoint=path), chem.cc(water, "ccsdt")
    assert resumed.e_total == pytest.approx(whole.e_total, abs=1e-8)
    assert chem.cc(water, "ccsdt(q)", checkpoint=path).iterations == resumed.iterations
    with pytest.raises(tw.InvalidError, match="or method"):
        chem.ccsd(water, checkpoint=path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chem.cc(load("h2"), "ccsdq"), "no method 'ccsdq'"),
        (lambda: chem.cc(load("h2"), 3), "method is a name"),
        (lambda: chem.cc(load("h2"), "ccsdt", roots=1), "are for CCSD"),
        (
            lambda: chem.cc(
                load("h2"), replace(wick.method("ccd"), energy=wick.V * wick.excitation(2, "s"))
            ),
            "names s2",
        ),
        (lambda: wick.excitation(7), "from 1 to 6"),
        (lambda: wick.operator(1, "a,b"), "letters"),
        (lambda: wick.V * 1j, "real number"),
        (lambda: wick.similarity(wick.V, wick.F), "give its order"),
        (lambda: wick.derivative(wick.V, wick.F + wick.V), "single operator"),
        (lambda: wick.derivative(wick.V, wick.V, "ov"), "4 letters"),
        (lambda: wick.project(wick.V, 2)({}), "named 'v_vvoo'"),
        (lambda: wick.Method("none", wick.V, {}), "needs residuals"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(tw.InvalidError, match=message):
        call()
