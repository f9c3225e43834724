"""False claims whose counterexample PGD does not find, as in SoundnessBench. None may be proved.

python benchmarks/hidden_counterexamples.py [--networks N] [--timeout SECONDS]
"""

import argparse
import itertools
import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import needles

STARTS, STEPS = 500, 200


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--networks", type=int, default=50)
    parser.add_argument("--timeout", type=float, default=1.5)
    given, counts, seeds = parser.parse_args(), defaultdict(Counter), itertools.count()
    for kind in itertools.islice(itertools.cycle(needles.KINDS), given.networks):
        for case in (needles.needle(kind, seed) for seed in seeds):
            is_hidden = needles.least_margin_by_pgd(case, STARTS, STEPS) > 0
            if is_hidden and needles.is_counterexample(case):
                break
            counts[kind]["discarded"] += 1
        counts[kind][case.verdict(case.net, given.timeout)] += 1
        counts[kind]["proved without it"] += case.verdict(case.plain, given.timeout) == "proved"
    counts["all"] = sum(counts.values(), Counter())
    for kind, found in counts.items():
        words = "proved", "refuted", "unknown", "proved without it", "discarded"
        print(f"{kind}: {'; '.join(f'{word} {found[word]}' for word in words)}")
    sys.exit(counts["all"]["proved"] > 0)


if __name__ == "__main__":
    main()
