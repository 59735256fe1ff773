from dataclasses import replace
from functools import partial

import pytest
import torch
from torchvision.transforms.functional import to_tensor

import ageflow
from ageflow.evaluation.evaluate import evaluate
from ageflow.features.deltas import WeightDeltas
from ageflow.features.views import compute_view_corners, match_anchor, sample_aligned_crops
from ageflow.geometry.procrustes import estimate_similarity_transform
from ageflow.model.storage import save_model
from ageflow.training.features import compute_mean_view
from ageflow.training.train import train


def get_inputs(face):
    return to_tensor(face.photo)[None], face.landmarks[None]


@pytest.mark.parametrize("appearance", ["sam", "aam", "none"])
def test_features_combine_save_export_and_pass_gradients(
    faces, config, tiny_network, tmp_path, appearance
):
    overrides = "features=[detail,backbone]", f"appearance={appearance}", "estimator=kernel_ridge"
    model = train(faces, config(*tiny_network[1:], *overrides))
    save_model(model, tmp_path / "model.safetensors")
    loaded, face = ageflow.load(tmp_path / "model.safetensors"), faces[3]
    (row,) = loaded.predict([face.photo], [face.landmarks])
    image, landmarks = (each.clone().requires_grad_() for each in get_inputs(face))
    age = model(image, landmarks).age
    assert row["age"] == pytest.approx(age.item(), abs=0.01)
    gradients = torch.autograd.grad(age, [image, landmarks])
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
    assert ageflow.export(loaded, tmp_path / "model.pt") < 0.01


def test_backbone_fold_matches_trained_model(faces, config, tiny_network):
    settings = config(
        *tiny_network, "appearance=none", "estimator=kernel_ridge", "protocol=holdout"
    )
    rows = evaluate(faces, settings).predictions
    test_names = {row["image"] for row in rows}
    model = train([face for face in faces if face.name not in test_names], settings)
    ages = [float(model(*get_inputs(face)).age) for face in faces if face.name in test_names]
    # Only the reference mesh, which all folds share, differs.
    assert [row["age"] for row in rows] == pytest.approx(ages, abs=1.5)


def test_sample_aligned_crops_reads_expected_coordinates():
    ramps = torch.stack(torch.meshgrid(torch.arange(90.0), torch.arange(70.0), indexing="xy"))[None]
    anchor, transform = torch.randn(5, 2), torch.tensor([[12.0, 5], [-5, 12]])
    landmarks = (anchor @ transform + 33)[None]
    view = sample_aligned_crops(ramps, landmarks, anchor, 4)
    torch.testing.assert_close(view[0, :, 0, 3], torch.tensor([0.75, -0.75]) @ transform + 33)
    corners = torch.tensor([[-1.0, -1], [1, -1], [1, 1], [-1, 1]]) @ transform + 33
    torch.testing.assert_close(compute_view_corners(anchor, landmarks)[0], corners)


def test_match_anchor_recovers_view_in_another_scheme(faces, model):
    anchor = model.front_end.reference * 5.5
    inner_faces = [replace(face, landmarks=face.landmarks[11:]) for face in faces]
    initial = (anchor[11:] - anchor[11:].mean(dim=0)) * 1.2
    target = compute_mean_view(faces, anchor)
    matched = match_anchor(initial, partial(compute_mean_view, inner_faces), target)
    rotation_scale, translation = estimate_similarity_transform(anchor[11:], matched)
    assert float(rotation_scale[0, 0]) == pytest.approx(1, abs=0.04)
    assert translation.abs().max() < 0.05


@torch.no_grad()
def test_weight_deltas_preserve_low_rank_change():
    pretrained, tuned = torch.nn.Linear(40, 30), torch.nn.Linear(40, 30)
    tuned.weight.copy_(pretrained.weight + torch.randn(30, 3) @ torch.randn(3, 40) / 100)
    deltas = WeightDeltas().fit(pretrained, tuned, rank=3, quantize=False)
    assert sum(delta.numel() for delta in deltas.buffers()) == 3 * 70 + 30
    deltas.add_to(pretrained)
    torch.testing.assert_close(pretrained.state_dict(), tuned.state_dict(), atol=1e-3, rtol=0)


@torch.no_grad()
def test_weight_deltas_quantize_full_rank_change_to_4_bits():
    pretrained, tuned = (torch.nn.Linear(101, 50, bias=False) for _ in range(2))
    change = torch.randn(50, 101) / 1000
    change[:2] = 0
    tuned.weight.copy_(pretrained.weight + change)
    state = WeightDeltas().fit(pretrained, tuned, rank=None, quantize=True).state_dict()
    assert state["weight:codes"].nbytes == 79 * 32
    (loaded := WeightDeltas()).load_state_dict(state)
    loaded.add_to(pretrained)
    assert (pretrained.weight - tuned.weight).norm() < 0.11 * change.norm()


def test_weight_deltas_keep_small_batch_norm_variance_positive():
    pretrained, tuned = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    tuned.running_var.fill_(1e-4)
    tuned.num_batches_tracked.fill_(100_000)
    WeightDeltas().fit(pretrained, tuned, rank=None, quantize=True).add_to(pretrained)
    torch.testing.assert_close(pretrained.running_var, tuned.running_var, atol=1e-6, rtol=0)
