"""quimb's tensors and networks, holding our arrays.

The oracles are dense vectors, since quimb is slow to compile its own route for NumPy's arrays.
"""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

import tilewise as tw

qtn = pytest.importorskip("quimb.tensor")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def on_the_reference():
    """Networks have many shapes, and compiling kernels for them would only take time here."""
    with tw.options(device="reference"):
        yield


SITES = 5
X, Z = np.array([[0.0, 1], [1, 0]]), np.diag([1.0, -1])
CNOT = np.eye(4)[[0, 1, 3, 2]]


def ours(network):
    network.apply_to_arrays(tw.asarray)
    return network


def dense(network):
    assert all(isinstance(tensor.data, tw.Array) for tensor in network)
    return network.to_dense().to_numpy().squeeze()


def random(shape, dtype="complex128", seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return real + 1j * imaginary if dtype == "complex128" else real


def state(dtype="complex128"):
    shapes = [(2, 2), (2, 3, 2), (3, 3, 2), (3, 2, 2), (2, 2)]
    psi = ours(qtn.MatrixProductState([random(s, dtype, n) for n, s in enumerate(shapes)]))
    return psi / psi.norm()


def applied(gate, sites, vector):
    count = len(sites)
    moved = np.moveaxis(vector.reshape([2] * SITES), sites, range(count))
    changed = (gate @ moved.reshape(2**count, -1)).reshape(moved.shape)
    return np.moveaxis(changed, range(count), sites).ravel()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("method", ["svd", "svd:eig", "svd:rand", "qr", "lq", "polar_right"])
def test_splitting(method, dtype):
    x, limit = random((3, 4, 5), dtype), {"max_bond": 5} if method == "svd:rand" else {}
    halves = qtn.Tensor(tw.asarray(x), "abc").split(["a", "b"], method=method, **limit)
    assert_allclose(halves.contract(output_inds=tuple("abc")).data.to_numpy(), x, atol=1e-7)


@pytest.mark.parametrize("method", ["eigh", "cholesky"])
def test_splitting_a_positive_matrix(method):
    x = random((4, 4), "float64")
    halves = qtn.Tensor(tw.asarray(x @ x.T), "ab").split("a", method=method)
    assert_allclose(halves.contract(output_inds=("a", "b")).data.to_numpy(), x @ x.T, atol=1e-10)


def test_truncation_keeps_the_greatest_singular_values():
    x = random((6, 5))
    halves = qtn.Tensor(tw.asarray(x), "ab").split("a", max_bond=2)
    error = np.linalg.norm(halves.contract(output_inds=("a", "b")).data.to_numpy() - x)
    assert error == pytest.approx(np.linalg.norm(np.linalg.svdvals(x)[2:]))


@pytest.mark.parametrize(
    "change",
    [
        lambda psi: psi.canonicalize(2),
        lambda psi: (psi + psi).compress_all(max_bond=4) / 2,
        lambda psi: psi.compress(max_bond=3) or psi,
        lambda psi: psi.expand_bond_dimension(6, rand_strength=0.0),
        lambda psi: psi.equalize_norms(),
        lambda psi: psi.gauge_all_simple(2),
        lambda psi: qtn.tensor_network_1d_compress(psi, max_bond=3, method="dm"),
        lambda psi: qtn.tensor_network_1d_compress(psi, max_bond=3, method="zipup"),
        lambda psi: qtn.MatrixProductState.from_dense(psi.to_dense(), 2),
    ],
)
def test_gauges_and_compression_keep_a_state(change):
    assert_allclose(dense(change(state())), dense(state()), atol=1e-8)


def test_gates_and_operators():
    psi, v, hamiltonian = state(), dense(state()), ours(qtn.MPO_ham_heis(SITES))
    assert_allclose(dense(psi.gate(X, 1, contract=True)), applied(X, [1], v), atol=1e-12)
    assert_allclose(
        dense(psi.gate_with_auto_swap(CNOT, (0, 3))), applied(CNOT, [0, 3], v), atol=1e-8
    )
    assert_allclose(dense(hamiltonian.apply(psi, compress=True)), dense(hamiltonian) @ v, atol=1e-8)


def test_measurements():
    psi, v = state(), dense(state())
    weights = np.linalg.svdvals(v.reshape(4, -1))[:3] ** 2
    assert float(psi.entropy(2)) == pytest.approx(-weights @ np.log2(weights))
    found = psi.local_expectation_canonical(Z, (2,))
    assert complex(found) == pytest.approx(np.vdot(v, applied(Z, [2], v)))
    bits, probability = psi.sample_configuration(seed=3)
    assert float(probability) == pytest.approx(abs(v.reshape([2] * SITES)[tuple(bits)]) ** 2)


@pytest.mark.one_process("it hands an array to NumPy or pickle, which never gather one")
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["DMRG1", "DMRG2"])
def test_dmrg(kind):
    hamiltonian = ours(qtn.MPO_ham_heis(SITES))
    solver = getattr(qtn, kind)(hamiltonian, bond_dims=[4], p0=state("float64"))
    assert solver.solve(tol=1e-8)
    assert float(solver.energy) == pytest.approx(np.linalg.eigvalsh(dense(hamiltonian))[0])


def test_tebd():
    bond = np.kron(X, X) + np.kron(Z, Z)
    hamiltonian = qtn.LocalHam1D(SITES, tw.asarray(bond))
    tebd = qtn.TEBD(state(), hamiltonian, progbar=False)
    tebd.update_to(0.04, dt=0.02, order=2)
    whole = sum(np.kron(np.kron(np.eye(2**n), bond), np.eye(8 >> n)) for n in range(SITES - 1))
    assert_allclose(dense(tebd.pt), scipy.linalg.expm(-0.04j * whole) @ dense(state()), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Circuit", "CircuitMPS"])
def test_circuits(kind):
    circuit, v = getattr(qtn, kind)(SITES, to_backend=tw.asarray), np.eye(2**SITES)[0]
    for seed, sites in enumerate([(0, 1), (3, 1), (2, 4)]):
        gate = np.linalg.qr(random((4, 4), seed=seed))[0]
        circuit.apply_gate_raw(gate, sites)
        v = applied(gate, sites, v)
    plain = {"simplify_sequence": "R"} if kind == "Circuit" else {}
    assert_allclose(circuit.to_dense(**plain).to_numpy().ravel(), v, atol=1e-8)
    assert complex(circuit.amplitude("11000", **plain)) == pytest.approx(v[24])
    found = circuit.local_expectation(Z, 2, **plain)
    assert complex(found) == pytest.approx(np.vdot(v, applied(Z, [2], v)))
