"""Runs `evaluate`, `train` or `adapt` under Hydra, once or as a sweep."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError

from ageflow.errors import AgeflowError
from ageflow.experiments.hydra_callbacks import HydraCallbacks
from ageflow.experiments.jobs import Request, SingleJob, SweepJob
from ageflow.experiments.output_directory import create_output_directory, create_output_path
from ageflow.experiments.sweep import run_sweep
from ageflow.experiments.sweep_table import SweepTable
from ageflow.training.config import initialize_hydra


@dataclass(frozen=True)
class RunResult:
    """The `Evaluation` or `FaceModel` of a single run, and the directory that holds its files."""

    value: Any
    output_directory: Path


def run_request(
    request: Request, report_status: Callable[[Path, str], None]
) -> RunResult | SweepTable | None:
    """Run a command. Return `None` on the ranks other than 0 of an externally launched run.

    Args:
        report_status: Called with the directory and status of each job of a sweep when it ends.
            It must be picklable.
    """
    with _compose_request(request) as (loader, config):
        callbacks = HydraCallbacks(config)
        context = HydraContext(loader, cast(Any, callbacks))
        is_sweep = config.hydra.mode == RunMode.MULTIRUN
        directory = Path(config.hydra.sweep.dir if is_sweep else config.hydra.run.dir)
        hook_arguments = {"config": config, "config_name": request.sources.name}
        with _create_unless_empty(directory):
            if is_sweep:
                callbacks.call_hook("on_multirun_start", **hook_arguments)
                try:
                    return run_sweep(context, SweepJob(request, report_status), config)
                finally:
                    callbacks.call_hook("on_multirun_end", **hook_arguments)
            _check_no_sweep_overrides(request.overrides)
            callbacks.call_hook("on_run_start", **hook_arguments)
            job_return = run_job(job := SingleJob(request), config, "hydra.run.dir", None, context)
            callbacks.call_hook("on_run_end", job_return=job_return, **hook_arguments)
            if isinstance(job.outcome, Exception):
                raise job.outcome
            return RunResult(job.outcome.value, directory) if job.outcome else None


def format_config(request: Request, part: str, package: str | None, *, resolve: bool) -> str:
    """Return the composed config as YAML, like Hydra's `--cfg`.

    Args:
        part: `job`, `hydra` or `all`.
        package: A dotted key, to format only that node.
        resolve: Whether to resolve interpolations.
    """
    with _compose_request(request) as (_, config):
        keys = [key for key in config if part == "all" or (key == "hydra") == (part == "hydra")]
        node = OmegaConf.masked_copy(config, cast(list[str], keys))
        if package and package != "_global_":
            if (node := OmegaConf.select(config, package)) is None:
                raise AgeflowError(f"--package {package}: the config has no such key")
            if not OmegaConf.is_config(node):
                return f"{node}\n"
        return OmegaConf.to_yaml(node, resolve=resolve)


@contextmanager
def _compose_request(request: Request) -> Iterator[tuple[ConfigLoader, DictConfig]]:
    """Yield Hydra's config loader, and the composed config with its `hydra` node."""
    path = request.output_directory or create_output_path(request.command)
    try:
        # Hydra assigns this path to a config node of its own, unescaped.
        OmegaConf.create([str(path.absolute())])
    except GrammarParseError:
        raise AgeflowError(
            f"{path.absolute()}: Hydra cannot use a path with this `${{`: choose another --out"
        ) from None
    directory = _quote_literal(str(path))
    overrides = [f"hydra.run.dir={directory}", f"hydra.sweep.dir={directory}", *request.overrides]
    with initialize_hydra(request.sources, overrides, request.command) as (loader, overrides):

        def load_config(mode: RunMode) -> DictConfig:
            return loader.load_configuration(request.sources.name, overrides, mode)

        is_sweep = request.multirun or "hydra.mode=MULTIRUN" in overrides
        config = load_config(RunMode.MULTIRUN if is_sweep else RunMode.RUN)
        if is_sweep or config.hydra.mode == RunMode.MULTIRUN:
            config.hydra.mode = RunMode.MULTIRUN
        else:
            config.hydra.mode = RunMode.RUN
        outer_config = HydraConfig.instance().cfg
        HydraConfig.instance().set_config(config)
        try:
            yield loader, config
        finally:
            HydraConfig.instance().cfg = outer_config


def _check_no_sweep_overrides(overrides: list[str]) -> None:
    for override in overrides:
        if re.match(r"\+*hydra[./](sweeper|launcher)", override):
            raise AgeflowError(f"{override.partition('=')[0]} has no effect without -m")


def _quote_literal(text: str) -> str:
    """Return an override value that yields `text`, with no interpolation."""
    escaped = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return QuotedString(escaped, Quote.single).with_quotes()


@contextmanager
def _create_unless_empty(directory: Path) -> Iterator[None]:
    """Create `directory`, and remove it after the block if it is new and still empty."""
    existed = directory.exists()
    create_output_directory(directory)
    try:
        yield
    finally:
        if not existed:
            with suppress(OSError):
                directory.rmdir()
