"""Adding up is not enough: the scores against Captum's, and against known contributions."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from samples import notes

import glassfold as gf
from glassfold.attribution.gradients import Gradient

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:captum")
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module", params=["dense", "conv"])
def twins(request, torch):
    """A network, its PyTorch twin, inputs, and the way from our layout to PyTorch's."""
    nn = torch.nn
    if request.param == "dense":
        ours = gf.dense(8, "relu") >> gf.dense(8, "tanh") >> gf.dense(3)
        theirs = [nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)]
        shape, axes = (6,), (0, 1)
    else:
        ours = gf.conv(4, 3, "relu") >> gf.max_pool(2) >> gf.conv(5, 3, "relu") >> gf.flatten()
        ours >>= gf.dense(3)
        theirs = [nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 5, 3), nn.ReLU()]
        theirs += [nn.Conv2d(5, 3, 1)]
        shape, axes = (8, 8, 2), (0, 3, 1, 2)
    net = ours.init(gf.Array(*shape), dtype="float64")
    with jax.enable_x64(True):
        net = jax.tree.map(lambda w: w + RANDOM.normal(0, 0.1, w.shape), net)

    class Twin(nn.Sequential):
        def forward(self, x):
            return super().forward(x).flatten(1)

    model = Twin(*theirs).double()
    for weights, parameter in zip(jax.tree.leaves(net), model.parameters(), strict=True):
        weights = np.array(weights).transpose(axes if weights.ndim == 4 else None).copy()
        weights = weights if weights.ndim == 4 else weights.T.reshape(parameter.shape)
        parameter.data = torch.tensor(weights)
    return net, model, RANDOM.normal(size=(2, 16, *shape)), lambda x: np.transpose(x, axes)


@pytest.mark.parametrize(
    ("method", "peer", "takes_baseline"),
    [
        ("deeplift", "DeepLift", True),
        ("integrated_gradients", "IntegratedGradients", True),
        ("occlusion", "FeatureAblation", True),
        ("gradient_x_input", "InputXGradient", False),
        ("lrp", "LRP", False),
    ],
)
def test_the_scores_match_captums(twins, torch, method, peer, takes_baseline):
    attr = pytest.importorskip("captum.attr")
    net, model, (xs, baselines), laid_out = twins
    ours, theirs = {}, {"n_steps": 64} if method == "integrated_gradients" else {}
    if takes_baseline:
        baselines = baselines * (np.arange(len(xs)) % 2).reshape(-1, *[1] * (xs.ndim - 1))
        ours["baseline"], theirs["baselines"] = baselines, torch.tensor(laid_out(baselines))
    inputs = torch.tensor(laid_out(xs), requires_grad=True)
    expected = getattr(attr, peer)(model).attribute(inputs, target=1, **theirs).detach()
    with notes():  # quadrature over ReLUs leaves a residual, on both sides
        found = gf.explain(net, xs, method, output=1, batch=True, **ours).scores
    is_right = np.ones(len(xs), bool)
    if method == "deeplift":  # past max pooling, Captum often misses its own sum
        gaps = (net.batch(xs) - net.batch(baselines))[:, 1]
        is_right = np.isclose(expected.flatten(1).sum(1), gaps, rtol=0, atol=1e-9)
        np.testing.assert_allclose(found.reshape(len(xs), -1).sum(1), gaps, rtol=0, atol=1e-9)
    assert is_right.sum() >= (len(xs) if xs.ndim == 2 else 3)
    np.testing.assert_allclose(laid_out(found)[is_right], expected[is_right], rtol=1e-5, atol=1e-7)


def test_on_an_lstm_that_adds_or_subtracts_the_scores_are_the_true_contributions():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "marked_numbers.py"))
    for operation in ("add", "subtract"):
        found = example["correlations"](operation)
        assert min(*found["lrp"], *found["deeplift from mean numbers"]) > 0.95, (operation, found)


@pytest.fixture(scope="module")
def learnt():
    xs = RANDOM.normal(size=(600, 12))
    net = (gf.dense(16, "tanh") >> gf.dense(1)).init(gf.Array(12))
    return gf.fit(net, xs, xs[:, :3].sum(1), loss="mse", epochs=60).net, xs[:60]


def test_the_checks_pass_a_real_method(learnt):
    checks = gf.check_explanations(*learnt)
    assert checks.beats_random_order and checks.follows_the_weights
    assert checks.by_score[0] == checks.at_random[0] == 1 and checks.by_score[-1] == 0
    assert list(checks.randomisation) == ["net[1]", "net[0].dense[0]"]


def test_the_checks_fail_scores_that_ignore_the_network(learnt, monkeypatch):
    monkeypatch.setattr(Gradient, "score", lambda _, value, cotangent: value[:, ::-1])
    checks = gf.check_explanations(learnt[0], learnt[1][:31], "gradient")
    assert not checks.beats_random_order and not checks.follows_the_weights
    assert "does not clearly beat" in repr(checks)
