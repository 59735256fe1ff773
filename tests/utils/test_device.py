import pytest
import torch

from ageflow.errors import AgeflowError
from ageflow.utils.device import select_device


@pytest.fixture
def set_gpu_count(monkeypatch):
    def set_count(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return set_count


@pytest.mark.parametrize(
    ("name", "gpu_count", "expected"),
    [("auto", 0, "cpu"), ("auto", 2, "cuda:0"), ("cpu", 2, "cpu"), ("cuda:1", 2, "cuda:1")],
)
def test_select_device_resolves_name(set_gpu_count, name, gpu_count, expected):
    set_gpu_count(gpu_count)
    assert select_device(name) == torch.device(expected)


@pytest.mark.parametrize(("name", "message"), [("cuda:1", "finds 1 GPUs"), ("mps", "must be auto")])
def test_select_device_rejects_unavailable_device(set_gpu_count, name, message):
    set_gpu_count(1)
    with pytest.raises(AgeflowError, match=message):
        select_device(name)
