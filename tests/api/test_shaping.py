import itertools

import numpy as np
import pytest

import tilewise as tw
from support.structure_cases import (
    assert_same,
    assert_stores_no_zeros,
    names,
    random_pair,
    random_shape,
    seeds,
)
from tilewise.api import shaping
from tilewise.structure.layout import trimmed
from tilewise.structure.views import window_of


def random_key(rng, shape):
    key = []
    for extent in shape:
        if rng.random() < 0.15:
            key.append(None)
        if extent and rng.random() < 0.25:
            key.append(int(rng.integers(-extent, extent)))
            continue
        ends = [int(rng.integers(-8, 8)) if rng.random() < 0.35 else None for _ in "ab"]
        key.append(slice(*ends, [None, 1, 1, -1, 2, -2, 3, -(10**30)][rng.integers(8)]))
    return (*key, ...) if rng.random() < 0.7 else (*key[: rng.integers(len(key) + 1)], ...)


def random_view(rng, array, values):
    for _ in range(rng.integers(1, 4)):
        if rng.random() < 0.3:
            order = rng.permutation(values.ndim).tolist()
            array, values = shaping.transpose(array, order), values.transpose(order)
        else:
            key = random_key(rng, values.shape)
            array, values = shaping.sliced(array, key), values[key]
    return array, values


@pytest.mark.on_ranks
def test_views_read_and_write_as_numpys_do(device):
    for seed in seeds(150, device):
        rng = np.random.default_rng(seed)
        array, values = random_pair(rng, random_shape(rng), device)
        view, part = random_view(rng, array, values)
        assert_same(view, part)
        if array.sparse:
            assert_stores_no_zeros(view)
        index = names(part.ndim)
        other, new = random_pair(rng, part.shape, device)
        if rng.random() < 0.5:
            view[index] = other[index]
            part[...] = new
        else:
            view[index] += other[index]
            part += new
        assert_same(array, values)
        assert_same(view, part)


def test_the_short_way_to_a_slice_of_one_block_gives_the_same_window():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        parent, values = random_view(rng, *random_pair(rng, random_shape(rng), "reference", False))
        layout = parent._contents().layout
        view = shaping.sliced(shaping.transpose(parent.T), random_key(rng, values.shape))._view
        assert window_of(layout, view) == trimmed(view.of(layout))


@pytest.mark.on_ranks
def test_a_slice_of_a_sparse_array_gains_and_drops_only_its_own_tiles(device):
    array = tw.zeros((8, 8), tiles=2, sparse=True, device=device)
    shaping.assign(array, np.s_[1:4, ::4], 5.0)
    assert array.stored_tiles == 4
    shaping.assign(array, np.s_[1:4], 0)
    assert array.stored_tiles == 2  # row 0 is not the slice's
    assert array["i,j"].norm() == 0


def test_overlapping_slices_are_read_before_they_are_written(device):
    for sparse in (False, True):
        values = np.arange(1.0, 13) * np.repeat([1, 0, 1, 1], 3)
        array = tw.asarray(values, tiles=3, sparse=sparse, device=device)
        for left, right in (np.s_[1:, :-1], np.s_[:, ::-1]):
            shaping.assign(array, left, shaping.sliced(array, right))
            values[left] = values[right].copy()
            assert_same(array, values)


def test_assignment_broadcasts(device):
    values = np.zeros((3, 4))
    array = tw.asarray(values, tiles=2, device=device)
    for key, value in [(np.s_[1:], [1, 2, 3, 4]), (0, np.ones((1, 1, 4))), (np.s_[:, 1:3], [[7]])]:
        shaping.assign(array, key, value)
        values[key] = value
        assert_same(array, values)


def test_broadcast(device):
    for seed in seeds(30, device):
        rng = np.random.default_rng(seed)
        shape = random_shape(rng)
        own = [1 if rng.random() < 0.4 else n for n in shape][rng.integers(len(shape) + 1) :]
        array, values = random_pair(rng, own, device)
        view = shaping.broadcast_to(array, shape)
        assert_same(view, np.broadcast_to(values, shape))
        with pytest.raises(tw.InvalidError, match="read-only"):
            view[names(len(shape))] = 1


def test_take(device):
    for seed in seeds(50, device):
        rng = np.random.default_rng(seed)
        array, values = random_pair(rng, random_shape(rng, 1, 3), device)
        axis = None if rng.random() < 0.2 else int(rng.integers(-values.ndim, values.ndim))
        extent = values.size if axis is None else values.shape[axis]
        indices = rng.integers(-extent, extent, random_shape(rng, 0, 2)) if extent else []
        result = shaping.take(array, indices, axis)
        assert_same(result, values.take(indices, axis))
        if array.sparse:
            assert_stores_no_zeros(result)


def test_listed_elements_can_be_written(device):
    for sparse in (False, True):
        array, values = random_pair(np.random.default_rng(1), (6, 5), device, sparse)
        other, new = random_pair(np.random.default_rng(2), (6, 3), device)
        shaping.picked(array, [4, 0, 1], 1)["i,j"] = other["i,j"]
        values[:, [4, 0, 1]] = new
        assert_same(array, values)
        with pytest.raises(tw.InvalidError, match="twice"):
            shaping.picked(array, [4, 0, -1], 1)["i,j"] = other["i,j"]


@pytest.mark.on_ranks
def test_reshape(device):
    for seed in seeds(100, device):
        rng = np.random.default_rng(seed)
        array, values = random_pair(rng, random_shape(rng), device)
        if rng.random() < 0.4:
            array, values = random_view(rng, array, values)
        shape = np.ones(rng.integers(1, 5), int)
        for extent in values.shape:
            for factor in {4: (2, 2), 6: (2, 3)}.get(extent, (extent,)):
                shape[rng.integers(len(shape))] *= factor
        result = shaping.reshape(array, shape, copy=[True, None][seed % 2])
        assert_same(result, values.reshape(shape))
        if array.sparse:
            assert_stores_no_zeros(result)


@pytest.mark.on_ranks
def test_reshape_copies_unless_asked_for_a_view(device):
    array = tw.zeros((4, 6), device=device)
    shaping.reshape(array, -1)["i"] = 1
    shaping.sliced(shaping.reshape(array, (2, -1, 3), copy=False), 1)["i,j"] = 2
    assert_same(array, np.repeat([0.0, 2], 12).reshape(4, 6))
    with pytest.raises(tw.InvalidError, match="no view"):
        shaping.reshape(shaping.transpose(array), -1, copy=False)


def test_a_vast_sparse_array_is_never_made_dense():
    n, tile = 10**6, np.arange(1.0, 101).reshape(10, 10)
    array = tw.from_tiles({(3, 7): tile, (99_999, 0): tile}, (n, n), 10)
    flat = shaping.reshape(array, -1)
    assert flat.nbytes == array.nbytes
    assert_same(shaping.sliced(flat, np.s_[31 * n + 69 : 31 * n + 73]), [0.0, 11, 12, 13])
    assert_same(shaping.sliced(shaping.reshape(flat, (n, n)), np.s_[-10:, :10]), tile)
    assert shaping.stack([array, shaping.transpose(array)]).nbytes == 2 * array.nbytes


@pytest.mark.on_ranks
def test_concatenate_and_stack(device):
    for seed in seeds(40, device):
        rng = np.random.default_rng(seed)
        shape = random_shape(rng, 1, 3)
        axis, count = int(rng.integers(len(shape))), rng.integers(1, 5)
        shapes = [(*shape[:axis], int(rng.integers(5)), *shape[axis + 1 :]) for _ in range(count)]
        for function, given in (("concatenate", shapes), ("stack", [shape[1:]] * count)):
            arrays, values = zip(*(random_pair(rng, s, device) for s in given), strict=True)
            result = getattr(shaping, function)(arrays, axis)
            assert_same(result, getattr(np, function)(values, axis))
            assert result.sparse == any(a.sparse for a in arrays)


def test_concatenation_promotes_types_and_keeps_tiles(device):
    first = tw.eye(4, dtype="int32", tiles=2, sparse=True, device=device)
    second = tw.eye(3, 4, dtype="complex64", tiles=2, sparse=True, device=device)
    result = shaping.concatenate([first, second])
    assert_same(result, np.concatenate([first.to_numpy(), second.to_numpy()]))
    assert (result.tiles, result.stored_tiles) == (((2, 2, 2, 1), (2, 2)), 4)


def fused_order(tiles):
    """Where each element of a fused axis stands in NumPy's order."""
    numbers = np.arange(np.prod([sum(t) for t in tiles])).reshape([sum(t) for t in tiles])
    spans = [itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *t]))) for t in tiles]
    return np.concatenate([numbers[box].ravel() for box in itertools.product(*spans)])


@pytest.mark.on_ranks
def test_fusing_goes_tile_by_tile_and_splitting_undoes_it(device):
    for seed in seeds(40, device):
        rng = np.random.default_rng(seed)
        array, values = random_pair(rng, random_shape(rng, 2), device)
        group = rng.permutation(array.ndim)[: rng.integers(1, array.ndim + 1)].tolist()
        others = [axis for axis in range(array.ndim) if axis not in group]
        place = sum(axis < group[0] for axis in others)
        moved = values.transpose([*others[:place], *group, *others[place:]])
        parts = [array.tiles[axis] for axis in group]
        order = fused_order(parts)
        shape = (*moved.shape[:place], len(order), *moved.shape[place + len(group) :])
        fused = shaping.fuse_axes(array, group)
        assert_same(fused, moved.reshape(shape).take(order, place))
        assert (fused.stored_tiles, fused.nbytes) == (array.stored_tiles, array.nbytes)
        assert_same(shaping.split_axis(fused.retile(3) if seed % 3 else fused, place, parts), moved)


def test_fused_matrices_multiply_as_their_tensors_do(device):
    rng = np.random.default_rng(0)
    array, values = random_pair(rng, (5, 4, 5, 4), device, True, [(2, 3), (1, 3)] * 2)
    matrix, square = shaping.fuse_axes(array, (0, 1), (2, 3)), tw.Array()
    square["p,q"] = matrix["p,r"] * matrix["r,q"]
    parts = array.tiles[:2]
    result = shaping.split_axis(shaping.split_axis(square, 1, parts), 0, parts)
    assert_same(result, np.tensordot(values, values))


def ruled_array(device):
    bond = tw.Axis([1, 2, 0, 2], charges=[-1, 0, 5, 1], spaces={"low": range(0, 2)})
    site = tw.Axis([1, 1], charges=[0, 1])
    rule = tw.Rule((1, -1, -1), 1)
    return tw.random((5, 2, 5), tiles=(bond, site, bond), rule=rule, device=device)


def assert_obeys_its_rule(array):
    values = array.to_numpy()
    assert array.rule is not None
    assert values.any()
    assert_same(tw.asarray(values, tiles=array.axes, rule=array.rule), values)


def test_views_and_joins_keep_charges_and_rules(device):
    array = ruled_array(device)
    for result in (
        shaping.transpose(array, (1, 2, 0)),
        shaping.sliced(array, np.s_[::-1, 1, None, :2]),
        shaping.sliced(array, 4),
        shaping.take(array, [4, 1, 2, 4], 0),
        shaping.broadcast_to(shaping.sliced(array, np.s_[:, 1:]), (2, 5, 3, 5)),
        shaping.concatenate([array, array], 2),
        shaping.stack([array, array], 1),
    ):
        assert_obeys_its_rule(result)
    assert shaping.sliced(array, np.s_[2:]).axes[0].spaces == {"low": range(0, 1)}
    shaping.assign(array, (0, 0, 0), 1.0)
    assert array.rule is None


def test_fused_charges_add_and_split_again(device):
    array = ruled_array(device)
    left, right = shaping.fuse_axes(array, (0, 1)), shaping.fuse_axes(array, (1, 2))
    assert (left.axes[0].charges, left.rule) == ((-1, -2, 0, -1, 5, 4, 1, 0), tw.Rule((1, -1), 1))
    assert right.axes[1].charges == (-1, 0, 5, 1, 0, 1, 6, 2)
    for fused, axis in ((left, 0), (right, 1)):
        assert_obeys_its_rule(fused)
        again = shaping.split_axis(fused, axis, array.axes[axis : axis + 2])
        assert (again.axes, again.rule) == (array.axes, array.rule)
        assert_same(again, array.to_numpy())


def test_special_storage_can_be_viewed_but_not_written_through(device):
    skew = tw.random((6, 6), tiles=2, antisymmetric=[(0, 1)], device=device)
    for array in (skew, tw.diagonal_array(np.arange(6.0), tiles=4, device=device)):
        values = array.to_numpy()
        assert_same(shaping.sliced(array, np.s_[5:0:-2, 3]), values[5:0:-2, 3])
        assert_same(shaping.take(array, [5, 2], 1), values[:, [5, 2]])
        assert_same(shaping.concatenate([array, shaping.transpose(array)]), [*values, *values.T])


def test_writes_through_views_of_special_storage(device):
    x = np.arange(36.0).reshape(6, 6)
    skew = tw.asarray(x - x.T, tiles=2, antisymmetric=[(0, 1)], device=device)
    for array in (2 * skew, tw.diagonal_array(np.arange(6.0), tiles=2, device=device)):
        values, row = array.to_numpy(), array.T[1]
        array[0, 1] = values[0, 1] = 3
        array.blocks[1, 1:]["i,j"] += array.blocks[0, :2]["i,j"]
        values[2:4, 2:] += values[:2, :4]
        assert_same(array, values)
        assert_same(row, values[:, 1])
        assert not array.antisymmetric

    with pytest.raises(tw.InvalidError, match="not antisymmetric"):
        skew[0, 1] = 3
    assert_same(skew, x - x.T)
    skew[2:, 2:] *= 2
    assert skew.antisymmetric == ((0, 1),)
    assert_same(skew[2:, 1:], (x - x.T)[2:, 1:] * [1, 2, 2, 2, 2])


def test_describing_a_view_computes_nothing():
    def function(*box):
        raise AssertionError("generated")

    view = tw.generated(function, (6, 6), tiles=2).blocks[1:, 0].T
    assert (view.shape, view.tiles, view.dtype) == ((2, 4), ((2,), (2, 2)), np.float64)
    assert (view.sparse, view.rule) == (False, None)
    assert "generated" in repr(view) and "&lt;tilewise.Array (2, 4)" in view._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: shaping.sliced(a, (0, 0, 0)), "does not fit"),
        (lambda a: shaping.sliced(a, 4), "out of range"),
        (lambda a: shaping.sliced(a, True), "must be an integer"),
        (lambda a: shaping.sliced(a, np.s_[::0]), "not a slice"),
        (lambda a: shaping.assign(a, 0, [1.0, 2.0]), "cannot be broadcast"),
        (lambda a: shaping.assign(a, 0, 1j), "imaginary"),
        (lambda a: shaping.take(a, [0, -7], 1), "out of range"),
        (lambda a: shaping.take(a, [0.5], 1), "must be integers"),
        (lambda a: shaping.transpose(a, (0, -2)), "twice"),
        (lambda a: shaping.transpose(a, (0,)), "each of"),
        (lambda a: shaping.transpose(np.eye(2)), "tilewise arrays"),
        (lambda a: shaping.reshape(a, (5, -1)), "cannot take the shape"),
        (lambda a: shaping.reshape(a, (-1, -1)), "cannot take the shape"),
        (lambda a: shaping.concatenate([]), "one or more"),
        (lambda a: shaping.concatenate([a, shaping.transpose(a)]), "only along axis 0"),
        (lambda a: shaping.concatenate([a, a.to_device("reference")]), "to_device"),
        (lambda a: shaping.stack([a, shaping.transpose(a)]), "array 1 has shape"),
        (lambda a: shaping.fuse_axes(a, 0, 1), "groups of axes"),
        (lambda a: shaping.fuse_axes(a, (0, 1), (1,)), "twice"),
        (lambda a: shaping.split_axis(a, 1, [(2,), (2,)]), "cannot be split"),
    ],
)
def test_misuse_is_refused_and_changes_nothing(call, message):
    array = tw.ones((4, 6), tiles=2)
    with pytest.raises(tw.InvalidError, match=message):
        call(array)
    assert_same(array, np.ones((4, 6)))
