"""Thread management: BLAS is limited to one thread, and passes over the data run in parallel.

Multithreaded BLAS slows down small matrix operations, and degrades badly when other processes
compete for the cores, or when NumPy's and SciPy's thread pools alternate. Distributing the slabs of
a tensor over threads has neither problem.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TypeVar

import scipy.linalg  # noqa: F401 (loads SciPy's BLAS before threadpoolctl lists the libraries)
from threadpoolctl import ThreadpoolController

T = TypeVar("T")


class _ThreadBudget:
    """Transfers the thread limit of BLAS to polyad's parallel passes, for the duration of a call.

    Attributes:
        thread_count: The number of threads that a pass over the data may use.
    """

    def __init__(self) -> None:
        """Find the loaded BLAS libraries, and start with a budget of one thread."""
        self.thread_count = 1
        self._active_call_count = 0
        self._lock = threading.Lock()
        self._blas = ThreadpoolController().select(user_api="blas")

    def _get_blas_thread_count(self) -> int:
        """Return the largest thread limit of any loaded BLAS library, or 1 if none is known."""
        # The maximum, since another package may have loaded a serial BLAS.
        return max((library.num_threads for library in self._blas.lib_controllers), default=1)

    @contextmanager
    def limit_blas_threads(self) -> Iterator[None]:
        """Limit BLAS to one thread within the context. The thread that enters must also exit."""
        with ExitStack() as stack:
            with self._lock:
                # A limit of 1 may have been set by another thread, and must not be restored later.
                if self._get_blas_thread_count() > 1:
                    stack.enter_context(self._blas.limit(limits=1))
            try:
                yield
            finally:
                with self._lock:
                    stack.close()

    @contextmanager
    def acquire_threads(self) -> Iterator[None]:
        """Set `thread_count` from the limit of BLAS, and limit BLAS to one thread in the context.

        Public functions compute in this context. Nested and concurrent calls share the
        `thread_count` of the first, so that they partition their passes identically.
        """
        with self._lock:
            if self._active_call_count == 0:
                if self._blas.lib_controllers:
                    self.thread_count = self._get_blas_thread_count()
                else:
                    self.thread_count = _get_default_thread_count()
            self._active_call_count += 1
        try:
            with self.limit_blas_threads():
                yield
        finally:
            with self._lock:
                self._active_call_count -= 1


thread_budget = _ThreadBudget()


def _get_default_thread_count() -> int:
    """Return a positive OMP_NUM_THREADS, or else the number of CPUs.

    This applies if threadpoolctl does not recognize the BLAS, as with Apple's Accelerate.
    """
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    return os.cpu_count() or 1


@cache
def _get_thread_pool(_process_id: int) -> ThreadPoolExecutor:
    """Return a thread pool, cached by process ID since a forked child inherits no threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="polyad")


def map_parallel(task: Callable[[int], T], count: int) -> list[T]:
    """Return `[task(0), …, task(count - 1)]`, computed on a thread pool, for `count` ≥ 1.

    The calling thread runs task 0, and then each task that no worker has started.
    """

    def run_in_worker(index: int) -> T:
        """Return `task(index)`, computed with BLAS limited to one thread."""
        with thread_budget.limit_blas_threads():  # Some BLAS libraries keep a limit per thread.
            return task(index)

    futures = [
        _get_thread_pool(os.getpid()).submit(run_in_worker, index) for index in range(1, count)
    ]
    results = [task(0)]
    for index, future in enumerate(futures, start=1):
        results.append(task(index) if future.cancel() else future.result())
    return results


def map_parallel_batched(task: Callable[[int], T], count: int) -> Iterator[T]:
    """Yield `task(0)`, …, `task(count - 1)` in order, computed in parallel batches.

    Each batch has `thread_budget.thread_count` tasks, which bounds the results held in memory.
    """
    batch_size = thread_budget.thread_count
    for offset in range(0, count, batch_size):

        def run_task(index: int, offset: int = offset) -> T:
            """Return `task(offset + index)`, for the batch that starts at `offset`."""
            return task(offset + index)

        yield from map_parallel(run_task, min(batch_size, count - offset))
