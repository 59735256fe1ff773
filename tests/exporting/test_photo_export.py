"""The form that takes a whole photo. Its detector needs the real weights to find anything."""

from pathlib import Path

import numpy as np
import pytest
import torch
from kornia.models.yunet import YuNet
from PIL import Image

import ageflow
from ageflow.exporting.export import import_backend
from ageflow.exporting.photo_model import PhotoEstimate
from ageflow.exporting.windows import build_mipmap, extract_windows
from ageflow.exporting.wrappers import build_export_module
from ageflow.locate.detector import Detector
from ageflow.model.storage import SHIPPED, load_model

BOX_COLUMNS = ("left", "top", "right", "bottom")


def to_pixels(image):
    return torch.from_numpy(np.array(image.convert("RGB")))


def export_photo_runner(model, weights, format="torchscript"):
    ageflow.export(model, "model", format, photos=True, detector=Detector(weights=weights))
    return import_backend(format).load_runner(Path("model").read_bytes())


@pytest.mark.parametrize("scale", [1, 2, 8])
def test_extract_windows_matches_pillow_reduction(scale):
    pixels = torch.randint(256, (72, 104, 3), dtype=torch.uint8)
    mipmap = build_mipmap(pixels, pixels.permute(2, 0, 1)[None].float())
    outlines = torch.tensor([[[-9.0, 20], [40, 60]], [[50, 30], [110, 80]]])
    windows, corners, scales = extract_windows(
        mipmap, torch.tensor([104.0, 72]), outlines, torch.full([2], float(scale))
    )
    assert scales.flatten().tolist() == [scale, scale]
    assert (corners <= outlines[:, :1]).all()
    assert (corners + scale * windows.shape[2] >= outlines[:, 1:]).all()
    padded = np.pad(pixels.numpy(), [(32, 64), (32, 64), (0, 0)], "edge")
    reduced = to_pixels(Image.fromarray(padded).reduce(scale)).float()
    # Past the left edge a window repeats the reduced pixel, so only the second is compared.
    left, top = ((corners[1, 0] + 32) / scale).long().tolist()
    side = windows.shape[2]
    expected = reduced[top : top + side, left : left + side]
    height, width = ((torch.tensor([72, 104]) + 32) // scale - torch.tensor([top, left])).tolist()
    actual = 255 * windows[1].permute(1, 2, 0)
    torch.testing.assert_close(actual[:height, :width], expected[:height, :width], atol=1, rtol=0)


def test_extract_windows_bounds_total_pixels():
    pixels = torch.zeros(9, 9, 3, dtype=torch.uint8)
    mipmap = build_mipmap(pixels, pixels.permute(2, 0, 1)[None].float())
    outlines = torch.tensor([[0.0, 0], [900, 900]]).expand(50, 2, 2)
    windows, _, _ = extract_windows(mipmap, torch.tensor([9.0, 9]), outlines, torch.ones(50))
    assert windows[:, 0].numel() < 8_000_000


def test_photo_export_without_face_gives_zero_rows(landmarker_model):
    network = YuNet("test", pretrained=False)
    for parameter in network.parameters():
        parameter.data.zero_()
    torch.save(network.state_dict(), "blind.pth")
    run = export_photo_runner(landmarker_model, Path("blind.pth").resolve())
    for size in ((1, 1), (40, 700)):
        actual = PhotoEstimate(*run(torch.zeros(*size, 3, dtype=torch.uint8)))
        assert (actual.age.shape, actual.box.shape) == ((0,), (0, 4))
    with pytest.raises(Exception, match=r"image must be \(H, W, 3\) uint8"):
        run(torch.zeros(1, 3, 9, 9))


@pytest.fixture
def group_photo(real_data):
    canvas, left = Image.new("RGB", (1500, 700), "gray"), 0
    for name, side in (("003_03", 300), ("001_03", 700), ("005_03", 450)):
        canvas.paste(Image.open(real_data / f"london/{name}.jpg").resize((side, side)), (left, 0))
        left += side
    return canvas


def test_photo_export_matches_predict(group_photo, real_data, detector_weights):
    model = ageflow.load()
    run = export_photo_runner(model, detector_weights)
    tight_crop = Image.open(real_data / "london/001_03.jpg").crop((520, 520, 830, 900))
    for image, count in ((group_photo, 3), (tight_crop, 1)):
        rows = model.predict([image], detector=Detector(weights=detector_weights))
        actual = PhotoEstimate(*run(to_pixels(image)))
        assert len(rows) == count
        assert actual.age.tolist() == pytest.approx([row["age"] for row in rows], abs=0.5)
        boxes = torch.tensor([[float(row[side]) for side in BOX_COLUMNS] for row in rows])
        torch.testing.assert_close(actual.box, boxes, atol=6, rtol=0)
    assert len(run(to_pixels(Image.open(real_data / "detector/dog_face.png")))[0]) == 0


def test_photo_module_without_keypoints_starts_from_boxes(group_photo, detector_weights):
    model, detector = ageflow.load(), Detector(weights=detector_weights)
    expected = build_export_module(model, photos=True, detector=detector)(to_pixels(group_photo))
    model.landmarker.keypoints = torch.empty(0, 2)
    actual = build_export_module(model, photos=True, detector=detector)(to_pixels(group_photo))
    assert (actual.landmarks - expected.landmarks).norm(dim=2).mean() < 3


def test_photo_export_as_onnx_matches_module(group_photo, detector_weights, monkeypatch):
    # A capture takes seconds for each level of the detector and each stage of the landmarker.
    monkeypatch.setattr("ageflow.exporting.image_detection._LEVEL_COUNT", 1)
    monkeypatch.setattr("ageflow.exporting.photo_model.MIN_LIKENESS", -10.0)
    small = load_model(SHIPPED.with_stem("shipped_appearance"))
    small.landmarker = load_model("shipped", networks=False).landmarker
    small.landmarker.weights = small.landmarker.weights[:1]
    run = export_photo_runner(small, detector_weights, "onnx")
    module = build_export_module(small, photos=True, detector=Detector(weights=detector_weights))
    expected = module(pixels := to_pixels(group_photo))
    assert len(expected.age) > 1
    torch.testing.assert_close(run(pixels), list(expected), atol=0.1, rtol=0, equal_nan=True)
