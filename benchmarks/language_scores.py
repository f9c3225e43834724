"""The scores of a prompt's words, beside Captum's integrated gradients.

    python benchmarks/language_scores.py DATA [PART ...] [--models FOLDER] [--only NAME]

The parts are first, memory, speed and deletion; and baselines, which runs only if it is named.
DATA holds `sst/` and `tatoeba/`. Speed and deletion need transformers and Captum. Imported models
are kept in FOLDER, as gpt2.gf and smol.gf.
"""

import argparse
import functools
import gzip
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import glassfold as gf
from glassfold.attribution.blends import ABSENT
from glassfold.attribution.deeplift import DeepLift
from glassfold.tasks.language.baselines import Baselines
from glassfold.tasks.language.questions import Asked, questions
from glassfold.tasks.language.scoring import token_scores

MODELS = {"gpt2": "openai-community/gpt2", "smol": "HuggingFaceTB/SmolLM2-135M-Instruct"}
CHOOSING, JUDGING = {"gpt2": 24, "smol": 16}, {"gpt2": 16, "smol": 6}  # how many prompts
SHARES = (0.1, 0.2, 0.3, 0.5)  # of the words that are deleted
STEPS = 32
MEASURED = (
    "import atexit, re; from glassfold.cli import main;"
    "atexit.register(lambda: print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1]));"  # noqa: E501
    "main()"
)


class Bench:
    def __init__(self, name, data, folder):
        self.name, self.data, self.path = name, data, folder / f"{name}.gf"
        if not self.path.exists():
            gf.import_model(f"hf:{MODELS[name]}").save(self.path)

    @functools.cached_property
    def model(self):
        return gf.Model.load(self.path)

    @functools.cached_property
    def peer(self):
        from transformers import AutoModelForCausalLM

        peer = AutoModelForCausalLM.from_pretrained(MODELS[self.name], dtype="float32")
        return peer.eval().requires_grad_(False)

    def reviews(self, part):
        lines = (self.data / "sst" / f"{part}.txt").read_text(encoding="utf-8").splitlines()
        return [re.findall(r"([^() ]+)\)", line) for line in lines]

    def questions(self, count, is_judging):
        """Tatoeba's sentences, less the last word outside a chat, and the starts of reviews.

        The answer is the model's own next token, or in a chat its first three.
        """
        is_chat = self.model.prompts.is_chat
        with gzip.open(self.data / "tatoeba" / "deu.txt.gz", "rt", encoding="utf-8") as file:
            english = sorted({line.split("\t")[0] for line in file})[is_judging::2]
        english = [text for text in english if 9 <= len(text.split()) <= 12]
        random.Random(0).shuffle(english)
        reviews = [each for each in self.reviews("test" if is_judging else "dev") if len(each) > 12]
        english = english if is_chat else [text.rsplit(" ", 1)[0] for text in english]
        texts = [" ".join(reviews[i][:10]) if i % 2 else english[i] for i in range(count)]
        asked = Asked(tokens=3 if is_chat else 1)
        return list(questions(self.model._task, self.model.net, texts, None, asked))

    def ours(self, question):
        reasons = self.model.explain([question.prompt.text], row=1, output=question.answers[0].text)
        return np.array([entry["score"] for entry in reasons.scores]), reasons

    def captum(self, question, blank, is_cached=False):
        """Score the words by integrated gradients, from a blank token or else from zeros.

        Only the answer's logits are made. Caching the template's start changes no score.
        """
        import torch
        from captum.attr import IntegratedGradients

        answer, owners = question.answers[0].tokens, question.prompt.owners
        tokens = torch.tensor([[*question.prompt.tokens, *answer[:-1]]])
        words, embed = np.flatnonzero(owners >= 0), self.peer.get_input_embeddings()
        x, start = embed(tokens), words[0] * is_cached
        baseline = x.clone()
        baseline[0, words] = 0 if blank is None else embed.weight[blank]

        def log_probability(x):
            cache = None
            if start:
                cache = self.peer(tokens[:, :start], logits_to_keep=1).past_key_values
                cache.batch_repeat_interleave(len(x))
            given = {"past_key_values": cache, "use_cache": bool(start)}
            logits = self.peer(inputs_embeds=x, logits_to_keep=len(answer), **given).logits
            return logits.log_softmax(-1)[:, range(len(answer)), answer.tolist()].sum(1)

        scores = IntegratedGradients(log_probability).attribute(
            x[:, start:], baseline[:, start:], n_steps=STEPS
        )
        return np.bincount(owners[words], scores[0].sum(-1).numpy()[words - start])

    def falls(self, question, scorings):
        """The mean fall in the answer's log-probability as the highest-scored words are deleted."""
        prompt = question.prompt
        counts = [max(1, round(share * len(prompt.words))) for share in SHARES]
        deleted = {
            name: [frozenset(np.argsort(-scores, kind="stable")[:count]) for count in counts]
            for name, scores in scorings.items()
        }
        sets = [frozenset(), *{each for sets in deleted.values() for each in sets}]
        left = [prompt.tokens[~np.isin(prompt.owners, [*each])] for each in sets]
        values = question.values(self.model.net, left)
        falls = dict(zip(sets, values[0] - values, strict=True))
        return {name: np.mean([falls[each] for each in sets]) for name, sets in deleted.items()}

    def command(self, text):
        """Run `explain` with no compiled program in the cache."""
        with tempfile.TemporaryDirectory() as folder:
            pd.DataFrame({"text": [text]}).to_csv(data := Path(folder, "prompt.csv"), index=False)
            words = ["explain", self.path, data, "--row", "1", "--json"]
            start = time.perf_counter()
            *said, peak = subprocess.check_output(
                [sys.executable, "-c", MEASURED, *words],
                text=True,
                env=os.environ | {"GLASSFOLD_CACHE": "off"},
            ).splitlines()
        seconds, found = time.perf_counter() - start, json.loads("".join(said))
        figures = {"tokens": len(found["prompt_tokens"]), "seconds": seconds, "GB": int(peak) / 1e6}
        shared = found["output"] - found["baseline_output"]
        return figures | {"shared out": shared, "residual": found["residual"]}


def compared(falls):
    """Each mean fall, and the standard error of its difference from the first."""
    frame = pd.DataFrame(falls)
    errors = frame.sub(frame.iloc[:, 0], axis=0).sem()
    return {name: f"{frame[name].mean():.2f} ± {errors[name]:.2f}" for name in frame}


def first(bench):
    return bench.command("When Mary and John went to the store, John gave a drink to")


def memory(bench):
    prompts = bench.model.prompts
    text = " ".join(word for review in bench.reviews("test")[:80] for word in review)
    room = 1024 - len(prompts.tokens_of(""))
    return bench.command(prompts.pieces.decode(prompts.pieces.tokens(text)[:room]))


def speed(bench):
    asked, figures = bench.questions(2, is_judging=True), {}
    for name, run in {"ours": bench.ours, "Captum": lambda q: bench.captum(q, None)}.items():
        for question in asked if name == "ours" else asked[:1]:
            run(question)
        start, used = time.perf_counter(), time.process_time()
        for question in asked:
            run(question)
        figures[f"{name}, seconds"] = (time.perf_counter() - start) / len(asked)
        figures[f"{name}, CPU seconds"] = (time.process_time() - used) / len(asked)
    return figures | {"ratio": figures["Captum, seconds"] / figures["ours, seconds"]}


def deletion(bench):
    falls, residuals, draw = [], [], np.random.default_rng(0)
    for question in bench.questions(JUDGING[bench.name], is_judging=True):
        scores, reasons = bench.ours(question)
        residuals.append(abs(reasons.residual))
        scorings = {"ours": scores, "at random": draw.random(len(scores))}
        for name, blank in {"zeros": None, "the end token": bench.model.prompts.ends[0]}.items():
            scorings[f"Captum from {name}"] = bench.captum(question, blank, is_cached=True)
        falls.append(bench.falls(question, scorings))
    return compared(falls) | {"largest residual": max(residuals)}


def baselines(bench):
    """The deletion test of each candidate for the default baseline, on other prompts."""
    tokens = bench.model.prompts.pieces.tokens
    blanks = {repr(text): tokens(text)[0] for text in ("\n", " ", "<|endoftext|>")}
    falls = []
    for question in bench.questions(CHOOSING[bench.name], is_judging=False):
        owners, scorings = question.prompt.owners, {}
        for name, blank in (blanks | {"zeros": ABSENT}).items():
            blanked = [np.where(owners < 0, question.prompt.tokens, blank)]
            asked = replace(question, baselines=Baselines(name, blanked, blanked))
            scores = token_scores(bench.model.net, asked, DeepLift()).scores
            scorings[name] = np.bincount(owners + 1, scores)[1:]
        scorings["their average"] = np.mean([*scorings.values()], axis=0)
        falls.append(bench.falls(question, scorings))
    return compared(falls)


def main():
    usual = {part.__name__: part for part in (first, memory, speed, deletion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--models", type=Path)
    parser.add_argument("--only", choices=MODELS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for name in [options.only] if options.only else MODELS:
            bench = Bench(name, options.data, options.models or Path(folder))
            for part in options.parts or usual:
                figures = (usual | {"baselines": baselines})[part](bench).items()
                said = (f"{k} {v if isinstance(v, str | int) else f'{v:.3g}'}" for k, v in figures)
                print(f"{part}: {name}:", "; ".join(said), flush=True)


if __name__ == "__main__":
    main()
