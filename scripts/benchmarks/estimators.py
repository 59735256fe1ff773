"""The SOM beside torchsom and MiniSom, and 96 MLPs beside scikit-learn, on FG-NET's AAM codes."""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import Timing, measure_medians, time_peer

from ageflow.appearance.model import APPEARANCES
from ageflow.config.validation import build_component
from ageflow.estimators.mlp import MLP
from ageflow.estimators.som import SOM
from ageflow.evaluation.protocols import split_subjects
from ageflow.training.config import make_config
from ageflow.training.data_module import FaceDataModule
from ageflow.training.loading import load_data


def compute_lanitis_codes(directory):
    """Return codes of unit total variance, ages, and the mask of one training half."""
    config = make_config("experiment=lanitis", "cache.enabled=false")
    data = FaceDataModule(load_data(directory, config), config)
    data.setup("fit")
    train_mask = split_subjects(data.subjects, config.protocol, seed=0) == 0
    appearance = build_component("appearance", config.appearance, APPEARANCES)
    codes = appearance.fit(data.features, sample_mask=train_mask)(data.features).float()
    return codes / codes.var(dim=0).sum().sqrt(), data.labels["age"].float(), train_mask


def time_som(codes):
    start = time.perf_counter()
    som = SOM().fit(codes)
    seconds = time.perf_counter() - start
    error = torch.cdist(codes, som.units * som.scale + som.mean).amin(dim=1).mean()
    return Timing(seconds, seconds, 0, {"error": float(error)})


def time_mlps(codes, ages, train_mask):
    start = time.perf_counter()
    networks = MLP().set_batched_hyperparameters(
        hidden_units=torch.tensor([10, 15, 20, 25]).view(-1, 1, 1, 1),
        learning_rate=torch.tensor([0.2, 0.3]).view(-1, 1, 1),
        momentum=torch.tensor([0.5, 0.7, 0.9]).view(-1, 1),
        seed=torch.arange(4),
    )
    networks.fit(codes, ages, train_mask)
    seconds = time.perf_counter() - start
    return Timing(
        seconds,
        seconds,
        0,
        {"error": float((networks(codes) - ages)[..., ~train_mask].abs().mean())},
    )


def compare_with_peers(job, time_ageflow, peers, rounds, **arrays):
    with tempfile.TemporaryDirectory() as directory:
        np.savez(file := Path(directory, "data.npz"), **arrays)
        peer_timers = {peer: partial(time_peer, "estimators.py", peer, file) for peer in peers}
        time_ageflow()  # The peers warm up too.
        timings = measure_medians({"ageflow": time_ageflow} | peer_timers, rounds)
    for name, timing in timings.items():
        ratio, error = timing.work_seconds / timings["ageflow"].work_seconds, timing.scores["error"]
        print(f"{job} {name:12} {timing.work_seconds:7.3f} s {ratio:6.1f} x  error {error:.3f}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("fgnet", type=Path, help="FG-NET's directory")
parser.add_argument("--large", action="store_true", help="add 20,000 samples, which takes minutes")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()

codes, ages, train_mask = compute_lanitis_codes(options.fgnet)
torch.manual_seed(0)
# FG-NET has too few faces for the large case, so it draws codes again, with noise.
resampled = (
    codes[torch.randint(len(codes), (20_000,))] + codes.std(dim=0) * torch.randn(20_000, 22) / 2
)
for samples, rounds in [(codes[:200], options.rounds), *[(resampled, 1)] * options.large]:
    job = f"SOM, {len(samples)} samples"
    compare_with_peers(
        job, partial(time_som, samples), ["torchsom", "MiniSom"], rounds, codes=samples
    )
time_ageflow = partial(time_mlps, codes, ages, train_mask)
compare_with_peers(
    "96 MLPs",
    time_ageflow,
    ["scikit-learn"],
    options.rounds,
    codes=codes,
    ages=ages,
    train_mask=train_mask,
)
