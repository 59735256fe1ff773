from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

import ageflow
from ageflow import AgeflowError, render
from ageflow.appearance.frame import create_grid, map_points
from ageflow.features.cropping import convert_to_tensor
from ageflow.geometry.procrustes import align_shapes
from ageflow.locate.detector import Detector
from ageflow.rendering.evidence import compute_attributions
from ageflow.rendering.images import SIGNATURE
from ageflow.rendering.renderer import AppearanceRenderer
from ageflow.training.train import train


@pytest.fixture
def located_face(model, unseen_faces):
    face = min(unseen_faces, key=lambda face: abs(face.age - 25))
    return render.find_sitter(model, face.photo, face.landmarks)


def to_int_array(image):
    return np.asarray(image).astype(int)


def test_aged_is_identity_at_source_age(model, located_face):
    assert np.array_equal(render.aged(model, located_face, located_face.age), located_face.photo)


def test_aged_shifts_estimated_age(landmarker_model, unseen_faces):
    differences = []
    for face in unseen_faces[::10]:
        located_face = render.find_sitter(landmarker_model, face.photo, face.landmarks)
        pictures = [render.aged(landmarker_model, located_face, age) for age in (8, 55)]
        young, old = landmarker_model.predict(pictures, detector=Detector(one_face=True))
        differences.append(old["age"] - young["age"])
    assert min(differences) > 15


def test_aged_preserves_background_and_hue(model, located_face):
    tinted = to_int_array(located_face.photo.convert("L"))[..., None] * np.array([0.8, 0.6, 0.4])
    wide = Image.new("RGB", (900, 700), (120, 90, 60))
    wide.paste(Image.fromarray(tinted.round().astype(np.uint8)), (300, 200))
    placed = located_face._replace(
        photo=wide, landmarks=located_face.landmarks + torch.tensor([300, 200])
    )
    before, after = to_int_array(wide), to_int_array(render.aged(model, placed, 60))
    assert np.abs(after - before).max() > 20
    assert np.array_equal(after[:, :100], before[:, :100])
    assert np.abs(after[..., 0] - 2 * after[..., 2]).max() <= 5


@pytest.mark.parametrize("ages", [(0, 60), (60, 0)])
def test_aged_warp_has_positive_jacobian(model, unseen_faces, ages):
    change = model.population(torch.tensor(ages)).shapes.diff(dim=0).view(-1, 2)
    for face in unseen_faces[::12]:
        points = align_shapes(face.landmarks, model.front_end.reference)
        corner = torch.full((2,), 1.5) * (points.amax(dim=0) - points.amin(dim=0)).max()
        grid = create_grid(-corner, corner, 150)
        grid = map_points(grid, points + change, points, fixed_background=True)
        assert torch.stack(torch.gradient(grid, dim=(1, 0)), dim=-1).det().min() > 0


@pytest.mark.parametrize("age", [-1, 120, float("nan")])
def test_aged_rejects_age_out_of_range(model, located_face, age):
    with pytest.raises(AgeflowError, match="draws ages from 0 to"):
        render.aged(model, located_face, age)


def test_draw_texture_inverts_warp(faces, config):
    renderer, face = AppearanceRenderer(train(faces[:40], config("texture.size=200"))), faces[0]
    pixels = convert_to_tensor(face.photo, color=False)
    patch = renderer.front_end.warp.to_frame(renderer.front_end.warp(pixels, face.landmarks[None]))
    side = max(face.photo.size)
    drawn = to_int_array(renderer.draw_texture(patch[0], face.landmarks, side))[
        : face.photo.height, :, 0
    ]
    drawn = drawn[:, : face.photo.width]
    errors = np.abs(drawn - to_int_array(face.photo.convert("L")))[drawn < 255]
    assert len(errors) > 1000
    assert np.median(errors) <= 2


def test_attributions_sum_to_estimate_difference(model, located_face):
    crop = located_face.crop_square(512)
    years, gradients = compute_attributions(model, crop)
    blurred = crop.photo.filter(ImageFilter.GaussianBlur(16))
    sharp, soft = (
        float(model(convert_to_tensor(each, color=True), crop.landmarks[None]).age)
        for each in (crop.photo, blurred)
    )
    assert float(years.sum()) == pytest.approx(sharp - soft, rel=0.05, abs=0.05)
    perturbed = crop.landmarks + 0.2 * gradients / gradients.abs().max()
    assert model(convert_to_tensor(crop.photo, color=True), perturbed[None]).age > sharp


def test_average_equals_mean_of_aligned_images(faces):
    face, photos = faces[0], []
    for gain, shift in [(1.0, 0), (0.5, 30)]:
        photo = Image.new("RGB", (400, 400))
        photo.paste(face.photo.convert("RGB").point(lambda v, g=gain: v * g), (100 + shift, 100))
        points = face.landmarks + torch.tensor([100 + shift, 100])
        photos.append(replace(face, photo=photo, landmarks=points))
    one, both = (to_int_array(render.average(group)) for group in (photos[:1], photos))
    side = float((face.landmarks.amax(dim=0) - face.landmarks.amin(dim=0)).max())
    assert max(one.shape) == pytest.approx(2.2 * side, abs=2)
    assert np.abs(both - 0.75 * one).max() <= 2


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.webp", "a.gif"])
def test_save_marks_image_as_synthetic(located_face, name):
    render.save(located_face.photo, name)
    render.save(located_face.photo, name)
    image = Image.open(name)
    assert SIGNATURE in {image.getexif().get(270), image.info.get("comment", b"").decode()}
    assert name == "a.gif" or b"compositeSynthetic" in image.info["xmp"]


def test_render_does_not_overwrite_photo(cli, model_file, fgnet):
    photo = next((fgnet / "images").iterdir())
    before = photo.read_bytes()
    result = cli("render", "aged", "--model", model_file, "--to", 9, "--out", photo, photo)
    assert (result.code, photo.read_bytes()) == (2, before)
    assert photo.name in result.err


@pytest.mark.parametrize(
    ("arguments", "columns", "frames"),
    [
        (["aged", "--to", "9", "--from", "30", "--gender", "male"], 1, 1),
        (["aged", "--to", "9,30,50"], 3, 1),
        (["aged", "--to", "9,50", "--animate"], 1, 38),
        (["reconstruction"], 4, 1),
        (["evidence"], 3, 1),
    ],
)
def test_render_writes_expected_tiles_and_frames(
    cli, model_file, fgnet, arguments, columns, frames
):
    photo = min((fgnet / "images").iterdir())
    assert cli("render", *arguments, "--model", model_file, "--out", "a.png", photo).code == 0
    image = Image.open("a.png")
    assert (round(image.width / image.height + 0.2), image.n_frames) == (columns, frames)


@pytest.mark.parametrize("appearance", ["aam", "sam"])
def test_modes_share_mean_face(faces, config, appearance):
    model = train(faces, config(f"appearance={appearance}", "texture.colour=true"))
    first, second = to_int_array(render.modes(model, 2))[:520].reshape(2, 260, -1, 3)
    middle = slice(39 + 2 * 260, 39 + 3 * 260)
    assert np.array_equal(first[:, middle], second[:, middle])
    assert np.abs(first[:, 39:299] - first[:, middle]).mean() > 1


def test_average_writes_one_file_per_group(cli, fgnet):
    assert cli("render", "average", "--data", fgnet, "--by", "Gender", "--out", "m.png").code == 0
    expected = ["m-female.png", "m-female.pts", "m-male.png", "m-male.pts"]
    assert sorted(path.name for path in Path().glob("m*")) == expected
    result = cli("render", "average", "--data", fgnet, "--by", "site", "--out", "m.png")
    assert result.code == 2
    assert "age, gender, subject" in result.err


def test_aged_draws_with_format_1_file(faces):
    model = ageflow.load(Path(__file__).parents[1] / "model/format_1/sam.safetensors")
    face = render.LocatedFace(faces[0].photo.convert("RGB"), faces[0].landmarks, age=20)
    assert np.array_equal(render.aged(model, face, 20), face.photo)
    assert np.abs(to_int_array(render.aged(model, face, 50)) - to_int_array(face.photo)).max() > 20
