"""The options of `check`, `evaluate`, `train` and `adapt`."""

import argparse
from pathlib import Path

from ageflow.cli.parsers.common import (
    PATH_OPTIONS,
    Commands,
    add_command,
    add_detector_weights,
    add_device_options,
    add_landmarker,
    add_model,
    add_path,
)

_SUMMARIES = {
    "check": "count a data set's photos, and list all its problems",
    "evaluate": "score a model on subjects that it was not fitted on",
    "train": "fit a model on all the data, and save it",
    "adapt": "recalibrate a model on your own photos, or refit its heads too",
}
_DATA_HELP = """\
All other arguments are Hydra overrides:
  data.columns.age=Alter               name the column that has a role
  data.genders.female=1                say what a gender code means
  data.skip_bad_rows=true              skip the invalid rows
"""
_MODEL_HELP = """\
  experiment=sam|aam|lanitis           a paper's model and protocol
  experiment=best|detail               the most accurate recipe, with or without a network
  appearance=sam|aam  estimator=linear|quadratic|distance|mlp|som|kernel_ridge|custom
  'features=[detail,backbone,tuned]'   more features    tuning=end_to_end   fine-tuning
  hierarchy=none|age|appearance|both  protocol=lopo|kfold|holdout|two_fold|predefined
  landmarker=train                     train a landmarker, so that photos need no landmarks
  logger=csv|tensorboard               log the config, the metrics and training curves
  trainer.max_time=00:01:00:00         an argument of Lightning's Trainer
  appearance.components=10             any one key
  'appearance.components=[9,11,13]'    select by nested cross-validation
  -m appearance.components=9,11,13     a job for each value
  -m sweep=mlp|som|components          a job for each point of a paper's grid
  -m sweep=mlp_optuna|som_optuna       an Optuna search that optimizes objective=mae
"""
_OVERRIDE_HELP = {
    "check": "",
    "evaluate": _MODEL_HELP
    + "  report.by=site                       metrics for each value of a column\n",
    "train": _MODEL_HELP,
    "adapt": "  trained.refit_heads=true             fit new estimators too\n",
}


def add_commands(commands: Commands) -> None:
    """Add the commands that take Hydra overrides."""
    for name, summary in _SUMMARIES.items():
        command = add_command(commands, name, summary, _DATA_HELP + _OVERRIDE_HELP[name])
        for option in PATH_OPTIONS:
            add_path(command, option)
        if name == "evaluate":
            help_text = "score this trained model unchanged: a file, or `shipped`"
            command.add_argument("--model", type=Path, metavar="FILE", help=help_text)
        if name == "adapt":
            add_model(command)
            add_detector_weights(command)
        if name in {"evaluate", "train"}:
            add_landmarker(command)
        add_device_options(command)
        if name != "check":
            _add_hydra_options(command)
        command.set_defaults(takes_overrides=True)


def _add_hydra_options(command: argparse.ArgumentParser) -> None:
    add_option = command.add_argument_group("Hydra").add_argument
    add_option("--multirun", "-m", action="store_true", help="run a sweep")
    help_text = "a YAML file to merge under the overrides, such as a run's config.yaml"
    add_option("--config", type=Path, metavar="FILE", help=help_text)
    help_text = "a directory with more options for the config groups"
    add_option("--config-dir", "-cd", type=Path, metavar="DIR", help=help_text)
    help_text = "a primary config in that directory, which lists `config` in its defaults"
    add_option("--config-name", "-cn", default="config", metavar="NAME", help=help_text)
    add_option("--cfg", "-c", choices=["job", "hydra", "all"], help="print the config and exit")
    add_option("--package", "-p", metavar="KEY", help="with --cfg, print only this key")
    add_option("--resolve", action="store_true", help="with --cfg, resolve interpolations")
