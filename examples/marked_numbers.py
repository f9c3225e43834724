"""Do the scores find the true contributions? The test of Arras et al. (2019).

    python examples/marked_numbers.py

A sequence has two columns. The second is noise, except at two steps, where it is 0 and the first
holds a number: a, then b. An LSTM learns a + b, or a − b, so the true contributions are a and ±b.
"""

import numpy as np
import optax

import glassfold as gf

OPTIMIZER = optax.adam(optax.cosine_decay_schedule(0.03, 12_500))


def sequences(operation, count, steps, random):
    """The inputs, the two marked steps, and their true contributions."""
    numbers = random.uniform(0.5, 1, (count, steps))
    if operation == "add":
        numbers *= random.choice([-1, 1], numbers.shape)
    marked = np.sort(random.random((count, steps)).argsort(axis=1)[:, :2], axis=1)
    is_marked = (np.arange(steps) == marked[..., None]).any(axis=1)
    truth = np.take_along_axis(numbers, marked, 1) * [1, 1 if operation == "add" else -1]
    return np.stack([numbers * is_marked, numbers * ~is_marked], axis=-1), marked, truth


def correlations(operation, seed=0):
    """For each method, how the scores of the two marked steps correlate with the truth."""
    random = np.random.default_rng(seed)
    xs, _, truth = sequences(operation, 8000, 10, random)
    net = (gf.fold(gf.lstm(2)) >> gf.dense(1, bias=False)).init(gf.Seq(gf.Array(2)), seed=seed)
    net = gf.fit(net, xs, truth.sum(1), loss="mse", optimizer=OPTIMIZER, epochs=100).net

    xs, marked, truth = sequences(operation, 1000, 10, random)
    methods = {
        "lrp": {"method": "lrp"},
        # Against zeros, a is also credited with making b the second number, and so with its sign.
        "deeplift from zeros": {},
        "deeplift from mean numbers": {"baseline": (xs != 0) * xs[xs != 0].mean()},
    }
    found = {}
    for name, options in methods.items():
        by_step = gf.explain(net, xs, batch=True, **options).scores.sum(axis=-1)
        scores = np.take_along_axis(by_step, marked, 1)
        found[name] = [np.corrcoef(scores[:, i], truth[:, i])[0, 1] for i in (0, 1)]
    return found


if __name__ == "__main__":
    for operation in ("add", "subtract"):
        for seed in range(3):
            for method, (a, b) in correlations(operation, seed).items():
                print(f"{operation:9} seed {seed}  {method:27} a {a:6.3f}  b {b:6.3f}")
