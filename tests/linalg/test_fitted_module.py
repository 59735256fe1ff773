import pytest
import torch
from torch import nn

from ageflow.linalg.batched import create_empty_buffer, create_placeholder_buffer
from ageflow.linalg.fitted_module import FittedModule, compute_trainable_scales


class Affine(FittedModule):
    trainable_weights = ("weights",)
    trainable_biases = ("offset",)
    optional_buffers = ("indices",)

    def __init__(self):
        super().__init__()
        self.weights, self.offset = create_placeholder_buffer(), create_placeholder_buffer()
        self.indices = create_empty_buffer(dtype=torch.long)


@pytest.fixture
def fitted():
    module = Affine()
    module.weights, module.offset = torch.full((3, 2), 2.0).double(), torch.tensor([7.0])
    module.indices = torch.arange(4)
    return nn.Sequential(module)


def test_load_state_dict_resizes_buffers_and_copies_them(fitted):
    loaded = nn.Sequential(Affine())
    loaded.load_state_dict(fitted.state_dict())
    torch.testing.assert_close(loaded.state_dict(), fitted.state_dict())
    assert loaded[0].weights.data_ptr() != fitted[0].weights.data_ptr()


def test_load_state_dict_requires_all_but_optional_buffers(fitted):
    state, loaded = fitted.state_dict(), nn.Sequential(Affine())
    del state["0.indices"]
    loaded.load_state_dict(state)
    assert loaded[0].indices.shape == (0,)
    del state["0.offset"]
    with pytest.raises(RuntimeError, match=r"Missing.*0\.offset"):
        loaded.load_state_dict(state)


def test_trainable_scales_cover_fitted_buffers_and_parameters(fitted):
    layer = nn.Linear(1, 1)
    nn.init.constant_(layer.weight, -3)
    layer.bias.requires_grad_(False)
    scales = compute_trainable_scales(fitted.extend([Affine(), layer]))
    assert scales == {"0.weights": 2, "0.offset": 0.05, "2.weight": 3}
