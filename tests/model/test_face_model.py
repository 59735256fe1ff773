import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import to_tensor

from ageflow.appearance.front_end import FrontEnd
from ageflow.model.face_model import FaceModel
from ageflow.training.train import train


@pytest.mark.parametrize("experiment", ["sam", "aam"])
def test_forward_passes_gradcheck_for_pixels_and_landmarks(faces, config, experiment):
    model = train(faces, config(f"experiment={experiment}")).double()
    face = next(face for face in faces if 30 < face.age < 45)
    image = to_tensor(face.photo.reduce(8))[None].double().requires_grad_()
    landmarks = (face.landmarks[None].double() / 8 - 7 / 16).requires_grad_()
    assert all(
        grad.any() for grad in torch.autograd.grad(model(image, landmarks).age, [image, landmarks])
    )
    assert torch.autograd.gradcheck(
        lambda *inputs: model(*inputs).age, (image, landmarks), fast_mode=True
    )


def test_predict_gives_same_age_for_every_image_type(model, faces, fgnet):
    face = faces[3]
    tensor = to_tensor(face.photo)
    photos = [fgnet / "images" / face.name, face.photo, np.asarray(face.photo), tensor]
    ages = [row["age"] for row in model.predict(photos, [None, *[face.landmarks] * 3])]
    expected = float(model(tensor[None], face.landmarks[None]).age)
    assert ages == pytest.approx([expected] * 4, abs=0.003)


def test_forward_batch_matches_single_faces(model, faces):
    images = torch.stack([to_tensor(face.photo.crop((0, 0, 176, 176))) for face in faces[:5]])
    single = [model(to_tensor(face.photo)[None], face.landmarks[None]).age for face in faces[:5]]
    batched = model(images, torch.stack([face.landmarks for face in faces[:5]])).age
    torch.testing.assert_close(batched, torch.cat(single), atol=0.002, rtol=0)


def test_forward_names_expected_landmark_shape(model):
    with pytest.raises(ValueError, match=r"landmarks must be \(1, 37, 2\)"):
        model(torch.rand(1, 3, 9, 9), torch.rand(1, 68, 2))


def test_som_trains_without_labels_and_gives_map_position(faces, config):
    unlabeled = [replace(face, age=None, gender=None) for face in faces]
    model = train(unlabeled, config("appearance=aam", "estimator=som", "estimator.grid_size=5"))
    rows = model.predict([face.photo for face in faces], [face.landmarks for face in faces])
    assert {(row["status"], row["age"], row["gender"]) for row in rows} == {("ok", None, None)}
    assert {row["map_x"] for row in rows} == {row["map_y"] for row in rows} == set(range(5))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_model_keeps_geometry_in_float32(model, faces, dtype):
    image, landmarks = to_tensor(faces[3].photo)[None], faces[3].landmarks[None]
    expected = model(image, landmarks).age
    converted = torch.nn.Sequential(copy.deepcopy(model)).to(dtype)[0]
    assert converted(image, landmarks).age.equal(expected)
    assert (converted(image.to(dtype), landmarks).age - expected).abs() < 0.1
    with torch.autocast("cpu", dtype):
        assert model(image, landmarks).age.equal(expected)


def test_16_bit_model_converts_backbone_network(faces, config, tiny_network):
    model = train(faces[:40], config(*tiny_network, "appearance=none", "estimator=ridge"))
    image, landmarks = to_tensor(faces[3].photo)[None], faces[3].landmarks[None]
    expected = model(image, landmarks).age
    backbone = model.half().features["backbone"]
    assert {weights.dtype for weights in backbone.network.parameters()} == {torch.float16}
    assert backbone.anchor.dtype == torch.float32
    assert (model(image.half(), landmarks.half()).age - expected).abs() < 0.5


def test_forward_refuses_bfloat16_landmarks(model, faces):
    with pytest.raises(ValueError, match="landmarks must be float32"):
        model(torch.rand(1, 3, 9, 9), faces[0].landmarks[None].bfloat16())


def test_load_state_dict_restores_unfitted_model(model):
    restored = FaceModel(FrontEnd(**model.front_end.settings), {}, model.recipes, {})
    restored.load_state_dict(model.state_dict())
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), atol=0, rtol=0)
