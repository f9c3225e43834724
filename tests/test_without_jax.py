"""A table's answers need no JAX, and are the same as in a process that has it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RELEASED = Path(__file__).parent / "released"
TABLES = [*sorted(RELEASED.glob("format-3/**/table*.gf")), RELEASED / "format-1" / "table.gf"]
ANSWERS = """
import json, pickle, sys
from pathlib import Path
import glassfold as gf

for path in map(Path, sys.argv[1:]):
    model, data = pickle.loads(pickle.dumps(gf.Model.load(path))), path.with_suffix(".csv")
    within = {} if "probabilities" in model.predict(data).to_dict() else {"within": 1e9}
    answers = [
        model.predict(data, reasons=2),
        model.explain(data, row=1),
        model.explain(data),
        model.evaluate(data),
    ]
    verdict = model.verify(data, row=1, radius=1e-6, **within).verdict
    print(json.dumps([verdict, *(each.to_dict() for each in answers)]))
print(json.dumps("jax" in sys.modules))
"""


def printed(program, *arguments):
    words = [sys.executable, "-W", "ignore", "-c", program, *arguments]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [*map(json.loads, done.stdout.splitlines())]


def test_every_kind_of_table_model_answers_without_jax():
    *answers, has_jax = printed(ANSWERS, *TABLES)
    assert not has_jax and len(answers) == len(TABLES) > 10
    assert answers == printed(f"import jax\n{ANSWERS}", *TABLES)[:-1]


@pytest.mark.parametrize("first", ["jax", "jax.numpy", "optax"])
def test_a_network_is_a_pytree_once_anyone_imports_jax(first):
    program = f"""
import importlib.util, sys
import numpy as np
import glassfold as gf
net = gf.Model.load(sys.argv[1]).net
assert importlib.util.find_spec("jax") and "jax" not in sys.modules
x = tuple(np.ones(a.shape, np.float32) if hasattr(a, "shape") else 1 for a in net.dom)
before = net(x).tolist()
import {first}
import jax
slopes = jax.grad(lambda net: net(x)[0])(net)
assert type(slopes) is type(net) and any(leaf.any() for leaf in jax.tree.leaves(slopes))
print([before, jax.jit(lambda x: net(x))(x).tolist()])
"""
    ((in_numpy, compiled),) = printed(program, RELEASED / "format-3/options/table-ensemble.gf")
    assert in_numpy == pytest.approx(compiled, rel=1e-4, abs=1e-5)
