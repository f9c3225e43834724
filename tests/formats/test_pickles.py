"""Pickles outlast a change of layout. `test_released.py` loads the released ones."""

import copy
import importlib
import os
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from releasing import PYTHON
from terms import bent

import glassfold as gf
from glassfold import _old_pickles

RELEASED = Path(__file__).parents[1] / "released" / "format-1"
LAYERS = gf.as_sequence() >> gf.fold(gf.gru(2)) >> gf.dense(2, "relu")


def modules_named_by(value):
    """Those of glassfold that loading the pickle imports."""
    named = set()
    for operation, argument, _ in pickletools.genops(pickle.dumps(value, protocol=3)):
        if operation.name == "GLOBAL" and argument.startswith("glassfold"):
            named.add(argument.split()[0])
    return named


def test_a_new_pickle_names_no_module_but_the_public_ones():
    for path in (RELEASED / "networks").glob("*.gf"):
        assert modules_named_by(gf.load(path)) == {"glassfold"}
    for path in RELEASED.glob("*.gf"):
        assert modules_named_by(gf.Model.load(path)) == {"glassfold"}
    estimator = pickle.loads((RELEASED / "estimators" / "regressor.pickle").read_bytes())
    assert modules_named_by(estimator) == {"glassfold", "glassfold.sklearn"}


def test_what_no_model_file_holds_is_pickled_and_copied():
    net = gf.dense(2, bent).init(gf.Array(3))
    stacked = jax.tree.map(lambda w: np.stack([w, w]), net)
    for value in (net, stacked, jax.tree.map(lambda _: True, net)):
        assert pickle.loads(pickle.dumps(value)) == copy.deepcopy(value) == value


def test_a_pickled_model_predicts_the_same():
    model, data = gf.Model.load(RELEASED / "text.gf"), RELEASED / "text.csv"
    assert list(pickle.loads(pickle.dumps(model)).predict(data)) == list(model.predict(data))


def test_a_pickled_architecture_builds_the_same_network():
    twice = gf.dense(2)
    tied = LAYERS >> gf.graph(lambda x: twice(twice(x)))
    assert pickle.loads(pickle.dumps(tied)).init(gf.Array(3, 2)) == tied.init(gf.Array(3, 2))


def test_each_name_in_the_old_pickles_is_found():
    for module, names in _old_pickles.MENTIONED.items():
        for name in names:
            found = getattr(importlib.import_module(module), name)
            assert isinstance(found, type) if name[0].isupper() else callable(found), name
    assert not hasattr(importlib.import_module("glassfold.core.values"), "Fixt")


def test_a_function_that_is_gone_is_missed_only_when_it_is_called():
    missing = gf._find("no_such_function", "glassfold.layers.dense")
    with pytest.raises(gf.GlassfoldError, match="Build it again"):
        missing()


def test_old_and_new_pickles_load_after_modules_move_and_classes_are_renamed(tmp_path):
    package = tmp_path / "glassfold"
    shutil.copytree(Path(gf.__file__).parent, package, ignore=shutil.ignore_patterns("*.pyc"))
    net = gf.load(RELEASED / "networks" / "activations.gf")
    changes = {"Pointwise": "Renamed"}
    for old in {type(net).__module__.split(".")[1], gf.dense.__module__.split(".")[1]}:
        (package / old).rename(package / f"new_{old}")
        changes[f"glassfold.{old}"] = f"glassfold.new_{old}"
    for file in package.rglob("*.py"):
        text = file.read_text(encoding="utf-8")
        for old, new in changes.items() if file.name != "_old_pickles.py" else ():
            text = text.replace(old, new)
        file.write_text(text, encoding="utf-8")
    (tmp_path / "new.pickle").write_bytes(pickle.dumps((net, LAYERS, LAYERS.init(gf.Array(3, 2)))))
    estimators = [RELEASED / "estimators" / "regressor.pickle"]
    estimators += RELEASED.glob(f"estimators/*-{PYTHON}.pickle")
    script = """
import pickle, sys
old, (new, layers, built), *estimators = (pickle.load(open(path, "rb")) for path in sys.argv[1:])
assert old == new and ".new_" in type(old).__module__ and layers.init(built.dom) == built
assert all(estimator.net_.weight_count for estimator in estimators)"""
    paths = [RELEASED / "networks" / "activations.pickle", tmp_path / "new.pickle", *estimators]
    done = subprocess.run(
        [sys.executable, "-c", script, *paths],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
