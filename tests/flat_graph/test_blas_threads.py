"""BLAS is held to one thread by whichever thread asks, and then gets its setting back."""

from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_limits

from glassfold.flat_graph.blas_threads import _libraries, one_blas_thread


def counts():
    return {library.get_num_threads() for library in _libraries()}


def inside():
    with one_blas_thread:
        return counts()


def test_another_thread_can_limit_it_after_this_one_has():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        assert (inside(), counts()) == ({1}, {2})
        assert (pool.submit(inside).result(), counts()) == ({1}, {2})
