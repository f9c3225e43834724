"""The time of `gf.from_torch` on a Hugging Face model, beside PyTorch's own export to ONNX.

    python benchmarks/torch_imports.py [NAME] [--masked] [--rounds N]

Each time is of the first call in a new process, and then of a second call in that process. The
export has its default options, a free length, and writes no file.
"""

import argparse
import json
import logging
import subprocess
import sys
import time

import numpy as np


def calls(side, name, is_masked):
    import torch
    import transformers

    import glassfold as gf

    module = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False).eval()
    tokens = torch.randint(1000, (2, 12), generator=torch.Generator().manual_seed(0))
    example = {"input_ids": tokens}
    if is_masked:
        example["attention_mask"] = torch.ones_like(tokens)
    free = {key: {1: torch.export.Dim.AUTO} for key in example}
    logging.disable(logging.WARNING)
    for _ in range(2):
        start = time.perf_counter(), time.process_time()
        if side == "glassfold":
            gf.from_torch(module, example)
        else:
            torch.onnx.export(module, (), kwargs=example, dynamic_shapes=free, verbose=False)
        yield time.perf_counter() - start[0], time.process_time() - start[1]


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("name", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--masked", action="store_true")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.side:
        print(json.dumps(list(calls(given.side, given.name, given.masked))))
        return
    times = {"PyTorch": [], "glassfold": []}
    for side in [*times] * given.rounds:
        command = [sys.executable, *sys.argv, "--side", side]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        times[side].append(json.loads(printed.splitlines()[-1]))
    theirs, ours = (np.median(each, axis=0) for each in times.values())
    for call, mine, peer in zip(["first", "second"], ours, theirs, strict=True):
        print(
            f"{call} call: {mine[0]:.1f} s against {peer[0]:.1f} s, {mine[0] / peer[0]:.2f} times "
            f"(processor time {mine[1]:.1f} s against {peer[1]:.1f} s)"
        )


if __name__ == "__main__":
    main()
