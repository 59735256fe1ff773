import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from ageflow.data.augmentation import DEGRADATION_LEVELS, FaceBox, ViewSampler
from ageflow.data.augmentation_ops import Blur, JpegCompression


@pytest.mark.parametrize("quality", [15, 60])
def test_jpeg_compression_matches_libjpeg(faces, quality):
    image = faces[0].photo.convert("RGB").crop((8, 8, 168, 168))
    image.save(file := io.BytesIO(), "JPEG", quality=quality, subsampling="4:2:0")
    original, expected = to_tensor(image), to_tensor(Image.open(file))
    compress = JpegCompression(160, [0.5, 1])
    actual = compress(original[None], torch.tensor([1]), torch.tensor([float(quality)]))[0]
    assert (actual - expected).abs().mean() < 0.5 * (original - expected).abs().mean()


def test_blur_preserves_mean_and_removes_detail():
    blur = Blur(96, face_size=96)
    images = torch.rand(len(blur.filters), 3, 96, 96)
    blurred = blur(images, torch.arange(len(images)))
    torch.testing.assert_close(blurred.mean((2, 3)), images.mean((2, 3)), atol=0.01, rtol=0)
    assert (blurred.std((2, 3)) < 0.8 * images.std((2, 3))).all()


def test_view_sampler_is_independent_of_batching():
    level, face_box = DEGRADATION_LEVELS["strong"], FaceBox(0, 0.1, 0.5, 0.55)
    sampler = ViewSampler(32, 0.9, face_box, level=level, jitter=0.03, mirror=True)
    crops = torch.randint(256, (60, 3, 48, 48), dtype=torch.uint8)

    def sample_views(positions):
        batches = list(sampler.draw_parameters(np.random.default_rng(0), positions, 60))
        names = {name for batch in batches for name in batch.degradations}
        assert names == {"occlusion", "blur", "noise", "jpeg"}
        return torch.cat(list(map(sampler, crops[positions], batches, strict=True)))

    whole = sample_views(np.arange(60)[None])
    sharded = sample_views(np.arange(1, 60, 2).reshape(5, 6))
    assert (whole[1::2] - sharded).abs().mean() < 1e-4
    assert 0 <= whole.min() < whole.max() <= 1


def test_view_sampler_applies_transform_and_repeats_border_outside_bounds():
    level, face_box = DEGRADATION_LEVELS["mild"], FaceBox(0, 0, 0.5, 0.5)
    sampler = ViewSampler(8, 1, face_box, level=level, jitter=0, mirror=True)
    crops = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8)
    (parameters,) = sampler.draw_parameters(np.random.default_rng(0), np.arange(6)[None], 6)
    parameters = parameters._replace(
        bounds=torch.tensor([[-1, -1], [1, 1 / 8]]).expand(6, 2, 2),
        colors=torch.eye(3, 4).expand(6, 3, 4) / 255,
        degradations={},
    )
    expected = crops.flip(3).where(parameters.mirrored.view(-1, 1, 1, 1), crops)
    expected = expected[:, :, [0, 1, 2, 3, 4, 4, 4, 4]] / 255
    assert 0 < parameters.mirrored.sum() < 6
    torch.testing.assert_close(sampler(crops, parameters), expected)


def test_jpeg_compression_treats_gray_like_rgb():
    gray, compress = torch.rand(2, 1, 32, 32), JpegCompression(32, [1])
    arguments = torch.tensor([0, 0]), torch.tensor([20.0, 80.0])
    expected = compress(gray.expand(-1, 3, -1, -1).contiguous(), *arguments)
    assert (compress(gray, *arguments) - expected).abs().mean() < 1e-3
