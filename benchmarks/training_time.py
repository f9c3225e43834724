"""The time of the whole command `glassfold train`, over that of another checkout of glassfold.

    python benchmarks/training_time.py DATA_FOLDER OTHER/src [--tables NAME ...]

Both train with default options, in turn, and each starts with an empty cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from table_data import UNTOUCHED, parts


def seconds(source, train, test, target):
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(Path(folder, "train.csv"), index=False)
        test.to_csv(Path(folder, "test.csv"), index=False)
        command = "train", "train.csv", "--test", "test.csv", "--target", target, "--out", "m.gf"
        settings = {"PYTHONPATH": str(source.resolve()), "XDG_CACHE_HOME": folder}
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "glassfold", *command],
            cwd=folder,
            env=os.environ | settings,
            capture_output=True,
            check=True,
        )
        return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder")
    parser.add_argument("other", type=Path)
    parser.add_argument("--tables", nargs="+", default=list(UNTOUCHED))
    given, ratios = parser.parse_args(), []
    for table in given.tables:
        rows = parts(given.folder, table, 0)
        own, other = (seconds(s, *rows) for s in (Path(__file__).parents[1] / "src", given.other))
        ratios.append(own / other)
        print(f"{table}: {own:.1f} s over {other:.1f} s is {ratios[-1]:.2f}", flush=True)
    print(f"geometric mean {np.exp(np.log(ratios).mean()):.2f}, and at most {max(ratios):.2f}")
