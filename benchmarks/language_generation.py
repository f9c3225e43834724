"""Language models beside transformers: log-probabilities, greedy text, and the time to write it.

    python benchmarks/language_generation.py [PART ...] [--models NAME ...] [--tokens N]

The parts are agreement, speed and start. It downloads the models, about 800 MB, and needs
transformers, which runs in float32. Both sides use all the cores that they are given.
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import glassfold as gf

MODELS = {
    "gpt2": "openai-community/gpt2",
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
}
PROMPTS = [
    "Write a long story about a lighthouse keeper who",
    "Explain in detail how bread is made, step by step.",
    "The history of the bicycle is long. Describe it:",
    "Why is the sky blue? Give a full answer.",
    "Tell me about the animals that live in a rain forest and",
    "List ten things to see in Rome, with a sentence on each.",
    "Compare trains with aeroplanes for a journey across Europe.",
    "Write a letter to a friend who has just moved to another city.",
]
PROSE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()


def peer_of(name):
    import transformers

    peer = transformers.AutoModelForCausalLM.from_pretrained(name).float().eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return peer, tokenizer


def agreement(model, peer, tokenizer, options):
    """The largest difference in any token's log-probability, at any position."""
    import torch

    tokens = tokenizer(PROSE).input_ids[:1024]
    with torch.inference_mode():
        expected = peer(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()

    def gap(logits):
        return np.abs(log_softmax(logits, axis=1) - expected[: len(logits)]).max()

    padded = model.net.batch([tokens[:length] for length in (1, 7, 64, 100, 1001)])
    print(f"  {len(tokens):,} tokens alone: {gap(model.net(tokens)):.1e}")
    print(f"  a padded batch of 1, 7, 64, 100 and 1,001: {max(map(gap, padded)):.1e}")


def speed(model, peer, tokenizer, options):
    """From texts to texts, after one run that is not timed."""
    import torch

    def theirs(prompts, tokens):
        if is_chat := bool(tokenizer.chat_template):
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            prompts = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, tokenize=False
            )
        given = tokenizer(
            prompts, return_tensors="pt", padding=True, add_special_tokens=not is_chat
        )
        with torch.inference_mode():
            written = peer.generate(
                **given, max_new_tokens=tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
            )
        new = written[:, given.input_ids.shape[1] :]
        return tokenizer.batch_decode(new, skip_special_tokens=True)

    def ours(prompts, tokens):
        return list(model.predict(prompts, tokens=tokens))

    long = tokenizer.decode(tokenizer(PROSE).input_ids[:500]) + "\n\nExplain all this at length."
    cases = {"1 prompt": PROMPTS[:1], "8 prompts": PROMPTS, "1 prompt of 500 tokens": [long]}
    for case, prompts in cases.items():
        ours(prompts, options.tokens), theirs(prompts[:1], 2)  # ours compiles for each shape
        (text, wall, cpu), (peer_text, peer_wall, peer_cpu) = (
            timed(side, prompts, options.tokens) for side in (ours, theirs)
        )
        print(
            f"  {case}, {options.tokens} new tokens: {wall:.2f} s against {peer_wall:.2f} s, "
            f"{peer_wall / wall:.2f} times as fast (by CPU time {peer_cpu / cpu:.2f}); "
            f"the text is {'the same' if text == peer_text else 'DIFFERENT'}"
        )


def start(name):
    """The commands, each in a new process."""
    with tempfile.TemporaryDirectory() as folder:
        file, data = Path(folder) / "model.gf", Path(folder) / "prompts.csv"
        data.write_text(f"text\n{PROMPTS[0]}\n")
        for command in (
            ["import", f"hf:{name}", "--out", file],
            ["predict", file, data, "--tokens=20"],
        ):
            line = [sys.executable, "-m", "glassfold", *command]
            _, wall, _ = timed(
                lambda line=line: subprocess.run(line, check=True, capture_output=True)
            )
            print(f"  glassfold {command[0]}: {wall:.1f} s")


def timed(function, *arguments):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function(*arguments)
    return result, time.perf_counter() - wall, time.process_time() - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=["agreement", "speed", "start"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["gpt2", "smol"])
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in map(MODELS.get, options.models):
        print(name)
        if parts := [part for part in (agreement, speed) if part.__name__ in options.parts]:
            sides = gf.import_model(f"hf:{name}"), *peer_of(name)
            for part in parts:
                part(*sides, options)
        if "start" in options.parts:
            start(name)


if __name__ == "__main__":
    main()
