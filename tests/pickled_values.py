"""Architectures and other public values, as each release pickles them.

`python tests/pickled_values.py FOLDER` writes the pickles. It calls only public names, so it
also runs on the source of an earlier release.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import glassfold as gf

PYTHON = "python{}{}".format(*sys.version_info)
MODELS = ["table-vary", "forecast-years", "image-radius", "text-ordered"]


def architectures():
    """Return every public layer, each with an input type that it accepts."""
    vector, image, token = gf.Array(4), gf.Array(8, 8, 2), gf.Token(5)
    sequence, tree, pair = gf.Seq(vector), gf.Tree(vector), (vector, vector)
    twice, step = gf.dense(4), gf.graph(lambda s: (s, s))
    layers = {
        "dense": (gf.dense(2, "relu", mask=np.eye(2, 4)) >> gf.dense(2, gf.tanh), vector),
        "joined": (gf.dense(2), pair),
        "regularised": (gf.batch_norm() >> gf.dropout(0.1) >> gf.residual(gf.dense(4)), vector),
        "activations": (gf.relu >> gf.sigmoid >> gf.activation("exp") >> gf.softmax(), vector),
        "lanes": (gf.named("left", gf.dense(2)) @ gf.identity() >> gf.concat, pair),
        "graph": (gf.graph(lambda x: twice(twice(x)) * x), vector),
        "network": (gf.layer(np.ones((2, 5)), "tanh") >> gf.dense(1), vector),
        "maxout": (gf.maxout(2), vector),
        "embedding": (gf.embedding(2), token),
        "one_hot": (gf.one_hot(), token),
        "conv": (gf.conv(2, 3, "relu", padding="same") >> gf.max_pool(2) >> gf.avg_pool(2), image),
        "separable": (gf.depthwise_conv(3) >> gf.separable_conv(2, 3) >> gf.flatten(), image),
        "windows": (gf.windows(2), sequence),
        "lenet5": (gf.lenet5(), gf.Array(28, 28, 1)),
        "over_time": (gf.conv(2, 2, padding="same") >> gf.reduce("max"), sequence),
        "reshape": (gf.reshape(2, 2) >> gf.as_sequence() >> gf.reduce("mean"), vector),
        "map": (gf.map(gf.dense(2)) >> gf.reduce("sum"), sequence),
        "zip": (gf.zip, (sequence, sequence)),
        "fold": (gf.fold(gf.lstm(2)), sequence),
        "scan": (gf.scan(gf.rnn(4)), (vector, sequence)),
        "map_accum": (gf.map_accum(gf.rnn(4)), sequence),
        "bidirectional": (gf.bidirectional(gf.rnn(2), gf.gru(2)), sequence),
        "unfold": (gf.unfold(step, 3), vector),
        "tree_fold": (gf.tree_fold(*gf.tree_lstm(2), every_node=True) >> gf.root, tree),
        "recursive": (gf.tree_fold(*gf.recursive(4)), tree),
        "attention": (gf.attention(2), (vector, sequence)),
        "dot_attention": (gf.dot_attention(), (vector, sequence)),
        "bahdanau": (gf.bahdanau(2, embedding=2), (gf.Seq(token), gf.Seq(token))),
    }
    if hasattr(gf, "transformer"):  # the first release has none of these
        layers["transformer"] = gf.transformer(1, heads=2), sequence
        layers["self_attention"] = gf.self_attention(2) >> gf.map(gf.layer_norm()), sequence
        layers["frozen"] = gf.frozen(gf.dense(2)), vector
    return layers


def other_values():
    """Return the public values that are neither networks, models nor architectures."""
    net = gf.layer([[2.0, 1.0], [-1.0, 0.5]], "tanh")
    return {
        "types": (gf.Array(2), gf.Seq(gf.Token(3)), gf.Tree(gf.Array())),
        "padded": gf.Padded(np.ones((2, 3)), np.array([3, 1])),
        "tree": gf.tree([1.0, [2.0, 3.0]]),
        "loss": net << (gf.squared_error([1.0, 0.0]) + 2 * gf.cross_entropy(1)),
        "dist": gf.Dist({"a": 0.25, "b": 0.75}),
        "error": gf.GlassfoldError("a reason"),
        "function": gf.dense,
    }


def write(folder):
    """Write the pickles that `folder` lacks. An architecture's holds bytecode, for one Python."""
    folder.mkdir(parents=True, exist_ok=True)
    pickles = {f"architectures-{PYTHON}": architectures(), "values": other_values()}
    options = Path(__file__).parent / "released" / "format-1" / "options"
    for name in MODELS:
        pickles[name] = gf.Model.load(options / f"{name}.gf")
    for name, value in pickles.items():
        if not (path := folder / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
