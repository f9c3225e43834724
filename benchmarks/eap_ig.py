"""EAP-IG (Hanna, Pezzelle and Belinkov, 2024) and edge patching for GPT-2, in plain PyTorch.

The authors' package is not on PyPI, so this is written from their paper. It does less work than a
hook for each head would: the last step doubles as the run on the text, the steps' gradients are
summed before they meet the activations, no weight gets a gradient, and only two logits are made.

Scores and masks are matrices of sources × inputs. The sources are the embeddings, and then each
layer's heads and its MLP. The inputs are each layer's queries, keys, values and MLP, and last the
logits.
"""

import heapq
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional

BATCH = 16


class Batch(NamedTuple):
    text: Tensor
    baseline: Tensor
    last: Tensor  # each prompt's last position
    direction: Tensor  # the unembedding of the output, less that of the token it is against


class Gpt2:
    def __init__(self, name: str) -> None:
        stored = load_file(hf_hub_download(name, "model.safetensors"))
        self.weights = {key.removeprefix("transformer."): each for key, each in stored.items()}
        self.tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
        config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
        self.layers, self.heads, self.width = (config[f"n_{k}"] for k in ("layer", "head", "embd"))
        # By input: the source that it feeds (none for the logits), and how many sources precede it.
        self.feeds, self.reach = [], []
        for first in range(1, self.layers * (self.heads + 1), self.heads + 1):
            self.feeds += [*range(first, first + self.heads)] * 3 + [first + self.heads]
            self.reach += [first] * 3 * self.heads + [first + self.heads]
        self.sources = 1 + self.layers * (self.heads + 1)
        self.feeds.append(self.sources)
        self.reach.append(self.sources)

    def batches(self, rows: Sequence[dict[str, str]]) -> Iterator[Batch]:
        """Yield rows of similar lengths together, padded at their ends."""
        columns = "text", "baseline", "output", "against"
        encoded = [[self.tokenizer.encode(row[column]).ids for column in columns] for row in rows]
        encoded.sort(key=lambda row: len(row[0]))
        for start in range(0, len(encoded), BATCH):
            texts, baselines, outputs, others = zip(*encoded[start : start + BATCH], strict=True)
            text, baseline = (
                torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, each)], batch_first=True)
                for each in (texts, baselines)
            )
            table = self.weights["wte.weight"]
            direction = table[[one for (one,) in outputs]] - table[[one for (one,) in others]]
            yield Batch(text, baseline, torch.tensor([len(each) - 1 for each in texts]), direction)

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, (self.width,), *self.pair(name))

    def linear(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.pair(name)
        return functional.linear(x, weight.T, bias)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][: tokens.shape[1]]

    def attend(self, projected: Tensor) -> Tensor:
        """Map queries, keys and values, side by side, to rows × steps × heads × size."""
        q, k, v = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)

    def by_head(self, layer: int, mixed: Tensor) -> Tensor:
        """Return what each head adds to the residual stream, as heads × rows × steps × width."""
        weight = self.weights[f"h.{layer}.attn.c_proj.weight"].unflatten(0, (self.heads, -1))
        return torch.einsum("rthn,hnd->hrtd", mixed, weight)

    def mlp(self, layer: int, x: Tensor) -> Tensor:
        hidden = self.linear(f"h.{layer}.mlp.c_fc", self.norm(f"h.{layer}.ln_2", x))
        return self.linear(f"h.{layer}.mlp.c_proj", functional.gelu(hidden, approximate="tanh"))

    def logit_difference(self, x: Tensor, batch: Batch) -> Tensor:
        return (self.norm("ln_f", x[torch.arange(len(x)), batch.last]) * batch.direction).sum(-1)

    def run(self, x: Tensor, gradients: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """Return the last residual stream, and the values of the sources.

        A backward pass then adds the gradient at each input to `gradients`.
        """

        def tapped(x: Tensor, index: int) -> Tensor:
            if gradients is not None:
                x = x.view_as(x)
                x.register_hook(lambda back: (gradients[index].add_(back), None)[1])
            return x

        seen, count = [x], 3 * self.heads
        for layer in range(self.layers):
            first = layer * (count + 1)
            into = None if gradients is None else gradients[first : first + count]
            mixed = self.attend(_Project.apply(x, self, layer, into))
            x = x + self.linear(f"h.{layer}.attn.c_proj", mixed.flatten(2))
            x = x + (fed := self.mlp(layer, tapped(x, first + count)))
            seen += [mixed, fed]
        return tapped(x, -1), [each.detach() for each in seen]


class _Project(torch.autograd.Function):
    """Makes queries, keys and values together, and keeps their inputs' gradients apart."""

    @staticmethod
    def forward(context: Any, x: Tensor, model: Gpt2, layer: int, into: Tensor | None) -> Tensor:
        context.kept = x.detach(), model, layer, into
        return model.linear(f"h.{layer}.attn.c_attn", model.norm(f"h.{layer}.ln_1", x))

    @staticmethod
    def backward(context: Any, back: Tensor) -> tuple[Tensor, None, None, None]:
        x, model, layer, into = context.kept
        scale, _ = model.pair(f"h.{layer}.ln_1")
        weight = model.weights[f"h.{layer}.attn.c_attn.weight"].T * scale
        weight = (weight - weight.mean(1, keepdim=True)).unflatten(0, (len(into), -1))
        spread = (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
        standard = ((x - x.mean(-1, keepdim=True)) / spread).flatten(0, 1)
        each = torch.bmm((back / spread).view(len(standard), len(into), -1).transpose(0, 1), weight)
        along = torch.einsum("itd,td->it", each, standard)[..., None]
        each = each.addcmul_(along, standard, value=-1 / model.width).view_as(into)
        into += each
        return each.sum(0), None, None, None


def scores(model: Gpt2, rows: Sequence[dict[str, str]], steps: int = 5) -> np.ndarray:
    """Score each edge by its source's change, times the mean gradient at its input.

    The gradients are taken at `steps` points from the baseline's embeddings to the text's.
    """
    total = torch.zeros(model.sources, len(model.feeds))
    for batch in model.batches(rows):
        start, end = model.embed(batch.baseline), model.embed(batch.text)
        with torch.no_grad():
            _, before = model.run(start)
        gradients = torch.zeros(len(model.feeds), *start.shape)
        for step in range(1, steps + 1):
            x, after = model.run(start.lerp(end, step / steps).requires_grad_(), gradients)
            model.logit_difference(x, batch).sum().backward()
        changes = torch.cat(
            [
                model.by_head(index // 2, new - old) if index % 2 else (new - old)[None]
                for index, (new, old) in enumerate(zip(after, before, strict=True))
            ]
        ).flatten(1)
        for reach in set(model.reach):
            at = slice(first := model.reach.index(reach), first + model.reach.count(reach))
            total[:reach, at] += changes[:reach] @ gradients[at].flatten(1).T
    return (total / (steps * len(rows))).numpy()


def greedy(model: Gpt2, scored: np.ndarray, count: int) -> np.ndarray:
    """Grow a circuit from the logits by the largest absolute score, and drop what dangles."""
    mask, feeds = np.zeros(scored.shape, bool), np.array(model.feeds)
    waiting: list[tuple[float, int, int]] = []
    reached: set[int] = set()
    source = model.sources
    for _ in range(count):
        if source not in reached:
            reached.add(source)
            for into in np.flatnonzero(feeds == source):
                for parent in range(model.reach[into]):
                    heapq.heappush(waiting, (-abs(scored[parent, into]), parent, into))
        _, source, into = heapq.heappop(waiting)
        mask[source, into] = True
    for source in range(1, model.sources):
        mask[source] &= mask[:, feeds == source].any()
    for source in reversed(range(1, model.sources)):
        mask[:, feeds == source] &= mask[source].any()
    return mask


@torch.no_grad()
def evaluate(
    model: Gpt2, rows: Sequence[dict[str, str]], masks: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return each row's logit difference for the text, for the baseline, and for each circuit.

    An edge outside a circuit carries what it does for the baseline. The rows come in any order.
    """
    found = []
    for batch in model.batches(rows):
        runs = [model.run(model.embed(tokens)) for tokens in (batch.text, batch.baseline)]
        patched = [_patched(model, mask, batch, runs[1][1]) for mask in masks]
        found.append(torch.stack([*(model.logit_difference(x, batch) for x, _ in runs), *patched]))
    return [*torch.cat(found, 1).numpy()]


def _patched(model: Gpt2, mask: np.ndarray, batch: Batch, seen: list[Tensor]) -> Tensor:
    x, count = seen[0], 3 * model.heads  # x is the baseline's residual stream
    changes = {0: model.embed(batch.text) - x}

    def read(into: int) -> Tensor:
        return sum((change for source, change in changes.items() if mask[source, into]), x)

    for layer in range(model.layers):
        mixed, fed = seen[1 + 2 * layer : 3 + 2 * layer]
        first, source = layer * (count + 1), 1 + layer * (model.heads + 1)
        weight, bias = model.pair(f"h.{layer}.attn.c_attn")
        weights, biases = weight.chunk(count, 1), bias.chunk(count)
        outputs = model.weights[f"h.{layer}.attn.c_proj.weight"].chunk(model.heads)
        for head in filter(lambda head: mask[source + head].any(), range(model.heads)):
            q, k, v = (
                model.norm(f"h.{layer}.ln_1", read(first + i)) @ weights[i] + biases[i]
                for i in range(head, count, model.heads)
            )
            new = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            changes[source + head] = (new - mixed[:, :, head]) @ outputs[head]
        x = x + model.linear(f"h.{layer}.attn.c_proj", mixed.flatten(2))
        if mask[source + model.heads].any():
            changes[source + model.heads] = model.mlp(layer, read(first + count)) - fed
        x = x + fed
    return model.logit_difference(read(-1), batch)
