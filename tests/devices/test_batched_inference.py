"""Batched inference on a second device: results against the CPU, and the number of waits."""

import copy

import numpy as np
import pytest
import torch

import ageflow
from ageflow.data.photos import list_images, read_photo
from ageflow.locate.detector import Detector
from ageflow.validation.images import extract_textures

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

MAX_WAITS_PER_FACE = 150 / 1000


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    if request.param == "cuda":
        return torch.device("cuda", 0)
    return request.getfixturevalue("simulated_gpu").device


def test_predict_with_landmarks_waits_per_batch(model, faces, simulated_gpu):
    model, faces = copy.deepcopy(model).to(simulated_gpu.device), (faces * 3)[:250]
    arguments = [face.photo for face in faces], [face.landmarks for face in faces]
    wait_count = simulated_gpu.count_waits(model.predict, *arguments, threshold=18)
    assert 0 < wait_count <= MAX_WAITS_PER_FACE * len(faces)


def test_predict_with_search_waits_per_batch(landmarker_model, faces, simulated_gpu):
    model = copy.deepcopy(landmarker_model).to(simulated_gpu.device)
    # The last photo has no face, so it takes every pass of the search.
    photos = [face.photo for face in faces[:8]] + [np.zeros((99, 99), np.uint8)]
    wait_count = simulated_gpu.count_waits(model.predict, photos, detector=Detector(one_face=True))
    assert 0 < wait_count <= MAX_WAITS_PER_FACE * 250  # A default batch holds 256 photos.


def test_extract_textures_waits_per_batch(model, faces, simulated_gpu):
    front_end, faces = copy.deepcopy(model.front_end).to(simulated_gpu.device), (faces * 3)[:250]
    wait_count = simulated_gpu.count_waits(extract_textures, faces, front_end)
    assert 0 < wait_count <= MAX_WAITS_PER_FACE * len(faces)


def test_forward_without_landmarks_matches_cpu(landmarker_model, unseen_faces, device):
    arrays = np.stack(
        [np.asarray(face.photo.convert("L").resize((140, 140))) for face in unseen_faces[:3]]
    )
    outputs = []
    for target in ("cpu", device):
        model = copy.deepcopy(landmarker_model).to(target)
        model.detector = Detector(one_face=True)
        images = (torch.from_numpy(arrays)[:, None] / 255).requires_grad_()
        ages = model(images.to(target)).age
        ages.sum().backward()
        outputs.append((ages.detach().cpu(), images.grad))
    (expected_ages, expected_gradient), (ages, gradient) = outputs
    torch.testing.assert_close(ages, expected_ages, atol=0.1, rtol=0)
    assert (gradient - expected_gradient).norm() < 0.1 * expected_gradient.norm()


def test_shipped_model_with_detector_matches_cpu(real_data, detector_weights, device, request):
    paths = list(list_images(real_data / "utkface/train"))[::5000]
    photos = [
        *paths,
        read_photo(next(list_images(real_data / "london"))).reduce(3),
        np.zeros((99, 99), np.uint8),
    ]
    model, options = ageflow.load("shipped"), {"detector": Detector(weights=detector_weights)}
    expected = model.predict(photos, find=True, **options)
    model.to(device)
    actual = model.predict(photos, find=True, **options)
    assert actual == [pytest.approx(row, abs=1) for row in expected]
    assert [row["age"] for row in actual] == pytest.approx([r["age"] for r in expected], abs=0.2)
    if device.type == "cpu":
        count_waits = request.getfixturevalue("simulated_gpu").count_waits
        assert (
            count_waits(model.predict, [*paths, photos[-1]], **options) <= MAX_WAITS_PER_FACE * 250
        )
