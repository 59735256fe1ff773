"""Transforms, morphs, and the directories that they and `aged` write."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from ageflow import AgeflowError, render
from ageflow.data.landmarks import read_landmark_records, write_landmarks
from ageflow.geometry.procrustes import align_shapes
from ageflow.rendering.average import compute_average_face
from ageflow.rendering.morph import Morph
from ageflow.rendering.transform import GroupTransform
from ageflow.utils.device import CPU


def locate_face(face):
    return render.LocatedFace(face.photo.convert("RGB"), face.landmarks)


def to_array(image):
    return np.asarray(image).astype(float)


def read_rows(directory):
    with Path(directory, "stimuli.csv").open() as file:
        return {row["image"]: row for row in csv.DictReader(file)}


def read_points(path):
    return torch.tensor(read_landmark_records(Path(path))[0].points)


@pytest.fixture
def write_faces(faces):
    """Write faces by name, with `.tem` files that hold the first `point_count` landmarks."""

    def write_faces(directory, names, point_count=None):
        for name, face in zip(names, faces[::9], strict=False):
            (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
            face.photo.save(path)
            records = [(None, face.landmarks[:point_count])]
            write_landmarks(path.with_name(f"{path.name}.tem"), records, [[0, 1, 2]])

    return write_faces


def test_transform_separates_shape_color_and_texture(faces):
    face = locate_face(faces[0])
    center = face.landmarks.mean(dim=0)
    x, y = center.int().tolist()
    patch = slice(y - 12, y + 12), slice(x - 12, x + 12)
    noise = np.random.default_rng(0).normal(0, 1, (2, face.photo.height, face.photo.width, 1))

    def create_face(color, noise, landmarks=face.landmarks):
        image = Image.fromarray((color + noise).round().astype(np.uint8))
        return replace(faces[0], photo=image, landmarks=landmarks)

    wide = (face.landmarks - center) * torch.tensor([1.1, 1]) + center
    source = create_face([150, 120, 100], 3 * noise[0])
    target = create_face([180, 120, 80], 6 * noise[0], wide)
    face = locate_face(create_face([150, 120, 100], 4 * noise[1]))
    render_step = GroupTransform([source], [target], [(0, 0, 0)], CPU).create_renderer(face)

    assert np.array_equal(render_step((0, 0, 0)).photo, face.photo)
    shaped, colored, textured = map(render_step, [(100, 0, 0), (0, 100, 0), (0, 0, 100)])
    assert (align_shapes(wide, shaped.landmarks) - shaped.landmarks).abs().max() < 0.1
    assert colored.landmarks.allclose(face.landmarks, atol=1e-3)
    for result, expected in (shaped, [150, 120, 100]), (colored, [180, 120, 80]):
        assert to_array(result.photo)[patch].mean(axis=(0, 1)) == pytest.approx(expected, abs=2)
    before, after = (to_array(each.photo)[patch][..., 1] for each in (face, textured))
    assert after.mean() == pytest.approx(before.mean(), abs=1)
    assert 1.5 < after.std() / before.std() < 2.6


def test_gender_transform_moves_gender_score(model, unseen_faces):
    face = max(unseen_faces, key=lambda face: face.age)
    face = render.find_sitter(model, face.photo, face.landmarks)
    images = [
        render.transform(model, face, "female", "male", shape=0, color=percent, texture=0)
        for percent in (-100, 0, 100)
    ]
    assert np.array_equal(images[1], face.photo)
    female, original, male = (row["p_male"] for row in model.predict(images, [face.landmarks] * 3))
    assert female <= original <= male
    assert female < male
    with pytest.raises(AgeflowError, match="must be female and male"):
        render.transform(model, face, "male", "male")


def test_morph_ends_at_both_photos_and_aligns_features(faces):
    def draw_dot(face):
        image = Image.new("RGB", face.photo.size)
        x, y = face.landmarks[7].round().int().tolist()
        image.paste("white", (x - 1, y - 1, x + 2, y + 2))
        return face._replace(photo=image)

    first = locate_face(faces[0])
    landmarks = align_shapes(faces[20].landmarks, first.landmarks) + 6
    first, second = draw_dot(first), draw_dot(first._replace(landmarks=landmarks))
    render_step = Morph(second, [0], CPU).create_renderer(first)
    start, middle, end = (render_step((percent,)) for percent in (0, 50, 100))
    assert np.array_equal(start.photo, first.photo)
    assert np.array_equal(end.photo, second.photo)
    expected = (first.landmarks + second.landmarks) / 2
    assert middle.landmarks.allclose(expected)
    # A plain cross-dissolve would give two dots at half brightness.
    assert middle.photo.getpixel(tuple(expected[7].round().int().tolist()))[0] > 220


def test_morph_aligns_sideways_target_of_other_size(model, faces):
    face = locate_face(faces[0])
    large = face.resize_photo((2 * face.photo.width, 2 * face.photo.height))
    x, y = large.landmarks.T
    rotated = large.photo.transpose(Image.Transpose.ROTATE_90)
    sideways = render.LocatedFace(rotated, torch.stack([y, large.photo.width - 1 - x], dim=1))
    assert np.abs(to_array(render.morph(model, face, sideways)) - to_array(face.photo)).mean() < 2
    upright = sideways.rotate_upright(model.front_end.reference)
    assert np.array_equal(upright.photo, large.photo)
    assert upright.landmarks.allclose(large.landmarks, atol=1e-3)


def test_aged_writes_directory_and_continues_after_bad_photo(cli, model_file, write_faces):
    write_faces("in", ["anna.png", "ANNA.jpg", "sub/=ben.png"])
    Path("in/broken.png").write_text("not an image")
    result = cli(
        "render", "aged", "--model", model_file, "--to", "10,40.5", "--out", "in/out", "in"
    )
    assert result.code == 1
    assert "broken.png" in result.err
    names = [f"{name}-{age}" for name in ("ANNA", "anna_2", "sub/=ben") for age in (10, 40.5)]
    rows = read_rows("in/out")
    assert list(rows) == [f"{name}.png" for name in names]
    row = rows["anna_2-10.png"]
    assert (Path(row["source_image"]).name, float(row["age"])) == ("anna.png", 10)
    assert Image.open("in/out/anna_2-10.png").size == Image.open("in/anna.png").size
    moves = read_points(Path("in/out", row["landmarks"])) - read_points("in/anna.png.tem")
    assert 0.1 < moves.abs().max() < 30

    table = Path("in/out/stimuli.csv")
    header, *lines = table.read_text().splitlines()
    table.write_text("\n".join([f"{header},rating", *(f"{line},5" for line in lines)]))
    cli("render", "aged", "--model", model_file, "--to", "10,20", "--out", "in/out", "in")
    rows = read_rows("in/out")
    assert len(rows) == 9
    assert [rows[f"ANNA-{age}.png"]["rating"] for age in (10, 20, 40.5)] == ["5", "", "5"]


def test_transform_and_morph_keep_own_landmark_scheme(cli, write_faces):
    write_faces("a", ["anna.png"], 30)
    write_faces("b", ["ben.png", "bob.png"], 30)
    groups = ["--from", "a", "--to", "b", "--out", "out"]
    assert cli("render", "transform", *groups, "--percent=-50,0", "a").code == 0
    assert cli("render", "transform", *groups, "--shape", "20", "a").code == 0
    assert cli("render", "morph", "--steps", 3, "--to", "b/bob.png", "--out", "m", "a").code == 0
    assert list(read_rows("out")) == ["anna--50.png", "anna-0.png", "anna-20_0_0.png"]
    assert list(read_rows("m")) == ["anna-0.png", "anna-100.png", "anna-50.png"]
    assert np.array_equal(Image.open("out/anna-0.png"), Image.open("a/anna.png").convert("RGB"))
    [record] = read_landmark_records(Path("m/landmarks/anna-50.tem"))
    assert (len(record.points), record.lines) == (30, [[0, 1, 2]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("aged --to 10 --out x.png a", "2 photos need a directory"),
        ("aged --to 10 --out x.tif a/anna.png", "must end in"),
        ("aged --to 10 --out a/anna.png.tem a", "is a file"),
        ("aged --to 500 --out out a", "draws ages from"),
        ("morph --percent 150 --out out a", "from 0 to 100"),
        ("morph --out out a/anna.png", "give two photos"),
        ("transform --from a --to b --out out a", "b: no such directory"),
        ("transform --from a --to a --percent nan --out out a", "got nan"),
        ("transform --from a --to a --shape 1,2 --color 1,2,3 --out out a", "1 or 3 values"),
    ],
)
def test_render_rejects_invalid_request(cli, model_file, write_faces, arguments, message):
    write_faces("a", ["anna.png", "ben.png"])
    result = cli("render", *arguments.split(), "--model", model_file)
    assert (result.code, message in result.err) == (2, True), result.err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "arguments",
    ["average --data a", "morph a", "transform --from a/anna.png --to a/ben.png a/anna.png"],
)
def test_render_rejects_landmarks_that_are_not_on_a_face(cli, write_faces, arguments):
    write_faces("a", ["anna.png", "ben.png"])
    Image.new("RGB", Image.open("a/ben.png").size, "gray").save("a/ben.png")
    result = cli("render", *arguments.split(), "--out", "x.png")
    assert (result.code, "ben.png" in result.err, Path("x.png").exists()) == (2, True, False)


def test_directory_keeps_foreign_files(cli, write_faces):
    write_faces("a", ["anna.png", "ben.png"])
    Path("out").mkdir()
    photo = Path(shutil.copy("a/ben.png", "out/anna-0.png")).read_bytes()
    result = cli("render", "morph", "--steps", 2, "--out", "out", "a")
    assert (result.code, Path("out/anna-0.png").read_bytes()) == (1, photo)
    assert list(read_rows("out")) == ["anna-100.png"]
    Path("out/stimuli.csv").write_text("image,rating\nanna.png,5\n")
    assert "was not written by `render`" in cli("render", "morph", "--out", "out", "a").err


def test_average_of_one_face_has_its_landmarks(faces):
    face = faces[0]
    image = face.photo.convert("L").convert("RGB")
    x, y = (landmarks := face.landmarks.round())[7].int().tolist()
    image.paste("red", (x - 1, y - 1, x + 2, y + 2))
    mean = compute_average_face([replace(face, photo=image, landmarks=landmarks)])
    redness = to_array(mean.photo) @ [1, -1, 0]
    centroid = (np.indices(redness.shape) * redness).sum(axis=(1, 2)) / redness.sum()
    assert centroid[::-1] == pytest.approx(mean.landmarks[7].numpy(), abs=0.2)


def test_average_writes_directory_with_landmarks(cli, fgnet):
    assert cli("render", "average", "--data", fgnet, "--by", "gender", "--out", "out").code == 0
    rows = read_rows("out")
    assert sum(int(row["face_count"]) for row in rows.values()) == 96
    assert Path("out", rows["average-male.png"]["landmarks"]).exists()


def test_output_of_converted_photo_has_no_source_profile(model, faces):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    faces[0].photo.convert("RGB").save("a.png", icc_profile=profile)
    face = render.find_sitter(model, "a.png", faces[0].landmarks)
    render.save(render.aged(model, face, face.age), "b.png")
    assert "icc_profile" not in Image.open("b.png").info
    assert np.array_equal(Image.open("b.png"), Image.open("a.png"))
