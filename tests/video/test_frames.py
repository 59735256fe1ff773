from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from ageflow.errors import AgeflowError
from ageflow.video.frames import iterate_frames
from ageflow.video.writer import open_annotated_video


def create_gray_ramp(count):
    return [Image.new("RGB", (64, 48), (4 * index,) * 3) for index in range(count)]


def get_gray_levels(frames):
    return [np.mean(frame.to_image()) for frame in frames]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.MOV", "libx265"),
        ("a.webm", "libvpx-vp9"),
        ("a.mts", "libx264"),
        ("a.avi", "mpeg4"),
    ],
)
def test_iterate_frames_samples_at_requested_rate(write_video, name, codec):
    frames = list(iterate_frames(write_video(name, create_gray_ramp(30), 30, codec), fps=5))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.2, 0.4, 0.6, 0.8], abs=0.002)
    assert get_gray_levels(frames) == pytest.approx([0, 24, 48, 72, 96], abs=3)


def test_iterate_frames_repeats_no_frame_above_source_rate(write_video):
    assert len(list(iterate_frames(write_video("a.mp4", create_gray_ramp(7)), fps=60))) == 7


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_frame_applies_rotation_tag(write_video, rotation):
    stored = Image.new("RGB", (64, 48))
    stored.paste("white", (0, 0, 32, 16))
    (frame,) = iterate_frames(write_video("a.mp4", [stored], rotation=rotation))
    # The tag and Pillow both turn counterclockwise.
    expected = np.asarray(stored.rotate(rotation, expand=True), float)
    assert np.abs(np.asarray(frame.to_image()) - expected).mean() < 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "is empty"), (b"text", "damaged"), (b"ffconcat version 1.0\nfile a.mp4\n", "damaged")],
)
def test_iterate_frames_rejects_other_content(write_video, content, cause):
    write_video("a.mp4", create_gray_ramp(2))
    Path("b.mp4").write_bytes(content)
    with pytest.raises(AgeflowError, match=cause):
        list(iterate_frames(Path("b.mp4")))


def test_iterate_frames_reports_truncated_file(write_video):
    images = [Image.effect_noise((64, 48), 60).convert("RGB") for _ in range(60)]
    path = write_video("a.mp4", images, options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(AgeflowError, match=r"truncated|damaged"):
        list(iterate_frames(path))


def test_writer_holds_each_overlay_until_next(write_video):
    source, path = write_video("a.mp4", create_gray_ramp(6)), Path("out/a.mp4")
    for _ in range(2):
        with open_annotated_video(source, path) as set_overlay:
            set_overlay(0.3, ImageOps.invert)
    frames = list(iterate_frames(path))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4, 0.5])
    assert get_gray_levels(frames) == pytest.approx([0, 4, 8, 243, 239, 235], abs=4)
    with pytest.raises(AgeflowError, match="not overwritten"), open_annotated_video(source, source):
        pass
