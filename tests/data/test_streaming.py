"""Work on a table's parts in threads comes out as if it had been done in order."""

import itertools
import signal
import threading
import time

import pytest

from glassfold.data.conventions import assuming, conventions
from glassfold.data.notes import adding_up, holding_notes, note, silence, tally
from glassfold.data.streaming import map_in_threads


def test_results_notes_and_tallies_keep_their_order():
    def work(n):
        time.sleep(0.02 * (n % 2 == 0))
        note(f"part {n}")
        tally("odd", n, lambda total: f"{total} cells, first in part {n}")
        with silence():
            tally("odd", 100, str)
        return n, conventions().sheet

    with holding_notes() as notes, assuming(sheet="mine"), adding_up():
        assert list(map_in_threads(work, range(5))) == [(n, "mine") for n in range(5)]
    said = [*(f"part {n}" for n in range(5)), "10 cells, first in part 0"]
    assert [each.text for each in notes] == said


def test_it_looks_only_a_little_ahead_and_leaves_no_thread():
    before, endless = threading.active_count(), itertools.count()
    assert list(itertools.islice(map_in_threads(str, endless), 3)) == ["0", "1", "2"]
    assert next(endless) < 10
    for thread in threading.enumerate():
        if thread.name.startswith("glassfold_"):
            thread.join(5)
    assert threading.active_count() <= before
    assert list(map_in_threads(lambda _: threading.get_ident(), [0])) == [threading.get_ident()]


@pytest.mark.parametrize("count", range(4))
def test_the_earliest_error_is_raised_after_the_results_before_it(count):
    def items():
        yield from range(count)
        raise KeyError

    done = []
    with pytest.raises(ZeroDivisionError if count > 2 else KeyError):
        done.extend(map_in_threads(lambda n: 2 // (2 - n), items()))
    assert done == [1, 2][:count]


def test_ctrl_c_does_not_wait_for_the_threads():
    is_over, finished = threading.Event(), []

    def work(n):
        if n == 0:
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        is_over.wait(20)
        finished.append(n)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            list(map_in_threads(work, range(9)))
        assert not finished
    finally:
        is_over.set()
        signal.signal(signal.SIGINT, before)
