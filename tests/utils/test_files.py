import errno
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ageflow.errors import AgeflowError
from ageflow.utils.files import replace_atomically

KILLED_WRITER = """
import os, pathlib
from ageflow.utils.files import replace_atomically
with replace_atomically(pathlib.Path("model")) as path:
    path.write_text("half of the ne")
    os.kill(os.getpid(), 9)
"""


def test_replace_atomically_keeps_old_file_when_killed():
    Path("model").write_text("old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER]).returncode == -signal.SIGKILL
    assert Path("model").read_text() == "old"


def test_replace_atomically_keeps_old_file_when_disk_is_full():
    def write_until_full():
        with replace_atomically(Path("model")) as path:
            path.write_text("half of the ne")
            raise OSError(errno.ENOSPC, "No space left on device")

    Path("model").write_text("old")
    with pytest.raises(AgeflowError, match="model: No space left on device"):
        write_until_full()
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("model", "old")]
