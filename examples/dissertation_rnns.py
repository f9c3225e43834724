"""The RNN and BRNN of Esteves, sections 4.2 and 4.3, on the Delhi climate data.

    python examples/dissertation_rnns.py DELHI_FOLDER

The shapes are the dissertation's, with an output at every step. The gradients are exact and
Adagrad keeps its accumulator, which its code lacks.

At each step the RNN learns how the mean temperature changes by the next day. The BRNN could read
that off its input, so at each step it learns the change after the window. The last step is scored.
"""

import sys
from pathlib import Path

import numpy as np
import optax
import pandas as pd

import glassfold as gf

UNITS, WINDOW = 16, 7
COLUMNS = ["meantemp", "humidity", "wind_speed"]


def rnn():
    """One layer makes the new state from the input and the old state; another, the output."""
    to_state, to_output = gf.dense(UNITS, "tanh"), gf.dense(1)

    @gf.graph(state=gf.Array(UNITS))
    def rlayer(state, x):
        state = to_state(x, state)
        return state, to_output(state)

    return gf.map_accum(rlayer)


def brnn():
    """A left and a right accumulating map, zipped, and a third layer on both their states."""
    return gf.bidirectional(gf.rnn(UNITS), gf.rnn(UNITS)) >> gf.map(gf.dense(1))


def windows(days):
    """Each run of days, and the change in temperature after each of its steps."""
    steps = np.arange(len(days) - WINDOW)[:, None] + np.arange(WINDOW)
    return days[steps], days[steps + 1, :1] - days[steps, :1]


def errors(folder, epochs=50):
    """The RMSE in degrees over the test file's days."""
    train, test = (
        pd.read_csv(folder / f"DailyDelhiClimate{part}.csv", index_col="date")[COLUMNS]
        for part in ("Train", "Test")
    )
    train = train.drop(test.index, errors="ignore")
    mean, deviation = train.mean(), train.std()
    xs, ys = windows(((train - mean) / deviation).to_numpy())
    test_xs, test_ys = windows(((pd.concat([train[-WINDOW:], test]) - mean) / deviation).to_numpy())
    guesses = {"persistence": 0}
    after_window = np.repeat(ys[:, -1:], WINDOW, axis=1)
    for name, architecture, targets in [("RNN", rnn(), ys), ("BRNN", brnn(), after_window)]:
        net = architecture.init(gf.Seq(gf.Array(len(COLUMNS))), seed=0)
        adagrad = optax.adagrad(0.1)
        net = gf.fit(net, xs, targets, loss="squared_error", optimizer=adagrad, epochs=epochs).net
        guesses[name] = np.asarray(net.batch(test_xs))[:, -1]
    return {
        name: float(np.sqrt(np.mean((guess - test_ys[:, -1]) ** 2)) * deviation["meantemp"])
        for name, guess in guesses.items()
    }


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for name, error in errors(Path(sys.argv[1])).items():
        print(f"{name:12} RMSE {error:.3f} °C")
