"""Properties of two ACAS Xu networks, modelled on the competition's isomorphic and monotonic ones.

python benchmarks/two_networks.py DATA_FOLDER [--every N] [--noise SHARE] [--timeout SECONDS]

Each network is compared with a copy whose weights are moved at random, and with a second run of
itself at a shorter range. Each counterexample is checked in onnxruntime.
"""

import argparse
import collections
import gzip
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from glassfold.formats.onnx.runtime import runner
from glassfold.review.competition import prove_file

FAR = [0.6, -0.5, -0.5, 0.45, -0.5], [0.679857769, 0.5, 0.5, 0.5, -0.45]
AHEAD = [-0.16247807, -0.25, 0.25, 0.227272727, 0.25], [0.667245963, 0, 0.5, 0.227272727, 0.25]
TOLERANCE = 0.05


def property_text(link, box, assertions):
    text = "(vnnlib-version <2.0>)"
    for name, its in ("f", ""), ("g", f"({link} f)"):
        text += f"(declare-network {name} {its} (declare-input X_{name} real [5])"
        text += f" (declare-output Y_{name} real [5]))"
    for i, (low, high) in enumerate(zip(*box, strict=True)):
        text += f"(assert (and (>= X_f[{i}] {low}) (<= X_f[{i}] {high})))"
    return text + "".join(f"(assert {each})" for each in assertions)


SAME = [f"(== X_f[{i}] X_g[{i}])" for i in range(5)]
APART = " ".join(
    f"(> Y_{a}[{i}] (+ Y_{b}[{i}] {TOLERANCE}))" for i in range(5) for a, b in ("fg", "gf")
)
NEARER = f"(and (>= X_f[0] X_g[0]) (>= X_g[0] {AHEAD[0][0]}))"
# For each kind: the property, and whether the two runs' outputs are unsafe.
KINDS = {
    "isomorphic": (
        property_text("isomorphic-to", FAR, [*SAME, f"(or {APART})"]),
        lambda f, g: abs(f.astype(float) - g).max() > TOLERANCE,
    ),
    "monotonic": (
        property_text("equal-to", AHEAD, [NEARER, *SAME[1:], "(< Y_f[3] Y_g[3])"]),
        lambda f, g: f[3] < g[3],
    ),
}


def perturbed(model, share, random):
    other = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in other.graph.initializer:
        if (weights := onnx.numpy_helper.to_array(tensor)).dtype == np.float32:
            moved = weights * random.uniform(1 - share, 1 + share, weights.shape)
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(moved), tensor.name))
    return other


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--every", type=int, default=1, help="every Nth of the 45 networks")
    parser.add_argument("--noise", type=float, default=0.01, help="as a share of each weight")
    parser.add_argument("--timeout", type=float, default=100)
    asked, counts = parser.parse_args(), collections.Counter()
    for path in sorted((asked.data / "vnncomp" / "acasxu").glob("*.onnx.gz"))[:: asked.every]:
        model = onnx.load_from_string(gzip.decompress(path.read_bytes()))
        other = perturbed(model, asked.noise, np.random.default_rng(0))
        for kind, (text, is_unsafe) in KINDS.items():
            second = other if kind == "isomorphic" else model
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(second, file := Path(folder, "g.onnx"))
                (stated := Path(folder, "p.vnnlib")).write_text(text)
                others = {"g": file} if second is other else {}
                started = time.perf_counter()
                proofs = prove_file(path, stated, asked.timeout, 0, networks=others)
            word = proofs.to_dict()["result"]
            if (x := proofs.counterexample) is not None:
                word += "" if is_unsafe(runner(model)(x[:5]), runner(second)(x[5:])) else " WRONG"
            counts[kind, word] += 1
            print(kind, path.name, word, f"{time.perf_counter() - started:.2f} s", flush=True)
    print(*(f"{kind}: {count} {word}" for (kind, word), count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
