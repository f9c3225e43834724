"""What has been released keeps working: files, pickles, and whatever the user docs show.

`python tests/test_released.py` adds what is new to `tests/released`, and changes nothing there.
"""

import dataclasses
import functools
import inspect
import json
import pickle
import re
import typing
from pathlib import Path

import numpy as np
import onnx_cases
import pickled_values
import pytest
import releasing
import safetensors
import stored_certificates
from releasing import PYTHON, answers_of, data_for, output_of, relevance_in, said_by
from samples import notes

import glassfold as gf
import glassfold.sklearn
from glassfold.cli import app
from glassfold.core.recursion import nodes
from glassfold.formats import term_json
from glassfold.formats.migrations import FORMAT, migrate
from glassfold.review.certificates.checking import CertificateCheck
from glassfold.review.circuits import Circuit
from glassfold.review.guarantees.counterfactual import Counterfactual
from glassfold.review.guarantees.guarantee import Guarantee
from glassfold.review.guarantees.sufficient import SufficientReason
from glassfold.review.proofs import Proofs
from glassfold.review.reasons import Reasons
from glassfold.review.validation.comparison import Comparison
from glassfold.review.validation.dossier import Report
from glassfold.review.validation.drift import Drift
from glassfold.tasks import records
from glassfold.tasks.table.layout import Entries

RELEASED = Path(__file__).parent / "released"
SURFACE = RELEASED / "surface.txt"
MODELS = sorted([*RELEASED.glob("format-*/*.gf"), *RELEASED.glob("format-*/options/*.gf")])
NETWORKS = sorted(RELEASED.glob("format-*/networks/*.gf"))
ESTIMATORS = sorted(
    path
    for path in RELEASED.glob("format-*/estimators/*.pickle")
    if "python" not in path.stem or path.stem.endswith(PYTHON)
)
RECORDS = term_json.RECORDS | {tag: records.record(tag) for tag in records.PLACES}


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda p: p.relative_to(RELEASED).as_posix())


def recorded(path):
    return json.loads(path.with_suffix(".json").read_text())


def unpickle(path):
    is_first = path.is_relative_to(RELEASED / "format-1")
    return gf.upgrade_pickle(path) if is_first else pickle.loads(path.read_bytes())


def document_in(path):
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["glassfold"])


def assert_holds(found, expected):
    """All that was there is there still. More may be."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(found[key], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair)
    else:
        assert found == (
            pytest.approx(expected, rel=1e-4, abs=1e-5) if isinstance(expected, float) else expected
        )


@each(MODELS)
def test_a_saved_model_opens_whole_and_predicts_what_it_did(path):
    expected = recorded(path)
    assert_holds(said_by(path) | {"lrp": "lrp" in expected and relevance_in(path)}, expected)


@each(MODELS)
def test_a_model_that_is_saved_again_loses_nothing(path, tmp_path):
    model, old = gf.Model.load(path), document_in(path)
    model.save(tmp_path / "again.gf")
    expected = migrate([old["model"], old["networks"]], old["format"], model.task)
    new, task = document_in(tmp_path / "again.gf"), expected[0]["task"]
    # Trees that the task kept are now forests.
    if task.pop("trees", None):
        assert "baseline.boosting" in new["networks"]
    if (task.get("intervals") or {}).pop("log_size", None):
        assert new["model"]["task"]["intervals"]["log_size"]["term"]["is"] == "forest"
    assert_holds([new["model"], new["networks"]], json.loads(json.dumps(expected)))


def sums_of_stored_trees(path, tokens, numbers):
    """For one row, by a plain loop over the arrays that a table's task once kept."""
    with safetensors.safe_open(path, "np") as file:
        names = "codes", "start", "roots", "nodes", "numbers", "sets"
        codes, start, roots, splits, values, sets = (
            file.get_tensor(f"model.task.trees.{name}") for name in names
        )
    xs = [*(ranks[token] for ranks, token in zip(codes, tokens, strict=True)), *numbers]

    def value(node):
        feature, left, right, set_, goes_left = splits[node]
        if feature < 0:
            return values[node]
        if not np.isnan(x := float(xs[feature])):
            word, bit = divmod(int(x), 32)
            goes_left = x <= values[node] if set_ < 0 else int(sets[set_, word]) >> bit & 1
        return value(left if goes_left else right)

    return start + [sum(map(value, column)) for column in roots.T]


@each([path for path in MODELS if document_in(path)["model"]["task"].get("trees")])
def test_stored_trees_become_a_baseline_that_gives_the_same(path):
    model = gf.Model.load(path)
    xs = model._task.background()
    rows = zip(*Entries.of(xs)[::-1], strict=True)
    sums = np.array([sums_of_stored_trees(path, *row) for row in rows])
    found = np.asarray(model._baselines["boosting"].batch(xs))
    np.testing.assert_allclose(np.diff(found) if found.shape[1] == 2 else found, sums, rtol=1e-9)


@each(NETWORKS)
def test_a_saved_network_and_its_pickle_give_what_they_did(path):
    net, expected = gf.load(path), recorded(path)
    assert_holds(output_of(net, expected["input"]), expected["output"])
    unpickled = unpickle(path.with_suffix(".pickle"))
    assert unpickled.astype("float32") == net.astype("float32")
    assert_holds(output_of(unpickled, expected["input"]), expected["output"])


@each(ESTIMATORS)
def test_a_pickled_estimator_predicts_what_it_did(path):
    estimator = unpickle(path)
    assert_holds(answers_of(estimator), recorded(path))
    assert answers_of(pickle.loads(pickle.dumps(estimator))) == answers_of(estimator)


def test_every_kind_of_node_is_in_a_released_network():
    found = {node.kind for path in NETWORKS for _, node in nodes(gf.load(path))}
    assert set(term_json.NODES) - found == set(), "add it to networks() in releasing.py"


def tags_in(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return {value.get("is") if isinstance(value, dict) else None}.union(*map(tags_in, parts))


def test_this_format_has_a_model_with_each_task_and_each_record():
    own = [document for document in map(document_in, MODELS) if document["format"] == FORMAT]
    written = set(records.PLACES) - {"trees"}  # which is only read
    assert written - tags_in(own) == set(), "add it to trainings() in releasing.py"


def test_every_option_of_training_is_in_a_released_model(tmp_path):
    used = {option for *_, options in releasing.trainings(tmp_path) for option in options}
    of_the_run_only = {"data", "epochs", "checkpoint", "resume", "progress"}
    assert set(inspect.signature(gf.train).parameters) - used == of_the_run_only


def test_each_onnx_case_that_passed_still_passes():
    found = onnx_cases.outcomes(were_passing=True)
    assert [name for _, name, result in found if result != "passed"] == []
    assert len(found) >= 0.9 * len(onnx_cases.PASSING)  # another onnx has slightly other cases


def signature_lines(name, function):
    """Yield a line for the name and one for each parameter, with its position if it has one."""
    yield name
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    public = (p for p in parameters if p.name != "self" and not p.name.startswith("_"))
    for position, p in enumerate(public):
        if p.kind is p.VAR_POSITIONAL or p.kind is p.VAR_KEYWORD:
            yield f"{name}({'*' if p.kind is p.VAR_POSITIONAL else '**'})"
        else:
            place = "keyword" if p.kind is p.KEYWORD_ONLY else position
            default = repr(p.default) if isinstance(p.default, int | float | str | None) else "…"
            yield f"{name}({place}: {p.name}{'' if p.default is p.empty else '=' + default})"


def members(name, kind, is_shown):
    """Yield the lines for a class's fields, properties and methods that the docs show."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith("glassfold"))
    keys = {key for base in bases for key in (*vars(base), *inspect.get_annotations(base))}
    for key in sorted(key for key in keys if not key.startswith("_") and is_shown(key)):
        if inspect.isroutine(member := getattr(kind, key, None)):
            yield from signature_lines(f"{name}.{key}", member)
        elif not name.startswith("sklearn."):  # an estimator's attributes are its parameters
            yield f"{name}.{key}"


def names_in_docs():
    """Return the names that the user docs show as an attribute or a key, or alone as code."""
    root = Path(__file__).parents[1]
    pages = [root / "README.md", *(root / "docs").rglob("*.md")]
    text = "".join(p.read_text(encoding="utf-8") for p in pages if p.name != "architecture.md")
    return set(re.findall(r'(?:\.|[`"](?=\w+[`"(]))(\w+)', text))


def result_of(function):
    """A module imports the classes of its results only when they are asked for."""
    results = (
        Reasons,
        SufficientReason,
        Counterfactual,
        Proofs,
        Guarantee,
        Report,
        Drift,
        Comparison,
        CertificateCheck,
        Circuit,
    )
    hint = function.__annotations__["return"]
    names = function.__globals__ | {kind.__name__: kind for kind in results}
    return eval(hint, names) if isinstance(hint, str) else typing.get_type_hints(function)["return"]


def returned(function):
    kind = result_of(function)
    return typing.get_args(kind)[0] if typing.get_args(kind) else kind


def result_classes():
    """By the call that gives each, since their own names are private."""
    calls = ["check_explanations", "decode", "draw", "explain", "fit", "verify"]
    found = {f"gf.{name}()": returned(getattr(gf, name)) for name in calls}
    for name in ["evaluate", "explain", "predict", "verify", "check", "report", "drift", "compare"]:
        found[f"gf.Model.{name}()"] = returned(getattr(gf.Model, name))
    found["gf.Model.circuit()"] = returned(gf.Model.circuit)
    for name, options in ("explain", ["sufficient", "counterfactual"]), ("verify", ["claim"]):
        _, *others = typing.get_args(result_of(getattr(gf.Model, name)))
        found |= {f"gf.Model.{name}({o})": kind for o, kind in zip(options, others, strict=True)}
    found["gf.decode().best"] = returned(found["gf.decode()"].best.fget)
    return found | {"gf.inspect()[]": returned(returned(gf.inspect).__getitem__)}


@functools.cache
def results_by_command():
    table = gf.Model.load(path := RELEASED / "format-1" / "table.gf")
    forecast = gf.Model.load(other := RELEASED / "format-1" / "forecast.gf")
    with notes():
        return {
            "evaluate": table.evaluate(data_for(path)),
            "drift": table.drift(data_for(path)),
            "compare": table.compare(table, data_for(path)),
            "report": Report([], ""),
            "check": CertificateCheck(True),
            "explain": table.explain(data_for(path), row=1),
            "verify": forecast.verify(data_for(other), row=20, radius=0.0, within=100),
            "verify --range": forecast.verify(range=":"),
            "verify --ignores": forecast.verify(ignores=forecast._task.target.name),
            "explain --sufficient": table.explain(
                data_for(path), row=1, sufficient=True, timeout=1
            ),
            "explain --counterfactual": table.explain(
                data_for(path), row=1, counterfactual=True, timeout=1
            ),
        }


def surface(is_shown):
    """Yield a line for each promise. The reference lists every public name, parameter and flag.
    Members and JSON keys count only if they pass `is_shown`."""
    public = {f"gf.{name}": getattr(gf, name) for name in gf.__all__}
    public |= {
        f"sklearn.{name}": getattr(glassfold.sklearn, name) for name in ("Classifier", "Regressor")
    }
    for name, value in public.items():
        is_made_by_hand = name not in ("gf.Model", "gf.Network", "gf.Architecture")
        yield from (
            signature_lines(name, value)
            if is_made_by_hand and not isinstance(value, gf.Architecture)
            else [name]
        )
        yield from members(name, value, is_shown) if isinstance(value, type) else ()
    for name, kind in result_classes().items():
        yield from members(name, kind, is_shown)
    for tag, kind in RECORDS.items():  # a default is what an older file means
        defaults = (f for f in dataclasses.fields(kind) if f.default is not dataclasses.MISSING)
        yield from (f"file: {tag}.{field.name}={field.default!r}" for field in defaults)
    for name, command in app.commands.items():
        words = (word for p in command.params for word in [*p.opts, *p.secondary_opts])
        yield f"glassfold {name}"
        yield from (f"glassfold {name} {word}" for word in words if word.startswith("-"))
    yield from (
        f"glassfold {name} --json: {key}"
        for name, result in results_by_command().items()
        for key in filter(is_shown, result.to_dict())
        if name == "verify" or not key.startswith("counterexample_")  # only if one is found in time
    )


def pinned():
    return set(SURFACE.read_text(encoding="utf-8").splitlines())


def test_what_is_pinned_still_works():
    lines = set(surface(lambda _: True))
    lines |= {re.sub(r"=.*\)$", ")", line) for line in lines}  # an argument may gain a default
    lines.add("file: table.trees=None")  # a field that is only read, and becomes a baseline
    assert sorted(pinned() - lines) == [], "this would break programs"


def test_what_the_docs_show_is_pinned():
    unpinned = set(surface(names_in_docs().__contains__)) - pinned()
    assert sorted(unpinned) == [], "this is a new promise: pin it, or make it private"


if __name__ == "__main__":
    releasing.write(RELEASED / f"format-{FORMAT}")
    pickled_values.write(RELEASED / f"pickles-{FORMAT}")
    stored_certificates.write()
    lines = pinned().union(surface(names_in_docs().__contains__))
    SURFACE.write_text("".join(f"{line}\n" for line in sorted(lines)), encoding="utf-8")
