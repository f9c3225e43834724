"""Edge patching by brute force, in NumPy, from the files of a tiny checkpoint."""

import json

import numpy as np
from safetensors.numpy import load_file


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


class Oracle:
    """Runs each head alone. Every input adds up all that was written before it, edge by edge."""

    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        self.w = {k: v.astype(float) for k, v in load_file(folder / "model.safetensors").items()}
        self.is_gpt2 = config["model_type"] == "gpt2"
        self.layers = config.get("n_layer") or config["num_hidden_layers"]
        self.heads = config.get("n_head") or config["num_attention_heads"]
        self.table = self.w["wte.weight" if self.is_gpt2 else "model.embed_tokens.weight"]
        self.edges = []
        self._run([0], None, lambda *edge: self.edges.append(edge) or True)

    def log_probabilities(self, tokens, baseline, edges):
        """Those of each next token, if only `edges` carry their own values."""
        _, written = self._run(baseline, None, lambda *_: True)
        return self._run(tokens, written, lambda *edge: edge in edges)[0]

    def _run(self, tokens, at_baseline, is_kept):
        w, count = self.w, len(tokens)
        written = {"embed": self.table[tokens] + (w["wpe.weight"][:count] if self.is_gpt2 else 0)}
        biases = 0  # of attention's output layers, which belong to no head

        def read(to, norm):
            x = biases + sum((written if is_kept(s, to) else at_baseline)[s] for s in written)
            x = x - x.mean(1, keepdims=True) * self.is_gpt2
            x = x / np.sqrt((x**2).mean(1, keepdims=True) + (1e-5 if self.is_gpt2 else 1e-6))
            return x * w[f"{norm}.weight"] + w.get(f"{norm}.bias", 0)

        for layer in range(self.layers):
            at = f"h.{layer}." if self.is_gpt2 else f"model.layers.{layer}."
            names = ("ln_1", "ln_2", "attn.c_proj")
            if not self.is_gpt2:
                names = ("input_layernorm", "post_attention_layernorm", "self_attn.o_proj")
            first, second, output = (at + name for name in names)
            outputs, new = np.split(self._matrix(output), self.heads), {}
            for head, matrix in enumerate(outputs):
                name = f"layer_{layer}.head_{head}"
                q, k, v = (
                    self._project(read(f"{name}.{port}", first), at, port[0], head, len(matrix))
                    for port in ("query", "key", "value")
                )
                scores = np.where(np.tri(count), q @ k.T / np.sqrt(len(matrix)), -np.inf)
                new[name] = np.exp(log_softmax(scores)) @ v @ matrix
            written |= new
            biases = biases + w.get(f"{output}.bias", 0)
            written[f"layer_{layer}.mlp"] = self._mlp(read(f"layer_{layer}.mlp", second), at)
        last = read("logits", "ln_f" if self.is_gpt2 else "model.norm")
        return log_softmax(last @ w.get("lm_head.weight", self.table).T), written

    def _matrix(self, name):
        return self.w[f"{name}.weight"] if self.is_gpt2 else self.w[f"{name}.weight"].T

    def _dense(self, x, name):
        return x @ self._matrix(name) + self.w.get(f"{name}.bias", 0)

    def _project(self, x, at, letter, head, size):
        if self.is_gpt2:
            each = np.split(self._dense(x, f"{at}attn.c_attn"), 3 * self.heads, 1)
            return each["qkv".index(letter) * self.heads + head]
        y = self._dense(x, f"{at}self_attn.{letter}_proj")
        groups, half = y.shape[1] // size, size // 2
        y = np.split(y, groups, 1)[head * groups // self.heads]
        angles = np.outer(range(len(x)), 1e4 ** -(np.arange(half) / half)) * (letter != "v")
        turned = (y[:, :half] + 1j * y[:, half:]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag])

    def _mlp(self, x, at):
        if self.is_gpt2:
            u = self._dense(x, f"{at}mlp.c_fc")
            gelu = u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3)))
            return self._dense(gelu, f"{at}mlp.c_proj")
        gate, up = (self._dense(x, f"{at}mlp.{name}_proj") for name in ("gate", "up"))
        return self._dense(gate / (1 + np.exp(-gate)) * up, f"{at}mlp.down_proj")
