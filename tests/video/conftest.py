from fractions import Fraction
from pathlib import Path

import av
import pytest


@pytest.fixture
def write_video():
    """Returns a function that encodes PIL images, with an optional display rotation."""

    def encode_images(name, images, rate=10, codec="libx264", rotation=None, options=None):
        with av.open(str(name), "w", options=options or {}) as container:
            stream = container.add_stream(codec, rate=rate)
            stream.cctx.width, stream.cctx.height = images[0].size
            stream.cctx.sample_aspect_ratio = Fraction(1)
            if rotation is not None:
                stream.set_display_rotation(rotation)
            for image in images:
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
            container.mux(stream.encode())
        return Path(name)

    return encode_images
