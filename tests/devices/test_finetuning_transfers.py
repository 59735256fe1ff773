"""Fine-tuning's batches on the simulated device."""

import copy

import pytest
import torch

from ageflow.training.finetuning.loader import BatchLoader, encode_batch
from ageflow.training.finetuning.run import create_data_module
from ageflow.training.finetuning.splits import FineTuningSplit
from ageflow.training.finetuning.targets import compute_training_loss
from ageflow.training.train import train


@pytest.mark.parametrize("appearance", ["none", "aam"])
def test_training_steps_need_no_transfer(faces, config, tiny_network, model, request, appearance):
    overrides = *tiny_network, f"appearance={appearance}", "estimator=distribution", "gender=ridge"
    student = train(faces[:32], config(*overrides, "calibration.enabled=false"))
    settings = config("tuning=end_to_end", "tuning.degradation=strong", "tuning.batch_size=8")
    split, teacher = FineTuningSplit(faces[:40], faces[:2], 5), copy.deepcopy(model)
    gpu = request.getfixturevalue("simulated_gpu")
    data = create_data_module(split, student, settings, teacher.to(gpu.device))
    data.move_to(gpu.device)
    student.to(gpu.device)
    batches = iter(BatchLoader(data, data.training, augment=True))
    next(batches)  # The epoch's random parameters are copied now.

    losses = []
    steps = (
        compute_training_loss(student, encode_batch(student, each), each.targets)
        for each in batches
    )
    assert gpu.count_waits(losses.extend, steps) == 0
    assert torch.stack(losses).isfinite().sum() == 4
