"""Pretrained models beside transformers, timm and Captum. It downloads them, about 2.5 GB.

    python benchmarks/pretrained.py DATA [PART ...]

The parts are agreement, speed, resnet18, explanations, memory and sst.
DATA holds `sst/`. This needs transformers and Captum; timm, for its one model, is optional.
"""

import argparse
import importlib.util
import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from accuracy import sentences

import glassfold as gf

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
MINI, MINI_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
PICTURES = ["timm/resnet18.a1_in1k", "microsoft/resnet-50", "google/vit-base-patch16-224"]
LENGTHS = (1, 2, 7, 64, 129, 512)
GLASSFOLD = [sys.executable, "-m", "glassfold"]
RANDOM = np.random.default_rng(0)


def peer_of(name):
    import transformers

    if name.startswith("timm/"):
        import timm

        return timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    kind = {SENTIMENT: "ForSequenceClassification"} | dict.fromkeys(
        PICTURES, "ForImageClassification"
    )
    load = getattr(transformers, "AutoModel" + kind.get(name, "")).from_pretrained
    return load(MINI if name == MINI_ONNX else name).eval()


def run(peer, x):
    import torch

    with torch.inference_mode():
        y = peer(torch.tensor(np.moveaxis(x, -1, 0) if x.ndim == 3 else x)[None])
    return (y if torch.is_tensor(y) else y[0])[0].numpy()


def relative_residual(found):
    return np.max(np.abs(found.residual) / np.abs(found.output - found.baseline_output))


def photographs(model):
    """scikit-learn's two, as the model cuts them."""
    from sklearn.datasets import load_sample_images

    from glassfold.data.readers.images import read_pictures

    return model._task.framing.of(read_pictures(load_sample_images().images)[0]) / np.float32(255)


def available(names):
    return [n for n in names if not n.startswith("timm/") or importlib.util.find_spec("timm")]


def agreement(texts, _):
    for name in [SENTIMENT, MINI, MINI_ONNX, BERT, ROBERTA]:
        model, peer = gf.import_model(f"hf:{name}"), peer_of(name)
        net = model.net if name == SENTIMENT else model.net["encoder"]
        tokens = np.concatenate(model._task.pieces.encode(texts)[0]).astype(np.int64)
        xs = [tokens[:length] for length in LENGTHS]
        expected = [run(peer, x) for x in xs]
        alone, batched = [net(x) for x in xs], net.batch(xs)
        gaps = (
            max(np.abs(a - b).max() for a, b in zip(ys, expected, strict=True))
            for ys in (alone, batched)
        )
        residual = max(relative_residual(model.explain(texts, row=row)) for row in range(1, 9))
        yield name, dict(zip(["alone", "in a batch"], gaps, strict=True)) | {"residual": residual}
        exact, longest = run(peer.double(), xs[-1]), {"PyTorch": expected[-1], "ours": alone[-1]}
        gaps = {side: np.abs(np.asarray(y) - exact).max() for side, y in longest.items()}
        yield f"{name} from PyTorch's float64, at {LENGTHS[-1]} tokens", gaps
    for name in available(PICTURES):
        model, peer = gf.import_model(f"hf:{name}"), peer_of(name)
        xs = photographs(model)
        expected = np.array([run(peer, np.asarray(model.net[0](x))) for x in xs])
        residual = max(relative_residual(model.explain(xs, row=row)) for row in (1, 2))
        alone, batched = (
            np.abs(ys - expected).max() for ys in ([*map(model.net, xs)], model.net.batch(xs))
        )
        yield name, {"alone": alone, "in a batch": batched, "residual": residual}


def best_of(*calls, rounds=7):
    """Taken in turn, so that a busy moment falls on each alike."""
    seconds = np.zeros((rounds + 1, len(calls)))
    for place in np.ndindex(seconds.shape):
        start = time.perf_counter()
        np.asarray(calls[place[1]]())
        seconds[place] = time.perf_counter() - start
        time.sleep(0.3)  # each library's idle threads spin for a while
    return seconds[1:].min(0)


def speed(*_):
    for name in [BERT, *available(PICTURES)]:
        model, peer = gf.import_model(f"hf:{name}"), peer_of(name)
        net = model.net["encoder"] if name == BERT else model.net[1:]
        lengths = (12, 33, 130, 512) if name == BERT else ()
        xs = [RANDOM.integers(1000, 9000, n) for n in lengths] or [photographs(model)[0]]
        for x in xs:
            ours, theirs = best_of(lambda: net(x), lambda: run(peer, x))  # noqa: B023
            yield f"{name} {x.shape}", {"seconds": ours, "over PyTorch": ours / theirs}


def resnet18(_, scratch):
    """ResNet-18's shapes with random weights, as transformers builds them. This needs no timm."""
    import transformers

    shape = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    config = transformers.ResNetConfig(**shape, num_labels=1000)
    peer, scratch = transformers.ResNetForImageClassification(config).eval(), scratch / "resnet"
    peer.save_pretrained(scratch)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 224}).save_pretrained(scratch)
    net, x = gf.import_model(scratch).net[1:], RANDOM.random((224, 224, 3), np.float32)
    np.testing.assert_allclose(net(x), run(peer, x), atol=1e-3)
    ours, theirs = best_of(lambda: net(x), lambda: run(peer, x), rounds=25)
    yield "ResNet-18", {"seconds": ours, "over PyTorch": ours / theirs}


def deletion(peer, x, scores, blank):
    """The mean log-odds of the predicted class as the tokens go, the highest scores first. The
    tokenizer's own marks stay."""
    import torch

    order = 1 + np.argsort(-scores[1:-1], kind="stable")
    xs = np.tile(x, (11, 1))
    for row, share in enumerate(np.linspace(0, 1, 11)):
        xs[row, order[: round(share * len(order))]] = blank
    with torch.inference_mode():
        logits = peer(torch.tensor(xs)).logits.numpy()
    odds = (logits[:, 1] - logits[:, 0]) * np.sign(logits[0, 1] - logits[0, 0])
    return np.mean(odds[0] - odds), np.mean(1 / (1 + np.exp(-odds[0])) - 1 / (1 + np.exp(-odds)))


def explanations(texts, _):
    """Each with its usual baseline: for Captum that is [PAD], which deleting also puts in."""
    import torch
    from captum.attr import LayerIntegratedGradients

    from glassfold.review.explainer import Explainer

    model, peer = gf.import_model(f"hf:{SENTIMENT}"), peer_of(SENTIMENT)
    xs = [x.astype(np.int64) for x in model._task.pieces.encode(texts)[0]]

    def odds(tokens, sign):
        logits = peer(tokens).logits
        return sign * (logits[:, 1] - logits[:, 0])

    def theirs(x):
        tokens = torch.tensor(x)[None]
        baseline = torch.cat([tokens[:, :1], 0 * tokens[:, 1:-1], tokens[:, -1:]], 1)
        with torch.no_grad():
            sign = odds(tokens, 1).sign().item()
        method = LayerIntegratedGradients(odds, peer.distilbert.embeddings.word_embeddings)
        return (
            method.attribute(tokens, baseline, additional_forward_args=sign, n_steps=32)
            .sum(-1)[0]
            .numpy()
        )

    def ours():
        """A word's score is shared among its tokens."""
        rows = sorted(
            Explainer(model._parts.subject(texts))._rows(np.arange(len(texts))), key=lambda r: r[0]
        )
        owners = [model._task.pieces.words(text)[1] for text in texts]
        pairs = zip(rows, owners, strict=True)
        return [np.append(row.scores, 0)[own] / np.bincount(own + 1)[own + 1] for row, own in pairs]

    def one_by_one():
        return [model.explain([text], row=1) for text in texts]

    def timed(explain):
        start = time.perf_counter()
        return explain(), time.perf_counter() - start

    (captum, slow), (scores, quick) = timed(lambda: [*map(theirs, xs)]), timed(ours)
    for name, found in [("Captum", captum), ("glassfold", scores)]:
        drops = np.mean([deletion(peer, x, own, 0) for x, own in zip(xs, found, strict=True)], 0)
        yield f"deletion, {name}", {"fall in log-odds": drops[0], "in probability": drops[1]}
    times = {"together, with compiling": quick, "together, warm": timed(ours)[1]}
    times |= {f"one by one, {how}": timed(one_by_one)[1] for how in ("with compiling", "warm")}
    for name, seconds in times.items():
        yield name, {"seconds": seconds, "Captum's over ours": slow / seconds}


def command(*words):
    start = time.perf_counter()
    done = subprocess.run(
        [*GLASSFOLD, *map(str, words)], check=True, capture_output=True, text=True
    )
    return done.stdout, time.perf_counter() - start


def memory(texts, scratch):
    """Whole commands, with no compiled program in the cache. The peak is read inside each."""
    pd.DataFrame({"text": [texts[0], " ".join(texts)]}).to_csv(
        data := scratch / "t.csv", index=False
    )
    measured = (
        "import atexit, os, resource, sys; os.environ['GLASSFOLD_CACHE'] = 'off';"
        "atexit.register(lambda: print(resource.getrusage(0).ru_maxrss));"
        "from glassfold.cli import main; main()"
    )
    for name, row in [(SENTIMENT, 1), (BERT, 2)]:
        command("import", f"hf:{name}", "--out", model := scratch / "model.gf")
        words, start = ["explain", str(model), str(data), "--row", str(row)], time.perf_counter()
        said = subprocess.check_output([sys.executable, "-c", measured, *words], text=True)
        yield (
            f"{name}, row {row}",
            {"seconds": time.perf_counter() - start, "GB": int(said.split()[-1]) / 1e6},
        )


def sst(_, scratch):
    parts = ["--test", scratch / "test.csv", "--validation", scratch / "dev.csv"]
    columns = ["--text", "sentence", "--target", "sentiment", "--out", scratch / "sst.gf", "--json"]
    said, seconds = command(
        "train", scratch / "train.csv", *parts, *columns, "--net", f"hf:{ROBERTA}"
    )
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    yield (
        ROBERTA,
        {"accuracy": json.loads(said)["metrics"]["accuracy"], "seconds": seconds, "GB": peak},
    )


def main():
    parts = {
        part.__name__: part for part in (memory, sst, agreement, speed, resnet18, explanations)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--sentences", type=int, default=200)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        files = {
            n: sentences(options.data / "sst" / f"{n}.txt", Path(folder))
            for n in ("train", "dev", "test")
        }
        texts = list(pd.read_csv(files["dev"]).sentence.sample(options.sentences, random_state=0))
        for part in options.parts or parts:
            for name, figures in parts[part](texts, Path(folder)):
                print(
                    f"{part}: {name}:",
                    ", ".join(f"{k} {v:.3g}" for k, v in figures.items()),
                    flush=True,
                )


if __name__ == "__main__":
    main()
