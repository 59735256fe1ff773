"""The commands and their options."""

import argparse

from ageflow.cli.parsers import export, predict, render, report, runs


def make_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands."""
    parser = argparse.ArgumentParser(
        prog="ageflow", description="Estimate age and apparent gender from faces."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    for module in (runs, predict, export, report, render):
        module.add_commands(commands)
    return parser
