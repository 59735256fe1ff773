"""The batch iterator: worker threads decode and crop, and the caller computes on the device."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, closing
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ageflow.config.validation import validate_integer
from ageflow.data.faces import Face
from ageflow.data.photos import open_image
from ageflow.errors import AgeflowError, add_error_context
from ageflow.geometry.landmark_checks import check_landmarks_in_bounds
from ageflow.utils.device import CPU, copy_to_device
from ageflow.utils.progress import show_progress
from ageflow.utils.threads import (
    MAX_PREFETCH_BYTES,
    count_bytes,
    create_worker_initializer,
    get_worker_count,
    prefetch_results,
)

# By default, a face whose landmarks span more than the first size is downsampled to the second.
# Smaller faces keep their pixels, and stored models their results on them.
MAX_UNFILTERED_SIZE, _DOWNSAMPLED_SIZE = 780, 512
MAX_BATCH_SIZE = 65_536
# The default batch size and the maximum padded pixel count. A CPU is fastest within its cache.
_CPU_LIMITS, _ACCELERATOR_LIMITS = (16, 2_000_000), (256, 64_000_000)

type Pixels = NDArray[np.uint8]
type Coordinates = NDArray[np.floating]


class Sample(NamedTuple):
    """One decoded image on the host."""

    pixels: Pixels  # (H, W) grayscale or (H, W, 3) RGB
    landmarks: Coordinates  # (L, 2) in `pixels`, or other values of one shape for all samples


class ImageBatch(NamedTuple):
    """Samples on the device, padded at the right and bottom by edge replication.

    Sampling with `padding_mode="border"` therefore gives each image the same values as alone.
    """

    indices: list[int]  # The positions of the samples in the input, ascending.
    pixels: Tensor  # (B, C, H, W) uint8, channels last; C is 1 if all samples are grayscale
    landmarks: Tensor  # (B, L, 2) float32
    sizes: list[tuple[int, int]]  # The width and height of each sample before padding.

    def get_images(self, *, color: bool = True) -> Tensor:
        """Return `(B, C, H, W)` float32 images in [0, 1]. Without `color`, C is 1."""
        if color or self.pixels.shape[1] == 1:
            return self.pixels.float().div_(255)
        red, green, blue = self.pixels.unsqueeze(2).unbind(1)
        gray = red.float().mul_(0.299 / 255).add_(green, alpha=0.587 / 255)
        return gray.add_(blue, alpha=0.114 / 255)


class BatchRunner:
    """Groups samples into batches, copies them to a device and applies a function to each.

    Args:
        device: The device of the batches.
        batch_size: The maximum sample count of a batch; by default 16 on the CPU and 256 elsewhere.
            Large images make smaller batches. It is halved when the device runs out of memory.
    """

    def __init__(self, device: torch.device, batch_size: int | None = None) -> None:
        self.device = device
        self.batch_size, self.max_pixels = _CPU_LIMITS if device == CPU else _ACCELERATOR_LIMITS
        if batch_size is not None:
            self.batch_size = validate_integer("batch_size", batch_size, maximum=MAX_BATCH_SIZE)

    def map_samples[R](
        self,
        function: Callable[[ImageBatch], R],
        samples: Iterable[tuple[int, Sample]],
        cpu_batch_size: int = MAX_BATCH_SIZE,
    ) -> Iterator[tuple[list[int], R]]:
        """Yield the indices and `function(batch)` for consecutive batches of `(index, sample)`.

        `cpu_batch_size` is a further limit on the CPU, for a function with large temporaries.
        """
        limit = cpu_batch_size if self.device == CPU else MAX_BATCH_SIZE
        group: list[tuple[int, Sample]] = []
        max_height = max_width = 0
        for index, sample in samples:
            height, width = sample.pixels.shape[:2]
            max_height, max_width = max(max_height, height), max(max_width, width)
            if group and (len(group) + 1) * max_height * max_width > self.max_pixels:
                yield from self._run_group(function, group)
                group, max_height, max_width = [], height, width
            group.append((index, sample))
            if len(group) >= min(self.batch_size, limit):
                yield from self._run_group(function, group)
                group, max_height, max_width = [], 0, 0
        yield from self._run_group(function, group)

    def map_chunks[T, U, R](
        self,
        function: Callable[[list[U]], Iterable[R]],
        items: Iterable[T],
        load_item: Callable[[T], U],
        description: str | None,
    ) -> Iterator[R]:
        """Drive a job that takes several passes over each photo, such as detection and estimation.

        Args:
            function: Maps a list of loaded items to their outputs, usually through `map_samples`.
                The list is bounded by `batch_size` and by its memory. Autocast is disabled.
                On a CPU, several calls run at once, in worker threads.
            items: The inputs, consumed lazily.
            load_item: Decodes one item, in a worker thread.
            description: The title of the progress bar; None hides it.

        Yields:
            The outputs of `function`, in order.
        """
        total = len(items) if isinstance(items, Sized) else None
        # The passes alternate between serial and parallel steps, so CPU cores stay busier with a
        # chunk each than with a share of every operation.
        worker_count = get_worker_count() if self.device == CPU and total != 1 else 1
        max_count = math.ceil(total / worker_count) if total else MAX_BATCH_SIZE

        def take_chunk() -> list[U]:
            chunk, byte_count = [], 0
            for item in islice(loaded, min(self.batch_size, max_count)):
                chunk.append(item)
                byte_count += count_bytes(item)
                if byte_count > MAX_PREFETCH_BYTES / (worker_count + 1):
                    break
            return chunk

        def process_chunk(chunk: list[U]) -> tuple[int, list[R]]:
            with torch.autocast(self.device.type, enabled=False):
                return len(chunk), list(function(chunk))

        with ExitStack() as stack:
            bar = show_progress(description or "", total, shown=bool(description))
            advance = stack.enter_context(bar)
            loaded = prefetch_results(load_item, items, 2 * self.batch_size + 16)
            stack.callback(loaded.close)
            chunks = iter(take_chunk, [])
            results: Iterator[tuple[int, list[R]]] = map(process_chunk, chunks)
            if worker_count > 1:
                initializer = create_worker_initializer(torch.get_num_threads() // worker_count)
                results = stack.enter_context(
                    closing(prefetch_results(process_chunk, chunks, worker_count + 1, initializer))
                )
            for count, outputs in results:
                advance(count)
                yield from outputs

    def _run_group[R](
        self, function: Callable[[ImageBatch], R], group: list[tuple[int, Sample]]
    ) -> Iterator[tuple[list[int], R]]:
        while group:
            indices, samples = map(list, zip(*group[: self.batch_size], strict=True))
            try:
                with torch.no_grad():
                    output = function(self._collate_samples(indices, samples))
            except torch.OutOfMemoryError as error:
                if len(indices) == 1:
                    raise AgeflowError(
                        f"device {self.device} is out of memory at batch size 1: free some of its "
                        "memory, or use --device cpu"
                    ) from error
                self.batch_size = len(indices) // 2
            else:
                group = group[len(indices) :]
                yield indices, output

    def _collate_samples(self, indices: list[int], samples: list[Sample]) -> ImageBatch:
        images = [np.atleast_3d(sample.pixels) for sample in samples]
        shape = map(max, zip(*(image.shape for image in images), strict=True))
        pixels = torch.empty(
            len(images), *shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda"
        )
        for padded, image in zip(pixels.numpy(), images, strict=True):
            pad_by_replication(image, padded)
        landmarks = np.array([sample.landmarks for sample in samples], dtype=np.float32)
        return ImageBatch(
            indices,
            copy_to_device(pixels, self.device).permute(0, 3, 1, 2),
            copy_to_device(torch.from_numpy(landmarks), self.device),
            [(image.shape[1], image.shape[0]) for image in images],
        )


def map_batches[T, R](
    function: Callable[[ImageBatch], R],
    items: Iterable[T],
    load_sample: Callable[[T], Sample],
    *,
    device: torch.device,
    description: str,
    batch_size: int | None = None,
    errors: dict[int, str] | None = None,
) -> Iterator[tuple[list[int], R]]:
    """Yield the item indices and `function(batch)` for each batch of `items`, in order.

    Args:
        function: Called in the calling thread, without gradients. After an out-of-memory error it
            is called again on smaller batches, so it should have no side effects.
        items: The inputs, consumed lazily.
        load_sample: Decodes and crops one item, in a worker thread.
        device: The device of the batches.
        description: The title of the progress bar.
        batch_size: See `BatchRunner`.
        errors: Receives the message of each `AgeflowError` from `load_sample` by item index; such
            items are skipped. If None, the first error is raised.
    """
    runner = BatchRunner(device, batch_size)

    def try_load_sample(item: T) -> Sample | str:
        try:
            return load_sample(item)
        except AgeflowError as error:
            if errors is None:
                raise
            return str(error)

    def iterate_samples() -> Generator[tuple[int, Sample]]:
        with show_progress(
            description, len(items) if isinstance(items, Sized) else None
        ) as advance:
            loaded = prefetch_results(try_load_sample, items, 2 * runner.batch_size + 16)
            for index, sample in enumerate(loaded):
                advance()
                if isinstance(sample, Sample):
                    yield index, sample
                elif errors is not None:
                    errors[index] = sample

    with closing(iterate_samples()) as samples:
        yield from runner.map_samples(function, samples)


def map_face_batches[R](
    function: Callable[[ImageBatch], R],
    faces: Sequence[Face],
    *,
    device: torch.device,
    description: str,
    outlines: Tensor | None = None,
    max_face_size: float | None = None,
    batch_size: int | None = None,
    errors: dict[int, str] | None = None,
) -> Iterator[tuple[list[int], R]]:
    """`map_batches` for annotated `faces`: each image is cropped, and its landmarks follow.

    Args:
        function: See `map_batches`, also for `device`, `description` and `batch_size`.
        faces: Faces with `(L, 2)` landmarks in one scheme.
        outlines: `(N, P, 2)` points that enclose the region that `function` samples in each image.
            By default the landmarks.
        max_face_size: See `crop_region`.
        errors: See `map_batches`. Landmarks outside their image are also an error, and each
            message starts with `Face.source`.
    """
    regions = None if outlines is None else outlines.numpy(force=True)

    def load_face(index: int) -> Sample:
        face = faces[index]
        with add_error_context(face.source), open_image(face.photo) as image:
            check_landmarks_in_bounds(face.landmarks, *image.size)
            landmarks = face.landmarks.numpy()
            outline = landmarks if regions is None else regions[index]
            return crop_region(image, landmarks, outline, max_face_size)

    return map_batches(
        function,
        range(len(faces)),
        load_face,
        device=device,
        description=description,
        batch_size=batch_size,
        errors=errors,
    )


def crop_region(
    image: Image.Image,
    landmarks: Coordinates,
    outline: Coordinates,
    max_face_size: float | None = None,
) -> Sample:
    """Crop `image` to the `(P, 2)` `outline`, and map the `(L, 2)` `landmarks` into the crop.

    If the landmarks span more than `max_face_size` pixels, the crop is downsampled to that span.
    By default, a span above 780 pixels is downsampled to 512.
    """
    extent = float(np.ptp(landmarks, axis=0).max())
    if max_face_size is None:
        max_face_size = _DOWNSAMPLED_SIZE if extent > MAX_UNFILTERED_SIZE else math.inf
    scale = max(extent / max_face_size, 1)
    (left, top), (right, bottom) = outline.min(axis=0).tolist(), outline.max(axis=0).tolist()
    left, right = _compute_span(left, right, image.width, scale)
    top, bottom = _compute_span(top, bottom, image.height, scale)
    width, height = int((right - left) / scale), int((bottom - top) / scale)
    if scale == 1 or min(width, height) == 0:
        return Sample(np.asarray(image.crop((left, top, right, bottom))), landmarks - (left, top))
    box = (left, top, min(left + width * scale, right), min(top + height * scale, bottom))
    crop = image.resize((width, height), Image.Resampling.BILINEAR, box, reducing_gap=2)
    return Sample(np.asarray(crop), (landmarks + 0.5 - (left, top)) / scale - 0.5)


def pad_by_replication(pixels: Pixels, output: Pixels, left: int = 0, top: int = 0) -> None:
    """Copy `pixels` into `output` at `left` and `top`, and fill the rest with their edge values."""
    bottom, right = top + pixels.shape[0], left + pixels.shape[1]
    output[top:bottom, left:right] = pixels
    if output.shape[:2] != pixels.shape[:2]:
        output[top:bottom, :left], output[top:bottom, right:] = pixels[:, :1], pixels[:, -1:]
        output[:top], output[bottom:] = output[top], output[bottom - 1]


def _compute_span(low: float, high: float, length: int, scale: float) -> tuple[int, int]:
    """Return a non-empty pixel range around `low` to `high`, with a margin for interpolation."""
    start = min(max(math.floor(low - 2 * scale), 0), length - 1)
    return start, max(min(math.ceil(high + 3 * scale), length), start + 1)
