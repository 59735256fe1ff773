"""One estimate for each track of a video."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from ageflow.data.faces import Gender

_COLUMNS = ("age", "age_low", "age_high", "p_male")


class TrackSummary(TypedDict):
    """The medians of a track's `frames` with an estimate, from `start` to `end` seconds."""

    image: str
    track: int
    start: float
    end: float
    frames: int
    age: float | None
    age_low: float | None
    age_high: float | None
    gender: Gender | None
    p_male: float | None


class _Track:
    """Histograms of a track's estimates, whose size does not grow with its length."""

    def __init__(self) -> None:
        self.start, self.end, self.frame_count = float("inf"), 0.0, 0
        self.genders = Counter[Gender]()
        self.histograms = {column: Counter[float]() for column in _COLUMNS}


class TrackSummarizer:
    """Collects the rows of `predict`, and summarizes their tracks.

    A model makes much the same error in every frame of one face, so more frames do not narrow the
    interval: its bounds are the medians of the frames' own bounds.
    """

    def __init__(self) -> None:
        self._tracks = defaultdict[tuple[str, int], _Track](_Track)

    def add_row(self, row: Mapping[str, Any]) -> None:
        """Count `row`, if it has a track and an estimate."""
        if row.get("track") is None or row["status"] != "ok":
            return
        track = self._tracks[row["image"], row["track"]]
        track.start, track.end = min(track.start, row["time"]), row["time"]
        track.frame_count += 1
        if row["gender"]:
            track.genders[row["gender"]] += 1
        for column, histogram in track.histograms.items():
            if row[column] is not None:
                histogram[round(row[column], 3 if column == "p_male" else 1)] += 1

    def summarize_tracks(self) -> list[TrackSummary]:
        """Return a summary for each track, in order of appearance."""
        return [
            TrackSummary(
                image=name,
                track=number,
                start=track.start,
                end=track.end,
                frames=track.frame_count,
                age=_compute_median(track.histograms["age"]),
                age_low=_compute_median(track.histograms["age_low"]),
                age_high=_compute_median(track.histograms["age_high"]),
                gender=max(track.genders, key=track.genders.__getitem__, default=None),
                p_male=_compute_median(track.histograms["p_male"]),
            )
            for (name, number), track in self._tracks.items()
        ]


def summarize_tracks(rows: Iterable[Mapping[str, Any]]) -> list[TrackSummary]:
    """Summarize the tracks in the `rows` that a model's `predict` returns for videos."""
    summarizer = TrackSummarizer()
    for row in rows:
        summarizer.add_row(row)
    return summarizer.summarize_tracks()


def _compute_median(histogram: Counter[float]) -> float | None:
    remaining = histogram.total() / 2
    for value in sorted(histogram):
        if (remaining := remaining - histogram[value]) <= 0:
            return value
    return None
