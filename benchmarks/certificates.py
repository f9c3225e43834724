"""Certificates of what the other benchmarks prove: how many are accepted, their cost and size.

    python benchmarks/certificates.py DATA_FOLDER MODEL_FOLDER [--parts NAME ...] [--match REGEX]
        [--rows N] [--sample N] [--minutes M] [--coverage] [--commands]

The parts are guarantees, forests, claims and acasxu. Each asks its questions in a random order,
so to stop early gives a fair sample: after `--sample` questions, or its share of `--minutes`.
`--match` keeps the questions whose names match, as the output prints them. Models are made into
MODEL_FOLDER if they are not there. The part `forests` needs XGBoost, and `claims` LightGBM.

Times are of the Python calls, each on a model that has just been loaded. A call of under a second
is made twice, and the shorter counts, so that no import does. With `--coverage` nothing is timed:
each question is asked once, with a certificate, and only those that fall short are printed.
`--commands` only times the trained orders of the guarantees through the command, with its start.
"""

import argparse
import csv
import itertools
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import NamedTuple

import forest_proofs
import guarantee_models
import numpy as np
import pandas as pd
from claims import CLAIMS, imported_lightgbm
from guarantees import DOLLARS_MORE, DOLLARS_WITHIN, FIXED
from table_data import QUANTITIES, parts

import glassfold as gf
import glassfold_check
from glassfold.review.competition import prove_file


class Question(NamedTuple):
    name: str
    file: Callable[[], Path]  # the model's, which it makes if it must
    ask: Callable  # from the loaded model, and perhaps `certificate`, to the answer


def kept(given, name, make):
    def file():
        if not (path := Path(given.kept, f"{name}.gf")).exists():
            make().save(path)
        return path

    return file


def verify(*data, **options):
    return lambda model, **more: model.verify(*data, **options, **more)


def of_rows(name, file, rows, more, within, fixed=None, **limit):
    """`more` is how far a counterfactual must raise a quantity."""

    def change(row, model, **given):
        to = (model.predict(row)[0] + more, None) if more else None
        return model.explain(row, row=1, counterfactual=True, to=to, fixed=fixed, **limit, **given)

    def reason(row, model, **given):
        return model.explain(row, row=1, sufficient=True, within=within, **limit, **given)

    for i in range(len(rows)):
        yield Question(f"{name}: counterfactual {i + 1}", file, partial(change, rows.iloc[[i]]))
        yield Question(f"{name}: sufficient {i + 1}", file, partial(reason, rows.iloc[[i]]))


def guarantees(given):
    for table, (column, _) in guarantee_models.TABLES.items():
        _, test, target = guarantee_models.rows(given.folder, table)
        trends = test.assign(y=pd.factorize(test[target], sort=True)[0]).corr(numeric_only=True).y
        amounts = (DOLLARS_MORE, DOLLARS_WITHIN) if table == "california" else (None, None)
        for net in guarantee_models.NETS:
            make = partial(guarantee_models.model, given.folder, given.kept, table, net)
            file = kept(given, name := f"{table}-{net}", make)
            if net != "mlp":
                monotone = kept(given, f"{name}-monotone", partial(make, True))
                yield Question(f"{name}: trained order", monotone, verify(increasing=column))
            if net == "additive":
                yield Question(f"{name}: range", file, verify(range=":"))
            if table == "adult":
                yield Question(f"{name}: ignores sex", file, verify(test, ignores="sex"))
            for each, trend in trends.drop([target, "y"], errors="ignore").items():
                claim = {"increasing" if trend > 0 else "decreasing": each}
                yield Question(f"{name}: order {each}", file, verify(**claim, timeout=19))
            some = test.iloc[: given.rows]
            yield from of_rows(name, file, some, *amounts, fixed=FIXED[table], timeout=10)


def forests(given):
    def xgboost(table, trees, depth):
        name = f"{table}-xgboost-{trees}x{depth}"
        make = partial(forest_proofs.imported, given.folder, table, trees, depth)
        return name, kept(given, name, lambda: make()[0])

    largest = [(table, 500, 6) for table in forest_proofs.COLUMNS]
    for table, *size in [*forest_proofs.MODELS, *largest]:
        name, file = xgboost(table, *size)
        column = forest_proofs.COLUMNS[table][0]
        yield Question(f"{name}: trained order", file, verify(increasing=column))
        if (table, *size) not in largest:
            yield Question(f"{name}: range", file, verify(range=":"))
    for table in forest_proofs.COLUMNS:
        _, test, target = parts(given.folder, table, 0)
        rows = test.drop(columns=target).iloc[: given.rows]
        amounts = (0.5, 1.0) if table in QUANTITIES else (None, None)
        yield from of_rows(*xgboost(table, 300, 6), rows, *amounts)


def claims(given):
    def keeping(table, net, named):
        rows, test, target = parts(given.folder, table, 0)
        if net == "lightgbm":
            return imported_lightgbm(table, rows, target).repair(rows, claims=named)
        return gf.train(rows, target, test=test, net=net, claims=named)

    for table, net in itertools.product(CLAIMS, ["blend", "additive", "forest", "lightgbm"]):
        named = [{"name": f"claim {i}", **claim} for i, claim in enumerate(CLAIMS[table], 1)]
        file = kept(given, name := f"{table}-{net}-claims", partial(keeping, table, net, named))
        yield from (Question(f"{name}: {c['name']}", file, verify(claims=[c])) for c in named)


def acasxu(given):
    folder = Path(given.folder, "vnncomp")
    for row in csv.DictReader((folder / "instances.csv").read_text("utf-8").splitlines()):
        if row["family"] == "acasxu" and row["verdict"] == "unsat":
            network, prop = folder / row["network"], folder / row["property"]
            ask = partial(prove_file, path=prop, timeout=116, seed=0)
            yield Question(f"{network.name}: {prop.name}", partial(Path, network), ask)


def timed(call, prepare):
    """Time `call` on what `prepare` gives."""
    times = []
    while not times or (times[0] < 1 and len(times) < 2):
        subject, start = prepare(), time.perf_counter()
        result = call(subject)
        times.append(time.perf_counter() - start)
    return result, min(times)


def proves_something(answer):
    if hasattr(answer, "verdict"):
        return answer.verdict == "proved" or getattr(answer, "counts", {}).get("proved")
    return getattr(answer, "least_distance", 1) > 0


def rejection(model, certificate):
    try:
        glassfold_check.check(model, certificate)
    except (glassfold_check.Rejected, FileNotFoundError) as error:
        return str(error)
    return None


def loaded(file):
    return gf.Model.load(file) if file.suffix == ".gf" else file


def outcome(question, answer, reason):
    """Return a row of the table, and in words what falls short."""
    left_out = answer.certificate["left_out"]
    faults = [f"NOT ACCEPTED: {reason}"] * bool(reason) + [f"LEFT OUT: {x}" for x in left_out]
    return {"name": question.name, "accepted": not reason, "whole": not faults}, faults


def cover(question, certificate):
    answer = question.ask(loaded(file := question.file()), certificate=certificate)
    if not proves_something(answer):
        return None
    run, faults = outcome(question, answer, reason := rejection(file, certificate))
    if faults:
        print(question.name, *faults, sep="; ", flush=True)
    return run | {"size": 0 if reason else certificate.stat().st_size}


def measure(question, certificate):
    load = partial(loaded, question.file())
    answer, proving = timed(question.ask, load)
    if proves_something(answer):
        answer, writing = timed(partial(question.ask, certificate=certificate), load)
    if not proves_something(answer):
        print(f"{question.name}: nothing is proved, in {proving:.2f} s", flush=True)
        return None
    reason, checking = timed(partial(rejection, certificate=certificate), question.file)
    run, faults = outcome(question, answer, reason)
    size = 0 if reason else certificate.stat().st_size
    print(
        f"{question.name}: {proving:.2f} s, {writing:.2f} s with a certificate, "
        f"{checking:.2f} s to check, {size:,} bytes",
        *faults,
        sep="; ",
        flush=True,
    )
    return run | {"size": size, "proving": proving, "writing": writing, "checking": checking}


def summary(name, runs):
    """Return a row of the table, by heading."""
    good = runs[runs.accepted]
    cells = {"Questions": name}
    cells["Proved, accepted, whole"] = f"{len(runs)}, {len(good)}, {runs.whole.sum()}"
    if "proving" in runs:
        added, ratios = good.writing / good.proving - 1, good.checking / good.proving
        in_all = good.writing.sum() / max(good.proving.sum(), 1e-9) - 1
        cells["Time added: in all, median"] = f"{in_all:.0%}, {added.median():.0%}"
        cells["Median added, s"] = f"{(good.writing - good.proving).median():.2f}"
        cells["Checking over proving: median, most"] = f"{ratios.median():.2f}, {ratios.max():.2f}"
    sizes = good["size"] / 1e3
    return cells | {"Size: median, most, kB": f"{sizes.median():,.0f}, {sizes.max():,.0f}"}


def time_commands(given, certificate):
    """Print what a certificate adds to each command, as the least of three runs that take turns."""
    for question in guarantees(given):
        if question.name.endswith("trained order"):
            column = guarantee_models.TABLES[question.name.split("-")[0]][0]
            command = [sys.executable, "-m", "glassfold", "verify", question.file()]
            runs = [
                ["--increasing", column, *more] for more in ([], ["--certificate", certificate])
            ]
            run = partial(subprocess.run, check=True, capture_output=True)
            times = [timeit(partial(run, command + each), number=1) for each in runs * 3]
            plain, certified = np.reshape(times, (3, 2)).min(0)
            print(f"{question.name}: {plain:.2f} s, and {certified / plain - 1:.0%} more")


PARTS = {part.__name__: part for part in (guarantees, forests, claims, acasxu)}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("kept")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--match", default="")
    parser.add_argument("--rows", type=int, default=50)
    parser.add_argument("--sample", type=int)
    parser.add_argument("--minutes", type=float, default=np.inf)
    parser.add_argument("--coverage", action="store_true")
    parser.add_argument("--commands", action="store_true")
    given, runs = parser.parse_args(), []
    if given.commands:
        with tempfile.TemporaryDirectory() as folder:
            time_commands(given, Path(folder, "proof.cert"))
        return
    ask = cover if given.coverage else measure
    warnings.simplefilter("ignore", UserWarning)
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    end = time.perf_counter() + 60 * given.minutes
    for done, part in enumerate(given.parts):
        questions = [each for each in PARTS[part](given) if re.search(given.match, each.name)]
        stop = (now := time.perf_counter()) + (end - now) / (len(given.parts) - done)
        for i in np.random.default_rng(0).permutation(len(questions))[: given.sample]:
            if time.perf_counter() > stop:
                break
            with tempfile.TemporaryDirectory() as folder:
                if run := ask(questions[i], Path(folder, "proof.cert")):
                    runs.append(run | {"part": part})
    if not runs:
        parser.error("no question was proved")
    runs = pd.DataFrame(runs)
    orders = runs[runs.name.str.endswith("trained order")]
    groups = [*runs.groupby("part", sort=False), ("trained orders", orders), ("all", runs)]
    rows = [summary(name, some) for name, some in groups if len(some)]
    print()
    for cells in [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]:
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
