import zipfile
from datetime import date
from pathlib import Path

import pytest
import torch

from ageflow.data.landmarks import write_landmarks
from ageflow.errors import AgeflowError

CLEAN = "image,age,gender,subject\nx/a.png,25.5,female,007\nx/é.png,3,male,7\nx/c.png,40,male,7\n"
EXPECTED = [
    ("x/a.png", "007", 25.5, "female"),
    ("x/é.png", "7", 3, "male"),
    ("x/c.png", "7", 40, "male"),
]
DIALECTS = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace("25.5", "25,5"),
    "a quoted decimal comma": CLEAN.replace("25.5", '"25,5"'),
    "tabs": CLEAN.replace(",", "\t"),
    "a BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "other headings": CLEAN.replace(
        "image,age,gender,subject", "File Name,Age (years) ,SEX,person_id"
    ),
    "empty rows and columns": CLEAN.replace("\n", ",,\n\n,,,,,\n"),
    "a title": 'sep=,\nPhotos\n"Study 3, by age",,,\n\n' + CLEAN,
    "backslashes": CLEAN.replace("/", "\\"),
    "names in another case": CLEAN.replace("x/a.png", "X/A.PNG"),
    "NFD accents": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
    "no suffixes": CLEAN.replace(".png", ""),
    "short genders and spaces": CLEAN.replace("female", " F ").replace("male", "m"),
    "full-width digits, and a period": CLEAN.replace("40,male", "\uff14\uff10,M."),
    "escaped text": CLEAN.replace("007", '"=""007"""'),
    "concatenated files": CLEAN.replace("x/c", "image,age,gender,subject\nx/c"),
}
INVALID_MANIFESTS = {
    "line 2: age -3 is not from 0": CLEAN.replace("25.5", "-3"),
    "line 3: age 250": CLEAN.replace(",3,", ",250,"),
    "line 2: age 'adult'": CLEAN.replace("25.5", "adult"),
    "line 2: age range '29-20' must increase": CLEAN.replace("25.5", "29-20"),
    "line 2: has 5 cells under 4": CLEAN.replace("25.5", "25,5"),
    "line 2: gender 'w'": CLEAN.replace("female", "w"),
    "data.genders.female=1": CLEAN.replace("female", "1").replace("male", "0"),
    "line 4: .*d.png: No such file": CLEAN.replace("c.png", "d.png"),
    "line 4: .*has no subject": CLEAN.replace("40,male,7", "40,male,"),
    "quote left open": CLEAN.replace("007", '"007'),
    "'gender' and 'sex' could each": CLEAN.replace("subject", "sex"),
    "is an image column": CLEAN.replace("image", "Bild"),
    "no header row": CLEAN.partition("\n")[2],
}


@pytest.fixture
def write_manifest(save_faces):
    save_faces("lab/x/a.png", "lab/x/é.png", "lab/x/c.png")

    def write_file(text):
        Path("lab/m.csv").write_bytes(text.encode())
        return "lab/m.csv"

    return write_file


@pytest.mark.parametrize("dialect", DIALECTS)
def test_manifest_dialect_matches_clean_file(write_manifest, load_labels, dialect):
    assert load_labels(write_manifest(DIALECTS[dialect])) == EXPECTED


@pytest.mark.parametrize("cause", INVALID_MANIFESTS)
def test_invalid_manifest_error_names_cause(write_manifest, load_dataset, cause):
    with pytest.raises(AgeflowError, match=rf"(?s)m\.csv.*{cause}"):
        load_dataset(write_manifest(INVALID_MANIFESTS[cause]))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_manifest_in_other_encoding_matches_clean_file(write_manifest, load_labels, encoding):
    Path(path := write_manifest("")).write_bytes(CLEAN.encode(encoding))
    assert load_labels(path) == EXPECTED


def test_manifest_rejects_binary_file(write_manifest, load_dataset):
    with pytest.raises(AgeflowError, match=r"m\.csv: is binary"):
        load_dataset(write_manifest("image,age\0\0\n"))


def test_config_maps_columns_and_gender_codes(write_manifest, load_labels):
    text = (
        CLEAN.replace("image,age,gender", "Bild,Alter,age")
        .replace("female", "1.0")
        .replace("male", "0")
    )
    columns = [f"data.columns.{pair}" for pair in ("image=bild", "age=Alter", "gender=age")]
    assert (
        load_labels(write_manifest(text), *columns, "data.genders.female=1", "data.genders.male=0")
        == EXPECTED
    )


@pytest.mark.parametrize("missing", ["NA", "", "n/a", "#N/A"])
def test_unlabeled_row_is_excluded_and_counted(write_manifest, load_dataset, missing):
    data = load_dataset(write_manifest(CLEAN.replace("3,male", f"{missing},{missing}")))
    assert (len(data.faces), data.left_out["no labels"]) == (2, 1)


def test_landmarks_column_selects_file(write_manifest, load_dataset, faces):
    Path("lab/x/a.pts").rename("lab/other.pts")
    (face,) = load_dataset(write_manifest("image,age,landmarks\nx/a.png,3,other.pts\n")).faces
    assert face.landmarks.allclose(faces[0].landmarks, atol=1e-3)


def test_id_column_is_subject_only_if_repeated(write_manifest, load_labels):
    assert load_labels(write_manifest(CLEAN.replace("subject", "id"))) == EXPECTED
    numbered = CLEAN.replace("subject", "id").replace("40,male,7", "40,male,8")
    assert {subject for _, subject, _, _ in load_labels(write_manifest(numbered))} == {None}


def test_directory_with_manifest_matches_manifest(write_manifest, load_labels):
    write_manifest(CLEAN)
    assert sorted(load_labels("lab")) == sorted(EXPECTED)


def write_workbook(path, merged="Z1:Z1", **sheets):
    """Write a minimal .xlsx file with text, number and date cells."""

    def format_cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        if isinstance(value, date):
            return f'<c s="1"><v>{(value - date(1899, 12, 30)).days}</v></c>'
        return f"<c><v>{value}</v></c>"

    base = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    entries = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    links = "".join(
        f'<Relationship Id="{name}" Type="{base}/worksheet" Target="worksheets/{name}.xml"/>'
        for name in sheets
    )
    root = f'<Relationship Id="w" Type="{base}/officeDocument" Target="xl/workbook.xml"/>'
    styles = '<cellXfs><xf numFmtId="0"/><xf numFmtId="14"/></cellXfs>'
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        archive.writestr("xl/styles.xml", f"<styleSheet>{styles}</styleSheet>")
        archive.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{base}"><sheets>{entries}</sheets></workbook>'
        )
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            data = f"<sheetData>{data}</sheetData>"
            data += f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>'
            archive.writestr(f"xl/worksheets/{name}.xml", f"<worksheet>{data}</worksheet>")
    return path


SHEET = [
    ["Study 3"],
    ["image", "age", "gender", "subject"],
    ["x/a.png", 25.5, "female", "007"],
    ["x/é.png", 3, "male", 7],
    ["x/c.png", 40, "male", 7],
]


def test_workbook_matches_clean_file(write_manifest, load_labels):
    path = write_workbook("lab/m.xlsx", notes=[["About"], ["age"]], labels=SHEET)
    assert load_labels(path) == EXPECTED
    Path("lab/~$m.xlsx").write_bytes(b"lock")
    write_workbook("lab/budget.xlsx", costs=[["item", "price"], ["camera", 900]])
    assert sorted(load_labels("lab")) == sorted(EXPECTED)
    write_manifest(CLEAN)
    assert sorted(load_labels("lab")) == sorted(EXPECTED)


def test_workbook_merged_cell_applies_to_each_row(write_manifest, load_labels):
    rows = [*SHEET[:-1], SHEET[-1][:-1]]
    assert load_labels(write_workbook("lab/m.xlsx", merged="D4:D5", a=rows)) == EXPECTED


def test_workbook_error_names_cause(write_manifest, load_dataset):
    with pytest.raises(AgeflowError, match="sheets 'a' and 'b' could each"):
        load_dataset(write_workbook("lab/m.xlsx", a=SHEET, b=SHEET))
    with pytest.raises(AgeflowError, match="line 6: age 250"):
        load_dataset(write_workbook("lab/m.xlsx", a=[*SHEET, ["x/c.png", 250, "male", 7]]))
    Path("lab/m.xlsx").write_text(CLEAN)
    with pytest.raises(AgeflowError, match=r"m\.xlsx: is not a readable workbook"):
        load_dataset("lab/m.xlsx")


def test_workbook_date_cells_give_age(write_manifest, load_dataset):
    rows = [["image", "DOB", "date"], ["x/a.png", date(1990, 2, 3), date(2020, 2, 3)]]
    assert load_dataset(write_workbook("lab/m.xlsx", a=rows)).faces[0].age == 30


@pytest.mark.parametrize(
    ("dates", "age"),
    [
        ("1990-02-03;2020-02-03", 30),
        ("1990-02-03;2020-02-02", 29.997),
        ("2000-02-29;2021-03-01", 21),
        ("1990/2/3;2020:08:04 14:05:59", 30.5),
        ("19900203;2020-08-04T14:05:59Z", 30.5),
        ("03.02.1990;25.02.2020", 30.06),
        ("2/3/1990;2/25/2020 1:05 PM", 30.06),
        ("3 Feb 1990;February 25th, 2020", 30.06),
        ("1990;2020", 30),
    ],
)
def test_dates_give_age(write_manifest, load_dataset, dates, age):
    data = load_dataset(write_manifest(f"image;Date of birth;photo_date\nx/a.png;{dates}\n"))
    assert data.faces[0].age == pytest.approx(age, abs=0.002)


@pytest.mark.parametrize(
    ("dates", "cause"),
    [
        ("03/02/1990,04/05/2020", "could be swapped: set data.date_order"),
        ("03/02/90,04/05/20", "four-digit year"),
        ("2020-01-01,1990-01-01", "is not from 0"),
        ("1990-02-30,2020-01-01", "is not a date"),
        ("32907,43864", "is not a date"),
    ],
)
def test_invalid_dates_error_names_cause(write_manifest, load_dataset, dates, cause):
    with pytest.raises(AgeflowError, match=f"line 2: .*{cause}"):
        load_dataset(write_manifest(f"image,dob,date\nx/a.png,{dates}\n"))


def test_date_order_comes_from_config_or_other_rows(write_manifest, load_labels):
    text = "image,dob,date\nx/a.png,01/07/1990,01/01/2020\n"
    assert load_labels(write_manifest(text), "data.date_order=mdy")[0][2] == pytest.approx(
        29.98, 1e-3
    )
    text += "x/c.png,31/01/1990,NA\n"
    assert load_labels(write_manifest(text))[0][2] == pytest.approx(29.5, 1e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("20-29", (20, 29)),
        ("20 \N{EN DASH} 29 years", (20, 29)),
        ("20s", (20, 29)),
        ("(25, 32)", (25, 32)),
        ("[20, 30)", (20, 29)),
        ("more than 70", (70, 125)),
        ("70+", (70, 125)),
        ("Under 18", (0, 17)),
        ("17 or younger", (0, 17)),
    ],
)
@pytest.mark.parametrize("heading", ["age", "Age group"])
def test_age_range_sets_no_exact_age(write_manifest, load_dataset, heading, text, expected):
    (face,) = load_dataset(write_manifest(f"image;{heading}\nx/a.png;{text}\n")).faces
    assert (face.age, face.age_range) == (None, expected)


def test_age_limits_exclude_partly_covered_range(write_manifest, load_dataset):
    path = write_manifest("image,age\nx/a.png,20-29\nx/c.png,30-39\n")
    assert [face.name for face in load_dataset(path, "data.max_age=35").faces] == ["x/a.png"]


def test_age_group_indices_are_not_ages(write_manifest, load_labels):
    path = write_manifest("image,age_group,gender\nx/a.png,3,f\n")
    assert load_labels(path) == [("x/a.png", None, None, "female")]


@pytest.mark.parametrize(
    ("headings", "values"),
    [
        ("x_min,y_min,x_max,y_max", "200,0,380,180"),
        ("width,height,xmin,ymin,xmax,ymax", "640,480,200,0,380,180"),
        ("Left,Top,Right,Bottom", "200,0,380,180"),
        ("face_x0,face_y0,face_x1,face_y1", "200,0,380,180"),
        ("x1,y1,x2,y2", "200,0,380,180"),
        ("width,height,x,y,w,h", "640,480,200,0,180,180"),
        ("width,bbox_x,bbox_y,bbox_width,bbox_height", "640,200,0,180,180"),
        ("x_center,y_center,width,height", "290,90,180,180"),
    ],
)
def test_box_selects_annotated_face(write_manifest, load_dataset, faces, headings, values):
    image_path, expected = Path("lab/x/a.png"), faces[0].landmarks + torch.tensor([200, 0])
    write_landmarks("lab/two.tps", [(image_path, faces[0].landmarks), (image_path, expected)])
    path = write_manifest(f"image,age,landmarks,{headings}\nx/a.png,3,two.tps,{values}\n")
    (face,) = load_dataset(path).faces
    assert face.box == (200, 0, 380, 180)
    assert face.landmarks.allclose(expected, atol=1e-3)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("x,y,w,h\nx/a.png,3,0.1,0.1,0.5,0.5", "must be in pixels"),
        ("left,top,right,bottom\nx/a.png,3,90,90,40,40", "positive size"),
        ("x,y,w,h\nx/a.png,3,1,1,,", "not four numbers"),
        ('x,y,w,h\nx/a.png,3,"1,200",0,50,50', "thousands or decimals"),
        ("x,y,w,h\nx/a.png,3,300,0,50,50", "outside its box"),
        ('bbox\nx/a.png,3,"[1, 2, 90, 90]"', "could hold corners or"),
    ],
)
def test_invalid_box_error_names_cause(write_manifest, load_dataset, columns, cause):
    with pytest.raises(AgeflowError, match=cause):
        load_dataset(path := write_manifest(f"image,age,{columns}\n"))
    assert load_dataset(path, "data.columns.box=false").faces[0].box is None


def test_join_gives_one_face_per_box(write_manifest, load_dataset):
    write_manifest("image,age,l,t,r,b\na.png,3,0,0,50,50\na.png,30,60,0,120,70\n")
    data = load_dataset(
        "lab", "data.columns.box=[l,t,r,b]", "data.landmarks=false", "landmarker=train"
    )
    assert [(f.age, f.box) for f in data.unannotated] == [
        (3, (0, 0, 50, 50)),
        (30, (60, 0, 120, 70)),
    ]


def test_patient_id_takes_precedence_over_row_numbers(write_manifest, load_labels):
    text = "id,image,age,patient_id\n1,x/a.png,3,p\n2,x/é.png,4,p\n2,x/c.png,5,q\n"
    assert [subject for _, subject, _, _ in load_labels(write_manifest(text))] == ["p", "p", "q"]


def test_unknown_id_column_beside_row_numbers_is_ambiguous(write_manifest, load_dataset):
    rows = "".join(f"{number},x/a.png,3,{number // 3}\n" for number in (1, 2, 3, 4, 4))
    with pytest.raises(AgeflowError, match="'pupil_id' could each be the subject"):
        load_dataset(write_manifest(f"id,image,age,pupil_id\n{rows}"))


def test_manifest_past_limit_is_rejected_before_lookups(load_dataset, monkeypatch):
    monkeypatch.delattr("ageflow.data.readers.paths.PathResolver.resolve_path")
    monkeypatch.setattr("ageflow.data.readers.dataset.MAX_PHOTOS", 1000)
    Path("m.csv").write_text("image,age\n" + "a.png,3\n" * 1001)
    with pytest.raises(AgeflowError, match=r"m\.csv: has more than 1000 rows"):
        load_dataset("m.csv")
