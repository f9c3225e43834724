"""The workloads in idiomatic PyTorch. A model takes its weights in the order of the term's leaves,
and `prepare` makes a batch's tensors before anything is timed."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from workloads import padded


def _load(module, *arrays, frozen=()):
    for (name, parameter), array in zip(module.named_parameters(), arrays, strict=True):
        parameter.data.copy_(torch.tensor(np.asarray(array)))
        parameter.requires_grad = name not in frozen
    return module


def _linear(weight, *bias):
    return _load(nn.Linear(*weight.shape[::-1], bias=bool(bias)), weight, *bias)


class Classifier(nn.Module):
    can_compile = True

    def __init__(self, *layers):
        super().__init__()
        self.logits = nn.Sequential(*layers)

    def prepare(self, xs, ys):
        return torch.tensor(xs), torch.tensor(ys).long()

    def forward(self, x, y):
        return F.cross_entropy(self.logits(x), y)


def mlp(*weights):
    layers = [_linear(*weights[i : i + 2]) for i in range(0, len(weights), 2)]
    return Classifier(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


class Permute(nn.Module):
    def __init__(self, *axes):
        super().__init__()
        self.axes = axes

    def forward(self, x):
        return x.permute(self.axes)


def convolutions(*weights):
    """The pictures stay channels-last in memory."""
    layers = []
    for kernel, bias in (weights[:2], weights[2:4]):
        conv = _load(nn.Conv2d(kernel.shape[3], len(kernel), 5), kernel.transpose(0, 3, 1, 2), bias)
        layers += [conv.to(memory_format=torch.channels_last), nn.ReLU(), nn.MaxPool2d(2)]
    head = Permute(0, 2, 3, 1), nn.Flatten(), _linear(*weights[4:])
    return Classifier(Permute(0, 3, 1, 2), *layers, *head)


class Last(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


def _recurrent(rnn, head):
    model = Classifier(Last(rnn), _linear(*head))
    model.can_compile = False  # torch.compile does not enter the fused cells
    return model


def lstm(gates, bias, *head):
    units = len(bias) // 4
    inputs = gates.shape[1] - units
    parts = gates[:, :inputs], gates[:, inputs:], bias, 0 * bias
    return _recurrent(
        _load(nn.LSTM(inputs, units, batch_first=True), *parts, frozen=["bias_hh_l0"]), head
    )


def gru(gates, bias, from_input, input_bias, from_state, state_bias, *head):
    units, inputs = from_input.shape
    matrices = (
        np.vstack([gates[:, :inputs], from_input]),
        np.vstack([gates[:, inputs:], from_state]),
    )
    biases = np.append(bias, input_bias), np.append(0 * bias, state_bias)
    rnn = _load(nn.GRU(inputs, units, batch_first=True), *matrices, *biases)
    mask = torch.tensor(np.append(0 * bias, np.ones_like(state_bias)))
    rnn.bias_hh_l0.register_hook(lambda gradient: gradient * mask)  # its gates have two biases
    return _recurrent(rnn, head)


class Cell(nn.Module):
    """The GRU with its reset gate before the product, which PyTorch does not have."""

    def __init__(self, gates, bias, from_input, input_bias, from_state):
        super().__init__()
        inputs = from_input.shape[1]
        self.read = _linear(np.vstack([gates[:, :inputs], from_input]), np.append(bias, input_bias))
        self.gates, self.from_state = _linear(gates[:, inputs:]), _linear(from_state)

    def forward(self, h, read):
        gates, proposal = read.split(2 * h.shape[1], -1)
        r, z = torch.sigmoid(gates + self.gates(h)).chunk(2, -1)
        return torch.lerp(torch.tanh(proposal + self.from_state(r * h)), h, z)


class attention(nn.Module):
    can_compile = False

    def __init__(self, *w):
        super().__init__()
        self.words, self.sounds = (
            nn.Embedding.from_pretrained(torch.tensor(w[i]), False) for i in (0, 14)
        )
        self.cells = nn.ModuleList([Cell(*w[1:6]), Cell(*w[6:11])])
        self.start, self.key = _linear(*w[11:13]), _linear(w[13])
        self.ask, self.energy, self.update = _linear(*w[15:17]), _linear(w[17]), Cell(*w[18:23])
        self.maxout, self.logits = _linear(*w[23:25]), _linear(*w[25:27])

    def prepare(self, xs, ys):
        return tuple(torch.tensor(padded(rows, -1)).long() for rows in ([x for x, _ in xs], ys))

    def forward(self, source, target):
        live, words, halves = (source >= 0)[..., None], self.words(source.clamp(0)), []
        for cell, way in zip(self.cells, (1, -1), strict=True):
            h, states = torch.zeros(len(source), 128), []
            for read, real in [*zip(cell.read(words).unbind(1), live.unbind(1), strict=True)][
                ::way
            ]:
                states.append(h := torch.where(real, cell(h, read), h))
            halves.append(torch.stack(states[::way], 1))
        memory = torch.cat(halves, -1)
        keys, s, features = self.key(memory), torch.tanh(self.start(halves[1][:, 0])), []
        for y in self.sounds(F.pad(target[:, :-1].clamp(0), (1, 0))).unbind(1):
            energies = self.energy(torch.tanh(keys + self.ask(s)[:, None]))
            alpha = energies.masked_fill(~live, -torch.inf).softmax(1)
            given = torch.cat([y, torch.bmm(alpha.mT, memory)[:, 0]], -1)
            features.append(torch.cat([s, given], -1))
            s = self.update(s, self.update.read(given))
        hidden = self.maxout(torch.stack(features, 1)).unflatten(-1, (-1, 2)).amax(-1)
        return F.cross_entropy(self.logits(hidden).flatten(0, 1), target.flatten(), ignore_index=-1)


class trees(nn.Module):
    """All the nodes of one height, across the batch, at once."""

    can_compile = False

    def __init__(self, table, *w):
        super().__init__()
        self.words = nn.Embedding.from_pretrained(torch.tensor(table), False)
        self.leaf, self.node, self.logits = (_linear(*w[i : i + 2]) for i in (0, 2, 4))

    def prepare(self, xs, ys):
        starts = np.cumsum([0, *map(len, ys)])
        children = np.vstack(
            [
                np.where(x.children < 0, -1, x.children + at)
                for x, at in zip(xs, starts, strict=False)
            ]
        )
        heights = np.zeros(len(children), int)
        for node in np.flatnonzero(children[:, 0] >= 0):
            heights[node] = 1 + heights[children[node]].max()
        order = np.argsort(heights, kind="stable")
        moved = np.argsort(order)[children]
        levels = [torch.tensor(moved[heights == h].ravel()) for h in range(1, heights.max() + 1)]
        words = np.concatenate([x.values for x in xs])[heights == 0]
        return (torch.tensor(words).long(), levels), torch.tensor(np.concatenate(ys)[order]).long()

    def forward(self, tree, labels):
        admit, proposal, emit = self.leaf(self.words(tree[0])).chunk(3, 1)
        c = admit.sigmoid() * proposal.tanh()
        h = emit.sigmoid() * c.tanh()
        for level in tree[1]:
            left_c, right_c = c.index_select(0, level).view(-1, 2, 64).unbind(1)
            admit, left, right, proposal, emit = self.node(
                h.index_select(0, level).view(-1, 128)
            ).chunk(5, 1)
            new = (
                left.sigmoid() * left_c
                + right.sigmoid() * right_c
                + admit.sigmoid() * proposal.tanh()
            )
            h, c = torch.cat([h, emit.sigmoid() * new.tanh()]), torch.cat([c, new])
        return F.cross_entropy(self.logits(h), labels)


def trainer(work, weights, batches, optimizer, rate, threads, compiled):
    """A function that trains for some epochs from these weights, and gives each batch's loss."""
    torch.set_num_threads(threads)
    model = globals()[work.kind](*weights)
    if compiled and not model.can_compile:
        return None
    ready = [model.prepare(*batch) for batch in batches]
    start = {k: v.clone() for k, v in model.state_dict().items()}
    loss_of = torch.compile(model) if compiled else model

    def train(epochs):
        model.load_state_dict(start)
        kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer]
        descent = kind([p for p in model.parameters() if p.requires_grad], rate, fused=True)
        losses = []
        for x, y in ready * epochs:
            descent.zero_grad()
            loss = loss_of(x, y)
            loss.backward()
            descent.step()
            losses.append(loss.detach())
        return torch.stack(losses).numpy()

    return train
