"""PyTorch modules through both of its exporters: they agree at other sizes, and are explained."""

import warnings
from functools import partial

import jax
import numpy as np
import pytest
from terms import assert_close, numbers
from torch_modules import MODULES, Encoder, made, nn, torch, with_padding

import glassfold as gf
from glassfold.core.recursion import nodes
from glassfold.core.semantics import large
from glassfold.formats import pytorch

pytestmark = pytest.mark.usefixtures("onnxruntime")


def one(values):
    return values if len(values) > 1 else values[0]


def assert_agrees(net, module, xs):
    ys = module(*xs)
    expected = [y.detach().numpy() for y in (ys.values() if isinstance(ys, dict) else [ys])]
    assert_close(net.batch(one(tuple(x.numpy() for x in xs))), expected, 2e-5)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_imports_agrees_and_is_explained(name, tmp_path):
    module, (_, batch, is_free) = made(name), MODULES[name]
    net = gf.from_torch(module, batch(3, 7))
    for rows, length in [(1, 4), (2, 13)] if is_free else [(5, 7)]:
        assert_agrees(net, module, batch(rows, length))
    x = one(tuple(x[0].numpy() for x in batch(1, 6)))
    for method in ("deeplift", "lrp"):
        found = gf.explain(net, x, method, output=0)
        assert abs(found.residual) < 1e-4 * (1 + np.abs(numbers(found.scores)).sum())
    gf.to_onnx(net, tmp_path / "net.onnx")
    assert_close(gf.from_onnx(tmp_path / "net.onnx")(x), net(x), 1e-5)


@pytest.mark.parametrize(
    ("name", "is_new"),
    [(name, False) for name in ("text classifier", "language model", "signal", "siamese", "table")]
    + [("encoder with padding", True), ("language model", True)],
)
def test_files_of_both_exporters_as_they_come(name, is_new, tmp_path):
    module, (_, batch, is_free) = made(name), MODULES[name]
    xs, time = batch(3, 7), [2 if name == "signal" else 1] * is_free
    names = [f"x{i}" for i in range(len(xs))]
    if is_new:
        free = {"dynamic_shapes": [dict.fromkeys([0, *time], torch.export.Dim.AUTO)] * len(xs)}
    else:
        free = {"dynamic_axes": {name: [0, *time] for name in names}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, xs, tmp_path / "a.onnx", dynamo=is_new, input_names=names, **free)
    # The older exporter writes the example's length into PyTorch's own attention layer.
    if name == "text classifier":
        net = gf.from_onnx(tmp_path / "a.onnx", shape=[7])
        assert_agrees(net, module, batch(2, 7))
    else:
        assert_agrees(gf.from_onnx(tmp_path / "a.onnx"), module, batch(2, 9))


def test_a_mask_is_held_and_padding_gets_no_score():
    net = gf.from_torch(made("encoder with padding"), with_padding(2, 5))
    x, padding = np.random.default_rng(0).normal(size=(5, 8)), np.arange(5) >= 3
    found = gf.explain(net, {"x": x, "padding": padding})
    assert not found.scores[1].any() and not found.scores[0][3:].any()
    assert_close(found.scores[0][:3], gf.explain(net, (x[:3], padding[:3])).scores[0], 1e-4)
    baseline = x[::-1], np.arange(5) >= 1
    against = gf.explain(net, (x, padding), baseline=baseline, output=0)
    difference = numbers(net(x, padding))[0] - numbers(net(*baseline))[0]
    assert numbers(against.scores).sum() == pytest.approx(difference, abs=1e-4)
    lower, upper = gf.bounds(net, (x - 1e-4, padding), (x + 1e-4, padding))
    assert np.all((lower < net(x, padding)) & (net(x, padding) < upper) & (upper - lower < 1))


def test_time_may_come_first_and_arguments_may_be_named():
    module, (x, padding) = Encoder().train(), with_padding(3, 5)
    net = gf.from_torch(module, {"padding": padding, "x": x.transpose(0, 1)})
    assert module.training and net.inputs == ("padding", "x")
    expected = module.eval()(x.transpose(0, 1), padding).detach().numpy()
    assert_close(net.batch({"x": x.numpy(), "padding": padding.numpy()}), expected, 2e-5)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell = nn.Embedding(9, 3), nn.GRU(3, 4, batch_first=True)
        self.norm, self.other, self.mix = nn.LayerNorm(3), nn.LayerNorm(3), nn.Linear(3, 3)

    def forward(self, left, right):
        steps = (self.mix(self.norm(self.words(side))) for side in (left, right))
        left, right = (self.cell(self.other(x) if i else x)[0][:, -1] for i, x in enumerate(steps))
        return left - right


def test_shared_weights_stay_shared_and_norms_stay_trainable(tmp_path):
    module, xs = Twice().eval(), (torch.randint(9, (2, 5)), torch.randint(9, (2, 5)))
    net = gf.from_torch(module, xs)
    kinds = [node.kind for _, node in nodes(net)]
    assert [kinds.count(kind) for kind in ("embedding", "scale_shift")] == [1, 2]
    gradient = jax.grad(lambda net: net(xs[0][0].numpy(), xs[1][0].numpy()).sum())(net)
    module(*(x[:1] for x in xs)).sum().backward()
    tables = [node.table for _, node in nodes(gradient) if node.kind == "embedding"]
    scales = [node.scale for _, node in nodes(gradient) if node.kind == "scale_shift"]
    assert_close(tables, module.words.weight.grad.numpy(), 1e-4)
    assert_close(scales, [norm.weight.grad.numpy() for norm in (module.norm, module.other)], 1e-4)
    # A GRU has two biases where one will do, but for those of its candidate state.
    assert net.weight_count == sum(each.numel() for each in module.parameters()) - 2 * 4


def test_a_code_outside_its_own_table_is_not_read_as_another():
    net = gf.from_torch(made("table"), MODULES["table"][1](3, 0))
    assert np.isfinite(net([0.0, 0.0], [3, 6, 1])).all()
    assert np.isnan(net([0.0, 0.0], [3, 6, 2])).all()


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        return self.function(*xs)


STORED_WINDOW = torch.ones(64, 64, dtype=torch.bool).tril().triu(-31)


def attend(x, is_seen):
    return (x @ x.transpose(1, 2)).masked_fill(~is_seen, -torch.inf).softmax(-1) @ x


def ahead(x):
    return torch.arange(x.size(1)) - torch.arange(x.size(1))[:, None]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: attend(x, torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril().triu(-31)),
        lambda x: attend(x, STORED_WINDOW[: x.size(1), : x.size(1)]),
        lambda x: attend(x, (ahead(x) <= 0) & (ahead(x) / 32 > -1)),
        lambda x: (x[:, -32:] if x.size(1) > 32 else x).mean(1),
        lambda x: x[:, :32].mean(1),
    ],
)
def test_what_shows_only_in_long_sequences_fixes_the_length(function, monkeypatch):
    monkeypatch.setattr(pytorch, "_MANY_WEIGHTS", 0)  # as if it were too large to try without cause
    assert gf.from_torch(Does(function), torch.randn(2, 8, 4)).dom == gf.Array(8, 4)


def test_a_large_causal_module_needs_no_long_trial(monkeypatch):
    monkeypatch.setattr(pytorch, "_MANY_WEIGHTS", 0)
    monkeypatch.setattr(pytorch, "_lengthen", None)
    module = Does(lambda x: attend(x, ahead(x) <= 0))
    assert_agrees(gf.from_torch(module, torch.randn(2, 8, 4)), module, [torch.randn(1, 70, 4)])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Tanh(), nn.Linear(6, 4))

    def forward(self, x):
        return x + self.inner(x)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Residual(), Residual()])
        self.maps = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.norms = nn.ModuleList([nn.LayerNorm(4), nn.LayerNorm(4)])
        self.shared = nn.Linear(4, 4)

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](self.shared(x)))
        for linear, norm in zip(self.maps, self.norms, strict=True):
            x = norm(linear(x))
        return self.shared(x)


def test_each_module_is_a_place_under_its_own_name():
    module, xs, seen = Nested().eval(), torch.randn(2, 4), {}
    net = gf.from_torch(module, xs)
    assert net.weight_count == sum(each.numel() for each in module.parameters())
    names = ["blocks.0", "blocks.1.inner", "blocks.1.inner.2", "maps.1", "norms.0", "shared"]
    for name in names:
        record = partial(lambda calls, _, __, y: calls.append(y[0]), seen.setdefault(name, []))
        module.get_submodule(name).register_forward_hook(record)
    module(xs)
    inside = gf.inspect(net, xs[0].numpy())
    for name in names:
        assert_close(inside[name].state, [y.detach().numpy() for y in seen[name]], 1e-5)
    assert_close(net.batch({"x": xs.numpy()}), module(xs).detach().numpy(), 1e-5)


def test_a_sequential_of_layers_is_a_chain_of_them():
    net = gf.from_torch(
        nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)), torch.ones(2, 4)
    )
    assert [layer.label for layer in net] == ["dense", "relu", "dense"]


def test_a_graph_of_several_blocks_may_be_run_block_by_block(monkeypatch):
    monkeypatch.setattr(large, "_LARGE", 50)
    monkeypatch.setattr(large, "_LONG", 20)
    module, (_, batch, _) = made("encoder with padding"), MODULES["encoder with padding"]
    net = gf.from_torch(module, batch(3, 7))
    assert large.is_run_in_steps(net)
    assert_agrees(net, module, batch(2, 9))


@pytest.mark.parametrize("pooled", [lambda x: x.sum(1) / x.size(1), lambda x: x / x.size(1)])
def test_tokens_of_another_length_than_the_only_one_give_nan(pooled):
    module, tokens = nn.Sequential(nn.Embedding(9, 3), Does(pooled)), torch.randint(9, (2, 6))
    assert_agrees(net := gf.from_torch(module, tokens), module, [tokens])
    assert np.isnan(net([1] * 5)).all() and np.isnan(net([1] * 30)).all()
    assert abs(gf.explain(net, [1] * 6).residual) < 1e-5


def test_an_output_may_be_hidden():
    hide = Does(lambda x, allowed: x.masked_fill(~allowed, -torch.inf))
    net = gf.from_torch(hide, (torch.randn(2, 3), torch.tensor([[1, 0, 1], [0, 1, 1]]).bool()))
    assert np.asarray(gf.softmax().init(gf.Array(3))(net([1, 5, 1], [1, 0, 1])))[1] == 0


class Chooses(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Centres(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (Chooses(), torch.ones(2, 3), "PyTorch cannot export"),
        (Centres(), torch.arange(6.0).reshape(2, 3), "mixes the examples"),
        (nn.Linear(2, 2), torch.ones(2, 3), "does not run on this example"),
        (nn.Linear(2, 2), (3,), "must hold a tensor"),
        (nn.Linear(4, 2), torch.ones(4), "must be a batch"),
        (Does(lambda x: x.numpy()), torch.ones(2, 3), "gives no tensor"),
        (torch.relu, torch.ones(2, 3), "must be a torch.nn.Module"),
    ],
)
def test_what_is_no_network_is_refused(module, example, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.from_torch(module, example)


def test_attention_of_a_fixed_size_holds_no_indices_for_each_pair():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    module = nn.Sequential(layer, nn.Flatten(), nn.Linear(40 * 16, 1))
    net = gf.from_torch(module, torch.randn(2, 40, 16))
    indices = [node.positions.array.size for _, node in nodes(net) if node.kind == "take"]
    assert net.dom == gf.Array(40, 16) and max(indices) <= 40 * 16
