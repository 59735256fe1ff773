import csv
import io
import sys
from pathlib import Path

import numpy as np
import pytest

from ageflow.locate.detector import Detector
from ageflow.video.frames import iterate_frames


@pytest.fixture
def video(write_video, unseen_faces):
    """One second of a still face, stored sideways with a rotation tag."""
    Path("album").mkdir()
    image = unseen_faces[2].photo.resize((160, 160))
    image.save("album/still.png")
    return write_video("album/clip.mov", [image.rotate(90)] * 10, rotation=270)


@pytest.fixture
def predict(cli, landmarker_model_file):
    def run_predict(*arguments):
        result = cli("predict", "--model", landmarker_model_file, "--one-face", *arguments)
        result.rows = list(csv.DictReader(io.StringIO(result.out)))
        return result

    return run_predict


def test_predict_gives_rows_tracks_and_drawing_for_video(predict, video):
    result = predict("album", "--fps", 2, "--draw", "drawn", "--tracks", "tracks.csv")
    assert (result.code, result.err) == (0, "")
    assert [(row["time"], row["track"]) for row in result.rows] == [
        ("0.0", "0"),
        ("0.5", "0"),
        ("", ""),
    ]
    ages = [float(row["age"]) for row in result.rows]
    (track,) = csv.DictReader(Path("tracks.csv").read_text().splitlines())
    assert (track["frames"], float(track["age"])) == ("2", pytest.approx(min(ages[:2]), abs=0.06))
    assert ages[0] == pytest.approx(ages[2], abs=5)
    drawn = [np.asarray(f.to_image(), int) for f in iterate_frames(Path("drawn/clip.mov.mp4"))]
    original = np.asarray(next(iterate_frames(video)).to_image(), int)
    assert len(drawn) == 10
    assert all(
        np.abs(frame - original).max() > 80 > np.abs(frame - original).mean() * 5 for frame in drawn
    )
    assert Path("drawn/still.png.jpg").exists()


def test_predict_prints_track_summary_and_keeps_other_files(predict, video):
    assert "clip.mov: track 0, 0.0-0.8 s, 5 frames: age" in predict(video).err
    Path("mine.csv").write_text("notes")
    assert predict(video, "--tracks", "mine.csv").code == 2
    assert Path("mine.csv").read_text() == "notes"


def test_predict_reports_damaged_video_and_continues(predict, video):
    video.write_bytes(b"text")
    result = predict("album", "--draw", "drawn")
    assert result.code == 1
    assert ["damaged" in row["status"] for row in result.rows] == [True, False]


def test_predict_without_pyav_names_install_command(predict, video, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install 'ageflow[video]'" in predict(video).rows[0]["status"]


def test_model_predict_restarts_tracks_for_each_video(landmarker_model, video):
    rows = landmarker_model.predict([video, video], detector=Detector(one_face=True), fps=1)
    assert [(row["time"], row["track"]) for row in rows] == [(0, 0), (0, 0)]
