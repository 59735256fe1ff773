"""An int8 matrix in a temporary file."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor

from ageflow.errors import AgeflowError

# A container or a Slurm job may have far less memory than its host reports. Where there is more,
# the page cache holds the file anyway.
_MAX_HOST_BYTES = 2e9


def fits_in_memory(byte_count: int, device: torch.device) -> bool:
    """Return whether `device` can hold `byte_count` bytes and still has working memory."""
    if device.type == "cuda":
        return byte_count <= torch.cuda.mem_get_info(device)[0] / 2
    return bool(byte_count <= min(psutil.virtual_memory().available / 3, _MAX_HOST_BYTES))


class DiskMatrix:
    """A zero-initialized `(row_count, column_count)` int8 matrix, whose rows are read to `device`.

    The file is unlinked and private, so even a killed process leaves no faces behind. It is not
    memory-mapped, so that a full disk raises an error instead of SIGBUS.
    """

    def __init__(self, row_count: int, column_count: int, device: torch.device) -> None:
        self.shape, self._device = torch.Size([row_count, column_count]), device
        self._lock = threading.Lock()
        with self._translate_errors():
            if (free := shutil.disk_usage(tempfile.gettempdir()).free) < self.shape.numel():
                raise OSError(f"{tempfile.gettempdir()} has {free / 1e9:.1f} GB free")
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (closed with `self`)
            weakref.finalize(self, self._file.close)
            self._file.truncate(self.shape.numel())

    def __setitem__(self, rows: int | slice, levels: Tensor) -> None:
        remaining = levels.flatten().numpy(force=True).data
        with self._lock, self._translate_errors():
            self._file.seek((rows if isinstance(rows, int) else rows.start) * self.shape[1])
            while remaining:
                remaining = remaining[self._file.write(remaining) :]

    def __getitem__(self, rows: slice) -> Tensor:
        # From pinned memory, the copy to a GPU overlaps with reading the next rows.
        shape, pinned = (rows.stop - rows.start, self.shape[1]), self._device.type == "cuda"
        levels = torch.empty(shape, dtype=torch.int8, device="cpu", pin_memory=pinned)
        remaining = levels.view(-1).numpy().data
        with self._lock, self._translate_errors():
            self._file.seek(rows.start * self.shape[1])
            while remaining:
                if not (byte_count := self._file.readinto(remaining)):
                    raise OSError("the file is truncated")
                remaining = remaining[byte_count:]
        return levels.to(self._device, non_blocking=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise AgeflowError(
                f"the textures of {self.shape[0]} photos need a temporary file of "
                f"{self.shape.numel() / 1e9:.1f} GB ({error.strerror or error}): set TMPDIR to a "
                "directory with enough space, or lower texture.size"
            ) from error
