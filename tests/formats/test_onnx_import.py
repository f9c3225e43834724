"""Models from elsewhere become ordinary terms, and what cannot is refused."""

import gzip
import json
import warnings

import numpy as np
import onnx
import onnx.parser
import pytest
from terms import assert_close, numbers

import glassfold as gf
from glassfold.core.recursion import nodes
from glassfold.formats.onnx.exporting import trial
from glassfold.model.bare import open_model

RANDOM = np.random.default_rng(0)


def pytorch_models(torch):
    """By name: a model, and the shape of one example."""
    nn = torch.nn

    class Wired(nn.Module):
        def __init__(self, wiring, *parts):
            super().__init__()
            self.wiring, self.parts = wiring, nn.ModuleList(parts)

        def forward(self, x):
            return self.wiring(x, *self.parts)

    def recurrent(kind, inputs, **options):
        return kind(inputs, 5, batch_first=True, **options)

    def block(x, first, norm, second, head):
        x = torch.relu(x + second(torch.relu(norm(first(x)))))
        return head(nn.functional.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))

    def both_ends(x, gru, head):
        ys, h = gru(x)
        return head(torch.cat([h[-2], h[-1], ys.mean(1)], 1))

    def attending(x, rnn, score, head):
        ys, _ = rnn(x)
        return head((torch.softmax(score(ys), 1) * ys).sum(1))

    def text_cnn(x, embed, conv, head):
        return head(torch.relu(conv(embed(x).transpose(1, 2))).amax(2))

    mlp = nn.Linear(6, 8), nn.GELU(), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 3), nn.Softmax(1)
    cnn = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten()
    square = [nn.Conv2d(3, 3, 3, padding=1) for _ in range(2)]
    return {
        "mlp": (nn.Sequential(*mlp), (6,)),
        "cnn": (nn.Sequential(*cnn, nn.Linear(24, 3)), (2, 8, 6)),
        "residual": (
            Wired(block, square[0], nn.BatchNorm2d(3), square[1], nn.Linear(3, 2)),
            (3, 5, 5),
        ),
        "lstm": (
            Wired(
                lambda x, a, b: b(a(x)[0][:, -1]),
                recurrent(nn.LSTM, 3, num_layers=2),
                nn.Linear(5, 2),
            ),
            (6, 3),
        ),
        "gru": (
            Wired(both_ends, recurrent(nn.GRU, 3, bidirectional=True), nn.Linear(20, 2)),
            (6, 3),
        ),
        "embedding": (
            Wired(
                lambda x, e, a, b: b(a(e(x))[1][0][-1]),
                nn.Embedding(9, 4),
                recurrent(nn.LSTM, 4),
                nn.Linear(5, 2),
            ),
            (6,),
        ),
        "attention": (
            Wired(attending, recurrent(nn.RNN, 3), nn.Linear(5, 1), nn.Linear(5, 2)),
            (6, 3),
        ),
        "text-cnn": (
            Wired(text_cnn, nn.Embedding(9, 4), nn.Conv1d(4, 5, 3, padding=1), nn.Linear(5, 2)),
            (6,),
        ),
    }


def check_deeplift(net, x):
    e = gf.explain(net, x)
    gap = numbers(net(x))[e.index] - e.baseline_output
    assert numbers(e.scores).sum() == pytest.approx(
        gap, abs=1e-5 * (1 + np.abs(numbers(e.scores)).sum())
    )


NAMES = ["mlp", "cnn", "residual", "lstm", "gru", "embedding", "attention", "text-cnn"]


@pytest.mark.parametrize("way", ["script", "script, free", "dynamo"])
@pytest.mark.parametrize("name", NAMES)
def test_a_pytorch_model_as_it_stands(torch, tmp_path, name, way):
    torch.manual_seed(0)
    model, shape = pytorch_models(torch)[name]
    has_tokens, has_time = name in ("embedding", "text-cnn"), shape[0] == 6 and name != "mlp"

    def batch(*shape):
        return torch.randint(9, shape) if has_tokens else torch.randn(shape)

    model(batch(8, *shape))  # moves the batch norms' statistics
    options = {"dynamo": way == "dynamo", "input_names": ["x"], "verbose": False}
    if "free" in way:
        options["dynamic_axes"] = {"x": {0: "batch", **({1: "time"} if has_time else {})}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model.eval(), (batch(2, *shape),), tmp_path / "net.onnx", **options)
    net = gf.from_onnx(tmp_path / "net.onnx")
    xs = batch(3, *((13, *shape[1:]) if "free" in way and has_time else shape))
    assert_close(net.batch(xs.numpy()), model(xs).detach().numpy(), 1e-5)
    check_deeplift(net, xs[0].numpy())
    if name in ("lstm", "gru"):
        assert name in {node.label for _, node in nodes(net)}


def test_the_public_networks(shared, onnxruntime):
    paths = [*shared.glob("data/*/*.onnx"), shared / "cases" / "delhi_lstm.onnx"]
    assert len(paths) == 6
    for path in paths:
        net = gf.from_onnx(path)
        xs = trial.made_up(net.dom, RANDOM, (1,))
        assert_close(net.batch(xs), trial.run(path.read_bytes(), xs), 1e-5)
        check_deeplift(net, getattr(xs, "values", xs)[0])
    days = json.loads(path.with_suffix(".json").read_text())["input"]
    assert net(days).item() == pytest.approx(32.193, abs=1e-3)


def test_the_competitions_networks(shared, onnxruntime):
    paths = sorted(shared.glob("data/vnncomp/*/*.onnx.gz"))
    assert len(paths) == 56
    for path in paths:
        net = open_model(path).net
        xs = trial.made_up(net.dom, RANDOM, (1,))
        expected = trial.run(gzip.decompress(path.read_bytes()), xs)
        assert_close(net.batch(xs), expected, 1e-4)


def written(folder, text, opset=18):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> g {text}')
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


AFFINE = """(float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {2, -1}, float[1] b = {5}>
    { z = MatMul(x, w)  y = Add(z, b) }"""


def test_an_import_is_trained_further_saved_and_drawn(tmp_path):
    net = gf.from_onnx(written(tmp_path, AFFINE))
    assert net.transition.tolist() == [[2, -1, 5]] and "dense" in gf.draw(net).svg
    trained = gf.fit(net, [[1.0, 1.0]], [0.0], loss="mse").net
    gf.save(trained, tmp_path / "net.gf")
    assert np.all(gf.load(tmp_path / "net.gf").transition < net.transition)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "(float[N,1,9] x) => (float y) <float[1,1,2] w = {1, 2}>"
            "{ a = Tan(x) b = Conv<dilations=[0]>(a, w) c = Cosh(b) y = Relu<odd=1>(c) }",
            r"Conv with dilations=\[0\]; Cosh; Relu with odd; Tan",
        ),
        ("(float[N,3] x) => (float y) { y = Softmax<axis=0>(x) }", "mixes the examples"),
        ("(float[2,2] x) => (float y) <float[2,1] c = {1, 2}> { y = Add(x, c) }", "examples"),
        (
            "(float[N,T,1] x) => (float y) <int64 i = {10}> { y = Gather<axis=1>(x, i) }",
            "mixes the steps",
        ),
        (
            "(float[N,T] x) => (float y) <int64[1] a = {0}, int64[1] b = {50}, int64[1] c = {1}>"
            "{ y = Slice(x, a, b, c) }",
            "cuts a sequence",
        ),
        (
            "(float[N,T] x) => (float y) { n = Size(x) f = Cast<to=1>(n) y = Div(x, f) }",
            "depends on the size",
        ),
        ("(float[N,1] x) => (float y) { r = RandomNormal<shape=[1]>() y = Add(x, r) }", "Random"),
        ("(float[N,1,H,W] x) => (float y) { y = Relu(x) }", "shape of one example"),
    ],
)
def test_what_would_be_wrong_is_refused(tmp_path, text, message):
    with pytest.raises(gf.GlassfoldError, match=message):
        gf.from_onnx(written(tmp_path, text))


MOST = float(np.finfo("float32").max)


@pytest.mark.parametrize(
    ("constants", "node", "opset", "lower", "upper"),
    [
        (f"<float a = {{{-MOST}}}, float b = {{{MOST}}}>", "Clip(x, a, b)", 18, [-1, -3], [1, 2]),
        ("<float a = {-3.402823e38}, float b = {1e38}>", "Clip(x, a, b)", 18, [-1, -3], [1, 2]),
        ("", f"Clip<min=0.0, max={MOST}>(x)", 9, [0, 0], [1, 2]),
        (f"<float[2] a = {{{-MOST}, 0}}>", "Max(x, a)", 18, [-1, 0], [1, 2]),
        ("<float[2] a = {inf, 0.5}>", "Min(a, x)", 18, [-1, -3], [1, 0.5]),
    ],
)
def test_the_largest_floats_as_limits_leave_bounds_tight(
    tmp_path, constants, node, opset, lower, upper
):
    text = f"(float[N, 2] x) => (float[N, 2] y) {constants} {{ y = {node} }}"
    net = gf.from_onnx(written(tmp_path, text, opset))
    assert net.batch([[-1.0, -3], [1, 2]]).tolist() == [lower, upper]
    assert_close(gf.bounds(net, [-1.0, -3], [1.0, 2]), (lower, upper), 1e-5)


def test_a_limit_just_short_of_the_largest_float_still_limits(tmp_path):
    text = "(float[N, 1] x) => (float[N, 1] y) <float a = {1e38}> { y = Min(x, a) }"
    assert gf.from_onnx(written(tmp_path, text))([3e38]) == np.float32(1e38)


@pytest.mark.parametrize(
    ("shape", "body", "most"),
    [
        ("[2]", "<float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }", 4),
        ("[2]", "<float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(w, x) }", 3),
        ("[2]", "<float[2] w = {3, 4}> { y = Mul(x, w) }", 3),
        ("[2]", "{ y = Relu(x) }", 1),
        ("[2, 1]", "<float[2, 2] w = {1, 2, 3, 4}> { y = Gemm(w, x) }", 3),
        ("[1, 2]", "<float[2, 2] w = {1, 2, 3, 4}> { y = Gemm(x, w) }", 4),
    ],
)
def test_the_commands_verify_a_network_with_or_without_a_batch_axis(tmp_path, shape, body, most):
    model = open_model(written(tmp_path, f"(float{shape} x) => (float y) {body}"))
    given = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
    given += "(assert (and (>= X_0 0) (<= X_0 1) (>= X_1 0) (<= X_1 1)))"
    for limit, verdict in [(most + 0.1, "proved"), (most - 0.1, "refuted")]:
        (tmp_path / "p.vnnlib").write_text(f"{given} (assert (>= Y_0 {limit}))")
        assert model.verify(tmp_path / "p.vnnlib").verdict == verdict


PRODUCT = "<float[2, 2] w = {1, 2, 3, 4}> { h = MatMul(a, w) y = Add(h, b) z = Sin(b) }"
FLATTENED = """<int64[1] s = {2}, float[2, 2] w = {1, 2, 3, 4}>
    { h = Reshape(a, s) y = MatMul(h, w) z = Cos(b) }"""


@pytest.mark.parametrize(
    ("a", "b", "body", "shapes"),
    [
        ("[1, 2]", "[1, 2]", PRODUCT, [(2,), (2,)]),
        ("[N, 2]", "[N, 1]", PRODUCT, [(2,), (1,)]),
        ("[2]", "[2]", "{ y = Mul(a, b) z = Sub(a, b) }", [(2,), (2,)]),
        ("[1, 2]", "[2]", PRODUCT, [(1, 2), (2,)]),
        ("[2, 2]", "[2]", PRODUCT, [(2, 2), (2,)]),
        ("[3, 2]", "[4, 1, 2]", PRODUCT, [(3, 2), (4, 1, 2)]),
        ("[N, 2]", "[2]", PRODUCT, [(1, 2), (2,)]),
        ("[N, 2]", "", PRODUCT, [(1, 2), ()]),
        ("[N, 2]", "[N, 3]", FLATTENED, [(2,), (3,)]),
    ],
)
def test_the_commands_open_several_inputs_of_any_ranks(tmp_path, onnxruntime, a, b, body, shapes):
    path = written(tmp_path, f"(float{a} a, float{b} b) => (float[] y, float[] z) {body}")
    net = open_model(path).net
    assert [part.shape for part in net.dom] == shapes
    xs = [RANDOM.normal(size=shape) for shape in shapes]
    declared = [json.loads(text.replace("N", "1") or "[]") for text in (a, b)]
    assert_close(net(*xs), trial.run(path.read_bytes(), [*map(np.reshape, xs, declared)]), 1e-5)


def test_the_commands_refuse_a_free_batch_that_is_mixed(tmp_path):
    with pytest.raises(gf.GlassfoldError, match="mixes the examples"):
        open_model(written(tmp_path, "(float[N, 3] x) => (float y) { y = Softmax<axis=0>(x) }"))


def test_a_vector_whose_entries_are_combined_is_one_example(tmp_path):
    text = "(float[2] x) => (float[2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
    assert gf.from_onnx(written(tmp_path, text))([1.0, 10]).tolist() == [31, 42]


def test_a_truncated_or_foreign_file_gets_one_message(tmp_path):
    whole = written(tmp_path, AFFINE).read_bytes()
    for content in [*(whole[:cut] for cut in range(len(whole))), b"a,b\n1,2\n", b"PK\x03\x04"]:
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(gf.GlassfoldError, match="is not an ONNX file"):
            gf.from_onnx(tmp_path / "bad.onnx")


def test_a_gzipped_file_is_read_within_the_limits(tmp_path, monkeypatch):
    path, zipped = tmp_path / "net.ONNX.gz", gzip.compress(written(tmp_path, AFFINE).read_bytes())
    path.write_bytes(zipped)
    assert gf.from_onnx(path).transition.tolist() == [[2, -1, 5]]
    assert open_model(path).net == gf.from_onnx(path)
    path.write_bytes(zipped[:-9])
    with pytest.raises(gf.GlassfoldError, match="damaged gzip"):
        gf.from_onnx(path)
    monkeypatch.setattr("glassfold.limits.GZIP_GRACE", 0)
    path.write_bytes(gzip.compress(bytes(2**22)))
    with pytest.raises(gf.GlassfoldError, match="unzips to over"):
        gf.from_onnx(path)


def test_external_weights_are_read_only_from_the_models_folder(tmp_path):
    model, folder = onnx.load(written(tmp_path, AFFINE)), tmp_path / "own"
    folder.mkdir()
    np.array([7, 8], "<f4").tofile(tmp_path / "outside.bin")
    np.array([3, 4], "<f4").tofile(folder / "inside.bin")
    (folder / "link.bin").symlink_to(tmp_path / "outside.bin")
    weights = model.graph.initializer[0]
    weights.ClearField("float_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    entry = weights.external_data.add(key="location")

    def imported(location):
        entry.value = str(location)
        (folder / "net.onnx").write_bytes(model.SerializeToString())
        return gf.from_onnx(folder / "net.onnx")

    assert imported("inside.bin").transition.tolist() == [[3, 4, 5]]
    for location in ("../outside.bin", tmp_path / "outside.bin", "link.bin"):
        with pytest.raises(gf.GlassfoldError, match="outside its own folder"):
            imported(location)
    with pytest.raises(gf.GlassfoldError, match="Put that file beside it"):
        imported("absent.bin")


def test_a_hubs_cache_of_links_is_read_but_no_link_that_leaves_it(tmp_path):
    repository = tmp_path / "hub" / "models--a--b"
    snapshot, shared = repository / "snapshots" / "main" / "onnx", tmp_path / "hub" / "blobs" / "ab"
    for folder in (snapshot, shared, repository / "blobs"):
        folder.mkdir(parents=True)
    model = onnx.load(written(tmp_path, AFFINE))
    weights = model.graph.initializer[0]
    weights.ClearField("float_data")
    weights.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "model.onnx_data", "offset": "4", "length": "8"}.items():
        weights.external_data.add(key=key, value=value)
    (repository / "blobs" / "1").write_bytes(model.SerializeToString())
    (snapshot / "model.onnx").symlink_to("../../../blobs/1")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/2")
    blob = repository / "blobs" / "2"

    def imported(file):
        blob.unlink(missing_ok=True)
        np.array([0, 3, 4, 0], "<f4").tofile(file)
        if file != blob:
            blob.symlink_to(file)
        return gf.from_onnx(snapshot / "model.onnx")

    for file in (blob, shared / "abcd"):
        assert imported(file).transition.tolist() == [[3, 4, 5]]
    for file in (tmp_path / "private.bin", tmp_path / "hub" / "token"):
        with pytest.raises(gf.GlassfoldError, match="outside its own folder"):
            imported(file)
