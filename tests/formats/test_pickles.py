"""Pickles outlast a change of layout. `test_released.py` loads the released ones."""

import copy
import dataclasses
import importlib
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pickled_values
import pytest
from pickled_values import PYTHON
from releasing import data_for
from terms import bent

import glassfold as gf
from glassfold.formats.pickled_names import FIRST_RELEASE_TAGS, MOVED, look_up
from glassfold.tasks.policy import Reference

RELEASED = Path(__file__).parents[1] / "released" / "format-1"
PICKLES = sorted(RELEASED.parent.glob("pickles-*"))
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
    model = gf.Model.load(limited := RELEASED.with_name("format-3") / "options" / "table-limits.gf")
    policy = dataclasses.replace(
        model._policy, references={"a": Reference(model._task, model.net, ())}
    )
    assert modules_named_by(policy) == {"glassfold"}
    assert pickle.loads(pickle.dumps(policy)).references["a"].net == model.net
    assert pickle.loads(pickle.dumps(model)).claims == gf.Model.load(limited).claims != []
    column = gf.Model.load(RELEASED / "options" / "table-vary.gf")._task.columns[0]
    assert modules_named_by(dataclasses.replace(column, domain=column.extent)) == {"glassfold"}
    estimator = gf.upgrade_pickle(RELEASED / "estimators" / "regressor.pickle")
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


def unpickle(path):
    is_first = path.parent.name == "pickles-1"
    return gf.upgrade_pickle(path) if is_first else pickle.loads(path.read_bytes())


def places_in(pattern):
    files = RELEASED.parent.glob(pattern)
    return sorted({tuple(line.rsplit(".", 1)) for f in files for line in f.read_text().split()})


def test_each_name_that_a_released_pickle_can_mention_is_found():
    missing = [
        place
        for module, name in places_in("pickles-*/names.txt")
        if (place := f"{module}.{name}".removeprefix("glassfold.")) not in FIRST_RELEASE_TAGS
        and not callable(look_up(module, name))
    ]
    assert missing == [], "add each to MOVED in formats/pickled_names.py"


def is_in_place(module, name):
    try:
        return hasattr(importlib.import_module(module), name)
    except ModuleNotFoundError:
        return False


def test_what_pickle_imports_by_itself_has_not_moved():
    missing = [place for place in places_in("pickles-*/imported.txt") if not is_in_place(*place)]
    assert missing == [], "no table can redirect these, so they must keep their places"


def test_the_old_place_of_something_that_moved_holds_nothing_else():
    for place in MOVED:
        module, name = f"glassfold.{place}".rsplit(".", 1)
        assert look_up(module, name) is not None, place
        if is_in_place(module, name):
            assert getattr(sys.modules[module], name) is look_up(module, name), place


@pytest.mark.parametrize("folder", PICKLES, ids=lambda folder: folder.name)
def test_released_architectures_build_what_they_did(folder):
    if not (path := folder / f"architectures-{PYTHON}.pickle").exists():
        pytest.skip("an architecture is pickled as the bytecode of one Python")
    today = pickled_values.architectures()
    for name, (architecture, dom) in unpickle(path).items():
        again = pickle.loads(pickle.dumps(architecture))
        assert architecture.init(dom) == again.init(dom) == today[name][0].init(dom), name


@pytest.mark.parametrize("folder", PICKLES, ids=lambda folder: folder.name)
def test_other_released_values_are_what_they_were(folder):
    values, today = unpickle(folder / "values.pickle"), pickled_values.other_values()
    assert values["loss"]([0.5]) == today["loss"]([0.5])
    for name in values.keys() - {"loss"}:
        assert type(values[name]) is type(today[name]) and repr(values[name]) == repr(today[name])


@pytest.mark.parametrize("name", pickled_values.MODELS)
@pytest.mark.parametrize("folder", PICKLES, ids=lambda folder: folder.name)
def test_a_released_pickle_of_a_model_is_the_model_in_its_file(folder, name, tmp_path):
    unpickle(folder / f"{name}.pickle").save(tmp_path / "unpickled.gf")
    gf.Model.load(RELEASED / "options" / f"{name}.gf").save(tmp_path / "loaded.gf")
    assert (tmp_path / "unpickled.gf").read_bytes() == (tmp_path / "loaded.gf").read_bytes()


def test_upgrading_takes_a_later_pickle_too(tmp_path):
    path = RELEASED / "options" / "forecast-years.gf"
    model = gf.upgrade_pickle(RELEASED.parent / "pickles-1" / "forecast-years.pickle")
    (tmp_path / "new.pickle").write_bytes(pickle.dumps({"model": model, "layers": LAYERS}))
    again = gf.upgrade_pickle(tmp_path / "new.pickle")
    assert again["model"].predict(data_for(path)) == gf.Model.load(path).predict(data_for(path))
    assert again["layers"].init(gf.Array(3, 2)) == LAYERS.init(gf.Array(3, 2))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "Ran out of input"),
        (b"a,b\n1,2\n", "as a pickle"),
        (b"cglassfold.core.term\nNothing\n.", "has no glassfold.core.term.Nothing"),
    ],
)
def test_upgrading_says_why_a_file_cannot_be_loaded(content, cause, tmp_path):
    (tmp_path / "bad.pickle").write_bytes(content)
    with pytest.raises(gf.GlassfoldError, match=cause):
        gf.upgrade_pickle(tmp_path / "bad.pickle")


def test_importing_glassfold_installs_no_import_hook():
    script = "import sys; was = [*sys.meta_path]; import glassfold; assert sys.meta_path == was"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_function_that_is_gone_is_missed_only_when_it_is_called():
    missing = gf._find("no_such_function", "glassfold.layers.dense")
    with pytest.raises(gf.GlassfoldError, match="Build it again"):
        missing()


def test_one_line_in_the_table_redirects_an_architecture_to_a_renamed_function(monkeypatch):
    stored = pickle.dumps(gf.dense(2))
    expected, module = gf.dense(2).init(gf.Array(3)), sys.modules["glassfold.core.combinators"]
    monkeypatch.setattr(module, "renamed", module.chain, raising=False)
    monkeypatch.delattr(module, "chain")
    with pytest.raises(gf.GlassfoldError, match="Build it again"):
        pickle.loads(stored).init(gf.Array(3))
    monkeypatch.setitem(MOVED, "core.combinators.chain", "core.combinators.renamed")
    assert pickle.loads(stored).init(gf.Array(3)) == expected


def test_a_float64_network_keeps_all_its_digits():
    net = gf.dense(3).init(gf.Array(4), dtype="float64")
    assert pickle.loads(pickle.dumps(net)) == net
