"""The detector. Tests with its pretrained weights run when AGEFLOW_DATA is set."""

import copy

import numpy as np
import pytest
import torch
from kornia.models.yunet import YuNet
from kornia.models.yunet.processors import PriorBox, decode
from PIL import Image

from ageflow.data.batches import BatchRunner
from ageflow.data.photos import read_photo
from ageflow.errors import DetectorError
from ageflow.locate.decoded_image import DecodedImage
from ageflow.locate.detector import Detector, _merge_candidates
from ageflow.locate.pyramid import DEFAULT_MIN_FACE_SIZE, Pyramid
from ageflow.locate.weights import WEIGHTS_VARIABLE
from ageflow.locate.yunet import PRIOR_SIZES, CandidateDetector
from ageflow.utils.device import CPU


@pytest.fixture(scope="module")
def detect_boxes(detector_weights):
    def detect_in_images(*images):
        pyramids = [
            Pyramid.from_image(DecodedImage(each), DEFAULT_MIN_FACE_SIZE) for each in images
        ]
        faces = Detector(weights=detector_weights).detect_faces(pyramids, BatchRunner(CPU))
        return [rows[:, :4] for rows in faces]

    return detect_in_images


@pytest.fixture(scope="module")
def portrait(real_data):
    return read_photo(min((real_data / "london").rglob("*.jpg")))


def suppress_greedily(rows, large_width):
    rows, faces = rows[np.argsort(-rows[:, 14])], []
    while len(rows):
        sides = np.minimum(rows[:, 2:4], rows[0, 2:4]) - np.maximum(rows[:, :2], rows[0, :2])
        shared, areas = sides.clip(0).prod(axis=1), (rows[:, 2:4] - rows[:, :2]).prod(axis=1)
        if rows[0, 14] >= 0.86 or rows[0, 2] - rows[0, 0] >= large_width:
            faces.append(rows[shared / (areas + areas[0] - shared) >= 0.5, :14].mean(axis=0))
        rows = rows[shared < 0.5 * np.minimum(areas, areas[0])]
    return np.reshape(faces, (-1, 14))


def test_merge_candidates_matches_greedy_suppression():
    generator, candidates = np.random.default_rng(0), []
    for count in (0, 1, 30, 200, 900):
        rows = generator.uniform(0, 300, (count, 15)).astype(np.float32)
        rows[:, 2:4] = rows[:, :2] + generator.uniform(20, 50, (count, 2))
        rows[:, 14] = generator.uniform(0.7, 1, count)
        candidates.append(rows)
    merged = _merge_candidates(candidates, np.full(5, 100), CPU)
    for rows, faces in zip(candidates, merged, strict=True):
        np.testing.assert_allclose(faces[:, :14], suppress_greedily(rows, 40), atol=1e-3)


def test_candidate_detector_matches_kornia():
    network, images = YuNet("test", pretrained=False).eval(), 255 * torch.rand(1, 3, 128, 192)
    sizes = [list(each) for each in PRIOR_SIZES.values()]
    priors = PriorBox(sizes, list(PRIOR_SIZES), clip=False, image_size=(128, 192))()
    expected = decode(network(images.flip(1))["loc"][0], priors, [0.1, 0.2])
    actual = CandidateDetector(copy.deepcopy(network))(images)[0, :, :14]
    torch.testing.assert_close(actual, expected * torch.tensor([192, 128] * 7), atol=1e-3, rtol=0)


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_pyramid_maps_rotated_box_to_source(quarter_turns):
    image = Image.new("L", (160, 90))
    image.paste(255, (20, 30, 70, 40))
    pyramid = Pyramid.from_image(DecodedImage(image), 24).rotate_levels(quarter_turns)
    rows = np.zeros((1, 15))
    rows[0, :4] = Image.fromarray(pyramid.levels[0].pixels).getbbox()
    assert pyramid.map_to_source(rows)[0, :4].tolist() == [20, 30, 70, 40]


def test_detector_failed_download_names_setting(monkeypatch):
    monkeypatch.delenv(WEIGHTS_VARIABLE, raising=False)
    monkeypatch.setenv("TORCH_HOME", "empty")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(DetectorError, match=r"could not be downloaded.*detector\.weights"):
        Detector().load_network(CPU)


def test_detector_rejects_other_weights(tmp_path):
    (tmp_path / "other.pth").write_text("text")
    with pytest.raises(DetectorError, match=r"other\.pth: is not kornia's"):
        Detector(weights=tmp_path / "other.pth").load_network(CPU)


def test_detector_finds_face_once_at_any_size(detect_boxes, portrait):
    sizes = 1350, 200, 4000
    (expected,), *others = detect_boxes(*(portrait.resize((side, side)) for side in sizes))
    for (box,), side in zip(others, sizes[1:], strict=True):
        np.testing.assert_allclose(box * 1350 / side, expected, atol=60)


def test_detector_finds_crowd_of_24_pixel_faces(detect_boxes, portrait):
    [[box]] = detect_boxes(portrait)
    side = round(1350 * 24 / float(box[2] - box[0]))
    crowd, thumbnail = Image.new("RGB", (2000, 1400), "white"), portrait.resize((side, side))
    for step in range(20):
        crowd.paste(thumbnail, (97 * step + 5, 67 * step))
    assert len(detect_boxes(crowd)[0]) == 20


def test_detector_finds_no_face_in_uniform_images(detect_boxes):
    images = [Image.new("L", size, 128) for size in [(1, 1), (3000, 2), (300, 200)]]
    assert [len(boxes) for boxes in detect_boxes(*images)] == [0, 0, 0]
