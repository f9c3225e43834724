"""The command line: parsing and printing. JAX is imported only once a command runs."""

import atexit
import gc
import importlib
import os
import sys
import warnings
from typing import Any

from glassfold.cli.cache import remove_damaged_entry, use_cache
from glassfold.cli.interrupts import INTERRUPTED, end_now, end_on_interrupt
from glassfold.cli.printing import print_status
from glassfold.cli.verifying import parse_plain_query, run_verify
from glassfold.errors import GlassfoldError, GlassfoldWarning
from glassfold.stopping import Stopped

BAD_INPUT, INTERNAL_FAILURE, STOPPED = 2, 70, 143


def __getattr__(name: str) -> object:
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from glassfold.cli.commands import app

    return app


def main(arguments: list[str] | None = None) -> None:
    if owns_process := arguments is None:
        end_on_interrupt()
        gc.set_threshold(50_000)  # or garbage collection takes a quarter of a short command
        atexit.register(gc.freeze)
    with warnings.catch_warnings():
        warnings.simplefilter("always", GlassfoldWarning)
        warnings.showwarning = _show_warning
        try:
            _run(arguments)
        except KeyboardInterrupt:
            _exit(INTERRUPTED)
        except Stopped:
            (end_now if owns_process else _exit)(STOPPED)
        except GlassfoldError as error:
            print_status(f"error: {error}")
            _exit(BAD_INPUT)
        except Exception as error:
            if os.environ.get("GLASSFOLD_DEBUG"):
                sys.excepthook(type(error), error, error.__traceback__)
            print_status(
                f"internal error: {type(error).__name__}: {error}\n"
                "This is a fault in glassfold. GLASSFOLD_DEBUG=1 shows the traceback."
            )
            _exit(INTERNAL_FAILURE)


def _run(arguments: list[str] | None) -> None:
    words = sys.argv[1:] if arguments is None else arguments
    flags = [word for word in words if word.startswith("--")]
    if len(set(flags)) == len(flags) and (query := parse_plain_query(words)):
        use_cache()
        if arguments is not None:
            sys.exit(run_verify(**query))
        end_now(
            _verify_alone(query)
        )  # all is flushed, and unloading would take a tenth of the time
    from glassfold.cli.commands import app  # it loads Click, which a plain query does without

    app(arguments, prog_name="glassfold")


def _verify_alone(query: dict[str, Any]) -> int:
    """Run a plain query in a process that is to do nothing else, and so can start more quickly."""
    gc.disable()  # modules are no garbage
    from glassfold.flat_graph.blas_threads import start_with_one_thread

    start_with_one_thread()  # the solver has threads of its own
    from glassfold.formats.onnx.reading_ahead import reading_ahead

    with reading_ahead(query["model"]):
        importlib.import_module("glassfold.review.competition")
        gc.freeze()
        gc.enable()
        return run_verify(**query)


def _exit(status: int) -> None:
    """Exit with this status. In distributed training, exit at once, since an orderly exit would
    wait for other processes, which may be dead.
    """
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        os._exit(status)
    sys.exit(status)


def _show_warning(
    message: Warning | str, category: type[Warning], *_: object, **__: object
) -> None:
    if not remove_damaged_entry(str(message)):
        print_status(
            f"{'note' if issubclass(category, GlassfoldWarning) else 'warning'}: {message}"
        )
