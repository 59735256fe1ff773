import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest


@pytest.fixture
def signal_command():
    """Return a function that runs the command, and signals it once a file matches `pattern`."""

    def run_until_file_exists(arguments, pattern, signal_number=signal.SIGKILL):
        command = [sys.executable, "-m", "ageflow", *map(str, arguments), "texture.size=32"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while process.poll() is None and not any(Path().glob(pattern)):
                time.sleep(0.005)
            process.send_signal(signal_number)
            stderr = process.communicate()[1]
        return process.returncode, stderr

    return run_until_file_exists
