"""Ordered, memory-bounded maps over thread pools."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from PIL import Image

from ageflow.utils.progress import show_progress

# Additional threads would mostly wait for the GIL.
MAX_THREADS = 8
MAX_PREFETCH_BYTES = 256_000_000


class WeightedSemaphore:
    """Block threads while the total held weight would exceed `limit`.

    A single holder may exceed the limit, so that no request blocks forever.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._held, self._changed = limit, 0, threading.Condition()

    @contextmanager
    def acquire(self, amount: int) -> Iterator[None]:
        """Hold `amount` for the duration of the context."""
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._held + amount <= self._limit)
            self._held += amount
        try:
            yield
        finally:
            with self._changed:
                self._held -= amount
                self._changed.notify_all()


def get_worker_count() -> int:
    """Return the size of a thread pool, which follows torch's thread count."""
    return min(torch.get_num_threads(), MAX_THREADS)


def count_bytes(value: object) -> int:
    """Return the size of the arrays, images and byte strings in `value` or its nested sequences."""
    sizes, stack = {}, [value]
    while stack:
        match item := stack.pop():
            case tuple() | list():
                stack += item
            case Image.Image():
                sizes[id(item)] = 4 * item.width * item.height
            case bytes():
                sizes[id(item)] = len(item)
            case _:
                sizes[id(item)] = getattr(item, "nbytes", 0)
    return sum(sizes.values())


def prefetch_results[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    max_pending: int,
    initializer: Callable[[], None] | None = None,
) -> Generator[R]:
    """Yield `function(item)` for each item, in order, computed ahead by worker threads.

    `items` is consumed lazily, in the calling thread. Workers pause while unconsumed results hold
    `MAX_PREFETCH_BYTES`, and the same limit applies to pending items.

    Args:
        function: Called in a worker thread.
        items: The inputs.
        max_pending: The maximum number of items that are submitted but not yet yielded.
        initializer: Called once in each worker thread.
    """
    pending: deque[tuple[Future[tuple[R, int]], int]] = deque()  # With the size of each item.
    queued: deque[tuple[Future[tuple[R, int]], T]] = deque()  # Pending, and not yet started.
    lock, worker_count = threading.Lock(), get_worker_count()
    item_bytes = result_bytes = active_count = 0

    # A paused worker returns to the pool. If it blocked, an abandoned iterator would hang the exit.
    def process_queue() -> None:
        nonlocal result_bytes, active_count
        while True:
            with lock:
                if not queued or result_bytes >= MAX_PREFETCH_BYTES:
                    active_count -= 1
                    return
                future, item = queued.popleft()
            try:
                size = count_bytes(result := function(item))
            except BaseException as error:  # Raised again in the calling thread.
                future.set_exception(error)
            else:
                with lock:
                    result_bytes += size
                future.set_result((result, size))

    def resume_workers() -> None:
        nonlocal active_count
        with lock:
            if queued and active_count < worker_count and result_bytes < MAX_PREFETCH_BYTES:
                active_count += 1
                pool.submit(process_queue)

    def pop_result() -> R:
        nonlocal item_bytes, result_bytes
        future, item_size = pending.popleft()
        result, size = future.result()
        item_bytes -= item_size
        with lock:
            result_bytes -= size
        resume_workers()
        return result

    with ThreadPoolExecutor(worker_count, initializer=initializer) as pool:
        try:
            for item in items:
                item_bytes += (item_size := count_bytes(item))
                pending.append((Future(), item_size))
                queued.append((pending[-1][0], item))
                resume_workers()
                while len(pending) >= max_pending or item_bytes > MAX_PREFETCH_BYTES:
                    yield pop_result()
            while pending:
                yield pop_result()
        finally:
            with lock:
                queued.clear()


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], description: str
) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, with a progress bar titled `description`.

    For tensor work that is too small to split between cores: each worker runs torch on one thread,
    without gradients. Images go through `ageflow.data.batches` instead.
    """
    with show_progress(description, len(items)) as advance:
        for result in prefetch_results(function, items, 64, create_worker_initializer(1)):
            advance()
            yield result


def create_worker_initializer(thread_count: int) -> Callable[[], None]:
    """Return a function that limits its own thread to `thread_count` torch threads, no gradients.

    `torch.set_num_threads` would also change the default of every new thread in the process.
    """
    openmp, set_mkl_limit = _find_thread_controls()

    def initialize_worker() -> None:
        # Torch sets a thread's limits on first use, which must come before the override.
        torch.get_num_threads()
        openmp.limit(limits=thread_count)
        if set_mkl_limit:
            set_mkl_limit(thread_count)
        torch.set_grad_enabled(False)

    return initialize_worker


@cache
def _find_thread_controls() -> tuple[Any, Callable[[int], int] | None]:
    from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

    # threadpoolctl does not see an MKL that is linked into torch.
    set_mkl_limit = getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)
    return ThreadpoolController().select(user_api="openmp"), set_mkl_limit
