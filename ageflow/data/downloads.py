"""Downloading small files that are pinned by their checksum."""

import hashlib
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path

from ageflow.errors import AgeflowError, add_error_context
from ageflow.utils.files import write_atomically

_TIMEOUT_SECONDS = 30
_MAX_BYTES = 10_000_000


def fetch_pinned_file(urls: Sequence[str], sha256: str, path: Path) -> Path:
    """Return `path`, after downloading it unless it already has the checksum `sha256`.

    With `HF_HUB_OFFLINE` set, nothing is downloaded.

    Args:
        urls: Mirrors of the file, in order of preference.
        sha256: The file's hexadecimal SHA-256 digest. Other content is never written.
        path: The cache location.
    """
    with add_error_context(path):
        if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
            return path
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        state = "has the wrong checksum" if path.exists() else "does not exist"
        raise AgeflowError(f"{path} {state}, and HF_HUB_OFFLINE forbids downloads")
    errors = []
    for url in urls:
        try:
            with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read(_MAX_BYTES)
        except (OSError, HTTPException) as error:
            errors.append(f"{url}: {error}")
            continue
        if hashlib.sha256(content).hexdigest() == sha256:
            write_atomically(path, content)
            return path
        errors.append(f"{url}: wrong checksum")
    raise AgeflowError("; ".join(errors))
