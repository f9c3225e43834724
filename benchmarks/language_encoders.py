"""Pairs, tags, answers and similarities, beside transformers and Captum. It downloads 0.9 GB.

    python benchmarks/language_encoders.py [PART ...] [--models JOB ...] [--rows N] [--cpu]

The parts are agreement, predict and explain. The jobs are pairs, tags, answers and similarity.
The texts are made from templates of our own.
"""

import argparse
import random
import time
import warnings

import numpy as np
import torch
import transformers
from captum.attr import LayerIntegratedGradients

import glassfold as gf

MODELS = {
    "pairs": ("cross-encoder/ms-marco-MiniLM-L6-v2", "ForSequenceClassification"),
    "tags": ("dslim/bert-base-NER", "ForTokenClassification"),
    "answers": ("distilbert/distilbert-base-cased-distilled-squad", "ForQuestionAnswering"),
    "similarity": ("sentence-transformers/all-MiniLM-L6-v2", ""),
}
WORDS = {
    "who": ["Maria Okonkwo", "Lars Thorvaldsen", "Dr. Mei Chen", "Sean O'Neill", "Zoë Álvarez"],
    "firm": ["Siemens", "the Bank of Japan", "Oxfam", "Rolls-Royce", "the United Nations"],
    "town": ["Lisbon", "São Paulo", "Ouagadougou", "New York", "Reykjavík", "Kraków"],
    "year": ["1987", "1994", "2003", "2011", "2020"],
}
FACTS = [
    ("When did {who} join {firm}?", "{who} joined {firm} in {year}."),
    ("Where was {who} born?", "Born in {town}, {who} didn't leave it until {year}."),
    ("Who runs the office in {town}?", "The office of {firm} in {town} is run by {who}."),
    ("What did it cost?", "In {year}, {firm} paid £3.5m (about $4m) for {who}'s house in {town}."),
]
_BATCH = 16  # for transformers, which gets its rows sorted by length


def rows_for(job, count):
    """Sentences to tag, pairs of sentences, or questions with passages of 2 to 8 sentences."""
    draw = random.Random(0)

    def fact():
        words = {name: draw.choice(choices) for name, choices in WORDS.items()}
        return [text.format(**words) for text in draw.choice(FACTS)]

    def row():
        facts = [fact() for _ in range(draw.randint(2, 8))]
        if job in ("tags", "similarity"):
            return facts[0][1] if job == "tags" else (facts[0][1], facts[1][1])
        return draw.choice(facts)[0], " ".join(sentence for _, sentence in facts)

    return [row() for _ in range(count)]


class Peer:
    """A model as transformers runs it."""

    def __init__(self, job):
        self.job, (name, head) = job, MODELS[job]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = getattr(transformers, f"AutoModel{head}").from_pretrained(name).eval()
        self.longest = 256 if job == "similarity" else 512

    def encode(self, rows):
        options = {"padding": True, "truncation": True, "max_length": self.longest}
        return self.tokenizer(rows, return_tensors="pt", **options)

    def outputs(self, input_ids, attention_mask, **types):
        found = self.model(input_ids, attention_mask, **types)
        if self.job == "similarity":
            total = (found[0] * attention_mask[..., None]).sum(1)
            return torch.nn.functional.normalize(total)
        return torch.stack(found[:2], -1) if self.job == "answers" else found[0]

    @torch.inference_mode()
    def run(self, rows):
        """Tokenize and run, with no decoding of entities or spans."""
        if self.job == "similarity":
            first, second = (self._in_batches(texts) for texts in zip(*rows, strict=True))
            return [np.array([one @ other]) for one, other in zip(first, second, strict=True)]
        return self._in_batches(rows)

    def _in_batches(self, rows):
        order, results = sorted(range(len(rows)), key=lambda i: len(str(rows[i]))), {}
        for start in range(0, len(rows), _BATCH):
            some = order[start : start + _BATCH]
            batch = self.encode([rows[i] for i in some])
            ys = self.outputs(**batch).numpy()
            for i, y, length in zip(some, ys, batch.attention_mask.sum(1), strict=True):
                results[i] = y[:length] if y.ndim == 2 else y
        return [results[i] for i in range(len(rows))]

    def inputs(self, row):
        """The tokens that transformers makes, as glassfold's network takes them."""
        if self.job == "similarity":
            return tuple(self.encode([text]).input_ids[0].numpy() for text in row)
        batch = self.encode([row])
        tokens = batch.input_ids[0].numpy()
        return (tokens, batch.token_type_ids[0].numpy()) if self.job == "pairs" else tokens

    def integrated_gradients(self, row):
        """Score tokens in 32 steps from [PAD], for the largest output. A similarity takes a pass
        for each text, against the other's embedding."""
        texts = list(row) if self.job == "similarity" else [row]
        with torch.no_grad():
            ys = [self.outputs(**self.encode([text]))[0] for text in texts]
        weights = ys[::-1] if self.job == "similarity" else [1.0 * (ys[0] == ys[0].max())]
        return [*map(self._attribute, texts, weights)]

    def _attribute(self, text, weights):
        batch = dict(self.encode([text]))
        tokens, marks = batch.pop("input_ids"), torch.tensor(self.tokenizer.all_special_ids)
        baseline = torch.where(torch.isin(tokens, marks), tokens, self.tokenizer.pad_token_id)

        def output(ids):
            more = {key: value.expand(len(ids), -1) for key, value in batch.items()}
            return (self.outputs(ids, **more) * weights).flatten(1).sum(1)

        method = LayerIntegratedGradients(output, self.model.get_input_embeddings())
        return method.attribute(tokens, baseline, n_steps=32).sum(-1)[0].numpy()


def agreement(job, model, peer, rows, _):
    """From the shortest input to the longest, alone and in one padded batch."""
    passage = " ".join(sentence for _, sentence in rows_for("similarity", 60))
    texts = ["Yes", passage[:150], passage[:170], passage[:700], passage]
    cases = texts if job == "tags" else [(passage[: len(text) // 2], text) for text in texts]
    xs, expected = [*map(peer.inputs, cases)], [peer.run([case])[0] for case in cases]
    found = {"alone": [*map(model.net, xs)], "in a batch": model.net.batch(xs)}
    if job in ("pairs", "similarity"):
        found["predict"] = model.predict(cases)
    figures = {
        name: max(np.abs(y - their).max() for y, their in zip(ys, expected, strict=True))
        for name, ys in found.items()
    }
    if job == "tags":
        tag = transformers.pipeline("ner", peer.model, tokenizer=peer.tokenizer)
        pairs = zip(model.predict(rows), tag(rows, aggregation_strategy="first"), strict=True)
        figures["rows with the pipeline's entities"] = np.mean(
            [
                [(e["type"], e["start"], e["end"]) for e in ours]
                == [(e["entity_group"], e["start"], e["end"]) for e in theirs]
                for ours, theirs in pairs
            ]
        )
    longest = xs[-1][1] if isinstance(xs[-1], tuple) else xs[-1]
    return figures | {"tokens at most": len(longest)}


def in_turn(clock, *calls, rounds=2):
    """Return each call's least time, after a first round in which glassfold compiles."""
    calls[0]()
    seconds = np.zeros((rounds, len(calls)))
    for place in np.ndindex(seconds.shape):
        time.sleep(0.2)  # each library's idle threads spin for a while
        start = clock()
        calls[place[1]]()
        seconds[place] = clock() - start
    return seconds.min(0)


def predict(job, model, peer, rows, clock):
    figures = {}
    for name, parts in [("together", [rows]), ("one by one", [[row] for row in rows[:4]])]:
        calls = [
            lambda run=run, parts=parts: [*map(run, parts)] for run in (model.predict, peer.run)
        ]
        ours, theirs = in_turn(clock, *calls) / sum(map(len, parts))
        figures |= {
            f"ms a row {name}": 1000 * ours,
            f"transformers over ours {name}": theirs / ours,
        }
    return figures


def explain(job, model, peer, rows, clock):
    found, rows = [], rows[:2]
    ours, theirs = in_turn(
        clock,
        lambda: found.extend(model.explain([row], row=1) for row in rows),
        lambda: [*map(peer.integrated_gradients, rows)],
        rounds=1,
    )
    gaps = (
        abs(sum(e["score"] for e in each.scores) / (each.output - each.baseline_output) - 1)
        for each in found
    )
    figures = {"seconds a row": ours / len(rows), "Captum over ours": theirs / ours}
    return figures | {"share of the sum that is missed": max(gaps)}


def main():
    parts = {part.__name__: part for part in (agreement, predict, explain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--cpu", action="store_true", help="time the processor, and not the clock")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    clock = time.process_time if options.cpu else time.perf_counter
    for job in options.models:
        columns = ["first", "second"][: 1 + (job != "tags")]
        model = gf.import_model(f"hf:{MODELS[job][0]}", text=columns)
        given = job, model, Peer(job), rows_for(job, options.rows), clock
        for part in options.parts or parts:
            figures = parts[part](*given).items()
            print(f"{part}: {job}:", ", ".join(f"{k} {v:.3g}" for k, v in figures), flush=True)


if __name__ == "__main__":
    main()
