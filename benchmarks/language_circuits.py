"""Circuits against those of EAP-IG: their faithfulness, and the time to find them.

    python benchmarks/language_circuits.py [indirect-object] [greater-than] [llama]

Both methods choose on the same rows. Their circuits are judged on other rows by glassfold's edge
patching, which is checked against the one in eap_ig.py. A time is for the scores and the search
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


def judge(search: Search, pairs: list[Any], circuits: dict[str, list[np.ndarray]]) -> list[Any]:
    masks = [mask for each in circuits.values() for mask in each]
    outputs = search.outputs(pairs, masks)
    cells = (
        "{:5.2f} ± {:.2f} ({:4})".format(*Faithfulness.of(*each), mask.sum())
        for each, mask in zip(outputs, masks, strict=True)
    )
    print(f"  faithfulness ± standard error (edges kept), for {SIZES} edges")
    for name in circuits:
        print(f"  {name:34}", *(next(cells) for _ in SIZES), sep="  ")
    return [*zip(masks, outputs, strict=True)]


def compare(model: gf.Model, peer: eap_ig.Gpt2, task: str, count: int, is_first: bool) -> None:
    choosing, judging = rows(task, count), rows(task, count * 2 // 3, "judging")
    held = pairs_of(model, judging)
    print(f"{task}: {len(choosing)} rows choose, and {len(judging)} judge")
    if is_first:
        print("  glassfold, first:", timed(lambda: find(model, choosing, held))[1])
    search, seconds = timed(lambda: find(model, choosing, held))
    print("  glassfold:" if is_first else "  glassfold, first:", seconds)

    def theirs() -> np.ndarray:
        eap_ig.greedy(peer, scores := eap_ig.scores(peer, choosing), TIMED_SIZE)
        return scores

    scores, seconds = timed(theirs)
    print("  EAP-IG:", seconds)
    edges = SplitModel.of(model.net).edges
    circuits = {
        "glassfold": [*map(search.most_faithful, SIZES)],
        "EAP-IG": [eap_ig.greedy(peer, scores, size) for size in SIZES],
        "glassfold, --largest": [*map(search.largest, SIZES)],
        "EAP-IG's scores, glassfold's search": [
            most_faithful(edges, scores.astype(float), size, search.try_out) for size in SIZES
        ],
    }
    evaluate, few = eap_ig.evaluator(peer, judging[:CHECKED_ROWS]), slice(CHECKED_ROWS)
    gaps = [
        abs(evaluate(mask) - Faithfulness.of(*(each[few] for each in outputs)).share)
        for mask, outputs in judge(search, held, circuits)[: 2 * len(SIZES)]
    ]
    print(f"  the two evaluators differ by at most {max(gaps):.1e}")


def llama(count: int) -> None:
    model, task = gf.import_model(f"hf:{LLAMA}", chat=False), "indirect-object"
    held = pairs_of(model, rows(task, count, "judging"))
    search, seconds = timed(lambda: find(model, rows(task, count), held))
    print(f"{LLAMA}, {task}: {count} rows choose, and {count} judge\n  glassfold, first: {seconds}")
    ways = {"glassfold": search.most_faithful, "glassfold, --largest": search.largest}
    judge(search, held, {name: [*map(way, SIZES)] for name, way in ways.items()})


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
            compare(model, peer, task, arguments.rows, task == tasks[0])
    if "llama" in arguments.parts:
        llama(arguments.rows // 3)


if __name__ == "__main__":
    main()
