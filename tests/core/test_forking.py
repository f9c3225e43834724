"""A process that is forked after a model was loaded answers or refuses, and never hangs."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, signal, sys, traceback
from pathlib import Path
import numpy as np, pandas as pd, pytest
import glassfold as gf

folder = Path(sys.argv[1])
table = gf.Model.load(folder / "table-classes.gf")
rows = pd.read_csv(folder / "table-classes.csv").sample(40_000, replace=True, random_state=0)
text, texts = gf.Model.load(folder / "text-ordered.gf"), folder / "text-ordered.csv"
pairs = folder / "translation-word-char.txt"
translation = gf.Model.load(pairs.with_suffix(".gf"))
wide = gf.dense(300).init(gf.Array(2))
calls = [
    lambda: table.predict(rows).to_frame().to_csv(),
    lambda: np.asarray(wide.batch(np.ones((40_000, 2)))).sum(),
    lambda: text.predict(texts).to_dict(),
    lambda: str(text.explain(texts, row=1)),
    lambda: translation.predict(pairs).to_dict(),
]

def start(name, work):
    if not (child := os.fork()):
        signal.alarm(200)
        try:
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0, name

def answer():
    assert [call() for call in calls] == expected
    with pytest.raises(gf.GlassfoldError, match="Expected"):
        text.net.batch([["no token"]])
    with pytest.raises(gf.GlassfoldError, match="forked"):
        gf.train(rows, "grade")
    with pytest.raises(gf.GlassfoldError, match="forked"):
        gf.fit(wide, np.ones((4, 2)), np.zeros(4, int))

start("after loading", lambda: Path("first").write_text(calls[0]()))
expected = [call() for call in calls]
assert Path("first").read_text() == expected[0]
start("after predicting", answer)
"""


def test_a_forked_process_gives_the_same_answers(tmp_path):
    folder = Path(__file__).parents[1] / "released" / "format-2" / "options"
    words = [sys.executable, "-W", "ignore", "-c", SCRIPT, folder]
    done = subprocess.run(
        words,
        cwd=tmp_path,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
