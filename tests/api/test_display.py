"""``repr``, the notebook view and ``spy``."""

from xml.etree import ElementTree

import numpy as np
import pytest

import tilewise as tw

pytestmark = pytest.mark.one_process("it counts kernels or bytes, or reads a description")


def test_repr_names_what_matters():
    assert repr(tw.asarray([[1, 2], [3, 4]])) == (
        "<tilewise.Array (2, 2) int64 on cpu, dense, 1x1 tiles, 32 bytes:\n[[1 2]\n [3 4]]>"
    )
    assert repr(tw.eye(64, tiles=16, symmetric=(0, 1), sparse=True)) == (
        "<tilewise.Array (64, 64) float64 on cpu, 4 of 4x4 tiles, 4.5 KiB, symmetric in (0, 1)>"
    )


def test_html_draws_the_stored_tiles_and_keeps_labels_as_text():
    label = '<script>alert("&")</script>'
    axis = tw.Axis((1, 2, 3), spaces={label: range(2)}, charges=(0, 1, 0))
    page = ElementTree.fromstring(tw.ones((6, 6), tiles=axis, rule=tw.Rule((1, -1)))._repr_html_())
    assert page.find(".//script") is None
    assert label in "".join(page.itertext())
    assert page.find(".//path").get("d").count("M") == 5


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 4), (10**5, 10**5)])
def test_html_is_small_for_any_shape(shape):
    array = tw.eye(10**5, tiles=1, sparse=True) if shape == (10**5,) * 2 else tw.ones(shape)
    page = array._repr_html_()
    assert str(shape) in "".join(ElementTree.fromstring(page).itertext())
    assert len(page) < 10_000


def test_spy_plots_tile_norms():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    x = np.triu(np.arange(1.0, 17).reshape(4, 4))
    A = tw.asarray(x, tiles=2, sparse=True)
    cells = tw.spy(A, ax=figure.add_subplot()).collections[0].get_array()
    norms = np.linalg.norm(x.reshape(2, 2, 2, 2), axis=(1, 3))
    np.testing.assert_allclose(cells.filled(0), norms)
    assert cells.mask.tolist() == [[False, False], [True, False]]
    owners = tw.spy(A, "owners", axes=(1, 0), ax=figure.add_subplot()).collections[0].get_array()
    assert owners.filled(-1).tolist() == [[0, -1], [0, 0]]
    with pytest.raises(tw.InvalidError, match="two different axes"):
        tw.spy(A, axes=(0, 2))
