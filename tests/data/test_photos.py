import os
import struct
import zlib
from collections import Counter
from contextlib import suppress
from io import BytesIO, StringIO
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms

from ageflow.data.photos import get_full_size, list_images, open_image, read_image_size, read_photo
from ageflow.errors import AgeflowError

# The inverse of each EXIF orientation.
INVERSE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@pytest.fixture
def predict_age(model, faces):
    def predict(photo):
        (row,) = model.predict([photo], [faces[3].landmarks])
        assert row["status"] == "ok"
        return row["age"]

    return predict


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".jpg", ".webp"])
@pytest.mark.parametrize("orientation", INVERSE_TRANSPOSES)
def test_read_photo_applies_exif_orientation(faces, orientation, suffix):
    upright, exif, path = faces[3].photo, Image.Exif(), Path(f"a{suffix}")
    exif[274] = orientation
    lossless = {".jpg": {"quality": 100, "subsampling": 0}, ".webp": {"lossless": True}}
    upright.transpose(INVERSE_TRANSPOSES[orientation]).save(
        path, exif=exif, **lossless.get(suffix, {})
    )
    assert read_image_size(path) == upright.size
    for photo in (path, Image.open(path)):
        np.testing.assert_allclose(np.asarray(read_photo(photo), int), upright, atol=5)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.png"),
        ("LA", "a.png"),
        ("P", "a.gif"),
        ("RGBA", "a.png"),
        ("CMYK", "a.tif"),
        ("CMYK", "a.JPG"),
        ("RGB", "a.jpeg"),
        ("RGB", "a.bmp"),
        ("RGB", "a.avif"),
        ("I;16", "a.png"),
        ("I;16", "a.tif"),
    ],
)
def test_read_photo_converts_mode_and_format(faces, predict_age, mode, name):
    photo = faces[3].photo
    if mode == "I;16":
        Image.fromarray(np.asarray(photo.convert("L"), np.uint16) * 257).save(name)
    else:
        stored = photo.convert(mode, palette=Image.Palette.ADAPTIVE)
        stored.save(name, quality=98)
        photo = stored.convert("RGB")
    assert predict_age(name) == pytest.approx(predict_age(photo), abs=0.3)


def test_list_images_ignores_system_files(tmp_path):
    for name in ("._a.jpg", ".DS_Store", "Thumbs.db", "a.JPG", "b.HEIC", "notes.txt"):
        Path(name).write_bytes(b"x")
    assert [path.name for path in list_images(tmp_path)] == ["a.JPG", "b.HEIC"]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_read_photo_rejects_excess_pixels_from_header():
    def encode_chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = encode_chunk(b"IHDR" + struct.pack(">IIBBBBB", 20_000, 13_000, 8, 0, 0, 0, 0))
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT"))
    with pytest.raises(AgeflowError, match="limit of 256 megapixels"):
        read_photo("a.png")


def test_read_photo_rejects_oversized_file():
    Path("a.jpg").touch()
    os.truncate("a.jpg", 2_100_000_000)
    with pytest.raises(AgeflowError, match="limit for such a file is 2000 MB"):
        read_photo("a.jpg")


def encode_image(image, image_format, **options):
    image.save(buffer := BytesIO(), image_format, **options)
    return buffer.getvalue()


def assert_pixels_close(actual, expected, tolerance=0):
    np.testing.assert_allclose(np.asarray(actual, int), np.asarray(expected, int), atol=tolerance)


def test_import_keeps_pillow_pixel_limit():
    assert Image.MAX_IMAGE_PIXELS == 1024**3 // 4 // 3


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_read_photo_exceeds_and_restores_pillow_pixel_limit(faces, monkeypatch, image_format):
    content = encode_image(faces[0].photo, image_format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert read_photo(content).size == faces[0].photo.size
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_read_photo_accepts_bytes_and_file_objects(faces):
    content = encode_image(faces[0].photo, "PNG")
    file = BytesIO(content)
    for photo in (content, bytearray(content), file, file):
        assert_pixels_close(read_photo(photo), faces[0].photo)
    for photo, cause in [(b"", "is empty"), (StringIO("a"), "type StringIO"), (3, "type int")]:
        with pytest.raises(AgeflowError, match=cause):
            read_photo(photo)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_read_photo_scales_16_bits_by_full_range(name):
    dark = np.arange(64, dtype=np.uint16).reshape(8, 8)
    Image.fromarray(dark * 257).save(name)
    assert_pixels_close(read_photo(name), dark)
    assert_pixels_close(read_photo(dark * 257), dark)


@pytest.mark.parametrize("white", [1, 255])
def test_read_photo_scales_floats_by_conventional_range(white):
    dark = np.arange(64, dtype=np.float32).reshape(8, 8)
    assert_pixels_close(read_photo(Image.fromarray(dark * white / 255)), dark)


# Rows are the D50 XYZ coordinates of the red, green and blue primaries.
SRGB_PRIMARIES = [[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]]
PROPHOTO_PRIMARIES = [[0.7977, 0.2880, 0], [0.1352, 0.7119, 0], [0.0313, 0.0001, 0.8249]]
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def create_prophoto_profile():
    """Replace the primaries and the tone curve in a copy of the sRGB profile."""
    profile = bytearray(SRGB_PROFILE)

    def write_tag(name, content):
        (offset,) = struct.unpack_from(">I", profile, profile.index(name, 132) + 4)
        profile[offset + 8 : offset + 8 + len(content)] = content

    for channel, primary in zip("rgb", PROPHOTO_PRIMARIES, strict=True):
        write_tag(f"{channel}XYZ".encode(), struct.pack(">3i", *(int(v * 65536) for v in primary)))
        write_tag(f"{channel}TRC".encode(), struct.pack(">2Hi", 0, 0, int(1.8 * 65536)))
    return bytes(profile)


def test_read_photo_converts_color_profile_once():
    srgb = np.random.default_rng(0).integers(70, 220, (8, 8, 3))
    linear = ((srgb / 255 + 0.055) / 1.055) ** 2.4
    prophoto = (linear @ SRGB_PRIMARIES @ np.linalg.inv(PROPHOTO_PRIMARIES)) ** (1 / 1.8)
    stored = Image.fromarray((255 * prophoto).round().astype(np.uint8))
    image = read_photo(encode_image(stored, "PNG", icc_profile=create_prophoto_profile()))
    assert_pixels_close(image, srgb, 4)
    assert_pixels_close(read_photo(image), image)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("profile", [SRGB_PROFILE, b"damaged"], ids=["srgb", "damaged"])
def test_read_photo_keeps_pixels_with_srgb_or_damaged_profile(faces, mode, profile):
    photo = faces[0].photo.convert(mode)
    assert_pixels_close(read_photo(encode_image(photo, "PNG", icc_profile=profile)), photo)


def test_read_photo_decodes_rotated_heic(faces):
    upright, exif = faces[0].photo, Image.Exif()
    exif[274] = 6
    stored = pillow_heif.from_pillow(upright.transpose(INVERSE_TRANSPOSES[6]))
    stored.save("a.heic", quality=-1, chroma=444, exif=exif.tobytes())
    assert read_image_size("a.heic") == upright.size
    assert_pixels_close(read_photo("a.heic"), upright, 3)
    with pytest.raises(AgeflowError, match="damaged image"):
        read_photo(Path("a.heic").read_bytes()[:3000])


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str
)
def test_read_photo_accepts_missing_end_marker_but_not_missing_data(faces, options):
    content = encode_image(faces[0].photo, "JPEG", quality=95, **options)
    for length in (-1, -2):
        assert_pixels_close(read_photo(content[:length]), read_photo(content))
    for length in range(1000, len(content) - 100, 700):
        with pytest.raises(AgeflowError, match="damaged image"):
            read_photo(content[:length])


@pytest.mark.parametrize(
    "entries",
    [
        [(274, 3, 1, b"\6"), (282, 2, 3, b"72")],  # XResolution as ASCII
        [(271, 11, 1, b"\1"), (274, 3, 1, b"\6")],  # Make as FLOAT
        [(274, 2, 2, b"6")],
        [(274, 1, 1, b"\6")],
    ],
)
def test_read_photo_applies_orientation_despite_mistyped_tag(faces, entries):
    directory = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + directory + bytes(4)
    stored = faces[0].photo.transpose(INVERSE_TRANSPOSES[6])
    image = read_photo(encode_image(stored, "JPEG", exif=exif, quality=100, subsampling=0))
    assert_pixels_close(image, faces[0].photo, 5)
    assert_pixels_close(read_photo(image), image)


@pytest.mark.parametrize(("max_reduction", "size"), [(1, (400, 803)), (5, (100, 201))])
def test_open_image_reduces_jpeg_and_reports_full_size(max_reduction, size):
    exif = Image.Exif()
    exif[274] = 6
    content = encode_image(Image.new("L", (803, 400)), "JPEG", exif=exif)
    with open_image(content, max_reduction=max_reduction) as image:
        assert (image.size, get_full_size(image)) == (size, (400, 803))


def test_list_images_follows_links_once_and_counts_other_media(tmp_path):
    for name in ("album/real/a.jpg", "album/b.CR2", "album/c.cr2", "album/d.txt", "other/e.jpg"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    links = {"alias": "real", "loop": ".", "up": "..", "x": "../other", "y": "../other"}
    for name, target in links.items():
        Path("album", name).symlink_to(target)
    skipped = Counter()
    assert list(list_images(Path("album"), skipped)) == [
        Path("album/real/a.jpg"),
        Path("album/x/e.jpg"),
    ]
    assert skipped == {".cr2": 2}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 800), st.integers(0, 255)), min_size=1, max_size=3))
def test_read_photo_raises_only_ageflow_error_on_mutated_file(image_format, mutations):
    exif = Image.Exif()
    exif[274] = 6
    image = Image.new("RGB", (9, 7), "red")
    content = bytearray(encode_image(image, image_format, exif=exif, icc_profile=SRGB_PROFILE))
    for index, value in mutations:
        content[index % len(content)] = value
    with suppress(AgeflowError):
        assert read_photo(content).mode in {"RGB", "L"}
