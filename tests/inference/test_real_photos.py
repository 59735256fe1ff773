"""The shipped model with the detector. These tests run when AGEFLOW_DATA is set."""

import pytest
from PIL import Image

import ageflow
from ageflow.data.faces import Face, FaceCollection
from ageflow.data.landmarks import read_landmark_records, resolve_landmarks
from ageflow.data.photos import list_images, read_photo
from ageflow.inference.face_results import AMBIGUOUS_FACE, OK
from ageflow.locate.detector import Detector
from ageflow.training.landmark_annotation import LandmarkAnnotator


@pytest.fixture(scope="module")
def shipped(detector_weights):
    model = ageflow.load("shipped")
    model.detector = Detector(weights=detector_weights)
    return model


@pytest.fixture(scope="module")
def portraits(real_data):
    return [read_photo(path) for path in list(list_images(real_data / "london"))[:7]]


def test_predict_is_independent_of_batch_size(shipped, portraits):
    photos = [each.resize((200 + 70 * i, 220 + 75 * i)) for i, each in enumerate(portraits)]
    alone, batched = (shipped.predict(photos, batch_size=size) for size in (1, 7))
    assert [row["status"] for row in alone] == [OK] * 7
    assert batched == [pytest.approx(row, abs=0.02) for row in alone]


def test_predict_finds_orientation_and_keeps_stored_frame(shipped, portraits):
    photo = portraits[0].crop((150, 0, 1200, 1350))
    upright, *rotated = shipped.predict([photo.rotate(90 * n, expand=True) for n in range(4)])
    assert [row["age"] for row in rotated] == pytest.approx([upright["age"]] * 3, abs=0.3)
    columns = "left", "top", "right", "bottom"
    left, top, right, bottom = (upright[name] for name in columns)
    expected = [top, photo.width - right, bottom, photo.width - left]
    assert [rotated[0][name] for name in columns] == pytest.approx(expected, abs=3)


def test_orientation_search_accepts_no_dog(shipped, real_data):
    [row] = shipped.predict(real_data / "detector/dog_face.png")
    assert row["age"] is None


def test_min_face_size_skips_small_faces_and_keeps_ages(shipped, portraits, detector_weights):
    photo = Image.new("RGB", (2400, 1400), "white")
    for portrait, side, left in zip(portraits, (1300, 400, 120), (0, 1400, 2000), strict=False):
        photo.paste(portrait.resize((side, side)), (left, 0))
    photo.save("group.jpg", quality=92)
    expected = shipped.predict("group.jpg")
    detector = Detector(weights=detector_weights, min_face_size=96)
    actual = shipped.predict("group.jpg", detector=detector)
    assert (len(expected), len(actual)) == (3, 2)
    for row, expected_row in zip(actual, expected, strict=False):
        assert row["age"] == pytest.approx(expected_row["age"], abs=1.5)
        assert row["left"] == pytest.approx(expected_row["left"], abs=25)


def test_predict_rejects_landmarks_that_are_not_on_the_face(shipped, real_data):
    photo = read_photo(real_data / "fgnet/images/001A22.JPG")
    [record] = read_landmark_records(real_data / "fgnet/points/001a22.pts")
    points = resolve_landmarks(record, photo)
    photos = [photo, photo.resize((2 * photo.width, 2 * photo.height)), Image.new("L", photo.size)]
    first, *others, last = shipped.predict([*photos, photo], [points] * 4)
    assert (first["status"], last["status"]) == (OK, OK)
    for row in others:
        assert row["status"].startswith("does not match its landmarks")
        assert row["age"] is None


def test_annotator_labels_boxed_or_dominant_face(portraits, faces, config, detector_weights):
    def create_face(side, box=None):
        photo = Image.new("RGB", (800, 400), "white")
        photo.paste(portraits[0].resize((400, 400)))
        photo.paste(portraits[1].resize((side, side)), (400, 0))
        return Face("pair", photo, faces[0].landmarks[:0], age=30.0, box=box)

    pending = [create_face(200), create_face(200, (450, 40, 550, 170)), create_face(400)]
    data = FaceCollection([], unannotated=pending)
    annotator = LandmarkAnnotator(
        config("landmarker.model=shipped", f"detector.weights='{detector_weights}'")
    )
    data = annotator.annotate_dataset(data, annotator.resolve_landmarker(data))
    assert [bool(face.landmarks[:, 0].min() > 400) for face in data.faces] == [False, True]
    assert data.left_out == {AMBIGUOUS_FACE: 1}
    assert data.notes[-1].endswith("dominant face: 1.")
