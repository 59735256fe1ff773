"""Decoding the text files that users save: tables and landmark files."""

import re
from pathlib import Path

import charset_normalizer

from ageflow.errors import AgeflowError
from ageflow.utils.files import check_file

# In order of precedence: most UTF-8 files are also valid Windows-1252.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode_text_file(path: Path, *, limit_mb: int) -> str:
    """Read at most `limit_mb` of text, with LF line endings. Call it in `add_error_context`."""
    check_file(path, limit_mb=limit_mb)
    # File names look like noise to the plausibility filter, so `threshold` disables it.
    matches = charset_normalizer.from_bytes(
        path.read_bytes(), cp_isolation=_ENCODINGS, threshold=100
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise AgeflowError("is binary, or text in another encoding: save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)
