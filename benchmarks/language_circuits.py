"""Circuits against those of EAP-IG: their faithfulness, and the time to find them.

    python benchmarks/language_circuits.py [indirect-object] [greater-than] [llama]

Both methods choose on the same rows. Their circuits are judged on other rows by the edge patching
in eap_ig.py, against which glassfold's own is checked. A time is for the scores and the search
for one circuit, and the first is with compiling. The part `llama` has no peer.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any

import eap_ig
import numpy as np
import pandas as pd
from language_tasks import TASKS, rows

import glassfold as gf
from glassfold.circuits.choosing import Faithfulness, most_faithful
from glassfold.circuits.edges import Edges
from glassfold.circuits.search import Search
from glassfold.circuits.splitting import SplitModel
from glassfold.tasks.language.pairs import read_pairs

GPT2, LLAMA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES, TIMED_SIZE = (100, 300, 1000), 300
CHECKED_ROWS = 8


def timed(work: Callable[[], Any]) -> tuple[Any, str]:
    wall, processor = time.perf_counter(), time.process_time()
    result = work()
    wall, processor = time.perf_counter() - wall, time.process_time() - processor
    return result, f"{wall:.1f} s ({processor:.1f} s of CPU)"


def pairs_of(model: gf.Model, given: list[dict[str, str]]) -> list[Any]:
    task: Any = model._task
    return [*read_pairs(task, model.net, task.read(pd.DataFrame(given))).values()]


def find(model: gf.Model, choosing: list[dict[str, str]], others: list[Any]) -> Search:
    """Do all that `Model.circuit` does before it judges."""
    search = Search(SplitModel.of(model.net), pairs_of(model, choosing), others)
    search.most_faithful(TIMED_SIZE)
    return search


def print_table(circuits: dict[str, list[np.ndarray]], found: list[Faithfulness]) -> None:
    print(f"  faithfulness ± standard error (edges kept), for {SIZES} edges")
    results = iter(found)
    for name, masks in circuits.items():
        cells = ("{:5.2f} ± {:.2f} ({:4})".format(*next(results), mask.sum()) for mask in masks)
        print(f"  {name:36}", *cells, sep="  ")


def compare(model: gf.Model, peer: eap_ig.Gpt2, task: str, count: int) -> None:
    choosing, judging = rows(task, count), rows(task, count, "judging")
    checked = pairs_of(model, judging[:CHECKED_ROWS])
    print(f"{task}: {count} rows choose, and {count} others judge")
    for when in "first", "again":
        search, seconds = timed(lambda: find(model, choosing, checked))
        print(f"  glassfold, {when}: {seconds}")

    def theirs() -> np.ndarray:
        eap_ig.greedy(peer, scores := eap_ig.scores(peer, choosing), TIMED_SIZE)
        return scores

    scores, seconds = timed(theirs)
    print("  EAP-IG:", seconds)
    edges = Edges(peer.layers, peer.heads)
    circuits = {
        "glassfold": [*map(search.most_faithful, SIZES)],
        "EAP-IG": [eap_ig.greedy(peer, scores, size) for size in SIZES],
        "glassfold, --largest": [*map(search.largest, SIZES)],
        "EAP-IG's scores, glassfold's search": [
            most_faithful(edges, scores.astype(float), size, search.try_out) for size in SIZES
        ],
    }

    def by_peer(given: list[dict[str, str]], masks: list[np.ndarray]) -> list[Faithfulness]:
        text, baseline, *outputs = eap_ig.evaluate(peer, given, masks)
        return [Faithfulness.of(each, text, baseline) for each in outputs]

    print_table(circuits, by_peer(judging, [m for masks in circuits.values() for m in masks]))
    masks = [circuits["glassfold"][1], circuits["EAP-IG"][2]]
    both = search.outputs(checked, masks), by_peer(judging[:CHECKED_ROWS], masks)
    gaps = [abs(Faithfulness.of(*a).share - b.share) for a, b in zip(*both, strict=True)]
    print(f"  glassfold's edge patching differs from that by at most {max(gaps):.1e}", flush=True)


def llama(model: gf.Model, count: int, task: str = "indirect-object") -> None:
    held = pairs_of(model, rows(task, count, "judging"))
    search, seconds = timed(lambda: find(model, rows(task, count), held))
    print(f"{LLAMA}, {task}: {count} rows choose, and {count} others judge")
    print(f"  glassfold, first: {seconds}")
    masks = [*map(search.most_faithful, SIZES)]
    found = [Faithfulness.of(*each) for each in search.outputs(held, masks)]
    print_table({"glassfold": masks}, found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*TASKS], help=f"of {[*TASKS, 'llama']}")
    parser.add_argument("--rows", type=int, default=60, help="that choose")
    parser.add_argument("--model", help="GPT-2 as a model file, to save importing it")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", gf.GlassfoldWarning)
    if tasks := [part for part in arguments.parts if part != "llama"]:
        model = gf.Model.load(arguments.model) if arguments.model else gf.import_model(f"hf:{GPT2}")
        peer = eap_ig.Gpt2(GPT2)
        for task in tasks:
            compare(model, peer, task, arguments.rows)
    if "llama" in arguments.parts:
        llama(gf.import_model(f"hf:{LLAMA}", plain=True), arguments.rows // 3)


if __name__ == "__main__":
    main()
