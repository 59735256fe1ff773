import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from ageflow.appearance.front_end import FrontEnd
from ageflow.data.batches import BatchRunner, Sample, crop_region, map_batches, map_face_batches
from ageflow.errors import AgeflowError
from ageflow.utils.device import CPU

OPTIONS = {"device": CPU, "description": "Testing"}


def create_sample(index, side=4):
    return Sample(np.full((side, side), index, np.uint8), np.zeros((0, 2)))


def test_map_face_batches_matches_whole_images_at_any_batch_size(faces):
    mixed = [
        replace(face, photo=face.photo.crop((0, 0, 95 + 7 * i, 150 - 6 * i)).convert(mode))
        for i, (face, mode) in enumerate(zip(faces, ["RGB", "L", "RGB"] * 3, strict=False))
    ]
    front_end = FrontEnd(size=32).fit(torch.stack([face.landmarks for face in faces]))
    expected = [
        front_end.extract_textures(
            torch.tensor(np.asarray(face.photo.convert("F")))[None, None] / 255,
            face.landmarks[None],
        )
        for face in mixed
    ]

    def extract_textures(batch):
        return front_end.extract_textures(batch.get_images(color=False), batch.landmarks)

    for batch_size in (1, 7):
        batches = map_face_batches(extract_textures, mixed, batch_size=batch_size, **OPTIONS)
        actual = torch.cat([textures for _, textures in batches])
        torch.testing.assert_close(actual, torch.cat(expected), atol=2e-3, rtol=0)


def test_map_face_batches_records_error_by_index_and_continues(faces, tmp_path):
    (path := tmp_path / "broken.jpg").write_text("not an image")
    shifted = replace(faces[2], landmarks=faces[2].landmarks + 999)
    items, errors = [faces[0], replace(faces[1], photo=path), shifted, faces[3]], {}
    batches = list(map_face_batches(lambda b: len(b.pixels), items, errors=errors, **OPTIONS))
    assert batches == [([0, 3], 2)]
    assert list(errors) == [1, 2]
    assert "broken.jpg" in errors[1]
    with pytest.raises(AgeflowError, match=r"broken\.jpg"):
        list(map_face_batches(len, items, **OPTIONS))


def test_map_batches_halves_batch_when_out_of_memory():
    def read_values(batch):
        if len(batch.indices) > capacity:
            raise torch.OutOfMemoryError
        return batch.pixels[:, 0, 0, 0].tolist()

    capacity = 3
    batches = list(map_batches(read_values, range(11), create_sample, batch_size=8, **OPTIONS))
    assert [values for _, values in batches] == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [10]]
    assert all(indices == values for indices, values in batches)
    capacity = 0
    with pytest.raises(AgeflowError, match="out of memory at batch size 1"):
        list(map_batches(read_values, range(3), create_sample, **OPTIONS))


def test_map_batches_does_not_pad_small_images_to_a_large_one():
    def load_sample(index):
        return create_sample(index, 1500 if index == 2 else 4)

    batches = map_batches(len, range(5), load_sample, **OPTIONS)
    assert [indices for indices, _ in batches] == [[0, 1], [2], [3, 4]]


@pytest.mark.parametrize("worker_count", [1, 3])
def test_map_chunks_keeps_order_and_consumes_lazily(monkeypatch, worker_count):
    monkeypatch.setattr("ageflow.data.batches.get_worker_count", lambda: worker_count)
    monkeypatch.setattr(torch, "get_num_threads", lambda: worker_count)
    counter, runner = itertools.count(), BatchRunner(CPU, batch_size=4)
    outputs = runner.map_chunks(lambda chunk: [(len(chunk), x) for x in chunk], counter, str, None)
    assert list(itertools.islice(outputs, 30)) == [(4, str(index)) for index in range(30)]
    outputs.close()
    assert next(counter) < 80


def test_crop_region_downsamples_large_face_and_maps_landmarks():
    ramp = np.tile(np.arange(2000) // 8, (1800, 1)).astype(np.uint8)
    landmarks = np.array([[203.5, 100], [1803.5, 900], [1003.5, 1700]])
    pixels, mapped = crop_region(Image.fromarray(ramp), landmarks, landmarks, max_face_size=400)
    assert np.ptp(mapped, axis=0) == pytest.approx([400, 400])
    values = np.interp(mapped[:, 0], np.arange(pixels.shape[1]), pixels[0])
    assert values == pytest.approx([25, 225, 125], abs=0.5)
