from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torchvision.transforms.functional import to_tensor

import ageflow
from ageflow.evaluation.evaluate import evaluate
from ageflow.model.storage import get_stored_state, save_model
from ageflow.training.finetuning import precision
from ageflow.training.finetuning.loader import BatchLoader, draw_epoch_indices
from ageflow.training.finetuning.module import MONITORED_METRIC, FineTuningModule
from ageflow.training.finetuning.run import create_data_module
from ageflow.training.finetuning.splits import FineTuningSplit, split_faces
from ageflow.training.finetuning.targets import (
    TeacherOutputs,
    compute_training_loss,
    create_training_targets,
    create_validation_targets,
)
from ageflow.training.train import train

SHORT_RUN = "tuning=end_to_end", "tuning.epochs=3", "tuning.held_out=0.3", "tuning.precision=full"
BACKBONE_ONLY = (
    *("appearance=none", "estimator=distribution", "gender=ridge"),
    "features.backbone.components=null",
)


@pytest.fixture
def decreasing_error(monkeypatch):
    """Makes each validation the best so far, so that the last state is kept."""
    collect_metrics, offsets = FineTuningModule._collect_metrics, iter(range(10**6, 0, -1000))

    def collect_offset_metrics(self):
        metrics = collect_metrics(self)
        return metrics | {MONITORED_METRIC: metrics[MONITORED_METRIC] + next(offsets)}

    monkeypatch.setattr(FineTuningModule, "_collect_metrics", collect_offset_metrics)


@pytest.fixture
def tiny_convnet(monkeypatch):
    """Overrides that train the whole of a network with batch norms and seeded random weights."""
    name = "test_efficientnet.r160_in1k"

    def create_network(*_):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return timm.create_model(name, num_classes=0).eval().requires_grad_(False)

    monkeypatch.setattr("ageflow.features.backbone.load_pretrained_network", create_network)
    backbone = "features=backbone", f"features.backbone.network={name}", "features.backbone.size=48"
    return *backbone, *BACKBONE_ONLY, "tuning.frozen_share=0", "tuning.batch_norm=true"


@pytest.fixture
def backbone_model(faces, config, tiny_network):
    return train(faces[:32], config(*tiny_network, *BACKBONE_ONLY, "calibration.enabled=false"))


def predict_faces(model, faces):
    return model.predict([face.photo for face in faces], [face.landmarks for face in faces])


@pytest.mark.usefixtures("decreasing_error")
def test_finetuning_trains_and_saves_every_component(faces, unseen_faces, config, tiny_network):
    overrides = *SHORT_RUN, *tiny_network, "tuning.epochs=1", "tuning.rank=8"
    frozen = [f"tuning.rates.{name}=0" for name in ("head", "subspaces", "backbone")]
    start = get_stored_state(train(faces, config(*overrides, *frozen)))
    model = train(faces, config(*overrides))
    changed = {
        name
        for name, value in get_stored_state(model).items()
        if name not in start or not value.equal(start[name])
    }
    assert {"age.weights", "gender.weights", "encoders.0.appearance.texture.weights"} <= changed
    assert model.front_end.shifts.any()
    assert any(".changes.blocks/1/" in name for name in changed)
    assert not any("patch_embed" in name for name in changed)
    assert not any(parameter.requires_grad for parameter in model.parameters())

    save_model(model, Path("tuned.safetensors"))
    loaded = ageflow.load("tuned.safetensors")
    assert predict_faces(loaded, unseen_faces[:3]) == predict_faces(model, unseen_faces[:3])
    assert [entry.get("photos") for entry in model.metadata["trained_on"]["backbone"]] == [None, 96]
    borrowed = config("features=tuned", "features.tuned.model=tuned.safetensors")
    assert evaluate(unseen_faces, borrowed).metrics["n"] == 60
    with pytest.raises(ageflow.AgeflowError, match="its backbone was trained on 96"):
        evaluate(faces, borrowed)

    borrowed.features["tuned"]["size"] = 64
    original, resized = model.features["backbone"], train(unseen_faces, borrowed).features["tuned"]
    assert (resized.size, len(resized.trained_on)) == (64, 96)
    assert resized.changes.state_dict().keys() == original.changes.state_dict().keys()

    # A frozen, borrowed backbone keeps its deltas, whatever `tuning.rank` is.
    overrides = "features=tuned", "features.tuned.model=tuned.safetensors", "tuning.rank=2"
    settings = config(*SHORT_RUN, *overrides, "tuning.epochs=1", "tuning.rates.backbone=0")
    reused = train(unseen_faces, settings).features["tuned"]
    torch.testing.assert_close(reused.changes.state_dict(), original.changes.state_dict())


def test_finetuning_stops_early_and_keeps_better_start(faces, config):
    overrides = "tuning.rates.head=10", "tuning.epochs=9", "tuning.patience=2"
    model = train(faces, config(*SHORT_RUN, *overrides))
    summary = model.metadata["tuning"]
    assert (len(summary["held_out_errors"]), summary["epochs_kept"]) == (3, 0)
    assert not model.front_end.shifts.any()


def test_finetuning_resumes_to_same_result(faces, config, monkeypatch):
    overrides = *SHORT_RUN, "tuning.ema_decay=0.9", "tuning.batch_size=16"
    uninterrupted = train(faces, config(*overrides))
    training_step, epochs = FineTuningModule.training_step, []

    def fail_once(self, batch):
        epochs.append(self.current_epoch)
        if len(epochs) == 6:
            raise RuntimeError("interrupted")
        return training_step(self, batch)

    monkeypatch.setattr(FineTuningModule, "training_step", fail_once)
    with pytest.raises(RuntimeError, match="interrupted"):
        train(faces, config(*overrides, "tuning.folder=checkpoints"))
    resumed = train(faces, config(*overrides, "tuning.folder=checkpoints"))
    assert epochs[6] == epochs[5] > 0
    errors = [each.metadata["tuning"]["held_out_errors"] for each in (uninterrupted, resumed)]
    assert errors[0] == pytest.approx(errors[1], abs=1e-3)
    expected = uninterrupted.state_dict()
    torch.testing.assert_close(resumed.state_dict(), expected, atol=1e-4, rtol=1e-3)
    assert "held_out_mae" in next(Path("checkpoints").rglob("metrics.csv")).read_text()


@pytest.mark.parametrize(
    "overrides",
    ["estimator=som estimator.grid_size=4", "estimator=mlp hierarchy=age", "estimator=distance"],
)
def test_finetuning_trains_soft_selection_and_restores_hard(faces, config, overrides):
    common = "tuning.epochs=1", "gender=none", "tuning.rates.head=0.3"
    model = train(faces, config(*SHORT_RUN, *common, *overrides.split()))
    start_error, tuned_error = model.metadata["tuning"]["held_out_errors"]
    assert tuned_error != start_error
    assert not model.age.soft


def test_evaluate_finetunes_inside_each_fold(faces, config):
    result = evaluate(faces, config(*SHORT_RUN, "tuning.epochs=1", "protocol=two_fold"))
    assert (result.metrics["n"], result.metrics["folds"]) == (96, 2)


def test_ddp_matches_one_process_with_double_batch(faces, config):
    two, one = (
        train(faces, config(*SHORT_RUN, "tuning.epochs=2", *overrides)).metadata["tuning"]
        for overrides in (["tuning.devices=2", "tuning.batch_size=8"], ["tuning.batch_size=16"])
    )
    assert two["held_out_errors"] == pytest.approx(one["held_out_errors"], abs=0.01)
    assert len(set(one["held_out_errors"])) == 3


@pytest.mark.parametrize(
    ("overrides", "error_count"),
    [
        ("trainer.fast_dev_run=true", 2),
        ("trainer.max_steps=3 trainer.precision=bf16-mixed trainer.num_sanity_val_steps=1", 3),
    ],
)
def test_finetuning_honors_trainer_options(faces, config, overrides, error_count):
    model = train(faces, config(*SHORT_RUN, *(f"++{each}" for each in overrides.split())))
    assert len(model.metadata["tuning"]["held_out_errors"]) == error_count


@pytest.mark.usefixtures("decreasing_error")
def test_distilled_convnet_is_embedded_with_batch_norms(
    faces, unseen_faces, config, tiny_convnet, model_file, monkeypatch
):
    overrides = "tuning.embed=true", "tuning.degradation=strong", f"tuning.teacher={model_file}"
    student = train(unseen_faces, config(*SHORT_RUN, *tiny_convnet, *overrides, "tuning.epochs=1"))
    assert student.features["backbone"].network.bn1.running_mean.any()
    assert len(student.trained_on) == len(faces) + len(unseen_faces)
    save_model(student, Path("student.safetensors"))
    assert str(model_file.parent).encode() not in Path("student.safetensors").read_bytes()
    monkeypatch.delattr("ageflow.features.backbone.load_pretrained_network")
    loaded = ageflow.load("student.safetensors")
    assert predict_faces(loaded, faces[:3]) == predict_faces(student, faces[:3])


def test_adapted_batch_norms_are_saved_when_start_is_kept(faces, config, tiny_convnet):
    overrides = "tuning.rates.head=10", "tuning.epochs=1", "tuning.start_photos=30"
    model = train(
        [*faces[:47], replace(faces[47], gender=None)],
        config(*SHORT_RUN, *tiny_convnet, *overrides),
    )
    assert model.metadata["tuning"]["epochs_kept"] == 0
    assert model.metadata["left_out"]["no gender"] == 1
    save_model(model, Path("model.safetensors"))
    loaded = ageflow.load("model.safetensors")
    assert predict_faces(loaded, faces[:3]) == predict_faces(model, faces[:3])


def test_storage_falls_back_when_low_rank_loses_accuracy(faces, config, tiny_network):
    overrides = "tuning.rank=1", "tuning.rates.backbone=0.003", "tuning.frozen_share=0"
    training = "tuning.epochs=6", "tuning.batch_size=8", "tuning.augment=false"
    settings = *tiny_network, *BACKBONE_ONLY, *overrides, *training, "tuning.start_photos=8"
    model = train(faces, config(*SHORT_RUN, *settings))
    summary = model.metadata["tuning"]
    assert summary["stored_error"] <= 1.01 * min(summary["held_out_errors"])
    assert any("stored at full rank" in note for note in model.metadata["notes"])


def test_unaugmented_views_match_forward(faces, config, backbone_model):
    settings = config(*SHORT_RUN, "tuning.batch_size=3", "tuning.jitter=0.05")
    data = create_data_module(FineTuningSplit(faces[:2], faces[:5], 1), backbone_model, settings)
    batches = list(BatchLoader(data, data.validation))
    assert torch.cat([batch.targets.age_weights for batch in batches]).count_nonzero() == 5
    backbone, expected = backbone_model.features["backbone"], []
    backbone.encode_views = lambda views: expected.append(views)
    for face in faces[:5]:
        backbone(to_tensor(face.photo)[None], face.landmarks[None], None)
    actual = torch.cat([batch.images for batch in batches])[:5]
    assert (actual - torch.cat(expected)).abs().mean() < 0.006


def test_draw_epoch_indices_follows_weights():
    rng = np.random.default_rng(0)
    assert sorted(draw_epoch_indices(np.ones(50), 50, rng)) == list(range(50))
    indices = draw_epoch_indices(np.array([2.5, 0, 1, 0.5]), 80, rng)
    assert np.bincount(indices).tolist() == [50, 0, 20, 10]


def test_split_faces_uses_predefined_validation_rows(faces, config):
    rows = [
        replace(face, split="val" if index < 7 else "train") for index, face in enumerate(faces)
    ]
    split = split_faces(rows, config(*SHORT_RUN).tuning)
    assert [face.name for face in split.validation] == [face.name for face in faces[:7]]
    assert len(split.training) == 89


def test_validation_targets_weight_sources_equally(faces, model):
    rows = [replace(face, dataset="a" if index else "b") for index, face in enumerate(faces[:6])]
    rows[1] = replace(rows[1], age=None)
    weights = create_validation_targets(rows, model).age_weights
    assert weights.tolist() == [1, 0, 0.25, 0.25, 0.25, 0.25]


def test_training_targets_blend_teacher_with_labels(faces, backbone_model):
    unlabeled = replace(faces[0], age=None, gender=None)
    rows = [replace(faces[0], age=20), replace(unlabeled, age_range=(40, 49)), unlabeled]
    uniform = torch.full((3, 126), 1 / 126)
    teacher = TeacherOutputs(torch.full((3,), 30.0), uniform, torch.ones(3))
    targets = create_training_targets(rows, backbone_model, teacher, 0.25)
    assert targets.ages.tolist() == [22.5, 40, 30]
    assert targets.age_distributions[1, 40:50].tolist() == pytest.approx([0.1] * 10)
    torch.testing.assert_close(targets.age_distributions[2], uniform[2])
    assert targets.teacher_weights.tolist() == [0.25, 1, 1]


def test_age_range_loss_moves_estimate_into_range(faces, backbone_model):
    unlabeled = replace(faces[0], age=None, gender=None)
    rows = [replace(unlabeled, age_range=(60, 69)), unlabeled]
    targets = create_training_targets(rows, backbone_model, None, 0)
    image, landmarks = to_tensor(faces[0].photo)[None], faces[0].landmarks[None]
    start = backbone_model.encode_faces(image, landmarks)[0].repeat(2, 1)
    codes = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([codes], lr=0.01 * float(start.std()))
    for _ in range(150):
        optimizer.zero_grad()
        compute_training_loss(backbone_model, [codes], targets).backward()
        optimizer.step()
    assert 59 < backbone_model.age(codes)[0] < 70
    assert codes[1].equal(start[1])


@pytest.mark.parametrize(("bfloat16_time", "expected"), [(8.0, None), (0.5, torch.bfloat16)])
def test_auto_precision_requires_fast_kernels(monkeypatch, bfloat16_time, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    times = {torch.float32: 1.0, torch.bfloat16: bfloat16_time}
    monkeypatch.setattr(precision, "_time_linear", times.get)
    assert precision.select_autocast_dtype("auto", None, torch.device("cpu")) == expected
