"""Thread pools for predicting several images concurrently."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from threadpoolctl import ThreadpoolController

from posenet.errors import UserError

PREFETCH_COUNT = 3


def map_with_prefetch[T, R](pool: Executor, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` in order. A UserError from `items` is raised after the results of the earlier items."""
    pending: deque[Future[R]] = deque()
    failure = None
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > PREFETCH_COUNT:
                yield pending.popleft().result()
    except UserError as error:
        failure = error
    while pending:
        yield pending.popleft().result()
    if failure:
        raise failure


@contextmanager
def create_cpu_worker_pool(thread_count: int, set_threads: Callable[[int], None]) -> Iterator[Executor]:
    """Yield a pool of two workers, each with half the threads: that has more throughput than one with all of them."""
    count = min(thread_count, 2)
    pool = ThreadPoolExecutor(count, initializer=set_threads, initargs=(thread_count // count,))
    with limit_blas_threads(), pool:
        yield pool


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context that limits NumPy's BLAS to one thread. More would busy-wait on the network's cores."""
    return _get_blas_controller().limit(limits=1)


@functools.cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")
