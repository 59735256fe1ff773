import re

import numpy as np
import pytest
import torch
from PIL import Image

from ageflow.data.landmarks import write_landmarks
from ageflow.data.photos import read_photo
from ageflow.errors import AgeflowError
from ageflow.locate.verification import find_landmark_mismatches, verify_landmarks
from ageflow.locate.verifier import crop_verification_patch
from ageflow.training.loading import load_data


def find_mismatches(images, landmarks):
    patches = torch.stack(
        [crop_verification_patch(*pair) for pair in zip(images, landmarks, strict=True)]
    )
    return find_landmark_mismatches(patches, images, landmarks)


@pytest.mark.parametrize(
    "indices", [slice(None), slice(11, None), [31, 36, 19, 11, 14]], ids=["all", "inner", "five"]
)
def test_verification_accepts_correct_landmarks_in_any_scheme(faces, indices):
    images, landmarks = [f.photo for f in faces[::3]], [f.landmarks[indices] for f in faces[::3]]
    assert find_mismatches(images, landmarks) == {}


def test_verification_accepts_sideways_photo_with_sideways_landmarks(faces):
    images = [face.photo.transpose(Image.Transpose.ROTATE_90) for face in faces[:8]]
    landmarks = [
        torch.stack([face.landmarks[:, 1], face.photo.width - 1 - face.landmarks[:, 0]], dim=1)
        for face in faces[:8]
    ]
    assert find_mismatches(images, landmarks) == {}


@pytest.mark.parametrize("scale", [0.75, 1.5, 2, 6])
def test_verification_reports_scale_of_resized_photo(faces, scale):
    image = faces[0].photo.resize([round(scale * side) for side in faces[0].photo.size])
    with pytest.raises(AgeflowError, match="does not match its landmarks") as error:
        verify_landmarks(image, faces[0].landmarks)
    assert float(re.search(r"by ([\d.]+\d)", str(error.value))[1]) == pytest.approx(scale, rel=0.1)


def test_verification_rejects_landmarks_off_face(faces):
    photo, landmarks = faces[0].photo, faces[0].landmarks
    noise = np.random.default_rng(0).integers(0, 256, (150, 150), dtype=np.uint8)
    images = [Image.new("L", photo.size, 128), Image.fromarray(noise), photo, photo]
    mismatches = find_mismatches(images, [landmarks, landmarks, landmarks + 22, landmarks])
    assert list(mismatches) == [0, 1, 2]


def test_check_and_train_report_every_resized_photo(cli, tmp_path, faces):
    for face in faces[::8]:
        path = tmp_path / "data" / face.name
        write_landmarks(path.with_suffix(".pts"), [(None, face.landmarks)])
        face.photo.resize([2 * side for side in face.photo.size]).save(path)
    checked, trained = cli("check", "--data", "data"), cli("train", "--data", "data")
    assert (checked.code, checked.out.count("does not match its landmarks")) == (1, 12)
    assert (trained.code, trained.err.count("does not match its landmarks")) == (2, 12)


@pytest.mark.parametrize("name", ["fgnet", "london"])
def test_verification_separates_real_landmarks_from_halved_ones(real_data, config, name):
    faces = load_data(real_data / name, config()).faces[::25]
    images = [read_photo(face.photo) for face in faces]
    assert find_mismatches(images, [face.landmarks for face in faces]) == {}
    assert len(find_mismatches(images, [face.landmarks / 2 for face in faces])) == len(faces)
