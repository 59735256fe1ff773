"""Bounded file reads, and atomic file writes."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ageflow.errors import AgeflowError, add_error_context


def check_file(path: Path, *, limit_mb: int) -> int:
    """Return the size in bytes of `path`, which must be a regular file of at most `limit_mb`.

    Call it inside `add_error_context(path)`.
    """
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise AgeflowError(
            "is a directory" if stat.S_ISDIR(status.st_mode) else "is not a regular file"
        )
    if (size_mb := status.st_size / 1e6) > limit_mb:
        raise AgeflowError(f"is {size_mb:.0f} MB, and the limit for such a file is {limit_mb} MB")
    return status.st_size


def read_text(path: Path, *, limit_mb: int) -> str:
    """Read at most `limit_mb` of UTF-8 text. Call it inside `add_error_context(path)`."""
    check_file(path, limit_mb=limit_mb)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise AgeflowError("is binary, or text in another encoding: save it as UTF-8") from error


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` on success.

    If the process is killed or the disk is full, an existing `path` stays intact.
    """
    temporary_path = path.parent / f".ageflow-{secrets.token_hex(4)}.partial"
    with add_error_context(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str) -> None:
    """Replace `path` with `content`. Text is encoded as UTF-8."""
    if isinstance(content, str):
        # Preserve the bytes of file names that are not valid UTF-8.
        content = content.encode(errors="surrogateescape")
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def check_file_signature(path: Path, signature: bytes, kind: str) -> None:
    """Raise if `path` exists and lacks `signature`, which marks ageflow's own files of `kind`."""
    with add_error_context(path):
        if path.exists() and check_file(path, limit_mb=2000) and signature not in path.read_bytes():
            raise AgeflowError(f"exists, and is no {kind}: it is not overwritten")


def is_hidden(path: Path) -> bool:
    """Return whether `path` is a dotfile, such as `.DS_Store` or `._a.jpg`."""
    return path.name.startswith(".")
