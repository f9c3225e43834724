"""`explain --inside` against TransformerLens's sweep of patches, and `gf.patch` against hooks.

    python benchmarks/language_patching.py [hooks] [indirect-object] [greater-than] [smollm2]

By default it runs all but smollm2. It needs transformer-lens. `--keep FOLDER` stores the imported
models and the peer's answers, with its seconds, and a later run reads them from there.
"""

import argparse
import functools
import json
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import language_tasks
import numpy as np
import pandas as pd

import glassfold as gf

os.environ.setdefault("TQDM_DISABLE", "1")
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SWEEPS = {  # the model, the task and the number of prompts
    "indirect-object": (GPT2, "indirect-object", 8),
    "greater-than": (GPT2, "greater-than", 4),
    "smollm2": (SMOL, "indirect-object", 2),
}
CONFIRMED = 36  # a quarter of GPT-2's heads
TEXT = "When Mary and John went to the store, John gave a drink to"


def timed(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def kept(path: Path, make: Callable[[], Any]) -> Any:
    if not path.exists():
        path.write_text(json.dumps(make()))
    return json.loads(path.read_text())


@functools.cache
def imported(name: str, folder: Path) -> gf.Model:
    path = folder / f"{name.partition('/')[2]}.gf"
    if not path.exists():
        gf.import_model(f"hf:{name}", plain=name == SMOL).save(path)
    return gf.Model.load(path)


def peer_sweep(name: str, rows: list[dict[str, str]]) -> dict[str, Any]:
    """Patch every head and every MLP in both directions, by TransformerLens's own sweep."""
    import torch
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    torch.set_grad_enabled(False)
    model = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32).eval()
    ids = {
        column: [model.tokenizer.encode(row[column], add_special_tokens=False) for row in rows]
        for column in rows[0]
    }
    last, each = torch.tensor([len(text) - 1 for text in ids["text"]]), torch.arange(len(rows))
    output, against = (torch.tensor(ids[column])[:, 0] for column in ("output", "against"))
    text, baseline = (
        torch.tensor([tokens + [0] * (int(last.max()) + 1 - len(tokens)) for tokens in ids[column]])
        for column in ("text", "baseline")
    )

    def metric(logits: Any) -> Any:
        return (logits[each, last, output] - logits[each, last, against]).mean()

    def whole(old: Any, index: Any, new: Any) -> Any:
        return new

    def both_ways(sweep: Callable[..., Any]) -> list[float]:
        (high, of_text), (low, of_baseline) = map(model.run_with_cache, (text, baseline))
        lost = metric(high) - sweep(model, text, of_baseline, metric)
        restored = sweep(model, baseline, of_text, metric) - metric(low)
        return ((lost + restored) / 2).ravel().tolist()

    mlp_sweep = functools.partial(
        patching.generic_activation_patch,
        patch_setter=whole,
        activation_name="mlp_out",
        index_axis_names=("layer",),
    )
    mlps, _ = timed(lambda: both_ways(mlp_sweep))  # which warms it up
    heads, seconds = timed(lambda: both_ways(patching.get_act_patch_attn_head_out_all_pos))
    return {"heads": heads, "mlps": mlps, "seconds": seconds}


def sweep(part: str, folder: Path) -> None:
    name, task, count = SWEEPS[part]
    rows = language_tasks.rows(task, count, seed=1)  # CONFIRMED was chosen with the seed 0
    peer = kept(folder / f"{part}.json", lambda: peer_sweep(name, rows))
    model, data = imported(name, folder), pd.DataFrame(rows)

    def explain(inside: str, **options: int) -> list[dict[str, Any]]:
        return model.explain(data, inside=inside, **options).parts

    def correlation(ours: list[float], theirs: list[float]) -> str:
        return f"{np.corrcoef(ours, theirs)[0, 1]:.4f}"

    _, first = timed(lambda: explain("heads", confirm=CONFIRMED))
    heads, again = timed(lambda: explain("heads", confirm=CONFIRMED))
    _, one_pass = timed(lambda: explain("heads"))
    mlps = [entry["score"] for entry in explain("layers") if entry["part"].endswith("mlp")]
    pairs = zip(heads, peer["heads"], strict=True)
    gap = max(abs(ours["confirmed"] - theirs) for ours, theirs in pairs if "confirmed" in ours)
    print(f"{part}: {name}, {count} prompts")
    print("  correlation, MLP layers:", correlation(mlps, peer["mlps"]))
    print("  correlation, heads:", correlation([e["score"] for e in heads], peer["heads"]))
    ranks = np.argsort(np.argsort([-abs(entry["score"]) for entry in heads]))
    for most in (10, 20, CONFIRMED):
        best = [e["confirmed" if r < most else "score"] for e, r in zip(heads, ranks, strict=True)]
        print(f"  with the {most} highest confirmed:", correlation(best, peer["heads"]))
    print(f"  the largest difference between a confirmed effect and the peer's: {gap:.1e}")
    timings = {"TransformerLens's sweep of heads": peer["seconds"], "one pass": one_pass}
    timings |= {"confirmed, first call": first, "confirmed, compiled": again}
    for title, seconds in timings.items():
        shown = (
            f"{s:.1f} s {clock} ({peer['seconds'][clock] / s:.1f}x)" for clock, s in seconds.items()
        )
        print(f"  {title}:", ", ".join(shown))


def changes(width: int, size: int, count: int) -> dict[str, tuple[Any, str, int, Any]]:
    """For each place: its value, and the module, the layer and the index that a hook changes."""
    draw, s = np.random.default_rng(0).normal, np.s_
    steer = draw(size=width)
    return {
        "layer_9.head_6": (0.0, "heads", 9, s[:, 6 * size : 7 * size]),
        "layer_5.head_1@-1": (draw(size=size), "heads", 5, s[-1, size : 2 * size]),
        "layer_3.attention": (draw(size=(count, width)), "attention", 3, s[:]),
        "layer_0.mlp@2:5": (0.0, "mlp", 0, s[2:5]),
        "layer_7.neuron_123": (20.0, "neurons", 7, s[:, 123]),
        "layer_4@3": (draw(size=width), "stream", 4, s[3]),
        "layer_6": (lambda x: x + steer, "stream", 6, s[:]),
    }


def hooked(name: str) -> dict[str, Any]:
    """Return the log-probabilities of some tokens at every position, under each of the hooks."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = AutoTokenizer.from_pretrained(name).encode(TEXT, add_special_tokens=False)
    layers, attention, mlp = (
        ("transformer.h", "attn.c_proj", "mlp.c_proj")
        if name == GPT2
        else ("model.layers", "self_attn.o_proj", "mlp.down_proj")
    )
    inner = {"heads": attention, "attention": attention, "neurons": mlp, "mlp": mlp, "stream": ""}
    width = model.config.hidden_size
    sizes = width, width // model.config.num_attention_heads, len(tokens)

    def run() -> list[list[float]]:
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)[:, ::50].tolist()

    found = {"": run()}
    for place, (value, kind, layer, index) in changes(*sizes).items():

        def changed(old: Any, value: Any = value, index: Any = index) -> Any:
            new = old[0].numpy().copy()
            new[index] = value(new[index]) if callable(value) else value
            return torch.tensor(new)[None]

        module = model.get_submodule(f"{layers}.{layer}.{inner[kind]}".rstrip("."))
        if kind in ("heads", "neurons"):
            hook = module.register_forward_pre_hook(lambda _, given: changed(given[0]))
        else:
            hook = module.register_forward_hook(lambda _, given, output: changed(output))
        found[place] = run()
        hook.remove()
    return {"tokens": tokens, "sizes": sizes, "found": found}


def hooks(folder: Path) -> None:
    for name in (GPT2, SMOL):
        peer = kept(folder / f"hooks-{name.partition('/')[2]}.json", lambda name=name: hooked(name))
        print(f"hooks: {name}, the largest difference in a log-probability")
        for place, (value, *_) in changes(*peer["sizes"]).items():
            logits = np.asarray(
                gf.patch(imported(name, folder).net, {place: value})(peer["tokens"])
            )
            ours = (logits - np.logaddexp.reduce(logits.astype(float), 1, keepdims=True))[:, ::50]
            gap, effect = (np.abs(ours - peer["found"][key]).max() for key in (place, ""))
            print(f"  {place}: {gap:.1e}, where the patch changes one by {effect:.2g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=["hooks", "indirect-object", "greater-than"])
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := asked.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for part in asked.parts:
            hooks(folder) if part == "hooks" else sweep(part, folder)
