import io
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from ageflow.errors import AgeflowError
from ageflow.inference.face_results import AMBIGUOUS_FACE, NO_FACE, OK, FaceResult
from ageflow.inference.labeled_faces import predict_labeled_faces, select_labeled_face
from ageflow.locate.detector import Detector
from ageflow.locate.locator import compute_bounding_boxes

ONE_FACE = Detector(one_face=True)
BOX_COLUMNS = "left", "top", "right", "bottom"


def get_ages(rows):
    assert {row["status"] for row in rows} == {OK}
    return [row["age"] for row in rows]


def stack_images(photos):
    arrays = np.stack([np.asarray(photo.convert("RGB")) for photo in photos])
    return torch.from_numpy(arrays).permute(0, 3, 1, 2) / 255


def encode_png(photo):
    photo.save(file := io.BytesIO(), "PNG")
    return file


def paste_side_by_side(left, right):
    pair = Image.new(left.mode, (2 * left.width, left.height))
    pair.paste(left)
    pair.paste(right, (left.width, 0))
    return pair


def test_predict_is_independent_of_batch_size(landmarker_model, unseen_faces):
    photos = [
        face.photo.resize((120 + 25 * index,) * 2).convert("L" if index % 3 else "RGB")
        for index, face in enumerate(unseen_faces[:8])
    ]
    alone, batched = (
        get_ages(landmarker_model.predict(photos, detector=ONE_FACE, batch_size=size))
        for size in (1, 7)
    )
    assert batched == pytest.approx(alone, abs=0.02)


def test_predict_accepts_tensors_bytes_files_and_iterators(model, unseen_faces):
    photos = [face.photo.crop((0, 0, 130, 130)) for face in unseen_faces[:3]]
    landmarks = torch.stack([face.landmarks for face in unseen_faces[:3]])

    def reuse_buffer():
        buffer = np.empty_like(np.asarray(photos[0]))
        for photo in photos:
            buffer[:] = np.asarray(photo)
            yield buffer

    def close_files():
        for photo in photos:
            with encode_png(photo) as file:
                yield file

    expected = get_ages(model.predict(photos, landmarks))
    assert len(set(expected)) == 3
    for inputs in [
        stack_images(photos),
        iter(stack_images(photos).split(2)),
        [encode_png(photo).getvalue() for photo in photos],
        [encode_png(photo) for photo in photos],
        reuse_buffer(),
        close_files(),
    ]:
        assert get_ages(model.predict(inputs, landmarks)) == pytest.approx(expected, abs=0.01)
    for single in (encode_png(photos[0]), encode_png(photos[0]).getvalue()):
        assert get_ages(model.predict(single, landmarks[:1])) == pytest.approx(
            expected[:1], abs=0.01
        )


@pytest.mark.parametrize("convert", [list, iter])
@pytest.mark.parametrize("count", [1, 3])
def test_predict_rejects_wrong_landmark_count(model, faces, convert, count):
    with pytest.raises(AgeflowError, match="landmark sets"):
        model.predict(convert([faces[0].photo] * 2), [faces[0].landmarks] * count)


def test_predict_reports_landmarks_on_blank_photo(model, faces):
    photos = [Image.new("L", faces[0].photo.size, 128), faces[0].photo]
    blank, valid = model.predict(photos, [faces[0].landmarks] * 2)
    assert (blank["age"], valid["status"]) == (None, OK)
    assert blank["status"].startswith("does not match its landmarks")


def test_predict_estimates_given_boxes_in_order(landmarker_model, unseen_faces):
    left, right = unseen_faces[0], unseen_faces[7]
    expected = get_ages(landmarker_model.predict([right.photo, left.photo], detector=ONE_FACE))
    shifted = right.landmarks + torch.tensor([left.photo.width, 0])
    boxes = compute_bounding_boxes(torch.stack([shifted, left.landmarks])).round()
    pair = paste_side_by_side(left.photo, right.photo)
    rows = landmarker_model.predict(pair, boxes=boxes)
    assert get_ages(rows) == pytest.approx(expected, abs=2)
    assert [[row[name] for name in BOX_COLUMNS] for row in rows] == boxes.tolist()
    rows = landmarker_model.predict([pair] * 3, boxes=[[], [9, 9, 5, 80], boxes[0]])
    assert [rows[0]["status"], rows[2]["status"]] == [NO_FACE, OK]
    assert "left < right" in rows[1]["status"]


def test_predict_finds_orientation_without_detector(landmarker_model, unseen_faces):
    photo = unseen_faces[0].photo
    upright, *rotated = landmarker_model.predict(
        [photo.rotate(angle, expand=True) for angle in (0, 90, 180, 270)], detector=ONE_FACE
    )
    assert get_ages(rotated) == pytest.approx([upright["age"]] * 3, abs=2)
    assert rotated[0]["left"] == pytest.approx(upright["top"], abs=2)


def test_forward_without_landmarks_matches_predict_and_isolates_missing_faces(
    landmarker_model, unseen_faces, monkeypatch
):
    monkeypatch.setattr(landmarker_model, "detector", ONE_FACE)
    images = stack_images([face.photo.resize((140, 140)) for face in unseen_faces[:4]])
    images[1], images[3, 0, 0, 0] = 0.5, torch.nan
    ages = landmarker_model(images.requires_grad_()).age
    expected = get_ages(landmarker_model.predict(images[::2]))
    assert ages[::2].tolist() == pytest.approx(expected, abs=0.01)
    assert ages[1::2].isnan().all()
    (ages - 30).square().sum().backward()
    assert (images.grad[1::2] == 0).all()
    assert images.grad.isfinite().all()
    step = 0.002 * images.grad[::2].sign()
    errors = [(landmarker_model(images[::2] + sign * step).age - 30).abs() for sign in (-1, 1)]
    assert (errors[0] < errors[1]).all()


@pytest.mark.parametrize(
    ("boxes", "label_box", "expected"),
    [
        ([[0, 0, 200, 260], [300, 0, 400, 130]], None, 0),
        ([[0, 0, 200, 260], [300, 0, 400, 130]], (290, 0, 420, 150), 1),
        ([[0, 0, 200, 260], [300, 0, 400, 130]], (0, 300, 100, 400), NO_FACE),
        ([[50, 100, 200, 300], [290, 100, 430, 290]], None, AMBIGUOUS_FACE),
        ([[0, 200, 90, 310], [200, 200, 290, 310], [400, 200, 490, 310]], None, AMBIGUOUS_FACE),
        ([[330, 100, 500, 400], [150, 120, 340, 370]], None, 1),
    ],
)
def test_select_labeled_face_uses_box_or_dominance(faces, boxes, label_box, expected):
    face = replace(faces[0], landmarks=torch.empty(0, 2), box=label_box)
    result = select_labeled_face(face, [FaceResult(OK, box) for box in boxes], (500, 500))
    assert (boxes.index(result.box) if result.status == OK else result.status) == expected
    assert result.face_count == len(boxes)


@pytest.mark.parametrize(("scale", "offset"), [(2, -1), (255, 0)])
def test_forward_without_landmarks_rejects_other_value_range(landmarker_model, scale, offset):
    with pytest.raises(ValueError, match=r"in \[0, 1\], got values from"):
        landmarker_model(scale * torch.rand(2, 3, 64, 64) + offset)


def test_predict_labeled_faces_follows_box(landmarker_model, unseen_faces):
    left, right = unseen_faces[0], unseen_faces[7]
    pair, width = paste_side_by_side(left.photo, right.photo), left.photo.width
    boxes = [(x, 0, x + width, pair.height) for x in (0, width)]
    labeled = [replace(left, photo=pair, landmarks=torch.empty(0, 2), box=box) for box in boxes]
    first, second = predict_labeled_faces(landmarker_model, labeled, ONE_FACE)
    assert (first.landmarks - left.landmarks).abs().mean() < 2
    assert (second.landmarks - right.landmarks - torch.tensor([width, 0])).abs().mean() < 2
