from ageflow.video.summary import summarize_tracks
from ageflow.video.tracking import Tracker


def create_box(left, size=100):
    return left, 0, left + size, size


def test_tracker_follows_positions_when_face_order_changes():
    tracker = Tracker(fps=5)
    assert tracker.assign_tracks(0.0, [create_box(0), create_box(150)]) == [0, 1]
    assert tracker.assign_tracks(0.2, [create_box(120), create_box(30)]) == [1, 0]
    assert tracker.assign_tracks(0.4, [create_box(900), create_box(40)]) == [2, 0]


def test_tracker_bridges_short_gap_only():
    tracker = Tracker(fps=5)
    assert [tracker.assign_tracks(time, [create_box(0)]) for time in (0, 0.8, 2)] == [[0], [0], [1]]


def test_tracker_separates_faces_of_other_size():
    tracker = Tracker(fps=5)
    tracker.assign_tracks(0, [create_box(0)])
    assert tracker.assign_tracks(0.2, [create_box(30, 40)]) == [1]


def test_summary_interval_does_not_narrow_with_frame_count():
    def create_row(index, age, status="ok"):
        estimates = {"age": age, "age_low": age - 7, "age_high": age + 9, "p_male": None}
        position = {"image": "a.mp4", "track": 0, "time": index / 5}
        return position | estimates | {"status": status, "gender": "female"}

    rows = [create_row(index, age) for index, age in enumerate([29, 30, 30, 31, 60] * 100)]
    (summary,) = summarize_tracks([*rows, create_row(500, 0, "face too small")])
    assert (summary["age_low"], summary["age"], summary["age_high"]) == (23, 30, 39)
    assert (summary["frames"], summary["end"], summary["gender"]) == (500, 99.8, "female")
