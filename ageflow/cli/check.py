"""`ageflow check`."""

import argparse
import json

from ageflow.cli.parsers.common import get_overrides, get_path_settings
from ageflow.config.paths import with_paths
from ageflow.errors import escape_control_characters
from ageflow.evaluation.check import CheckReport, check_dataset
from ageflow.experiments.output_directory import create_output_path, lock_output_directory
from ageflow.rendering.contact_sheet import draw_contact_sheet
from ageflow.training.config import make_config
from ageflow.training.trainer_devices import resolve_device
from ageflow.utils.console import print_table
from ageflow.utils.files import replace_atomically, write_atomically

_MAX_SHEET_FACES = 48
_MAX_PRINTED_DUPLICATES = 20
_BAR_WIDTH = 40


def run(options: argparse.Namespace) -> int:
    """Validate `options.data`, write the report, and return 1 if it lists problems."""
    config = with_paths(make_config(*get_overrides(options)), get_path_settings(options))
    device = resolve_device(config.trainer)
    result = check_dataset(options.data, config.data, device, config.trainer.batch_size)
    _print_report(result.report)
    with lock_output_directory(output_directory := options.out or create_output_path("check")):
        if result.ranking:
            with replace_atomically(
                sheet := output_directory / "contact-sheet.png"
            ) as temporary_path:
                image = draw_contact_sheet(result.ranking[:_MAX_SHEET_FACES], result.mesh)
                image.save(temporary_path, "PNG", compress_level=1)
            print(f"Worst fits: {sheet}")
        write_atomically(output_directory / "check.json", json.dumps(result.report, indent=2))
        print(f"Results: {output_directory / 'check.json'}")
    return int(bool(result.report["problems"]))


def _print_report(report: CheckReport) -> None:
    genders = ", ".join(f"{count} {gender}" for gender, count in sorted(report["genders"].items()))
    ages = report["ages"] and "{youngest:g} to {oldest:g}, median {median:g}".format_map(
        report["ages"]
    )
    rows = [
        ("read as", report["kind"]),
        ("usable photos", report["photos"]),
        ("people", report["people"] or "not given, so one may be on both sides of a split"),
        ("landmarks", report["landmarks"] or "none"),
        ("genders", genders),
        ("with an age", report["with_age"]),
        ("ages", ages or "none"),
        *((f"left out, {reason}", count) for reason, count in report["left_out"].items()),
    ]
    print_table(["", ""], rows)
    if decades := report["by_decade"]:
        maximum = max(decades.values())
        print()
        bars = (
            (span, count, "#" * -(-count * _BAR_WIDTH // maximum))
            for span, count in decades.items()
        )
        print_table(["age", "photos", ""], bars)
    duplicates = [" = ".join(names) for names in report["duplicates"]]
    for title, lines, limit in (
        ("Notes", report["notes"], None),
        ("Photos with copies", duplicates, _MAX_PRINTED_DUPLICATES),
        ("Problems of photos that are left out", report["problems_of_unused_photos"], None),
        ("Problems", report["problems"], None),
    ):
        if lines:
            print(
                f"\n{title}: {len(lines)}",
                *map(escape_control_characters, lines[:limit]),
                sep="\n  ",
            )
            if limit and len(lines) > limit:
                print("  and more, in check.json")
    print("" if report["problems"] else "\nNo problems.")
