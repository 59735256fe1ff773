import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ageflow.utils.threads import map_in_threads, prefetch_results


@pytest.fixture
def _two_threads():
    original = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(original)


@pytest.mark.usefixtures("_two_threads")
def test_map_in_threads_leaves_process_thread_count_unchanged():
    counts = map_in_threads(lambda _: torch.get_num_threads(), range(4), "Testing")
    assert next(counts) == 1
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(torch.get_num_threads).result() == 2
    assert list(counts) == [1, 1, 1]
    assert torch.get_num_threads() == 2
    [info] = map_in_threads(lambda _: torch.__config__.parallel_info(), [0], "Testing")
    assert "mkl_get_max_threads() : 2" not in info


@pytest.mark.usefixtures("_two_threads")
def test_prefetch_results_bounds_memory_of_results(monkeypatch):
    monkeypatch.setattr("ageflow.utils.threads.MAX_PREFETCH_BYTES", 250)
    started = []

    def create_result(index):
        started.append(index)
        return bytes([index]) * 100

    results = prefetch_results(create_result, itertools.count(), 100)
    assert [next(results)[0] for _ in range(3)] == [0, 1, 2]
    time.sleep(0.05)
    assert 3 < len(started) <= 8
    results.close()


def test_prefetch_results_bounds_memory_of_items(monkeypatch):
    monkeypatch.setattr("ageflow.utils.threads.MAX_PREFETCH_BYTES", 250)
    counter = itertools.count()
    assert next(prefetch_results(len, (bytes(100) for _ in counter), 100)) == 100
    assert next(counter) == 3
