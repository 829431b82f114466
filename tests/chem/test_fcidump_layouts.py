"""Files over spin orbitals, over plane waves and over the sites of a lattice."""

from itertools import product

import numpy as np
import pytest

import tilewise as tw
from chem.determinants import Space
from chem.molecules import load, model
from tilewise import chem

pytestmark = pytest.mark.filterwarnings("ignore:.*no core energy")


@pytest.fixture
def read(tmp_path):
    def read(header, *records):
        lines = (" ".join(map(str, record)) for part in records for record in part)
        (path := tmp_path / "FCIDUMP").write_text("\n".join([f"&FCI {header} /", *lines]))
        return chem.read_fcidump(path)

    return read


def listed(array, numbers=None, keep=lambda *_: True):
    numbers = np.arange(1, len(array) + 1) if numbers is None else numbers
    for at in zip(*np.nonzero(np.abs(array) > 1e-14), strict=True):
        if keep(*at):
            yield float(array[at]), *numbers[list(at)], *[0] * (4 - len(at))


def whole(hamiltonian, sets=1):
    return hamiltonian.repulsion(*np.indices((sets * hamiltonian.orbitals,) * 4))


CORE = [(0.0, 0, 0, 0, 0)]


@pytest.mark.parametrize("fourfold", [False, True])
@pytest.mark.parametrize(
    ("header", "numbers"),
    [("NORB=6,UHF=.TRUE.,ORBSYM=1,2,3,4,5,6", [1, 3, 5, 2, 4, 6]), ("NORB=3", [1, 2, 3, 4, 5, 6])],
)
def test_orbitals_of_both_spins(read, header, numbers, fourfold):
    original, _ = model((2, 1), 3, seed=0, unrestricted=True, fourfold=fourfold)
    eri, numbers, h = whole(original, 2), np.array(numbers), original.one_electron
    parts = listed(h[0], numbers[:3]), listed(eri, numbers), listed(h[1], numbers[3:])
    found = read(f"{header},NELEC=3,MS2=1", [(1.5, 0, 0, 0, 0)], *parts)
    assert (found.spin, found.core_energy, found.crossed is not None) == (1, 1.5, fourfold)
    assert found.irreps in (None, [[1, 3, 5], [2, 4, 6]])
    np.testing.assert_array_equal(found.one_electron, h)
    np.testing.assert_array_equal(whole(found, 2), eri)


def test_an_integral_that_flips_a_spin_is_refused(read):
    with pytest.raises(tw.FileError, match=r"line 2: .*changes an electron's spin"):
        read("NORB=4,NELEC=2,UHF=T", [(0.1, 2, 1, 2, 1)])


def ring(n, period):
    """Plane waves with a potential that falls off, whose momenta add modulo the period."""
    k, eri = np.arange(n) - (n - 1) // 2, np.zeros((n,) * 4)
    for p, q, r, s in product(range(n), repeat=4):
        if (k[p] - k[q] + k[r] - k[s]) % period == 0:
            eri[p, q, r, s] = 0.3 + 0.1 * np.cos(2 * np.pi * (k[p] - k[q]) / period)
    order = np.argsort(abs(k), kind="stable")
    return np.diag(k[order] ** 2 - 2.0), eri[np.ix_(*[order] * 4)]


def first_of_four(p, q, r, s):
    return (p, q, r, s) == max((p, q, r, s), (r, s, p, q), (q, p, s, r), (s, r, q, p))


@pytest.mark.parametrize("keep", [lambda *_: True, first_of_four])
@pytest.mark.parametrize(("n", "period"), [(3, 3), (3, 99), (4, 4), (5, 5), (5, 99), (6, 6)])
def test_plane_waves(read, n, period, keep):
    h, eri = ring(n, period)
    found = read(f"NORB={n},NELEC=2", listed(eri, keep=keep), listed(h), CORE)
    np.testing.assert_allclose(whole(found), eri, atol=1e-15)
    exact = np.linalg.eigvalsh(Space((1, 1), h, eri).h)[0]
    assert chem.ccsd(found).e_total == pytest.approx(exact, abs=1e-8)


@pytest.mark.parametrize("name", ["h2", "h2o_sto3g", "neon"])
@pytest.mark.parametrize("mirrored", [0, 0.5, 1])
def test_real_orbitals_in_any_order_of_indices(read, name, mirrored):
    original, rng = load(name), np.random.default_rng(0)
    unique = listed(whole(original), keep=lambda p, q, r, s: p >= q and r >= s and (p, q) >= (r, s))
    records = [(*x[:3], *x[3:][:: -1 if rng.random() < mirrored else 1]) for x in unique]
    header = f"NORB={original.orbitals},NELEC={original.electrons}"
    found = read(header, records, listed(original.one_electron), CORE)
    assert found.crossed is None
    np.testing.assert_allclose(found.two_electron, original.two_electron, atol=1e-13)


def test_physicists_order_and_doubtful_symmetry_are_refused(read):
    water = load("h2o_sto3g")
    with pytest.raises(tw.FileError, match="chemists' order"):
        read(
            "NORB=7,NELEC=10", listed(whole(water).swapaxes(1, 2)), listed(water.one_electron), CORE
        )
    h, eri = ring(5, 99)
    eri[np.isclose(eri, eri[1, 2, 2, 1], rtol=1e-9, atol=0)] = 0
    with pytest.raises(tw.FileError, match="cannot tell whether"):
        read("NORB=5,NELEC=2", listed(eri), listed(h), CORE)


HOPPING = -np.eye(4, k=1) - np.eye(4, k=-1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("levels", "coulomb"),
    [
        (np.zeros(4), 4 * np.eye(4)),
        ([-2, 0, 0.5, 0], np.diag([4.0, 0, 0, 0])),
        (np.zeros(4), 1 / (1 + abs(np.arange(4) - np.arange(4)[:, None]))),
        (np.zeros(4), -HOPPING),
    ],
    ids=["Hubbard", "Anderson", "long range", "neighbours"],
)
def test_a_lattice_needs_no_core_energy_and_no_zeros(read, levels, coulomb, order):
    h, eri = HOPPING + np.diag(levels), np.einsum("pr,pq,rs->pqrs", coulomb, *[np.eye(4)] * 2)
    found = read("NORB=4,NELEC=4", *[listed(eri), listed(h)][::order])
    np.testing.assert_array_equal(found.one_electron, h)
    np.testing.assert_array_equal(whole(found), eri)


def test_a_lattice_that_lacks_a_site_is_truncated(read):
    sites = [(4, p, p, p, p) for p in range(1, 5)]
    with pytest.raises(tw.FileError, match="orbital 4: it is truncated"):
        read("NORB=4,NELEC=4", sites, [(-1, 2, 1, 0, 0), (-1, 3, 2, 0, 0)])
