import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ageflow.training.trainer_devices import resolve_device

SIMULATED_DEVICE = torch.device("cpu", 1)
_READ_BACK = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__"}
_DATA_DEPENDENT_SHAPE = {"nonzero", "unique", "bincount", "equal", "allclose"}
_CROSS_DEVICE = {"copy_", "view_as", "expand_as", "_has_compatible_shallow_copy_type", "__set__"}


def find_tensors(value):
    """Return the tensors in nested containers. It runs for every operation; pytree is slower."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in find_tensors(item)]
    return find_tensors(list(value.values())) if isinstance(value, dict) else []


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "on_device", False)


class SimulatedGpu(TorchFunctionMode):
    """Makes `cpu:1` a separate device: mixing devices fails, and waits are counted."""

    device = SIMULATED_DEVICE

    def __init__(self):
        super().__init__()
        self.waits = []  # Appending is atomic between threads, and incrementing is not.

    def count_waits(self, function, *arguments, **keywords):
        """Return the number of transfers and synchronizations in one call of `function`."""
        before = sum(self.waits)
        function(*arguments, **keywords)
        return sum(self.waits) - before

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        tensors = find_tensors([args, kwargs])
        if name == "__deepcopy__":
            tensors = tensors[:1]
        uses_device = any(map(is_on_device, tensors))
        if name == "__get__" and uses_device and function.__self__.__name__ in {"device", "is_cpu"}:
            return function.__self__.__name__ == "device" and SIMULATED_DEVICE
        if name in {"to", "cpu", "type_as"}:
            return self._transfer_tensor(function, args, kwargs)
        if uses_device:
            self._check_operands(name, args, kwargs, tensors)
        if kwargs.get("device") is not None:
            uses_device = torch.device(kwargs["device"]) == SIMULATED_DEVICE
            assert not (uses_device and kwargs.get("generator")), (
                f"{name} has a generator of the CPU's"
            )
        result = function(*args, **kwargs)
        if uses_device and name not in _CROSS_DEVICE:
            for tensor in find_tensors(result):
                tensor.untyped_storage().on_device = True
        return result

    def _transfer_tensor(self, function, args, kwargs):
        before = is_on_device(args[0])
        after = before and function.__name__ != "cpu"
        for target in [*args[1:], kwargs.get("device")]:
            if isinstance(target, Tensor):
                after = is_on_device(target)
            elif isinstance(target, str | torch.device):
                after = torch.device(target) == SIMULATED_DEVICE
        result = function(*args, **kwargs)
        if after != before:
            self.waits.append(True)
            result = result.clone()
        result.untyped_storage().on_device = after
        return result

    def _check_operands(self, name, args, kwargs, tensors):
        self.waits.append(name in _READ_BACK | _DATA_DEPENDENT_SHAPE)
        assert name not in {"numpy", "__array__"} or kwargs.get("force"), "NumPy needs the CPU"
        if name in {"__getitem__", "__setitem__"}:
            indices = find_tensors(args[1])
            self.waits.append(any(index.dtype == torch.bool for index in indices))
            assert is_on_device(args[0]) or not any(is_on_device(i) and i.ndim for i in indices)
            # Indices may come from the CPU, and a plain slice copies from any device.
            tensors = [args[0], *find_tensors(args[2:])] if indices else []
        if name not in _CROSS_DEVICE:
            locations = {is_on_device(t) for t in tensors if isinstance(t, Tensor) and t.ndim}
            assert len(locations) < 2, f"{name} got tensors on two devices"


@pytest.fixture
def simulated_gpu(monkeypatch):
    """Everything that would run on a GPU runs on `cpu:1`, in every thread."""
    mode = SimulatedGpu()

    def create_pool(worker_count, initializer):
        def initialize_worker():
            mode.__enter__()
            if initializer:
                initializer()

        return ThreadPoolExecutor(worker_count, initializer=initialize_worker)

    monkeypatch.setattr("ageflow.utils.threads.ThreadPoolExecutor", create_pool)
    monkeypatch.setattr(SingleDeviceStrategy, "root_device", SIMULATED_DEVICE)
    for name, module in list(sys.modules.items()):
        if (
            name.startswith("ageflow.")
            and getattr(module, "resolve_device", None) is resolve_device
        ):
            monkeypatch.setattr(module, "resolve_device", lambda settings: SIMULATED_DEVICE)
    with mode:
        yield mode
