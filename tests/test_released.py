"""What has been released keeps working: its model files, names, signatures, flags and JSON keys.

`python tests/test_released.py` adds what is new to `tests/released`. It never changes a model.
"""

import inspect
import json
from pathlib import Path

import pandas as pd
import pytest
import tiny_models
import typer
from PIL import Image
from samples import notes

import glassfold as gf
import glassfold.sklearn
from glassfold.cli import app
from glassfold.formats.model_file import FORMAT

RELEASED = Path(__file__).parent / "released"
MODELS = sorted(RELEASED.glob("format-*/*.gf"))


def data_for(model):
    (data,) = (
        path for path in model.parent.glob(f"{model.stem}.*") if path.suffix not in (".gf", ".json")
    )
    return data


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


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_saved_model_opens_whole_and_predicts_what_it_did(path):
    assert_holds(said_by(path), json.loads(path.with_suffix(".json").read_text()))


def said_by(path):
    model = gf.Model.load(path)
    with notes():
        predicted = model.predict(data_for(path)).to_dict()
    kept = {
        "evaluation": model.evaluation.to_dict(),
        "notes": model.notes,
        "history": model.history[-1],
    }
    return {"predict": predicted, "weights": model.net.weight_count, **kept}


def test_this_format_has_a_model_of_each_task():
    own = {path.stem for path in MODELS if path.parent.name == f"format-{FORMAT}"}
    assert own == set(tiny_models.TASKS)


def described(name, function):
    """A line for the name and each parameter. Only a keyword-only one may move."""
    yield name
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return
    for position, p in enumerate(p for p in parameters if not p.name.startswith("_")):
        place = "keyword" if p.kind is p.KEYWORD_ONLY else position
        default = repr(p.default) if isinstance(p.default, int | float | str | None) else "…"
        yield f"{name}({place}: {p.name}{'' if p.default is p.empty else '=' + default})"


def surface():
    table = gf.Model.load(path := RELEASED / "format-1" / "table.gf")
    forecast = gf.Model.load(other := RELEASED / "format-1" / "forecast.gf")
    public = {f"gf.{name}": getattr(gf, name) for name in gf.__all__}
    public |= {
        f"sklearn.{name}": getattr(glassfold.sklearn, name) for name in ("Classifier", "Regressor")
    }
    for name, value in public.items():
        is_made_by_hand = name not in ("gf.Model", "gf.Network", "gf.Architecture")
        yield from (
            described(name, value)
            if is_made_by_hand and not isinstance(value, gf.Architecture)
            else [name]
        )
        for key, member in inspect.getmembers(value) if isinstance(value, type) else ():
            if not key.startswith("_") and getattr(member, "__module__", "").startswith(
                "glassfold"
            ):
                yield from described(f"{name}.{key}", member)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (
            f"glassfold {name} {word}"
            for p in command.params
            for word in [*p.opts, *p.secondary_opts]
        )
    with notes():
        results = {
            "evaluate": table.evaluate(data_for(path)),
            "explain": table.explain(data_for(path), row=1),
            "verify": forecast.verify(data_for(other), row=20, radius=0.0, within=100),
        }
    yield from (
        f"glassfold {name} --json: {key}"
        for name, result in results.items()
        for key in result.to_dict()
    )


def test_the_public_surface_is_as_pinned():
    pinned, found = (
        set((RELEASED / "surface.txt").read_text(encoding="utf-8").splitlines()),
        set(surface()),
    )
    assert sorted(pinned - found) == [], "this would break programs"
    assert sorted(found - pinned) == [], "this is a new promise: pin it, or make it private"


def add_model(task, path):
    model, data = tiny_models.model_and_data(task)
    model.save(path)
    if isinstance(data, pd.DataFrame):
        data[:20].to_csv(path.with_suffix(".csv"), index=False)
    elif task == "image":
        Image.open(min(Path(data).glob("*/0.png"))).save(path.with_suffix(".png"))
    else:
        lines = (line if isinstance(line, str) else "\t".join(line) for line in data[:5])
        path.with_suffix(".txt").write_text("\n".join(lines) + "\n")
    path.with_suffix(".json").write_text(json.dumps(said_by(path)) + "\n")


if __name__ == "__main__":
    (folder := RELEASED / f"format-{FORMAT}").mkdir(exist_ok=True)
    for task in tiny_models.TASKS:
        if not (folder / f"{task}.gf").exists():
            add_model(task, folder / f"{task}.gf")
    with (RELEASED / "surface.txt").open("a+", encoding="utf-8") as file:
        file.seek(0)
        pinned = set(file.read().splitlines())
        file.writelines(f"{line}\n" for line in dict.fromkeys(surface()) if line not in pinned)
