"""Fine-tuning's views per second, against a bare timm loop whose batches are already in memory.

Both train the same layers of the same network in the same precision. The images are synthetic,
which does not affect the speed. Other arguments are overrides, such as tuning.batch_size=256.
"""

import argparse
import json
import statistics
import time
from dataclasses import replace
from itertools import cycle, islice, pairwise
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

import ageflow
from ageflow.data.synthetic import synthetic_faces
from ageflow.features.networks import load_pretrained_network

WARMUP_STEPS = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10, help="in each timed interval")
parser.add_argument("--intervals", type=int, default=3)
parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, on one thread")
options, overrides = parser.parse_known_args()
STEP_COUNT = WARMUP_STEPS + options.steps * options.intervals


class StepTimer(Callback):
    """Reads the clock at the end of each interval, and notes what the bare loop must match."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def record_step(self, step: int) -> None:
        if step >= WARMUP_STEPS and (step - WARMUP_STEPS) % options.steps == 0:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.times.append(time.process_time() if options.cpu_time else time.perf_counter())

    def compute_rate(self, batch_size: int) -> float:
        seconds = statistics.median(end - start for start, end in pairwise(self.times))
        return options.steps * batch_size / seconds

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        (feature,) = module.model.get_feature_extractors()
        self.settings, self.dtype = feature.settings, feature.autocast_dtype
        self.trained = {
            name for name, each in feature.network.named_parameters() if each.requires_grad
        }
        self.modes = {name: each.training for name, each in feature.network.named_modules()}
        self.device = module.device

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.record_step(trainer.global_step)


def time_bare_loop(setup: StepTimer, batch_size: int) -> float:
    size, device = setup.settings["size"], setup.device
    network: Any = load_pretrained_network(
        setup.settings["network"], setup.settings["revision"], size
    )
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name in setup.trained)
    for name, layer in network.named_modules():
        layer.training = setup.modes[name]
    model = torch.nn.Sequential(network, torch.nn.Linear(network.head_hidden_size, 101)).to(device)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], 1e-5, fused=True
    )
    images = torch.randn(batch_size, 3, size, size, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    labels, timer = torch.randint(101, (batch_size,), device=device), StepTimer()
    for step in range(1, STEP_COUNT + 1):
        with torch.autocast(device.type, setup.dtype, enabled=setup.dtype is not None):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        timer.record_step(step)
    return timer.compute_rate(batch_size)


config = ageflow.make_config(
    *("appearance=none", "features=backbone", "estimator=distribution", "gender=ridge"),
    *("features.backbone.components=null", "features.backbone.size=112", "texture.size=32"),
    *("tuning=end_to_end", "tuning.degradation=strong", "tuning.jitter=0.03", "tuning.epochs=1"),
    *("tuning.start_photos=32", "protocol=predefined", "calibration.enabled=false"),
    *overrides,
)
assert config.tuning is not None
batch_size = config.tuning.batch_size
faces = synthetic_faces(people=12, photos_per_person=4)
training_faces = list(islice(cycle(faces[8:]), STEP_COUNT * batch_size))
timer = StepTimer()
ageflow.train(
    [replace(face, split="val") for face in faces[:8]] + training_faces, config, callbacks=[timer]
)
rate, bare_rate = timer.compute_rate(batch_size), time_bare_loop(timer, batch_size)
result = {
    "ageflow": round(rate, 1),
    "bare": round(bare_rate, 1),
    "ratio": round(rate / bare_rate, 3),
}
print(json.dumps({"device": str(timer.device), "autocast": str(timer.dtype)} | result))
