from pathlib import Path

import pytest

from ageflow.data.landmarks import write_landmarks
from ageflow.data.layouts.base import LAYOUTS, FileNameLayout
from ageflow.errors import AgeflowError

UTKFACE = "d/25_1_2_20170116220224657.jpg.chip.jpg"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("001A43b.JPG", ("001", 43, None)),
        ("25_1_2_20170116220224657.jpg.chip.jpg", (None, 25, "female")),
        ("24_0_1_20170116220224657 .jpg.chip.jpg", (None, 24, "male")),
        ("55_0_0_20170116232725357jpg.chip.jpg", (None, 55, "male")),
        ("12_PenélopeCruz _35_f.jpg", ("PenélopeCruz", 35, "female")),
        ("074598_2M37.jpg", ("074598", 37, "male")),
    ],
)
def test_layout_is_detected_from_file_names(save_faces, load_labels, name, expected):
    save_faces(f"2024_01/{name}")
    assert load_labels("2024_01") == [(name, *expected)]


@pytest.mark.parametrize("name", ["61_3_20170109150557335.jpg", "61_1_20170109150557335.jpg"])
def test_utkface_layout_reports_missing_field(save_faces, load_dataset, name):
    save_faces(UTKFACE, f"d/{name}")
    with pytest.raises(AgeflowError, match=f"{name}: is not named as in UTKFace"):
        load_dataset("d")


def test_layout_detection_rejects_two_candidates(save_faces, load_dataset):
    save_faces(UTKFACE, "d/074598_2M37.jpg")
    with pytest.raises(AgeflowError, match=r"data\.layout=morph or data\.layout=utkface"):
        load_dataset("d")
    assert load_dataset("d", "data.layout=morph", "data.skip_bad_rows=true").faces[0].age == 37


def test_landmark_list_covers_subset_of_images(save_faces, load_dataset, faces):
    save_faces(UTKFACE, "d/30_0_0_20170116220224658.jpg.chip.jpg", suffix=None)
    numbers = " ".join(map(str, faces[0].landmarks.flatten().tolist()))
    Path("list.txt").write_text(f"25_1_2_20170116220224657.jpg {numbers} \ngone.jpg {numbers} \n")
    data = load_dataset("d", "data.landmarks=list.txt")
    assert [face.landmarks.tolist() for face in data.faces] == [faces[0].landmarks.tolist()]
    assert data.left_out["not in the landmark list"] == 1
    with pytest.raises(AgeflowError, match="no photo has landmarks"):
        load_dataset("d")


@pytest.mark.parametrize("ids", [("001", "003"), ("1", "3"), ("1.0", "3.0")])
@pytest.mark.parametrize("pattern", ["{}_0{}.png", "face_{}_{}.png", "{}/{}.png"])
def test_join_matches_id_in_file_names(save_faces, load_labels, ids, pattern):
    names = [pattern.format(*parts) for parts in (("001", 3), ("001", 4), ("003", 9))]
    save_faces(*(f"d/{name}" for name in names), suffix=".tem")
    table = "face_id,face_age,face_gender\n{},24,female\n{},NA,male\n".format(*ids)
    Path("d/london_info.csv").write_text(table)
    expected = [("001", 24, "female"), ("001", 24, "female"), ("003", None, "male")]
    assert [row[1:] for row in load_labels("d")] == expected


def test_join_distinguishes_leading_zeros(save_faces, load_labels):
    save_faces("d/007_a.png", "d/7_a.png")
    Path("d/info.csv").write_text("subject,age\n7,30\n007,40\n")
    assert [row[1:3] for row in load_labels("d")] == [("007", 40), ("7", 30)]


def test_join_rejects_implicit_table_that_contradicts_file_names(save_faces, load_labels):
    save_faces("d/001A02.png")
    Path("d/ages.csv").write_text("image,age\n001A02.png,3\n")
    with pytest.raises(AgeflowError, match="whose name says otherwise"):
        load_labels("d")
    assert load_labels("d", "data.labels=d/ages.csv")[0][2] == 3
    assert load_labels("d", "data.labels=false")[0][2] == 2


def test_directory_ignores_prediction_output(save_faces, load_labels):
    save_faces("d/a.png")
    Path("d/out.csv").write_text("image,face,status,age,gender\na.png,0,ok,31.2,male\n")
    assert load_labels("d") == [("a.png", None, None, None)]


def test_conflicting_landmark_files_require_format_setting(save_faces, load_dataset, faces):
    save_faces("d/001A02.png")
    write_landmarks(Path("d/001A02.tem"), [(None, faces[0].landmarks + 4)])
    with pytest.raises(AgeflowError, match=r"data\.landmark_format"):
        load_dataset("d")
    assert load_dataset("d", "data.landmark_format=tem").faces[0].landmark_source == "d/001A02.tem"


@pytest.mark.parametrize("suffix", [".tps", ".xml"])
def test_multi_image_landmark_file_annotates_directory(save_faces, load_dataset, faces, suffix):
    image_paths = [Path("d/001A02.png"), Path("d/more/002A03.png")]
    save_faces(*image_paths, suffix=None)
    write_landmarks(
        Path(f"d/all{suffix}"), [(p, f.landmarks) for p, f in zip(image_paths, faces, strict=False)]
    )
    for path in ("d", f"d/all{suffix}"):
        loaded = load_dataset(path).faces
        assert [face.photo for face in loaded] == image_paths
        assert loaded[1].landmarks.allclose(faces[1].landmarks, atol=0.51)


def test_dataset_keeps_template_lines(save_faces, load_dataset, faces):
    save_faces("d/001A02.png", suffix=None)
    write_landmarks("d/001A02.tem", [(None, faces[0].landmarks)], lines=[[0, 1, 2]])
    assert load_dataset("d").lines == [[0, 1, 2]]


def test_registered_layout_is_detected(save_faces, load_labels, monkeypatch):
    class StudioLayout(FileNameLayout):
        title, example, pattern = "Studio", "anna@24.png", r"(?P<subject>\w+)@(?P<age>\d+)"

    monkeypatch.setitem(LAYOUTS._factories, "studio", StudioLayout)
    save_faces("d/anna@24.png")
    assert load_labels("d") == [("anna@24.png", "anna", 24, None)]
