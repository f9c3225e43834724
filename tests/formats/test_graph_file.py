"""A table model's file opens as the graph that predictions and proofs run on, with no JAX."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import notes

import glassfold as gf
from glassfold.core.semantics import direct
from glassfold.core.types import atoms
from glassfold.formats.graph_file import open_graph

RELEASED = Path(__file__).parents[1] / "released"
TABLES = sorted(RELEASED.glob("format-*/**/table*.gf"))


@pytest.mark.parametrize("path", TABLES, ids=lambda p: p.relative_to(RELEASED).as_posix())
def test_the_graph_of_a_file_gives_what_its_network_does(path):
    model, graph = gf.Model.load(path), open_graph(path)
    random = np.random.default_rng(0)
    xs = tuple(
        random.integers(atom.count, size=9)
        if isinstance(atom, gf.Token)
        else random.normal(size=(9, *atom.shape)).astype(graph.dtype)
        for atom in atoms(model.net.dom)
    )
    found = graph.predict(np.column_stack(xs).astype(graph.dtype))
    with notes():
        expected = model.net.batch(xs)
    if direct.work_per_row(model.net) < np.inf and graph.dtype == np.float32:
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_it_opens_and_runs_with_no_jax():
    program = """import sys, numpy as np
from glassfold.formats.graph_file import open_graph
graph = open_graph(sys.argv[1])
assert np.isfinite(graph.run(np.zeros((1, graph.inputs), np.float32))[-1]).all()
assert not {"jax"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program, TABLES[-1]], check=True)


def test_another_task_is_refused():
    with pytest.raises(gf.GlassfoldError, match="no model of a table"):
        open_graph(RELEASED / "format-1" / "text.gf")
