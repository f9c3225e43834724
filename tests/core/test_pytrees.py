"""The pytree functions that need no JAX, held to JAX's own."""

from collections import namedtuple
from dataclasses import FrozenInstanceError, replace

import jax
import numpy as np
import pytest

import glassfold as gf
from glassfold.core.pytrees import leaves_of, map_leaves

Pair = namedtuple("Pair", "first second")


def nests():
    net = (gf.frozen(gf.dense(3, "relu")) >> gf.batch_norm() >> gf.dense(2)).init(gf.Array(4))
    padded = gf.Padded((np.ones((2, 3)), np.zeros((2, 3))), np.array([3, 1]))
    mixed = {"b": [1.0, None, (2, np.arange(3))], "a": Pair(padded, gf.tree([[7, 8], 9]))}
    return [net, gf.fold(gf.lstm(2)).init(gf.Seq(gf.Array(3))), padded, mixed, (), None, 3.0]


@pytest.mark.parametrize("place", range(7))
def test_leaves_and_maps_are_jaxs(place):
    tree = nests()[place]
    assert [*map(id, leaves_of(tree))] == [*map(id, jax.tree.leaves(tree))]
    ours, theirs = (apply(np.add, tree, tree) for apply in (map_leaves, jax.tree.map))
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    assert jax.tree.all(jax.tree.map(np.array_equal, ours, theirs))


def test_a_record_is_immutable_and_checked_when_it_is_made():
    net = gf.dense(2).init(gf.Array(4))
    with pytest.raises(FrozenInstanceError):
        net.bias = None
    with pytest.raises(gf.GlassfoldError, match="bias has shape"):
        replace(net, bias=np.zeros(3))
    assert jax.tree.map(np.shape, net).weight == (2, 4)  # which no check would pass


def test_records_are_equal_by_their_structure_and_their_leaves():
    one, same, other = (gf.dense(2).init(gf.Array(4), seed=seed) for seed in (0, 0, 1))
    assert one == same != other and hash(one) == hash(same)
    assert one >> gf.relu.init(one.cod) != one >> gf.tanh.init(one.cod)
    assert gf.tree([[1, 2], 3]) == gf.tree([[1, 2], 3]) != gf.tree([1, [2, 3]])


def test_a_leafs_path_names_its_field():
    paths = jax.tree_util.tree_leaves_with_path(gf.dense(2).init(gf.Array(4)))
    assert [jax.tree_util.keystr(path) for path, _ in paths] == [".weight", ".bias"]
