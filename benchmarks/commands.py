"""How long each command of each task takes, on a small input and on one 20 times as large.

    python benchmarks/commands.py DATA_FOLDER [--tasks ...] [--commands ...] [--sizes ...]
                                              [--keep FOLDER] [--empty-cache] [--longest S] [--cpu]

Each command starts a process, which then makes the same call from Python, now that it is warm. A
task starts with an empty cache, which its commands share, in the order of `COMMANDS`. Every model
is trained for one epoch, and the answers are those of the model that the large input trains.
The slowest commands, `train` and `report`, get only the large input, unless `--sizes` is given.
"""

import argparse
import compileall
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

SIZES = {"small": 1, "large": 20}
REPEATED_UNDER = 0.5  # seconds. A quicker call from Python is timed again, with a warm model


def table(data, folder, times):
    from large_tables import long_table
    from lightgbm import LGBMClassifier

    rows = long_table(5000 * times)
    learnt, asked = rows[::2], rows[1::2]
    learnt.to_csv(folder / "learnt.csv", index=False)
    asked.to_csv(folder / "asked.csv", index=False)
    xs = learnt.drop(columns="y").astype({f"c{n}": "category" for n in range(6)})
    LGBMClassifier(verbose=-1).fit(xs, learnt["y"]).booster_.save_model(folder / "lightgbm.txt")
    claim = '[[claim]]\nname = "High x4 is accepted"\nalways = "1"\nwhere = "x4>=3"\n'
    (folder / "claims.toml").write_text(claim)


def forecast(data, folder, times):
    import pandas as pd

    rows = pd.read_csv(data / "m4" / "hourly-train.csv.gz")
    rows = rows[rows["series"].isin(rows["series"].unique()[: 2 * times])]
    rows[rows.groupby("series").cumcount() < 500].to_csv(folder / "learnt.csv", index=False)
    rows.to_csv(folder / "asked.csv", index=False)


def image(data, folder, times):
    from PIL import Image

    from glassfold.data.readers.images import read_pictures

    for name, digits in zip(("learnt", "asked"), read_pictures(data / "mnist"), strict=True):
        for row in range(200 * times):
            its_class = folder / name / str(digits.labels[row])
            its_class.mkdir(parents=True, exist_ok=True)
            Image.fromarray(digits.content[row, ..., 0]).save(its_class / f"{row}.png")


def text(data, folder, times):
    """A text is two of SST's sentences, of the same sentiment."""
    import pandas as pd
    from accuracy import sentences

    for name, source in [("learnt", "train.txt"), ("asked", "test.txt")]:
        rows = pd.read_csv(sentences(data / "sst" / source, folder)).groupby("sentiment")
        first, second = (rows.sample(300 * times, replace=True, random_state=n) for n in (0, 1))
        first["sentence"] += " " + second["sentence"].to_numpy()
        first.sample(frac=1, random_state=0).to_csv(folder / f"{name}.csv", index=False)
    (folder / "words.txt").write_text("the: a, this\nand: but\nis: was\nof: in\n")


def tree(data, folder, times):
    lines = (data / "sst" / "train.txt").read_bytes().splitlines(keepends=True)
    (folder / "learnt.txt").write_bytes(b"".join(lines[::2][: 100 * times]))
    (folder / "asked.txt").write_bytes(b"".join(lines[1::2][: 100 * times]))


def translation(data, folder, times):
    lines = gzip.decompress((data / "tatoeba" / "deu.txt.gz").read_bytes()).splitlines(True)
    short, stride = lines[:36_000], SIZES["large"] // times
    (folder / "learnt.txt").write_bytes(b"".join(short[:: 6 * stride]))
    (folder / "asked.txt").write_bytes(b"".join(short[3 :: 60 * stride]))


# By task: what writes its inputs, their ending, the options of `train`, and those of `verify`.
TASKS = {
    "table": (table, ".csv", {"target": "y"}, {"radius": 0.01}),
    "forecast": (
        *(forecast, ".csv"),
        {"target": "value", "time": "time", "series": "series", "horizon": 12},
        {"radius": 0.1},
    ),
    "image": (image, "", {}, {"radius": 0.001}),
    "text": (text, ".csv", {"target": "sentiment", "text": "sentence"}, {"vary": "words.txt"}),
    "tree": (tree, ".txt", {"task": "tree"}, None),
    "translation": (translation, ".txt", {"task": "translation"}, None),
}
COMMANDS = "train", "import", "predict", "evaluate", "explain", "explain-row", "verify-row"
COMMANDS += "drift", "compare", "repair", "report", "export", "show"


def calls_of(task, size):
    """The arguments and options of each command that applies, to be run in the size's folder."""
    _, ending, training, varying = TASKS[task]
    learnt, model, row = f"learnt{ending}", "../large/model.gf", {"row": 20}
    asked = [model, f"asked{ending}"]
    calls = {name: (asked, {}) for name in ("predict", "evaluate", "explain", "drift")}
    calls["train"] = [learnt], training | {"epochs": 1, "out": "model.gf"}
    calls["explain-row"] = asked, row
    calls["compare"] = [model, *asked], {}
    calls["report"] = asked, {"out": "report.html"}
    if varying:
        calls["verify-row"] = asked, row | varying
    if task == "table":
        calls["import"] = ["lightgbm.txt"], {"data": learnt, "target": "y", "out": "imported.gf"}
        calls["repair"] = asked, {"claims": "claims.toml", "out": "repaired.gf"}
    if size == "small":  # these read no data
        calls |= {"export": ([model], {"out": "model.onnx"}), "show": ([model], {})}
    return calls


def from_python(name, arguments, options):
    """The call that does what a command does, but for reading and writing models."""
    import glassfold as gf

    out = options.pop("out", None)
    if name in ("train", "import"):
        return lambda: (gf.train if name == "train" else gf.import_model)(*arguments, **options)
    method = getattr(gf.Model.load(arguments[0]), name)
    return lambda: method(*arguments[1:], *[out] * (name in ("report", "export")), **options)


def clocks():
    return time.time(), time.process_time()


def seconds(call):
    start, _, end = clocks(), call(), clocks()
    return end[0] - start[0], end[1] - start[1]


def first_steps():
    """Return a dict that will hold the longest call of each compiled part of training."""
    from glassfold.training import steps

    longest = {}

    def timed(function):
        def call(*given):
            start, result = time.time(), function(*given)
            longest[function] = max(longest.get(function, 0), time.time() - start)
            return result

        return call

    steps.start, steps.advance = timed(steps.start), timed(steps.advance)
    return longest


def measure(name, arguments, options, deadline):
    """In a new process: run a command and then its call from Python, and write what they took."""
    import resource

    from glassfold.cli import main
    from glassfold.cli.cache import use_cache

    use_cache()  # before `first_steps` imports JAX
    flags = [f"--{key}={value}" for key, value in options.items()]
    sys.argv[1:], longest = [name, *arguments, *flags], first_steps() if name == "train" else {}
    try:
        main()
    except SystemExit as end:
        if end.code not in (0, None, 1, 3):  # the last two are verdicts
            raise
    took = {"end": clocks(), "first step": sum(longest.values())}
    took["GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if time.time() < deadline:
        call = from_python(name, arguments, options)
        took["warm"] = seconds(call)
        took["warm"] = seconds(call) if took["warm"][0] < REPEATED_UNDER else took["warm"]
    Path("took.json").write_text(json.dumps(took))


def in_new_process(folder, cache, function, *arguments):
    """This process stays small, since a child's peak memory starts at its parent's size."""
    here = str(Path(__file__).resolve().parent)
    code = f"import sys; sys.path += [{here!r}]; import commands; commands.{function}(*{arguments})"
    environment = os.environ | {"GLASSFOLD_CACHE": cache}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True
    )
    if done.returncode:
        print(f"{function}{arguments} failed in {folder}:\n{done.stderr.decode()}", flush=True)
    return not done.returncode


def timed(folder, cache, name, call, longest):
    """The command's and the warm call's seconds, each by the clock and of CPU, and the rest."""
    start = time.time()
    given = name.removesuffix("-row"), *call, start + longest
    if not in_new_process(folder, cache, "measure", *given):
        return {"GB": 0, "first step": 0}
    took = json.loads((folder / "took.json").read_text())
    return took | {"command": (took["end"][0] - start, took["end"][1])}


def write_inputs(task, data, sizes):
    for size in sizes:
        Path(size).mkdir(exist_ok=True)
        TASKS[task][0](Path(data), Path(size), SIZES[size])
        Path(size, "written").touch()


def run_task(task, asked, scratch):
    def new_cache():
        return tempfile.mkdtemp(dir=scratch)

    folder, shared = (asked.keep or scratch) / task, new_cache()
    folder.mkdir(parents=True, exist_ok=True)
    if missing := [size for size in SIZES if not (folder / size / "written").exists()]:
        in_new_process(folder, shared, "write_inputs", task, str(asked.data.resolve()), missing)
    will_train = "train" in asked.commands and "large" in (asked.sizes or SIZES)
    if not will_train and not (folder / "large" / "model.gf").exists():
        timed(folder / "large", new_cache(), "train", calls_of(task, "large")["train"], 0)
    for name in sorted(asked.commands, key=COMMANDS.index):
        took = {}
        for size in asked.sizes or (["large"] if name in ("train", "report") else SIZES):
            if call := calls_of(task, size).get(name):
                cache = new_cache() if asked.empty_cache else shared
                took[size] = timed(folder / size, cache, name, call, asked.longest)
        if not took:
            continue
        cells = [
            f"{took[size][way][asked.cpu]:8.2f}" if way in took.get(size, {}) else " " * 8
            for way in ("command", "warm")
            for size in SIZES
        ]
        peak, step = (max(each[key] for each in took.values()) for key in ("GB", "first step"))
        remark = f"   first step {step:.1f} s" if step else ""
        print(f"{task:12}{name:12}{''.join(cells)}{peak:8.2f}{remark}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    for flag, choices in {"--tasks": TASKS, "--commands": COMMANDS}.items():
        parser.add_argument(flag, nargs="+", choices=[*choices], default=[*choices])
    parser.add_argument("--sizes", nargs="+", choices=[*SIZES])
    parser.add_argument("--keep", type=Path, help="a folder, to make inputs and models only once")
    parser.add_argument("--empty-cache", action="store_true", help="for every command")
    parser.add_argument(
        "--longest", type=float, default=8, help="seconds; a slower command is not called again"
    )
    parser.add_argument("--cpu", action="store_true", help="give seconds of CPU, not of the clock")
    asked = parser.parse_args()
    compileall.compile_dir(Path(find_spec("glassfold").origin).parent, quiet=1)  # as pip does
    print(f"{'seconds':24}{'command':>16}{'from Python':>16}{'GB':>8}")
    print(" " * 24 + "".join(f"{size:>8}" for size in [*SIZES] * 2))
    with tempfile.TemporaryDirectory() as scratch:
        for each in asked.tasks:
            run_task(each, asked, Path(scratch))
