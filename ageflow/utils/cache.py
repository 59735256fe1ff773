"""An on-disk cache of tensors, keyed by a digest of their inputs, that parallel jobs share."""

import hashlib
import json
import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from torch import Tensor

import ageflow
from ageflow.config.validation import validate_boolean, validate_positive

type Tensors = dict[str, Tensor]

# The libraries whose results are cached.
_LIBRARIES = ("kornia", "numpy", "pillow", "pillow-heif", "scipy", "timm", "torch", "torchvision")


class Cache:
    """A least-recently-used cache. A disk error or a corrupt entry counts as a miss.

    Args:
        enabled: If false, every lookup is a miss and nothing is stored.
        limit_gb: The maximum total size. An entry of more than half of it is not stored.
    """

    def __init__(self, *, enabled: bool = True, limit_gb: float = 4.0) -> None:
        self.enabled = validate_boolean("enabled", enabled)
        self.max_bytes = validate_positive("limit_gb", limit_gb) * 1e9
        self.directory = user_cache_path("ageflow", appauthor=False)

    def get_or_compute(
        self, inputs: Sequence[object], compute: Callable[[], Tensors], device: torch.device
    ) -> Tensors:
        """Return the result of `compute()`, from the cache if possible.

        Args:
            inputs: All that the result depends on: tensors and JSON values.
            device: The device on which `compute` returns its tensors.
        """
        key = compute_digest(_compute_software_digest(), device.type, *inputs)
        path = self.directory / f"{key}.safetensors"
        self._remove_abandoned_files()
        with ExitStack() as locks:
            if self.enabled:
                with suppress(OSError, SafetensorError):
                    self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                    # A parallel job waits here for the result, instead of computing it too.
                    locks.enter_context(FileLock(path.with_suffix(".lock")))
                    if (stored := _read_entry(path)) is not None:
                        path.touch()
                        return {name: value.to(device, copy=True) for name, value in stored.items()}
            # With the memory layout of a stored entry, later arithmetic gives identical results.
            tensors = {name: tensor.contiguous() for name, tensor in compute().items()}
            byte_count = sum(tensor.nbytes for tensor in tensors.values())
            if self.enabled and byte_count < self.max_bytes / 2:
                with suppress(OSError, SafetensorError):
                    self._evict_entries(byte_count)
                    _write_entry(path, tensors)
            return tensors

    def _evict_entries(self, byte_count: int) -> None:
        """Delete the least recently used entries, until `byte_count` more bytes fit."""
        entries = []
        for path in self.directory.glob("*.safetensors"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(entries, reverse=True):
            if (byte_count := byte_count + size) > self.max_bytes:
                path.unlink(missing_ok=True)
                path.with_suffix(".lock").unlink(missing_ok=True)

    def _remove_abandoned_files(self) -> None:
        """Delete the temporary files of killed jobs, which hold faces."""
        for path in (*self.directory.glob("*.partial"), *self.directory.glob(".tmp*")):
            # A live writer holds its entry's lock, and `Timeout` is an `OSError`.
            with suppress(OSError):
                if path.is_dir():
                    with FileLock(path.with_suffix(".lock"), blocking=False):
                        shutil.rmtree(path)
                else:
                    path.unlink()  # Version 0.1 wrote its temporary files at the top level.


def _read_entry(path: Path) -> Tensors | None:
    """Return the tensors in `path`, or `None` if they do not match the stored checksum."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        return tensors if file.metadata() == _compute_checksum(tensors) else None


def _write_entry(path: Path, tensors: Tensors) -> None:
    # safetensors writes a hidden file of its own beside its target, so it gets a directory.
    staging_directory = path.with_suffix(".partial")
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    try:
        staging_directory.mkdir(exist_ok=True)
        staged_path = staging_directory / path.name
        safetensors.torch.save_file(tensors, staged_path, _compute_checksum(tensors))
        staged_path.replace(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _compute_checksum(tensors: Tensors) -> dict[str, str]:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(_get_bytes(tensor), checksum)
    return {"crc32": str(checksum)}


def _get_bytes(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().view(-1)
    # A tensor of at most one element may have any stride, which a change of dtype rejects.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def compute_digest(*inputs: object) -> str:
    """Return the hexadecimal SHA-256 of `inputs`, which are nested JSON values and tensors."""

    def describe_tensor(tensor: Tensor) -> object:
        return str(tensor.dtype), list(tensor.shape), hashlib.sha256(_get_bytes(tensor)).hexdigest()

    text = json.dumps(inputs, sort_keys=True, default=describe_tensor)
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _compute_software_digest() -> str:
    """Return a digest of ageflow's source and of the versions of `_LIBRARIES`."""
    sources = [path.read_text("utf-8") for path in sorted(Path(ageflow.__path__[0]).rglob("*.py"))]
    return compute_digest(sources, list(map(version, _LIBRARIES)))
