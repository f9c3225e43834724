"""PyTorch modules of different kinds, written as their authors would, with inputs for them."""

import math

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def numbers(*shape):
    return lambda rows, length: (torch.randn(rows, *(n or length for n in shape)),)


def padding(rows, length):
    """True past each row's end."""
    return torch.arange(length)[None] >= torch.randint(1, length + 1, (rows, 1))


def tokens(rows, length):
    return (torch.randint(1, 30, (rows, length)).masked_fill(padding(rows, length), 0),)


class Encoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, **options)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(8, 3)

    def forward(self, x, padding):
        states = self.encoder(x, src_key_padding_mask=padding)
        if not self.encoder.layers[0].self_attn.batch_first:
            states = states.transpose(0, 1)
        kept = (~padding).unsqueeze(-1).float()
        return self.head((states * kept).sum(1) / kept.sum(1).clamp(min=1))


class TextClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(30, 8, padding_idx=0)
        angles = torch.arange(50)[:, None] / 100 ** (torch.arange(4) / 4)
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], 1)[None])
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation="gelu")
        self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(8, 2)

    def forward(self, tokens):
        x = self.words(tokens) * math.sqrt(8) + self.waves[:, : tokens.size(1)]
        return self.head(self.encoder(x, src_key_padding_mask=tokens == 0)[:, 0])


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(30, 8), nn.Embedding(40, 8)
        self.norm, self.qkv, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 30)
        self.register_buffer("earlier", torch.ones(40, 40).tril())

    def forward(self, tokens):
        rows, length = tokens.shape
        x = self.words(tokens) + self.places(torch.arange(length))
        q, k, v = (t.view(rows, length, 2, 4).transpose(1, 2) for t in self.qkv(x).split(8, 2))
        scores = (q @ k.transpose(2, 3) / 2).masked_fill(
            self.earlier[:length, :length] == 0, -math.inf
        )
        mixed = scores.softmax(-1) @ v + F.scaled_dot_product_attention(k, q, v, is_causal=True)
        return self.out(self.norm(x + mixed.transpose(1, 2).reshape(rows, length, 8)))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(count, 3) for count in (4, 7, 2))
        self.norm = nn.BatchNorm1d(2)
        self.body = nn.Sequential(nn.Linear(11, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2))

    def forward(self, numbers, codes):
        embedded = [table(codes[:, i]) for i, table in enumerate(self.tables)]
        return self.body(torch.cat([self.norm(numbers), *embedded], 1))


def table_rows(rows, _):
    return torch.randn(rows, 2), torch.stack([torch.randint(n, (rows,)) for n in (4, 7, 2)], 1)


class FeatureTokens(nn.Module):
    """One table for all the categories, and attention over the columns."""

    def __init__(self):
        super().__init__()
        self.table, self.attention = (
            nn.Embedding(13, 4),
            nn.MultiheadAttention(4, 2, batch_first=True),
        )
        self.register_buffer("offsets", torch.tensor([0, 4, 11]))
        self.first, self.slopes = (
            nn.Parameter(torch.randn(1, 1, 4)),
            nn.Parameter(torch.randn(2, 4)),
        )

    def forward(self, numbers, codes):
        first = self.first.expand(len(numbers), -1, -1)
        x = torch.cat(
            [first, numbers[..., None] * self.slopes, self.table(codes + self.offsets)], 1
        )
        return self.attention(x, x, x)[0][:, 0]


class CodesAmongNumbers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4, 3), nn.Linear(5, 1)

    def forward(self, x):
        return self.head(torch.cat([x[:, :2], self.table(x[:, 2].long())], 1)).squeeze(-1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 4), nn.Linear(10, 2)
        self.lstm = nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.words(tokens))[0].mean(1))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.branch = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU(),
            nn.Conv2d(4, 4, 1), nn.InstanceNorm2d(4, affine=True),
        )  # fmt: skip
        self.head = nn.Sequential(
            nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
        )

    def forward(self, x):
        x = self.first(x)
        return self.head(x + self.branch(x))


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 3))

    def forward(self, left, right):
        left, right = (F.normalize(self.tower(x), dim=1) for x in (left, right))
        return {"cosine": (left * right).sum(1), "most": torch.logsumexp(left - right, 1)}


class AttentionPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.score = nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, x, mask):
        states = self.step(x).tanh()
        weights = self.score(states).squeeze(-1).masked_fill(mask == 0, -1e9).softmax(1)
        return torch.bmm(weights.unsqueeze(1), states).squeeze(1)


def signal():
    return nn.Sequential(
        nn.Conv1d(2, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2),
        nn.Conv1d(4, 4, 2, dilation=2, padding=1), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool1d(1),
        nn.Flatten(), nn.Linear(4, 2),
    )  # fmt: skip


def with_padding(rows, length):
    return torch.randn(rows, length, 8), padding(rows, length)


# By name: how to make the module, how to make a batch for it, and whether any length will do.
MODULES = {
    "perceptron": (
        lambda: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.RMSNorm(8), nn.Linear(8, 2)),
        numbers(4),
        False,
    ),
    "encoder with padding": (lambda: Encoder(batch_first=True), with_padding, True),
    "text classifier": (TextClassifier, tokens, True),
    "language model": (LanguageModel, tokens, True),
    "table": (Table, table_rows, False),
    "feature tokens": (FeatureTokens, table_rows, False),
    "codes among numbers": (
        CodesAmongNumbers,
        lambda rows, _: (torch.cat([torch.randn(rows, 2), torch.randint(4, (rows, 1))], 1),),
        False,
    ),
    "recurrent": (Recurrent, tokens, True),
    "residual": (Residual, numbers(3, 8, 8), False),
    "siamese": (Siamese, lambda rows, _: (torch.randn(rows, 4), torch.randn(rows, 4)), False),
    "attention pooling": (
        AttentionPooling,
        lambda rows, n: (torch.randn(rows, n, 3), (~padding(rows, n)).long()),
        True,
    ),
    "signal": (signal, numbers(2, None), True),
    "filter": (lambda: nn.Conv1d(2, 3, 3, stride=2), numbers(2, None), True),
}


def made(name):
    """With no weight or statistic left at the value that it starts from."""
    torch.manual_seed(0)
    module = MODULES[name][0]()
    with torch.no_grad():
        for key, value in module.state_dict().items():
            if key.endswith(("weight", "bias", "running_mean", "running_var")):
                value += 0.2 * torch.rand_like(value)
    return module.eval()
