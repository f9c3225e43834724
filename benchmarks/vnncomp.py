"""The competition's instances, each as a whole process with an empty cache.

python benchmarks/vnncomp.py DATA_FOLDER [--set vnncomp-hard] [--families acasxu,oval21] [--every N]
    [--timeout SECONDS] [--inside] [--before CHECKOUT] [--marabou FOLDER]

DATA_FOLDER has vnncomp/instances.csv and vnncomp-hard/instances.csv.
For Marabou, first: pip install --target FOLDER maraboupy
The exit status is 1 if glassfold gave a wrong verdict or counterexample, or failed.
"""

import argparse
import compileall
import csv
import functools
import gzip
import math
import operator
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

import glassfold

LIMITS, USUAL_LIMIT = {"acasxu": 116}, 60  # in seconds
GRACE = 10  # past its limit by so much, a process is killed
MEANINGS = {
    "<=": operator.le,
    "<": operator.lt,
    ">=": operator.ge,
    ">": operator.gt,
    "=": operator.eq,
    "+": lambda *terms: sum(terms),
    "-": lambda first, *rest: first - sum(rest) if rest else -first,
    "*": lambda *factors: math.prod(factors),
    "and": lambda *parts: all(parts),
    "or": lambda *parts: any(parts),
}


class Instance(NamedTuple):
    family: str
    network: Path
    property: Path
    verdict: str
    limit: float


class Run(NamedTuple):
    word: str
    seconds: float
    fault: str = ""

    def solves(self, instance):
        return self.word == instance.verdict and self.seconds <= instance.limit and not self.fault


def unzipped(path):
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def is_satisfied(text, values):
    """In exact arithmetic, and with none of glassfold's code."""
    stack = [[]]
    for word in re.findall(r"[()]|[^\s()]+", re.sub(";.*", "", text)):
        if word == "(":
            stack.append([])
        else:
            done = stack.pop() if word == ")" else word
            stack[-1].append(done)

    def value(term):
        if isinstance(term, list):
            return MEANINGS[term[0]](*map(value, term[1:]))
        return values[term] if term[0] in "XY" else Fraction(term)

    return all(value(command[1]) for command in stack[0] if command[0] == "assert")


def fault_of_witness(instance, witness):
    written = dict(re.findall(r"\(([XY]_\d+) (\S+?)\)", witness))
    xs, ys = ([v for name, v in written.items() if name[0] == letter] for letter in "XY")
    session = onnxruntime.InferenceSession(unzipped(instance.network))
    (given,) = session.get_inputs()
    shape = [size if isinstance(size, int) else 1 for size in given.shape]
    dtype = np.float64 if "double" in given.type else np.float32
    outputs = session.run(None, {given.name: np.array(xs, float).astype(dtype).reshape(shape)})
    real = np.concatenate([np.ravel(output) for output in outputs]).tolist()
    if len(ys) != len(real) or not np.allclose(np.array(ys, float), real, rtol=1e-3, atol=1e-4):
        return "WRONG OUTPUTS IN THE WITNESS"
    values = {name: Fraction(number) for name, number in written.items()}
    values |= {f"Y_{i}": Fraction(y) for i, y in enumerate(real)}
    return "" if is_satisfied(unzipped(instance.property).decode(), values) else "NOT CONFIRMED"


def judged(instance, word, seconds, witness=None):
    faults = [fault_of_witness(instance, witness)] if word == "sat" and witness is not None else []
    faults.append("WRONG VERDICT" * ({word, instance.verdict} == {"sat", "unsat"}))
    return Run(word, seconds, ", ".join(filter(None, faults)))


def process(words, limit, **variables):
    """What it did, or None if it was killed; and how long it took."""
    start = time.perf_counter()
    try:
        done = subprocess.run(
            [sys.executable, "-m", *map(str, words)],
            capture_output=True,
            text=True,
            timeout=limit + GRACE,
            env=os.environ | {name: str(value) for name, value in variables.items()},
        )
    except subprocess.TimeoutExpired:
        done = None
    return done, time.perf_counter() - start


def from_results(instance, results, seconds):
    word, _, witness = results.read_text().partition("\n")
    return judged(instance, word, seconds, witness)


def by_command(instance, scratch, **variables):
    words = ["glassfold", "verify", instance.network, instance.property]
    words += ["--timeout", instance.limit, "--results", results := scratch / "results.txt"]
    done, seconds = process(words, instance.limit, GLASSFOLD_CACHE=scratch / "cache", **variables)
    if done is None or not results.exists():
        return Run("error", seconds, "KILLED" if done is None else done.stderr.strip()[-200:])
    return from_results(instance, results, seconds)


def inside(instance, scratch):
    """The network is open already. Reading the property is part of the time."""
    from glassfold.model.bare import open_model

    model, results = open_model(instance.network), scratch / "results.txt"
    start = time.perf_counter()
    model.verify(instance.property, timeout=instance.limit, results=results)
    return from_results(instance, results, time.perf_counter() - start)


def by_marabou(instance, scratch, folder, options):
    (network := scratch / "network.onnx").write_bytes(unzipped(instance.network))
    (stated := scratch / "property.vnnlib").write_bytes(unzipped(instance.property))
    words = ["maraboupy", network, stated, "--verbosity", 0, "--timeout", math.ceil(instance.limit)]
    done, seconds = process(words + options.split(), instance.limit, PYTHONPATH=folder)
    found = done and re.search(r"^(sat|unsat|timeout|unknown)\b", done.stdout.lower(), re.MULTILINE)
    return judged(instance, found[1] if found else "error" if done else "timeout", seconds)


def instances(asked):
    folder = asked.data / asked.set
    with (folder / "instances.csv").open() as file:
        rows = list(csv.DictReader(file))
    known = list(dict.fromkeys(row["family"] for row in rows))
    for family in asked.families.split(",") if asked.families else known:
        if family not in known:
            sys.exit(f"There is no family {family}. Choose from {', '.join(known)}.")
        limit = asked.timeout or LIMITS.get(family, USUAL_LIMIT)
        for row in [row for row in rows if row["family"] == family][:: asked.every]:
            files = folder / row["network"], folder / row["property"]
            yield Instance(family, *files, row["verdict"], limit)


def median(numbers):
    return f"{statistics.median(numbers):.3g}" if numbers else "-"


def print_table(runs, ways):
    """A time is over all of a family's instances, and a ratio over those that both solve."""
    ratio = " | Marabou's time over ours | both solve" * ("marabou" in ways)
    columns = "solved", "faults", "errors", "median s", "slowest s", "total s"
    columns += ("total over before's",) * ("before" in ways)
    heading = "| family | instances | way | " + " | ".join(columns) + ratio + " |"
    print(f"\n{heading}\n" + "| --- " * (heading.count("|") - 1) + "|")
    families = {i.family: [j for j in runs if j.family == i.family] for i in runs}
    for family, own in (families | {"all": list(runs)}).items():
        for way in ways:
            each, solved = [runs[i][way] for i in own], [i for i in own if runs[i][way].solves(i)]
            seconds = [run.seconds for run in each]
            cells = [family, len(own), way, len(solved), sum(bool(run.fault) for run in each)]
            cells += [sum(run.word == "error" for run in each), median(seconds)]
            cells += [f"{max(seconds):.3g}", f"{sum(seconds):.1f}"]
            if "before" in ways:
                cells.append(f"{sum(seconds) / sum(runs[i]['before'].seconds for i in own):.2f}")
            if ratio:
                both = [runs[i] for i in solved if runs[i]["marabou"].solves(i)]
                cells += [median([r["marabou"].seconds / r[way].seconds for r in both]), len(both)]
            print("| " + " | ".join(map(str, cells)) + " |")


def main():
    workers = f"--snc --num-workers {os.cpu_count()}"
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--set", default="vnncomp", help="a folder of instances in the data")
    parser.add_argument("--families", help="with commas between them; by default all")
    parser.add_argument("--every", type=int, default=1, help="every Nth instance of each family")
    parser.add_argument("--timeout", type=float, help="by default 116 for acasxu, and else 60")
    parser.add_argument("--inside", action="store_true", help="also time a running process")
    parser.add_argument("--before", type=Path, help="take turns with this checkout's source")
    parser.add_argument("--marabou", type=Path, help="also run Marabou, from this folder")
    parser.add_argument("--marabou-options", default=workers, help=f"by default {workers}")
    asked = parser.parse_args()
    if asked.marabou and not (asked.marabou / "maraboupy").is_dir():
        parser.error(f"there is no maraboupy in {asked.marabou}")
    if asked.before and not (asked.before / "src" / "glassfold").is_dir():
        parser.error(f"there is no src/glassfold in {asked.before}")
    onnxruntime.set_default_logger_severity(3)
    for source in [*glassfold.__path__, *([asked.before / "src"] if asked.before else [])]:
        compileall.compile_dir(source, quiet=2)  # as installing a package does
    ways = {"command": by_command} | ({"inside": inside} if asked.inside else {})
    if asked.before:
        ways["before"] = functools.partial(by_command, PYTHONPATH=asked.before.resolve() / "src")
    if asked.marabou:
        ways["marabou"] = lambda *given: by_marabou(*given, asked.marabou, asked.marabou_options)
    runs = {}
    for instance in list(instances(asked)):
        own = runs[instance] = {}
        for way, run in ways.items():
            with tempfile.TemporaryDirectory() as scratch:
                own[way] = run(instance, Path(scratch))
        names = [re.sub(r"\.(onnx|vnnlib).*", "", path.name) for path in instance[1:3]]
        said = (f"{way} {r.word} {r.seconds:.2f} s {r.fault}".strip() for way, r in own.items())
        print(instance.family, *names, f"({instance.verdict}):", "; ".join(said), flush=True)
    print_table(runs, ways)
    ours = ways.keys() & {"command", "inside"}
    sys.exit(any(own[way].fault for own in runs.values() for way in ours))


if __name__ == "__main__":
    main()
