"""Batched face detection with kornia's YuNet."""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ageflow.config.validation import validate_boolean, validate_integer
from ageflow.data.batches import BatchRunner, Coordinates, ImageBatch, Sample
from ageflow.errors import AgeflowError, DetectorError
from ageflow.locate.pyramid import FINAL_LEVEL_SIDE, Level, Pyramid
from ageflow.locate.suppression import CONFIDENT_SCORE, MAX_LEADERS, MIN_SCORE, merge_candidates
from ageflow.locate.weights import WEIGHTS_VARIABLE, load_yunet
from ageflow.locate.yunet import CandidateDetector
from ageflow.utils.device import copy_to_device
from ageflow.utils.threads import prefetch_results

# The detected width of a face varies by about this factor.
WIDTH_TOLERANCE = 0.85
_MAX_CANDIDATE_PAIRS = 4_000_000
_NO_ROWS: Coordinates = np.empty((0, 15), np.float32)
_NO_LANDMARKS = np.empty((0, 2), np.float32)
_LOADING_LOCK = threading.Lock()


class Detector:
    """The settings of face detection. The network is loaded on first use.

    Args:
        weights: A copy of `yunet_final.pth`. By default the file that `AGEFLOW_DETECTOR_WEIGHTS`
            names, or else a download.
        one_face: Each photo is one face, so no network is used.
        min_face_size: Ignore faces that are fewer pixels wide, which lets a large photo be decoded
            and searched at a reduced size. By default the search starts at 24 pixels.
    """

    def __init__(
        self,
        *,
        weights: str | PathLike[str] | None = None,
        one_face: bool = False,
        min_face_size: int | None = None,
    ) -> None:
        weights = weights or os.environ.get(WEIGHTS_VARIABLE)
        self.weights = Path(str(weights)).expanduser() if weights else None
        self.one_face = validate_boolean("one_face", one_face)
        if min_face_size is not None:
            validate_integer("min_face_size", min_face_size, maximum=100_000)
        self.min_face_size = min_face_size

    def load_network(self, device: torch.device) -> CandidateDetector:
        """Return the network on `device`. It is shared within the process: copy it to modify it."""
        with _LOADING_LOCK, torch.inference_mode(False):
            try:
                return _load_network(self.weights, device)
            except AgeflowError as error:
                raise DetectorError(error) from error

    def detect_faces(self, pyramids: Sequence[Pyramid], runner: BatchRunner) -> list[Coordinates]:
        """Return each image's faces, largest first, as `(F, 15)` rows of `CandidateDetector`.

        Coordinates are full-resolution pixels of the unrotated image. A box can extend past it.
        """
        candidates = [_NO_ROWS] * len(pyramids)
        active, depth = list(range(len(pyramids))), 0
        while active:
            levels = [pyramids[index].levels[depth] for index in active]
            detected, depth, unfinished = self._find_candidates(levels, runner), depth + 1, []
            for index, level, rows in zip(active, levels, detected, strict=True):
                candidates[index] = np.concatenate([candidates[index], rows])
                if depth < len(pyramids[index].levels) and not _is_search_complete(level, rows):
                    unfinished.append(index)
            active = unfinished
        sides = np.array([min(pyramid.source.size) for pyramid in pyramids], np.float32)
        faces = _merge_candidates(candidates, sides, runner.device)
        if missed := [index for index, rows in enumerate(faces) if not len(rows)]:
            padded = prefetch_results(Pyramid.build_padded_level, [pyramids[i] for i in missed], 64)
            candidates = self._find_candidates(list(padded), runner)
            merged = _merge_candidates(candidates, sides[missed], runner.device)
            for index, rows in zip(missed, merged, strict=True):
                faces[index] = rows
        return [
            pyramid.map_to_source(self._select_faces(rows))
            for pyramid, rows in zip(pyramids, faces, strict=True)
        ]

    def _select_faces(self, faces: Coordinates) -> Coordinates:
        if self.min_face_size:
            faces = faces[faces[:, 2] - faces[:, 0] >= WIDTH_TOLERANCE * self.min_face_size]
        if len(faces) > 1:
            areas = (faces[:, 2:4] - faces[:, :2]).prod(axis=1)
            faces = faces[np.argsort(-areas, kind="stable")]
        return faces

    def _find_candidates(self, levels: Sequence[Level], runner: BatchRunner) -> list[Coordinates]:
        """Return each level's `(N, 15)` candidates above `MIN_SCORE`, in image coordinates."""
        network = self.load_network(runner.device)
        tiles = [(i, tile) for i, level in enumerate(levels) for tile in level.iterate_tiles()]
        samples_by_size = defaultdict(list)
        for index, (_, tile) in enumerate(tiles):
            samples_by_size[tile.pixels.shape[:2]].append(
                (index, Sample(tile.pixels, _NO_LANDMARKS))
            )

        def run_network(batch: ImageBatch) -> Tensor:
            pixels = batch.pixels.expand(-1, 3, -1, -1)
            rows: Tensor = network(pixels.to(torch.float32, memory_format=torch.channels_last))
            return rows

        tile_order, prior_counts, outputs = [], [], []
        for samples in samples_by_size.values():
            for indices, output in runner.map_samples(run_network, samples):
                tile_order += indices
                prior_counts += [output.shape[1]] * len(indices)
                outputs.append(output.flatten(0, 1))
        # All tiles share one synchronization, however many sizes they have.
        all_rows = torch.cat(outputs)
        positions = (all_rows[:, 14] > MIN_SCORE).nonzero()
        table = torch.cat([all_rows[positions[:, 0]].double(), positions], dim=1).cpu().numpy()
        tile_indices = np.take(
            tile_order, np.cumsum(prior_counts).searchsorted(table[:, 15], "right")
        )
        geometry = np.array([tile.geometry for _, tile in tiles])[tile_indices]
        is_inside = ((table[:, :2] > geometry[:, 4:6]) & (table[:, 2:4] < geometry[:, 6:])).all(1)
        table[:, :14] = (table[:, :14] + np.tile(geometry[:, :2], 7)) * np.tile(geometry[:, 2:4], 7)
        level_indices = np.take([index for index, _ in tiles], tile_indices[is_inside])
        rows = table[is_inside, :15][level_indices.argsort(kind="stable")].astype(np.float32)
        return np.split(rows, np.bincount(level_indices, minlength=len(levels)).cumsum()[:-1])


@lru_cache(8)
def _load_network(weights_path: Path | None, device: torch.device) -> CandidateDetector:
    return CandidateDetector(load_yunet(weights_path)).to(device)


def _is_search_complete(level: Level, candidates: Coordinates) -> bool:
    is_final = min(level.pixels.shape[:2]) <= FINAL_LEVEL_SIDE
    return is_final and bool((candidates[:, 14] >= CONFIDENT_SCORE).any())


def _merge_candidates(
    candidates: Sequence[Coordinates], shorter_sides: Coordinates, device: torch.device
) -> list[Coordinates]:
    """Run `merge_candidates` on padded batches of images until no candidate remains."""
    faces = [_NO_ROWS] * len(candidates)
    pending = {
        index: rows[np.argsort(-rows[:, 14], kind="stable")]
        for index, rows in enumerate(candidates)
        if len(rows)
    }
    while pending:
        indices = sorted(pending, key=lambda index: -len(pending[index]))
        width = len(pending[indices[0]])
        del indices[max(_MAX_CANDIDATE_PAIRS // (width * min(width, MAX_LEADERS)), 1) :]
        # The last column holds the shorter side on the way in, and the mask on the way out.
        padded = np.zeros((len(indices), width, 16), np.float32)
        padded[:, 0, 15] = shorter_sides[indices]
        for rows, index in zip(padded, indices, strict=True):
            rows[: len(pending[index]), :15] = pending[index]
        table = copy_to_device(torch.from_numpy(padded), device)
        merged, is_remaining = merge_candidates(table[..., :15], table[:, 0, 15])
        table[:, :MAX_LEADERS, :15], table[..., 15] = merged, is_remaining
        for index, rows in zip(indices, table.cpu().numpy(), strict=True):
            leaders, previous = rows[:MAX_LEADERS, :15], pending.pop(index)
            faces[index] = np.concatenate([faces[index], leaders[leaders[:, 14] > 0]])
            if len(previous) > MAX_LEADERS and rows[:, 15].any():
                pending[index] = previous[rows[: len(previous), 15] > 0]
    return faces
