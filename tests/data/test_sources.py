"""Predefined splits, several sources, and the layouts of public benchmarks."""

from pathlib import Path

import pytest
from PIL import Image

from ageflow.data.landmarks import write_landmarks
from ageflow.data.summary import summarize_dataset
from ageflow.errors import AgeflowError
from ageflow.training.loading import read_dataset


@pytest.fixture
def read_faces(config):
    """Returns a function that reads faces without decoding their images."""

    def read_source(path, *overrides, **options):
        data = read_dataset(path, config(*overrides).data, can_annotate=True, **options)
        assert data.problems == []
        return data.faces + data.unannotated

    return read_source


def save_images(*names, size=(180, 180)):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size).save(path, "JPEG")


@pytest.mark.parametrize(
    ("heading", "words"),
    [
        ("split", ["train", "val", "test"]),
        ("Set", ["Training", "validation", "TEST"]),
        ("partition", ["train_set", "dev", "Testing"]),
    ],
)
def test_split_column_accepts_usual_spellings(read_faces, heading, words):
    save_images("0.jpg", "1.jpg", "2.jpg")
    rows = "".join(f"{index}.jpg,3,{word}\n" for index, word in enumerate(words))
    Path("m.csv").write_text(f"image,age,{heading}\n{rows}")
    assert [face.split for face in read_faces("m.csv")] == ["train", "val", "test"]


def test_split_column_rejects_unknown_value_but_ignores_fold_numbers(save_faces, load_dataset):
    save_faces("a.png", "b.png")
    Path("m.csv").write_text("image,age,split\na.png,3,train\nb.png,4,tset\n")
    with pytest.raises(AgeflowError, match="line 3: split 'tset' is not train, val or test"):
        load_dataset("m.csv")
    Path("m.csv").write_text("image,age,split\na.png,3,0\nb.png,4,1\n")
    assert [face.split for face in load_dataset("m.csv").faces] == [None, None]


def test_subdirectories_set_split(read_faces):
    save_images("d/Test/x/001A02.jpg", "d/train/002A03.jpg", "d/valid/003A04.jpg")
    assert [face.split for face in read_faces("d")] == ["test", "train", "val"]
    save_images("people/Val/001A02.jpg", "people/Zoe/002A03.jpg")
    assert [face.split for face in read_faces("people")] == [None, None]


@pytest.mark.parametrize("names", [("train/1.jpg", "test/1.jpg"), ("all/1.jpg", "all/2.jpg")])
def test_split_tables_label_their_own_images(read_faces, names):
    save_images(*(f"d/{name}" for name in names))
    Path("d/labels_train.csv").write_text(f"image,age\n{Path(names[0]).name},10\n")
    Path("d/labels_test.csv").write_text(f"image,age\n{Path(names[1]).name},20\n")
    actual = {(face.name, face.age, face.split) for face in read_faces("d")}
    assert actual == {(names[0], 10, "train"), (names[1], 20, "test")}


def test_several_sources_keep_subjects_apart(save_faces, load_dataset):
    save_faces("a/001A02.png", "b/001A30.png", "c/25_1_2_20170116220224657.png")
    data = load_dataset(["a", "b", "c"], "data.weights=[2.5,1,0.5]")
    assert [(f.name, f.subject, f.dataset, f.weight) for f in data.faces] == [
        ("a/001A02.png", "a/001", "a", 2.5),
        ("b/001A30.png", "b/001", "b", 1),
        ("c/25_1_2_20170116220224657.png", None, "c", 0.5),
    ]
    notes = " ".join(summarize_dataset(data, [])["notes"])
    assert "in several sources: 1" in notes
    assert "The source c has no subjects" in notes


def test_sibling_split_sources_share_subjects(read_faces):
    save_images("d/train/001A02.jpg", "d/test/001A30.jpg")
    assert [(f.name, f.subject, f.split) for f in read_faces(["d/train", "d/test"])] == [
        ("d/train/001A02.jpg", "d/001", "train"),
        ("d/test/001A30.jpg", "d/001", "test"),
    ]


def test_sources_with_equal_names_are_distinguished(read_faces):
    save_images("a/images/001A02.jpg", "b/images/001A02.jpg")
    assert [f.dataset for f in read_faces(["a/images", "b/images"])] == ["a/images", "b/images"]


def test_invalid_sources_error_names_cause(save_faces, load_dataset, faces):
    save_faces("a/001A02.png", "b/001A30.png")
    with pytest.raises(AgeflowError, match="one weight per --data source: got 1 for 2"):
        load_dataset(["a", "b"], "data.weights=[1]")
    with pytest.raises(AgeflowError, match="one source twice"):
        load_dataset(["a", "b/../a"])
    write_landmarks("b/001A30.pts", [(None, faces[1].landmarks[:20])])
    with pytest.raises(AgeflowError, match=r"b has 20 points.*data\.landmarks=false"):
        load_dataset(["a", "b"])


def test_appa_real_reads_crops_with_real_ages(read_faces):
    header = "file_name,num_ratings,apparent_age_avg,apparent_age_std,real_age\n"
    for index, split in enumerate(["test", "train", "valid"]):
        name = f"00000{index}.jpg"
        save_images(f"d/{split}/{name}", f"d/{split}/{name}_face.jpg")
        Path(f"d/gt_avg_{split}.csv").write_text(f"{header}{name},39,23.5,5.5,{19 + index}\n")
        Path(f"d/gt_{split}.csv").write_text(f"file_name,real_age,worker_gender\n{name},19,male\n")
    assert [(f.name, f.age, f.gender, f.split) for f in read_faces("d")] == [
        ("test/000000.jpg_face.jpg", 19, None, "test"),
        ("train/000001.jpg_face.jpg", 20, None, "train"),
        ("valid/000002.jpg_face.jpg", 21, None, "val"),
    ]
    (face,) = read_faces("d/test", "data.columns.age=apparent_age_avg")
    assert (face.age, face.box) == (23.5, pytest.approx((40, 40, 140, 140)))


def test_fairface_reads_ranges_and_reports_on_val(read_faces):
    header = "file,age,gender,race,service_test\n"
    save_images("d/train/1.jpg", "d/val/1.jpg")
    Path("d/fairface_label_train.csv").write_text(f"{header}train/1.jpg,3-9,Male,Indian,True\n")
    Path("d/fairface_label_val.csv").write_text(f"{header}val/1.jpg,more than 70,Female,Black,True")
    expected = [((3, 9), "male", "Indian", "train"), ((70, 125), "female", "Black", "test")]
    for path, rows in (("d", expected), ("d/val", expected[1:])):
        assert [
            (f.age_range, f.gender, f.others["race"], f.split) for f in read_faces(path)
        ] == rows


def test_all_age_faces_reads_originals_with_bundled_landmarks(read_faces):
    Path("d/image sets").mkdir(parents=True)
    Path("d/key points").mkdir()
    for split, name, code in (("train", "07380A80", 0), ("val", "07381A02", 1)):
        save_images(f"d/original images/{name}.jpg", f"d/aglined faces/{name}.jpg")
        Path(f"d/image sets/{split}.txt").write_text(f"{name}.jpg {code}\n")
        Path(f"d/key points/{name}.txt").write_text("10 20\n30 20\n25 45\n")
    save_images("d/example/img.jpg")
    for path, options, count in [
        ("d", {}, 3),
        ("d/original images", {}, 3),
        ("d/aglined faces", {}, 0),
        ("d", {"has_landmarker": True}, 0),
    ]:
        actual = [(f.age, f.gender, f.split, len(f.landmarks)) for f in read_faces(path, **options)]
        assert actual == [(80, "female", "train", count), (2, "male", "val", count)]


def test_notes_offer_only_unused_columns_as_subject(save_faces, load_dataset):
    save_faces("a.png")
    Path("m.csv").write_text("image,age,split,site\na.png,3,train,x\n")
    assert "If one of ['site'] is" in load_dataset("m.csv").notes[0]
