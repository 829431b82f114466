"""The packed transformation against NumPy's einsum on all four indices."""

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import full_repulsion, load
from tilewise.chem.transform import transformed


@pytest.mark.parametrize(("sets", "n"), [(1, 7), (2, 6), (1, 1)])
def test_restricted_and_unrestricted_orbitals(sets, n):
    water = load("h2o_sto3g")
    c, (p, q) = np.random.default_rng(n).normal(size=(sets, 7, n)), np.tril_indices(n)
    pairs = np.einsum("sup,svq->uvspq", c, c)[..., p, q].reshape(49, -1)
    expected = pairs.T @ full_repulsion(water).reshape(49, 49) @ pairs
    with tw.options(threads=2):
        found = transformed(water.two_electron, c)
    np.testing.assert_allclose(found, expected[np.tril_indices(len(expected))], atol=1e-11)
