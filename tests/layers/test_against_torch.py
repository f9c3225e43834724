"""Given the same weights, the cells, convolutions and batch norm are PyTorch's, in float64."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from terms import assert_close

import glassfold as gf

pytestmark = pytest.mark.usefixtures("x64")
RANDOM = np.random.default_rng(0)


def array(tensor):
    return tensor.detach().numpy()


def with_weights(net, *weights):
    return jax.tree.unflatten(jax.tree.structure(net), weights)


def assert_agrees(torch, net, x, peer, tensors, arrange):
    """`arrange` turns the peer's tensors into this network's leaves, and is linear."""
    net = with_weights(net, *arrange(*map(array, tensors)))
    given = torch.tensor(x, requires_grad=True)
    y = peer(given)
    y.sin().sum().backward()
    assert_close(net(x), array(y))

    def loss(weights, x):
        return jax.numpy.sin(with_weights(net, *arrange(*weights))(x)).sum()

    gradients = jax.grad(loss, (0, 1))([array(tensor) for tensor in tensors], x)
    assert_close(gradients, [array(tensor.grad) for tensor in (*tensors, given)])


def one_product(w, u, b, c):
    return jax.numpy.hstack([w, u]), b + c


def three_products(w, u, b, c):
    return *one_product(w[:8], u[:8], b[:8], c[:8]), w[8:], b[8:], u[8:], c[8:]


@pytest.mark.parametrize(
    ("name", "cell", "arrange"),
    [("RNN", gf.rnn, one_product), ("LSTM", gf.lstm, one_product), ("GRU", gf.gru, three_products)],
)
def test_cells_in_both_directions(torch, name, cell, arrange):
    torch.manual_seed(0)
    peer = getattr(torch.nn, name)(3, 4, bidirectional=True).double()
    net = gf.bidirectional(cell(4), cell(4)).init(gf.Seq(gf.Array(3)), dtype="float64")
    x, tensors = RANDOM.normal(size=(6, 3)), list(peer.parameters())
    assert_agrees(
        torch,
        net,
        x,
        lambda x: peer(x)[0],
        tensors,
        lambda *t: (*arrange(*t[:4]), *arrange(*t[4:])),
    )


def test_the_gru_with_its_reset_before_the_product():
    cell = gf.gru(4, reset="before").init((gf.Array(4), gf.Array(3)), dtype="float64")
    h, x = RANDOM.normal(size=4), RANDOM.normal(size=3)
    gates, w, u = (
        np.asarray(cell[name].transition) for name in ("gates", "from_input", "from_state")
    )
    r, z = np.split(1 / (1 + np.exp(-gates @ [*x, *h, 1])), 2)
    assert_close(cell(h, x)[0], z * h + (1 - z) * np.tanh(w @ [*x, 1] + u[:, :-1] @ (r * h)))


def test_the_tree_lstm_by_its_equations():
    net = gf.tree_fold(*gf.tree_lstm(2)).init(gf.Tree(gf.Array(3)), dtype="float64")
    at_leaf, at_node = (np.asarray(net[name].transition) for name in ("leaf", "node"))

    def state(tree):
        if not isinstance(tree, list):
            i, u, o = np.split(at_leaf @ [*tree, 1], 3)
            c = jax.nn.sigmoid(i) * np.tanh(u)
        else:
            (left_h, left_c), (right_h, right_c) = map(state, tree)
            i, f, g, u, o = np.split(at_node @ [*left_h, *right_h, 1], 5)
            c = (
                jax.nn.sigmoid(i) * np.tanh(u)
                + jax.nn.sigmoid(f) * left_c
                + jax.nn.sigmoid(g) * right_c
            )
        return jax.nn.sigmoid(o) * np.tanh(c), c

    a, b, c, d = RANDOM.normal(size=(4, 3))
    assert_close(net(gf.tree([[a, [b, c]], d])), state([[a, [b, c]], d])[0])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((9, 4), 3, {}),
        ((9, 4), 4, {"padding": "same"}),
        ((9, 4), 2, {"stride": 2, "padding": 1, "groups": 2}),
        ((7, 8, 4), (3, 2), {"stride": (2, 3), "padding": (1, 2)}),
        ((7, 8, 4), 2, {"stride": 2}),
        ((7, 8, 4), 3, {"padding": "same", "groups": 4}),
    ],
)
def test_convolutions(torch, shape, size, options):
    peer = getattr(torch.nn, f"Conv{len(shape) - 1}d")(4, 8, size, **options).double()
    net = gf.conv(8, size, **options).init(gf.Array(*shape), dtype="float64")
    assert_agrees(
        torch, net, RANDOM.normal(size=shape), channels_last(peer), list(peer.parameters()), kernels
    )


def channels_last(peer):
    return lambda x: peer(x.movedim(-1, 0)[None])[0].movedim(0, -1)


def kernels(*tensors):
    return [jax.numpy.moveaxis(t, 1, -1) if t.ndim > 2 else t for t in tensors]


def test_a_separable_convolution(torch):
    nn = torch.nn
    peer = nn.Sequential(nn.Conv2d(3, 3, 3, groups=3), nn.Tanh(), nn.Conv2d(3, 5, 1)).double()
    net = gf.separable_conv(5, 3, between="tanh").init(gf.Array(6, 6, 3), dtype="float64")
    assert_agrees(
        torch,
        net,
        RANDOM.normal(size=(6, 6, 3)),
        channels_last(peer),
        list(peer.parameters()),
        kernels,
    )


def test_lenet5(torch):
    nn = torch.nn
    features = [
        nn.Conv2d(1, 6, 5, padding=2),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.Tanh(),
    ]
    features = nn.Sequential(*features, nn.AvgPool2d(2)).double()
    head = nn.Sequential(
        nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)
    ).double()
    net = gf.lenet5().init(gf.Array(28, 28, 1), dtype="float64")
    tensors, x = [*features.parameters(), *head.parameters()], RANDOM.random((28, 28, 1))
    assert_agrees(
        torch, net, x, lambda x: head(channels_last(features)(x).flatten()), tensors, kernels
    )


@pytest.mark.parametrize(("name", "pool"), [("MaxPool2d", gf.max_pool), ("AvgPool2d", gf.avg_pool)])
@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1}])
def test_pooling(torch, name, pool, options):
    net, peer = pool(3, **options).init(gf.Array(7, 8, 2)), getattr(torch.nn, name)(3, **options)
    assert_agrees(torch, net, RANDOM.normal(size=(7, 8, 2)) - 3, channels_last(peer), [], kernels)


def test_batch_norm_in_training_and_then_in_inference(torch):
    peer = torch.nn.BatchNorm2d(3).double()
    torch.nn.init.normal_(peer.weight), torch.nn.init.normal_(peer.bias)
    net = gf.batch_norm().init(gf.Array(4, 5, 3), dtype="float64")
    net = replace(net, scale=array(peer.weight), shift=array(peer.bias))
    statistics = None

    def loss(net, xs, statistics):
        ys, statistics = gf.training_mode(net, xs, jax.random.key(0), statistics)
        return jax.numpy.sin(ys).sum(), (ys, statistics)

    for xs in RANDOM.normal(2, 3, size=(3, 6, 4, 5, 3)):
        given = torch.tensor(xs, requires_grad=True)
        peer.zero_grad()
        expected = peer(given.movedim(-1, 1)).movedim(1, -1)
        expected.sin().sum().backward()
        gradients, (ys, statistics) = jax.grad(loss, (0, 1), has_aux=True)(net, xs, statistics)
        assert_close(
            (ys, gradients),
            [array(t) for t in (expected, peer.weight.grad, peer.bias.grad, given.grad)],
        )
    expected = channels_last(peer.eval())(torch.tensor(xs[0]))
    assert_close(gf.with_statistics(net, statistics)(xs[0]), array(expected))
