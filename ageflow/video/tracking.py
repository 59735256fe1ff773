"""Following faces from frame to frame by their boxes alone, without recognition."""

import math
from collections.abc import Sequence
from itertools import count

type Box = Sequence[float]

# A track ends if its face is not detected for this long, or for two sampled frames.
_MAX_GAP_SECONDS = 1.0
# The largest movement of the center, in face widths, and the largest change of size.
_MAX_DISTANCE, _MAX_SIZE_RATIO = 1.0, 1.6


class Tracker:
    """Assigns track numbers, from 0, to the faces of one video that is sampled at `fps`."""

    def __init__(self, fps: float) -> None:
        self._max_gap = max(_MAX_GAP_SECONDS, 1.5 / fps)
        self._numbers = count()
        self._last_seen: dict[int, tuple[float, Box]] = {}

    def assign_tracks(self, time: float, boxes: Sequence[Box]) -> list[int]:
        """Return the track of each `(left, top, right, bottom)` of the frame at `time` seconds."""
        self._last_seen = {
            track: last
            for track, last in self._last_seen.items()
            if time - last[0] <= self._max_gap
        }
        pairs = sorted(
            (distance, track, index)
            for track, (_, last_box) in self._last_seen.items()
            for index, box in enumerate(boxes)
            if (distance := _compute_distance(last_box, box)) <= _MAX_DISTANCE
        )
        matches: dict[int, int] = {}
        for _, track, index in pairs:
            if index not in matches and track not in matches.values():
                matches[index] = track
        tracks = [matches[i] if i in matches else next(self._numbers) for i in range(len(boxes))]
        self._last_seen |= {track: (time, box) for track, box in zip(tracks, boxes, strict=True)}
        return tracks


def _compute_distance(first: Box, second: Box) -> float:
    """Return the distance between the centers in face widths; infinity if the sizes differ."""
    # The longer side changes least when the image's edge clips a box.
    sizes = [max(right - left, bottom - top, 1) for left, top, right, bottom in (first, second)]
    if max(sizes) > _MAX_SIZE_RATIO * min(sizes):
        return math.inf
    centers = [((box[0] + box[2]) / 2, (box[1] + box[3]) / 2) for box in (first, second)]
    return math.dist(*centers) / max(first[2] - first[0], second[2] - second[0], 1)
