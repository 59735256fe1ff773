"""A decoded photo whose resolution can be lower than its file's."""

from ageflow.data.batches import Coordinates, Sample, crop_region
from ageflow.data.photos import Photo, get_full_size, open_image

# A face with this many pixels across loses no detail that a model uses.
_SUFFICIENT_FACE_WIDTH = 256


class DecodedImage:
    """Decodes `photo`; a JPEG file at as little as `1 / max_reduction` of its size.

    Attributes:
        image: The decoded pixels.
        size: The width and height at full resolution. All coordinates refer to these.
        reduction: Full-resolution pixels per pixel of `image`.
    """

    def __init__(self, photo: Photo, max_reduction: int = 1) -> None:
        self._photo = photo
        self._decode_photo(max_reduction)

    @property
    def nbytes(self) -> int:
        """The memory that Pillow holds, at most."""
        return 4 * self.image.width * self.image.height

    def ensure_resolution(self, face_width: float) -> None:
        """Decode again if `image` is too coarse for a face of `face_width` pixels."""
        if (max_reduction := max(int(face_width / _SUFFICIENT_FACE_WIDTH), 1)) < self.reduction:
            self._decode_photo(max_reduction)

    def crop_region(self, landmarks: Coordinates, outline: Coordinates) -> Sample:
        """Apply `ageflow.data.batches.crop_region` to full-resolution coordinates."""
        if self.reduction > 1:
            landmarks, outline = (
                (each + 0.5) / self.reduction - 0.5 for each in (landmarks, outline)
            )
        return crop_region(self.image, landmarks, outline)

    def _decode_photo(self, max_reduction: int) -> None:
        with open_image(self._photo, max_reduction=max_reduction) as image:
            self.image, self.size = image, get_full_size(image)
        self.reduction = round(max(self.size) / max(image.size))
