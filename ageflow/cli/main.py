"""The entry point. Each command has its own module, which is imported only when it runs."""

import gc
import importlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from ageflow.cli.options import make_parser
from ageflow.errors import AgeflowError, DetectorError, Terminated, escape_control_characters

# The command reports downloads and failed trials itself. huggingface_hub and Optuna set the level
# of their top-level logger when they are imported, so these are loggers below it.
_QUIET_LOGGERS = (
    "huggingface_hub.file_download",
    "huggingface_hub.utils",
    "hydra_plugins.hydra_optuna_sweeper",
    "optuna.storages",
)


def run(arguments: Sequence[str]) -> int:
    """Run the command line `arguments`.

    Returns:
        0 on success, 1 if some inputs or jobs failed, and 2 if the command could not run.
    """
    parser = make_parser()
    options, overrides = parser.parse_known_args(arguments)
    takes_overrides = getattr(options, "takes_overrides", False)
    if unknown := [item for item in overrides if item.startswith("-") or not takes_overrides]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.overrides = overrides
    try:
        exit_code: int = import_command(getattr(options, "module", options.command)).run(options)
    except (AgeflowError, DetectorError) as error:
        lines = map(escape_control_characters, str(error).split("\n"))
        print("ageflow:", "\n".join(lines), file=sys.stderr)
        return 2
    finally:
        gc.unfreeze()  # Otherwise extension modules report their objects as leaks at exit.
    return exit_code


def import_command(name: str) -> ModuleType:
    # Garbage collection over the long-lived objects of torch and Lightning would take a second.
    gc.disable()
    try:
        return importlib.import_module(f"ageflow.cli.{name}")
    finally:
        gc.freeze()
        gc.enable()


def _raise_terminated(*_: object) -> NoReturn:
    raise Terminated


def main() -> int:
    """Run the command in `sys.argv`, with process-wide signal and logging settings."""
    # An exception, unlike the default action, removes temporary files and stops worker processes.
    signal.signal(signal.SIGTERM, _raise_terminated)
    # ageflow enforces its own pixel limit, which is above Pillow's warning threshold.
    warnings.filterwarnings("ignore", message="Image size .* exceeds limit")
    for name in _QUIET_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        exit_code = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("ageflow: interrupted", file=sys.stderr)
        return 130
    except Terminated:
        print("ageflow: terminated by SIGTERM", file=sys.stderr)
        return 143
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Python would raise again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return exit_code
