"""Ctrl-C ends a command with status 130, wherever it lands, and leaves no part of a file."""

import signal
import subprocess
import sys

import pytest

# A command that is halfway through writing a file when the signal comes.
SCRIPT = """
import gc, hashlib, os, signal, sys, threading, time
import glassfold.cli
from glassfold.files import write_atomically

def native():  # minutes in which no Python handler runs, as in a compilation
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

def collecting():  # Python ignores an exception here, and JAX has such a callback
    gc.callbacks.append(lambda *_: signal.raise_signal(signal.SIGINT))
    gc.collect()
    gc.callbacks.clear()

def beside_a_worker():  # for which an orderly exit would wait
    threading.Thread(target=time.sleep, args=(600,)).start()
    signal.raise_signal(signal.SIGINT)

def pieces():
    yield b"new"
    globals()[sys.argv[1]]()

glassfold.cli._run = lambda _: write_atomically("report.html", pieces())
glassfold.cli.main()
"""


@pytest.mark.parametrize(
    ("moment", "handler", "expected"),
    [
        *((at, signal.SIG_DFL, (130, "old")) for at in ("native", "collecting", "beside_a_worker")),
        ("collecting", signal.SIG_IGN, (0, "new")),  # as a shell starts a job in the background
    ],
)
def test_an_interrupt_ends_the_command(moment, handler, expected, tmp_path):
    (page := tmp_path / "report.html").write_text("old")
    start = "signal.default_int_handler" if handler == signal.SIG_DFL else "signal.SIG_IGN"
    script = f"import signal; signal.signal(signal.SIGINT, {start})\n{SCRIPT}"
    words = [sys.executable, "-c", script, moment]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, timeout=60)
    assert (done.returncode, page.read_text()) == expected
    assert not done.stderr and list(tmp_path.iterdir()) == [page]
