"""The MNIST recipe of Esteves, sections 4.1 and 4.4, which reports 75% to 90%.

    python examples/dissertation_mnist.py MNIST_FOLDER [--seed N] [--literal]

784-30-10 with ReLU on both layers, weights drawn with deviation 0.01, biases 1, and one pass
over the first 10,000 images, one at a time, at the rate 0.002.
"""

import argparse
import gzip
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

import glassfold as gf

RATE, EXAMPLES = 0.002, 10_000


def read(folder, part):
    def numbers(name, header):
        raw = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(raw, np.uint8, offset=header)

    images = numbers("images-idx3", 16).reshape(-1, 784)
    return images.astype(np.float32) / 256, numbers("labels-idx1", 8)


def new_layer(random, inputs, outputs):
    transition = np.column_stack([random.normal(0, 0.01, (outputs, inputs)), np.ones(outputs)])
    return gf.layer(transition.astype(np.float32), "relu")


def cost(y, target):
    """Its derivative is the dissertation's `dCost`: overshooting the right class is free."""
    return jnp.square(jnp.where((target == 1) & (y >= 1), 0, y - target)).sum() / 2


def accuracy(folder, seed=0, literal=False):
    (images, labels), (test_images, test_labels) = read(folder, "train"), read(folder, "t10k")
    xs, targets = images[:EXAMPLES], np.eye(10, dtype=np.float32)[labels[:EXAMPLES]]
    random = np.random.default_rng(seed)
    net = new_layer(random, 784, 30) >> new_layer(random, 30, 10)
    if literal:
        losses = (RATE * gf.Loss(Partial(cost, target=target)) for target in targets)
        net = gf.Learner(net).train(zip(xs, losses, strict=True)).net
    else:
        one_by_one = {"epochs": 1, "batch_size": 1, "shuffle": False}
        net = gf.fit(net, xs, targets, loss=cost, optimizer=optax.sgd(RATE), **one_by_one).net
    return float(np.mean(net.batch(test_images).argmax(axis=1) == test_labels))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="holds the four gzipped IDX files")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--literal", action="store_true", help="fold backprop over the examples, uncompiled"
    )
    print(f"Test accuracy: {accuracy(**vars(parser.parse_args())):.2%}")
