from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageOps

from ageflow.locate.verification import FOUND_BY_LANDMARKER
from ageflow.validation.images import extract_textures, group_subjects_and_duplicates


def test_extract_textures_keeps_order_around_unreadable_photo(model, faces, tmp_path):
    expected = extract_textures(faces[:9], model.front_end, batch_size=1).textures
    broken = [*faces[:4], replace(faces[4], photo=tmp_path / "missing.png"), *faces[5:9]]
    result = extract_textures(broken, model.front_end, batch_size=7)
    assert list(result.errors) == [4]
    indices = [0, 1, 2, 3, 5, 6, 7, 8]
    torch.testing.assert_close(result.textures[indices], expected[indices], atol=1e-3, rtol=0)


def test_extract_textures_verifies_only_given_landmarks(model, faces):
    given = replace(faces[0], photo=Image.new("L", faces[0].photo.size, 90))
    found = replace(given, landmark_source=FOUND_BY_LANDMARKER)
    assert list(extract_textures([found, given], model.front_end).errors) == [1]


@pytest.mark.parametrize("has_landmarks", [True, False])
def test_mirrored_copy_merges_subjects(faces, has_landmarks):
    original = faces[0]
    # The indices of the synthetic scheme's landmarks in a mirror image.
    order = [*range(10, -1, -1), 14, 13, 12, 11, 16, 15, 17, 20, 19, 18, 24, 25, 26, 21, 22, 23]
    landmarks = original.landmarks[[*order, *range(32, 37), *range(27, 32)]]
    landmarks[:, 0] = original.photo.width - 1 - landmarks[:, 0]
    copy = replace(
        original,
        name="copy",
        subject="other",
        photo=ImageOps.mirror(original.photo),
        landmarks=landmarks if has_landmarks else torch.empty(0, 2),
    )
    subjects, duplicates = group_subjects_and_duplicates([*faces[:24], copy])
    assert duplicates == [[original.name, "copy"]]
    assert subjects[-1] == subjects[0] != subjects[8]
