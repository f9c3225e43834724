"""Exports MLflow models, and runs them in a new environment made from their own requirements.

Its argument is uv.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

import glassfold as gf

STORED = Path(__file__).resolve().parents[1] / "tests" / "released" / "format-3" / "options"
OPTIONS = {"table-blend": {"reasons": 4}, "text-transformer": {}}
RUN = """
import importlib.util, json, sys
import mlflow.pyfunc, pandas as pd
assert importlib.util.find_spec("glassfold") is None
answers = mlflow.pyfunc.load_model(sys.argv[1]).predict(pd.read_csv(sys.argv[2]))
print(json.dumps(answers.to_csv()))
"""

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
uv = sys.argv[1]
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, "new"], check=True)
    for name, options in OPTIONS.items():
        model, rows = gf.Model.load(STORED / f"{name}.gf"), STORED / f"{name}.csv"
        model.export(name, mlflow=True)
        install = [uv, "pip", "install", "-q", "--python", "new", "-r", f"{name}/requirements.txt"]
        subprocess.run(install, check=True)
        printed = subprocess.check_output(["new/bin/python", "-I", "-c", RUN, name, rows])
        expected = model.predict(pd.read_csv(rows), **options).to_frame().to_csv()
        assert json.loads(printed) == expected, (printed, expected)
        print(f"The MLflow model of {name} answers in a new environment.")
