"""Run the commands on the README's first screen, in an empty folder, and compare what they print.

    python .ci/readme.py TABLES

The commands are those of the `glassfold` that is installed beside this Python. TABLES is the folder
that holds the Telco table.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

README = Path(__file__).resolve().parents[1] / "README.md"
NUMBER = re.compile(r"\d+\.\d+")
TOLERANCE = 0.005  # the README's figures are rounded, and another processor rounds otherwise


def examples() -> list[tuple[str, list[str]]]:
    """Return each command before the README's first section, with the lines shown under it."""
    first_screen = README.read_text(encoding="utf-8").split("\n## ")[0]
    blocks = re.findall(r"```console\n(.*?)```", first_screen, re.DOTALL)
    if len(blocks) < 2:
        sys.exit("The README's first screen should have two examples.")
    parts = [part.splitlines() for b in blocks for part in re.split(r"(?m)^\$ ", b)[1:]]
    return [(command, [line for line in shown if line != "…"]) for command, *shown in parts]


def is_same_line(shown: str, printed: str) -> bool:
    if NUMBER.sub("#", shown).split() != NUMBER.sub("#", printed).split():
        return False
    pairs = zip(NUMBER.findall(shown), NUMBER.findall(printed), strict=True)
    return all(abs(float(one) - float(other)) <= TOLERANCE for one, other in pairs)


def run(command: str, shown: list[str], folder: Path) -> None:
    print(f"$ {command}", flush=True)
    if review := re.search(r'# "(.*)"$', command):  # the comment quotes the row that is explained
        (folder / "reviews.csv").write_text(f"text\n{review[1]}\n", encoding="utf-8")
    program, *arguments = shlex.split(command, comments=True)
    words = [str(Path(sys.executable).with_name(program)), *arguments]
    done = subprocess.run(words, cwd=folder, stdout=subprocess.PIPE, encoding="utf-8", check=False)
    print(done.stdout, flush=True)
    if done.returncode:
        sys.exit(f"That command failed with status {done.returncode}.")
    printed = iter(done.stdout.splitlines())
    for line in shown:
        if not any(is_same_line(line, each) for each in printed):
            sys.exit(f"The README shows a line that was not printed in its place: {line}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(Path(sys.argv[1], "Telco-Customer-Churn.csv"), Path(scratch, "customers.csv"))
        for example in examples():
            run(*example, Path(scratch))
