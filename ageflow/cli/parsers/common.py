"""The options that several commands share."""

import argparse
import re
from pathlib import Path

from ageflow.config.paths import PATH_SETTINGS
from ageflow.config.trainer import MAX_BATCH_SIZE

type Commands = argparse._SubParsersAction[argparse.ArgumentParser]
PATH_OPTIONS = {
    "--data": (
        "PATH",
        "a directory of photos, or a manifest; repeatable (default: synthetic faces)",
    ),
    "--landmarks": ("PATH", "a file or directory of landmarks (default: beside each photo)"),
    "--labels": ("FILE", "a table to join to the photos (default: the one in the directory)"),
    "--out": ("DIR", "the output directory (default: a new one in outputs/)"),
}


def add_command(
    commands: Commands, name: str, summary: str, epilog: str | None = None
) -> argparse.ArgumentParser:
    """Add the subcommand `name`, and return its parser."""
    return commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def add_path(command: argparse.ArgumentParser, option: str) -> None:
    """Add `option`, a key of `PATH_OPTIONS`. `--data` is repeatable, and gives a list."""
    metavar, help_text = PATH_OPTIONS[option]
    action = "append" if option == "--data" else "store"
    command.add_argument(option, action=action, type=Path, metavar=metavar, help=help_text)


def add_landmarker(command: argparse.ArgumentParser) -> None:
    """Add `--landmarker`, `--allow-import` and `--detector-weights`."""
    help_text = "a model file, or `shipped`, whose landmarker annotates photos without landmarks"
    command.add_argument("--landmarker", type=Path, metavar="FILE", help=help_text)
    add_allow_import(command)
    add_detector_weights(command)


def add_model(command: argparse.ArgumentParser) -> None:
    """Add `--model` and `--allow-import`."""
    help_text = "from `train` or `adapt` (default: the shipped model)"
    command.add_argument("--model", type=Path, metavar="FILE", help=help_text)
    add_allow_import(command)


def add_allow_import(command: argparse.ArgumentParser) -> None:
    """Add `--allow-import`, a list of module names, unless `command` already has it."""
    if command.get_default("allow_import") is None:
        help_text = "let a model file import its custom classes from this module (repeatable)"
        command.add_argument(
            "--allow-import",
            action="append",
            default=[],
            type=_parse_module_name,
            metavar="MODULE",
            help=help_text,
        )


def add_detector_weights(command: argparse.ArgumentParser) -> None:
    """Add `--detector-weights`."""
    help_text = "a copy of kornia's yunet_final.pth (default: download it)"
    command.add_argument("--detector-weights", type=Path, metavar="FILE", help=help_text)


def add_photo_options(command: argparse.ArgumentParser) -> None:
    """Add the positional `photos`, and those of `add_inference_options`."""
    command.add_argument("photos", nargs="+", metavar="PHOTO_OR_DIRECTORY")
    add_inference_options(command)


def add_inference_options(command: argparse.ArgumentParser) -> None:
    """Add `--model`, `--detector-weights` and `--one-face`."""
    add_model(command)
    add_detector_weights(command)
    command.add_argument(
        "--one-face", action="store_true", help="each photo is one face: use no detector"
    )


def add_device_options(command: argparse.ArgumentParser) -> None:
    """Add `--device` (a string, `auto` by default) and `--batch-size` (`None` by default)."""
    command.add_argument(
        "--device",
        type=_parse_device,
        default="auto",
        metavar="auto|cpu|cuda[:N]",
        help="(default: auto, which is CUDA if it is available)",
    )
    command.add_argument(
        "--batch-size",
        type=_parse_batch_size,
        metavar="N",
        help="faces per batch (default: chosen for the device)",
    )


def _parse_module_name(text: str) -> str:
    if not all(part.isidentifier() for part in text.split(".")):
        raise argparse.ArgumentTypeError(f"must be a Python module's name, got {text!r}")
    return text


def _parse_device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", text):
        raise argparse.ArgumentTypeError(f"must be auto, cpu, cuda or cuda:N, got {text!r}")
    return text


def _parse_batch_size(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_BATCH_SIZE:
        raise argparse.ArgumentTypeError(
            f"must be an integer from 1 to {MAX_BATCH_SIZE}, got {text!r}"
        )
    return int(text)


def get_overrides(options: argparse.Namespace) -> list[str]:
    """Return the command's Hydra overrides, with those that its options stand for."""
    overrides = []
    accelerator, _, index = vars(options).get("device", "auto").partition(":")
    if accelerator != "auto":
        overrides.append(f"trainer.accelerator={accelerator}")
    if index:
        overrides.append(f"trainer.gpu={int(index)}")
    if batch_size := vars(options).get("batch_size"):
        overrides.append(f"trainer.batch_size={batch_size}")
    if modules := vars(options).get("allow_import"):
        overrides.append(f"allow_import={modules}")
    return [*options.overrides, *overrides]


def get_path_settings(options: argparse.Namespace) -> dict[tuple[str, str], str]:
    """Return the path options by `(section, field)`. They bypass Hydra's override grammar."""
    paths = {key: vars(options).get(option) for option, key in PATH_SETTINGS.items()}
    return {key: str(path) for key, path in paths.items() if path}
